"""Play episodes on an OpenEnv server: `--environment openenv:URL`."""

from collections.abc import Callable

from objectives_core import Environment, hookimpl
from objectives_openenv.adapter import OpenEnv

__all__ = ["OpenEnv"]


def openenv(url: str) -> OpenEnv:
    """An OpenEnv server, as openenv:URL."""
    # The engine calls a function once before weights load, which checks that the server is up.
    return OpenEnv(url)


@hookimpl
def environments() -> list[Callable[..., Environment]]:
    return [openenv]
