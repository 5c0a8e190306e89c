"""Measure, limit and clear the on-disk cache of tokens, images and reference log-probs."""

import os
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from objectives_core.cache import cache_root
from objectives_core.errors import UsageError

_LIMIT_VARIABLE, _DEFAULT_GB = "OBJECTIVES_CACHE_GB", "20"
_KINDS = {
    "Tokenised datasets": "tokens/*/",
    "Images": "images/*/",
    "Log-probs of frozen models": "passes/*.sqlite",
}


@dataclass(frozen=True, order=True)
class _Entry:
    used_at: float
    size: int
    path: Path
    kind: str


def describe_cache() -> str:
    entries = _entries()
    used, limit = _format_size(sum(entry.size for entry in entries)), _format_size(_limit())
    lines = [f"{cache_root()} holds {used}. Its limit is {limit}, which {_LIMIT_VARIABLE} sets."]
    for kind in _KINDS:
        sizes = [entry.size for entry in entries if entry.kind == kind]
        lines.append(f"{kind}: {len(sizes)}, in {_format_size(sum(sizes))}")
    return "\n".join(lines)


def clear_cache() -> str:
    """Delete every entry, and say what that freed."""
    entries = _entries()
    deleted = [entry for entry in entries if _delete(entry)]
    line = f"Freed {_format_size(sum(entry.size for entry in deleted))}."
    left = len(entries) - len(deleted)
    return f"{line} Entries that are in use or read-only: {left}." if left else line


def trim_cache() -> None:
    """Delete the least recently used entries, until the rest fit the limit."""
    entries = sorted(_entries())
    excess = sum(entry.size for entry in entries) - _limit()
    for entry in entries:
        if excess > 0 and _delete(entry):
            excess -= entry.size


def _limit() -> float:
    text = os.environ.get(_LIMIT_VARIABLE) or _DEFAULT_GB
    with suppress(ValueError):
        if float(text) >= 0:
            return float(text) * 1e9
    raise UsageError(f"{_LIMIT_VARIABLE} must be a number of gigabytes, not {text!r}.")


def _entries() -> list[_Entry]:
    entries = []
    for kind, pattern in _KINDS.items():
        for path in cache_root().glob(pattern):
            with suppress(OSError):  # Another process has just deleted it.
                size = sum(f.stat().st_size for f in (path.iterdir() if path.is_dir() else [path]))
                entries.append(_Entry(path.stat().st_mtime, size, path, kind))
    return entries


def _delete(entry: _Entry) -> bool:
    """Skip an entry that is being written. A run that has mapped one keeps its view of it."""
    try:
        if entry.path.is_dir():
            with FileLock(f"{entry.path}.lock", timeout=0):
                for user in entry.path.glob("*.lock"):  # Images are read by path, all run long.
                    with FileLock(user, timeout=0):
                        pass
                shutil.rmtree(entry.path)
        else:
            entry.path.unlink()
    except OSError:  # This includes the lock's timeout.
        return False
    return True


def _format_size(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"
