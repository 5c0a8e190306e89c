"""The on-disk token cache. Its key covers everything that affects the tokens."""

import errno
import hashlib
import inspect
import json
import os
import shutil
import tempfile
import uuid
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import psutil
from filelock import FileLock

from objectives_core.cache import cache_root, code_digest, digest_of
from objectives_core.contract.schema import Schema, classes_with_from_row, data_fields
from objectives_core.data.cache_size import trim_cache
from objectives_core.errors import UsageError

T = TypeVar("T")
_CHECKSUM = "sha256"
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_STARTED = psutil.Process().create_time() - 2  # It can be off by a second.


class NotShareableError(Exception):
    """What is being written must stay in a folder that only this process writes to."""


def cache_key(source: str | None, schema: type[Schema], tokenizer: Any, options: Any) -> str | None:
    """Return the key, or None if the tokens could change without the key changing."""
    transforms = classes_with_from_row(schema)
    is_standard = type(tokenizer).__module__.startswith("transformers.")
    if source is None or not (is_standard and hasattr(tokenizer, "backend_tokenizer")):
        return None
    if not all(vars(cls).get("from_row_is_pure") for cls in transforms):
        return None
    try:
        code = [_code_identity(vars(cls)["from_row"].__func__) for cls in transforms]
        backend = tokenizer.backend_tokenizer.to_str()
    except Exception:  # The hook's source or a custom part of the tokenizer cannot be read.
        return None
    rules = [tokenizer.chat_template, tokenizer.special_tokens_map, tokenizer.split_special_tokens]
    schema_parts = [repr(data_fields(schema)), [cls.__qualname__ for cls in transforms], code]
    parts = [source, code_digest(), schema_parts, type(tokenizer).__name__, backend, rules, options]
    return hashlib.sha256(json.dumps(parts, default=str).encode()).hexdigest()[:40]


def _code_identity(function: Callable[..., Any]) -> str:
    """A file that changed after this process began may not hold the code that is running."""
    path = Path(inspect.getfile(function))
    digest, status = digest_of(path), path.stat()
    changed = max(status.st_mtime, status.st_ctime) > _STARTED
    return digest + _unique_name(function) if changed else digest


@cache
def _unique_name(_: Callable[..., Any]) -> str:
    return uuid.uuid4().hex


def cached(
    key: str | None,
    write: Callable[[Path, bool], None],
    load: Callable[[Path, bool], T],
    is_current: Callable[[Path], bool] = lambda _: True,
) -> T:
    """Load a folder that `write` has filled. Both are told whether it is private to this process.

    A private folder is deleted with what `load` returns. `is_current` checks what the key cannot.
    """
    root = cache_root() / "tokens"
    if key is not None:
        with suppress(OSError, NotShareableError):  # The cache may be read-only or full.
            root.mkdir(parents=True, exist_ok=True)
            # Other processes wait, and then reuse it. The lock also keeps it from being evicted.
            with FileLock(root / f"{key}.lock"):
                _reuse_or_write(root / key, write, is_current)
                trim_cache()
                return load(root / key, False)
    trim_cache()  # It also holds log-probs, whatever the data.
    folder = None
    try:
        folder = Path(tempfile.mkdtemp(prefix="objectives-"))
        write(folder, True)
        loaded = load(folder, True)
    except BaseException as error:
        if folder is not None:
            shutil.rmtree(folder, ignore_errors=True)
        if isinstance(error, OSError) and (folder is None or error.errno in _NO_ROOM):
            places = [
                *[str(root)] * bool(key),
                str(folder.parent) if folder else "a temporary folder",
            ]
            raise UsageError(
                f"The tokenised rows cannot be written to {' or '.join(places)}: {error.strerror}. "
                "Free some space, as with `objectives cache --clear`, set TMPDIR to a folder on a "
                "larger disk, or pass --stream."
            ) from error
        raise
    weakref.finalize(loaded, shutil.rmtree, folder, ignore_errors=True)
    return loaded


def _reuse_or_write(
    folder: Path, write: Callable[[Path, bool], None], is_current: Callable[[Path], bool]
) -> None:
    def checksum() -> str:
        return digest_of(*sorted(path for path in folder.iterdir() if path.name != _CHECKSUM))

    with suppress(OSError):
        if (folder / _CHECKSUM).read_bytes() == checksum().encode() and is_current(folder):
            os.utime(folder)  # For `trim_cache`.
            return
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    try:
        write(folder, False)
        (folder / _CHECKSUM).write_text(checksum())
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
