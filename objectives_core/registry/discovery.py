"""Discover installed plugins through their entry points, and look their entries up by name."""

import logging
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import EntryPoint, entry_points, version
from typing import Any, Literal, get_args

import pluggy
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from objectives_core.contract import hooks
from objectives_core.contract.callback import check_callback
from objectives_core.contract.objective import Objective, check_objective
from objectives_core.contract.rewards import function_name
from objectives_core.errors import UsageError, describe_error, one_line, suggest
from objectives_core.registry import files

logger = logging.getLogger(__name__)
_CORE = "objectives-core"
Kind = Literal[
    "objective", "reward", "callback", "environment", "sampler", "backend", "dialect", "metric"
]
KINDS: tuple[Kind, ...] = get_args(Kind)[:-1]  # A metric comes from a file only.
_file_entries: list["Entry"] = []


@dataclass(frozen=True)
class Entry:
    """One thing that a plugin or a file offers, and where it came from."""

    kind: Kind
    name: str
    value: Any  # A class or a function.
    distribution: str | None = None
    version: str | None = None
    file: str | None = None  # With `sha256`, in place of a distribution.
    sha256: str | None = None

    @property
    def origin(self) -> str:
        return f"file {self.sha256[:12]}" if self.sha256 else f"{self.distribution} {self.version}"

    @classmethod
    def checked(cls, kind: Kind, value: Any, **source: str) -> "Entry":
        if kind in files.FACTORIES and isinstance(value, type):
            return cls(kind, str(vars(value).get("name", value.__name__)), value, **source)
        if kind not in files.BASE_CLASSES:
            return cls(kind, function_name(value, kind), value, **source)
        check = check_objective if kind == "objective" else check_callback
        return cls(kind, check(value).name, value, **source)


@dataclass
class Catalogue:
    entries: list[Entry] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)


@cache
def catalogue() -> Catalogue:
    """Load every installed plugin. Each loads alone, so a broken one does not stop the others."""
    installed = Catalogue()
    for point in entry_points(group=hooks.ENTRY_POINT_GROUP):
        distribution, release = (point.dist.name, point.dist.version) if point.dist else ("", "")
        try:
            entries = _load_entries(point, distribution=distribution, version=release)
        except (Exception, SystemExit) as error:
            installed.failures.append(
                f"The plugin '{point.name}' of {distribution} {release} did not load: "
                f"{_explain_failure(error)}."
            )
            logger.warning(installed.failures[-1])
            continue
        for entry in entries:
            if entry not in installed.entries:
                installed.entries.append(entry)
    installed.entries.sort(key=lambda entry: entry.name)
    return installed


def _load_entries(point: EntryPoint, **source: str) -> list[Entry]:
    _check_requirement(point)
    manager = pluggy.PluginManager(hooks.ENTRY_POINT_GROUP)
    manager.add_hookspecs(hooks)
    manager.register(point.load())
    manager.check_pending()
    offers = {kind: getattr(manager.hook, f"{kind}s")() for kind in KINDS}
    if not any(offers.values()):
        raise UsageError("it has no `@hookimpl def objectives()` that returns a list")
    return [
        Entry.checked(kind, value, **source)
        for kind, lists in offers.items()
        for values in lists
        for value in values
    ]


def _check_requirement(point: EntryPoint) -> None:
    """Check the plugin's requirement on the core: pip only warns when an install breaks it."""
    for text in (point.dist and point.dist.requires) or []:
        requirement = Requirement(text)
        applies = requirement.marker is None or requirement.marker.evaluate({"extra": ""})
        is_core = canonicalize_name(requirement.name) == _CORE and applies
        if is_core and not requirement.specifier.contains(version(_CORE), prereleases=True):
            raise UsageError(
                f"it needs {_CORE}{requirement.specifier}, and this is {version(_CORE)}. "
                "Upgrade one of the two"
            )


def _explain_failure(error: BaseException) -> str:
    if isinstance(error, SystemExit):
        return "it called sys.exit while it was imported"
    missing = isinstance(error, ImportError | AttributeError) and "'objectives_core" in str(error)
    if missing or isinstance(error, pluggy.PluginValidationError):
        return f"{one_line(error)}. It may be written for a newer {_CORE} than {version(_CORE)}"
    return one_line(error) if isinstance(error, UsageError) else describe_error(error)


def names() -> list[str]:
    """Return the name of every installed objective."""
    return sorted({entry.name for entry in catalogue().entries if entry.kind == "objective"})


def find(name: str, kind: Kind = "objective") -> Entry:
    """Look up `name`, `owner:name`, `file.py` or `file.py:member`."""
    file = files.FILE.fullmatch(name)
    if file is None or any(entry.name == name for entry in catalogue().entries):
        return find_installed(name, kind)
    value, source = files.load_member(kind, file["path"], file["member"])
    if kind == "callback" and not hasattr(value, "name"):
        return Entry(kind, value.__name__, value, **source)
    _file_entries.append(Entry.checked(kind, value, **source))
    return _file_entries[-1]


def find_with_text(spec: str, kind: Kind) -> tuple[Entry, str | None]:
    """Look up `name[:text]` or `file.py[:member[:text]]`. The text is for the entry to read."""
    head, colon, text = files.partition_at_colon(spec)
    if files.FILE.fullmatch(head) and colon:
        member, colon, text = text.partition(":")
        head = f"{head}:{member}"
    return find(head, kind), text if colon else None


def find_installed(name: str, kind: Kind = "objective") -> Entry:
    """Look up a name without ever running a file, so the name may come from saved data."""
    owner, _, bare = name.rpartition(":")
    candidates = [entry for entry in catalogue().entries if entry.kind == kind]
    named = [entry for entry in candidates if entry.name == bare]
    matches = [e for e in named if not owner or canonicalize_name(owner) in _owners(e)]
    if len(matches) == 1:
        return matches[0]
    # A built-in that sets `gives_way` yields its name to a plugin that had the name first.
    preferred = [e for e in matches if not getattr(e.value, "__dict__", {}).get("gives_way")]
    if len(preferred) == 1:
        chosen, other = preferred[0], next(e for e in matches if e not in preferred)
        logger.warning(
            f"'{bare}' is {chosen.distribution}'s; the other is '{other.distribution}:{bare}'."
        )
        return chosen
    if not named:
        unknown = f"Unknown {kind} '{name}'. {suggest(bare, {entry.name for entry in candidates})}"
        raise UsageError(" ".join([unknown, *catalogue().failures]))
    distributions = [entry.distribution for entry in named]
    owners = [
        e.distribution if distributions.count(e.distribution) == 1 else _qualname(e) for e in named
    ]
    claims = " and ".join(f"{entry.distribution} ({_qualname(entry)})" for entry in named)
    picks = " or ".join(f"'{choice}:{bare}'" for choice in owners)
    raise UsageError(f"The name '{bare}' is claimed by {claims}. Pick one as {picks}.")


def origin(objective: Objective) -> Entry | None:
    """Return the entry that this objective's class came from, if that is known."""
    known = (*catalogue().entries, *_file_entries)
    return next((entry for entry in known if entry.value is type(objective)), None)


def _qualname(entry: Entry) -> str:
    return f"{entry.value.__module__}.{getattr(entry.value, '__name__', entry.name)}"


def _owners(entry: Entry) -> list[str]:
    return [canonicalize_name(owner) for owner in (entry.distribution or "", _qualname(entry))]
