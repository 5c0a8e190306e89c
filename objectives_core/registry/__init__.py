"""Find what plugins offer, by name or by file, and build it."""

from objectives_core.registry.build import get, parse, resolve
from objectives_core.registry.discovery import (
    catalogue,
    find,
    find_installed,
    find_with_text,
    names,
    origin,
)

__all__ = [
    "catalogue",
    "find",
    "find_installed",
    "find_with_text",
    "get",
    "names",
    "origin",
    "parse",
    "resolve",
]
