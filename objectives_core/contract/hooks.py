"""The pluggy hooks through which plugins register what they offer."""

# mypy: disable-error-code="empty-body"

from collections.abc import Callable
from typing import Any

import pluggy

from objectives_core.contract.callback import Callback
from objectives_core.contract.objective import Objective
from objectives_core.contract.rewards import RewardFunction

ENTRY_POINT_GROUP = "objectives_core"

hookimpl = pluggy.HookimplMarker(ENTRY_POINT_GROUP)
_hookspec = pluggy.HookspecMarker(ENTRY_POINT_GROUP)


@_hookspec
def objectives() -> list[type[Objective]]:
    """Return the objective classes that this plugin provides."""


@_hookspec
def rewards() -> list[RewardFunction]:
    """Return reward functions. `--reward` selects one by its name."""


@_hookspec
def callbacks() -> list[type[Callback]]:
    """Return callback classes. A callback runs only when `--callback` names it."""


@_hookspec
def environments() -> list[Callable[..., Any]]:
    """Return environment classes or factories. `--environment NAME[:TEXT]` selects one."""


@_hookspec
def samplers() -> list[Callable[..., Any]]:
    """Return `Sampler` classes or factories. `--sampler NAME[:TEXT]` selects one."""


@_hookspec
def backends() -> list[Callable[..., Any]]:
    """Return alternative implementations of `train`. `--backend` selects one by its name."""


@_hookspec
def dialects() -> list[Callable[..., Any]]:
    """Return config importers: functions that translate another trainer's config file."""
