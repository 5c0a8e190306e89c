"""From what the user typed to one entry."""

import logging

from packaging.utils import canonicalize_name

from objectives_core.contract.objective import Objective
from objectives_core.errors import UsageError, suggest
from objectives_core.registry import files
from objectives_core.registry.entry import Entry as Entry
from objectives_core.registry.entry import Kind
from objectives_core.registry.installed import catalogue

logger = logging.getLogger(__name__)


def names() -> list[str]:
    """The name of every installed objective."""
    return sorted({entry.name for entry in catalogue().entries if entry.kind == "objective"})


def find(name: str, kind: Kind = "objective") -> Entry:
    """By `name`, `owner:name`, `file.py` or `file.py:member`."""
    file = files.FILE.fullmatch(name)
    if file is None or any(entry.name == name for entry in catalogue().entries):
        return find_installed(name, kind)
    return files.from_file(kind, file["path"], file["member"])


def find_installed(name: str, kind: Kind = "objective") -> Entry:
    """Never runs a file, so it is safe for a name that was read from one."""
    owner, _, bare = name.rpartition(":")
    every = [entry for entry in catalogue().entries if entry.kind == kind]
    named = [entry for entry in every if entry.name == bare]
    matches = [e for e in named if not owner or canonicalize_name(owner) in _owners(e)]
    if len(matches) == 1:
        return matches[0]
    if (
        len(older := [e for e in matches if not getattr(e.value, "__dict__", {}).get("gives_way")])
        == 1
    ):
        other = next(entry for entry in matches if entry not in older)
        logger.warning(
            f"'{bare}' is {older[0].distribution}'s; the other is '{other.distribution}:{bare}'."
        )
        return older[0]
    if not named:
        unknown = f"Unknown {kind} '{name}'. {suggest(bare, {entry.name for entry in every})}"
        raise UsageError(" ".join([unknown, *catalogue().failures]))
    distributions = [entry.distribution for entry in named]
    owners = [
        e.distribution if distributions.count(e.distribution) == 1 else _path(e) for e in named
    ]
    claims = " and ".join(f"{entry.distribution} ({_path(entry)})" for entry in named)
    picks = " or ".join(f"'{each}:{bare}'" for each in owners)
    raise UsageError(f"The name '{bare}' is claimed by {claims}. Pick one as {picks}.")


def origin(objective: Objective) -> Entry | None:
    """Where this objective's class came from, if that is known."""
    known = (*catalogue().entries, *files.loaded)
    return next((entry for entry in known if entry.value is type(objective)), None)


def _path(entry: Entry) -> str:
    return f"{entry.value.__module__}.{getattr(entry.value, '__name__', entry.name)}"


def _owners(entry: Entry) -> list[str]:
    return [canonicalize_name(owner) for owner in (entry.distribution or "", _path(entry))]
