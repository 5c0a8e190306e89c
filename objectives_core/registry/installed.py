"""What the installed distributions offer through their entry points."""

import logging
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import EntryPoint, entry_points, version

import pluggy
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from objectives_core.contract import hooks
from objectives_core.errors import UsageError, described_error, one_line
from objectives_core.registry.entry import KINDS, Entry

logger = logging.getLogger(__name__)
_CORE = "objectives-core"


@dataclass
class Catalogue:
    entries: list[Entry] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)


@cache
def catalogue() -> Catalogue:
    """Everything installed. Each plugin loads alone, so a broken one takes no other with it."""
    found = Catalogue()
    for point in entry_points(group=hooks.ENTRY_POINT_GROUP):
        distribution, release = (point.dist.name, point.dist.version) if point.dist else ("", "")
        try:
            entries = _offers(point, distribution=distribution, version=release)
        except (Exception, SystemExit) as error:
            found.failures.append(
                f"The plugin '{point.name}' of {distribution} {release} did not load: "
                f"{_cause(error)}."
            )
            logger.warning(found.failures[-1])
            continue
        for entry in entries:
            if entry not in found.entries:
                found.entries.append(entry)
    found.entries.sort(key=lambda entry: entry.name)
    return found


def _offers(point: EntryPoint, **source: str) -> list[Entry]:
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
    """Pip only warns when a later install breaks what a plugin asked for."""
    for text in (point.dist and point.dist.requires) or []:
        wanted = Requirement(text)
        applies = wanted.marker is None or wanted.marker.evaluate({"extra": ""})
        ours = canonicalize_name(wanted.name) == _CORE and applies
        if ours and not wanted.specifier.contains(version(_CORE), prereleases=True):
            raise UsageError(
                f"it needs {_CORE}{wanted.specifier}, and this is {version(_CORE)}. "
                "Upgrade one of the two"
            )


def _cause(error: BaseException) -> str:
    if isinstance(error, SystemExit):
        return "it called sys.exit while it was imported"
    lacks = isinstance(error, ImportError | AttributeError) and "'objectives_core" in str(error)
    if lacks or isinstance(error, pluggy.PluginValidationError):
        return f"{one_line(error)}. It may be written for a newer {_CORE} than {version(_CORE)}"
    return one_line(error) if isinstance(error, UsageError) else described_error(error)
