"""The pluggy hooks through which plugins register what they offer."""

import pluggy

from objectives_core.contract.objective import Objective

ENTRY_POINT_GROUP = "objectives_core"

hookimpl = pluggy.HookimplMarker(ENTRY_POINT_GROUP)
_hookspec = pluggy.HookspecMarker(ENTRY_POINT_GROUP)


@_hookspec
def objectives() -> list[type[Objective]]:
    """Return the objective classes that this plugin provides."""
    raise NotImplementedError
