"""Registers `--backend verl`. Every `objectives` command imports this, so it must stay light."""

from collections.abc import Callable
from typing import Any

from objectives_core import hookimpl


def verl(objective: Any, **options: Any) -> Any:
    """verl's trainer, for policy-gradient objectives."""
    from objectives_verl.launch import launch

    return launch(objective, **options)


@hookimpl
def backends() -> list[Callable[..., Any]]:
    return [verl]
