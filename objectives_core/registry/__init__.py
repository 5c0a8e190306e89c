"""Find what plugins offer, by name or by file, and build it."""

from objectives_core.registry.building import get, parse, resolve
from objectives_core.registry.installed import catalogue
from objectives_core.registry.lookup import Entry, find, find_installed, names, origin

__all__ = [
    "Entry",
    "catalogue",
    "find",
    "find_installed",
    "get",
    "names",
    "origin",
    "parse",
    "resolve",
]
