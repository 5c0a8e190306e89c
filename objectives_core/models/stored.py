"""Frozen models' passes on disk, under a key made of everything that shapes their values."""

import hashlib
import sqlite3
import zlib
from contextlib import closing, suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch

from objectives_core.models import weights
from objectives_core.models.remembering import Values
from objectives_core.models.sources import base_of


def identity(module: Any, device: torch.device) -> str:
    """Of a model that was read from files, so that no code of the caller's is part of it."""
    chip = (
        torch.cuda.get_device_name(device)
        if device.type == "cuda"
        else (dict(torch.cpu.get_capabilities()), torch.get_num_threads())
    )
    parts = [
        type(base_of(module)).__qualname__,
        sorted(map(_steady, module.config.to_dict().items())),
        [
            sorted(map(_steady, c.to_dict().items()))
            for c in getattr(module, "peft_config", {}).values()
        ],
        weights.fingerprint(module, whole=True),
        hashlib.sha256(weights.row_sums(module).cpu().numpy().tobytes()).hexdigest(),
        chip,
        _own_code(),
    ]
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:40]


def _steady(option: tuple[str, Any]) -> str:
    name, value = option
    return repr((name, sorted(value) if isinstance(value, set) else value))


@cache
def _own_code() -> list[str]:
    code = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    return [hashlib.sha256(code).hexdigest(), *map(version, ("torch", "transformers", "peft"))]


class StoredPasses:
    """One model's. If the file is damaged, locked, full or read-only, the pass just runs."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def get(self, key: bytes, /) -> Values | None:
        for data, crc in self._execute("SELECT data, crc FROM passes WHERE key = ?", key):
            if isinstance(data, bytes) and zlib.crc32(key + data) == crc:
                return np.frombuffer(data, np.float32)
        return None

    def __setitem__(self, key: bytes, values: Values, /) -> None:
        data = values.tobytes()
        self._execute("REPLACE INTO passes VALUES (?, ?, ?)", key, data, zlib.crc32(key + data))

    def _execute(self, statement: str, *parameters: Any) -> list[Any]:
        with suppress(OSError, sqlite3.Error):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with closing(sqlite3.connect(self._path, timeout=0.2, isolation_level=None)) as file:
                file.execute("PRAGMA synchronous = OFF")
                file.execute("CREATE TABLE IF NOT EXISTS passes (key PRIMARY KEY, data, crc)")
                return file.execute(statement, parameters).fetchall()
        return []
