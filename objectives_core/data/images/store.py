"""Keep the images that have no file of their own, and tell when a cached row's file has changed."""

import hashlib
import json
import os
import uuid
from contextlib import suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock

from objectives_core.cache import cache_root

MANIFEST = "images.jsonl"


class ImageStore:
    """A folder in the cache, of files named by their digest. It is not evicted while this lives.

    Its path depends only on `name`, so a resumed run finds the images of its saved batch there.
    """

    def __init__(self, name: str) -> None:
        key = hashlib.sha256(name.encode(errors="replace")).hexdigest()[:40]
        self._folder = (cache_root() / "images" / key).absolute()
        self._lock: BaseFileLock | None = None
        self.spare_folder: Path | None = None  # For when the cache is full or read-only.

    def hold(self, *, create: bool = False) -> None:
        if self._lock is None and (create or self._folder.is_dir()):
            self._folder.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(f"{self._folder}.lock"):  # Eviction takes this, then tries each user's.
                self._folder.mkdir(exist_ok=True)
                lock = FileLock(self._folder / f"{uuid.uuid4().hex}.lock", thread_local=False)
                lock.acquire()
                self._lock = lock
                os.utime(self._folder)

    def put(self, data: bytes, name: str) -> str:
        try:
            self.hold(create=True)
            return _write(self._folder / name, data)
        except OSError:
            if self.spare_folder is None:
                raise
            return _write(self.spare_folder / name, data)


def _write(path: Path, data: bytes) -> str:
    if not (path.is_file() and path.read_bytes() == data):
        draft = path.with_name(uuid.uuid4().hex)  # Other ranks may be reading or writing it too.
        try:
            draft.write_bytes(data)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    return str(path)


def manifest_line(path: str | None) -> str:
    """Describe a file as it is now, even if it is missing. None is for a download that failed."""
    stamp = None
    with suppress(OSError, ValueError):
        status = os.stat(path or "")
        stamp = status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino
    return json.dumps([path, stamp]) + "\n"


def is_unchanged(manifest: Path) -> bool:
    with manifest.open(encoding="utf-8") as lines:
        return all((path := json.loads(x)[0]) and manifest_line(path) == x for x in lines)
