"""Turn what a row gives for an image (a path, a URL, bytes or a PIL image) into a checked file."""

import ast
import base64
import io
import json
import os
import re
import string
import time
import urllib.parse
import urllib.request
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from errno import ENOENT
from http.client import HTTPException
from pathlib import Path
from typing import Any

from objectives_core.data.columns import IMAGE_COLUMNS, REJECTED_IMAGES
from objectives_core.data.images import files
from objectives_core.data.images.files import ImageFile
from objectives_core.data.images.processor import ImageProcessor
from objectives_core.data.images.store import ImageStore
from objectives_core.data.report import Warn
from objectives_core.errors import one_line, printable

_SOURCE_KEYS = ("bytes", "image", "image_url", "url", "path")
_SCHEME = re.compile(r"([a-z][a-z0-9+.-]+)://", re.IGNORECASE)
_BASE64 = re.compile(r"(iVBORw0KGgo|/9j/|UklGR|R0lGOD)[A-Za-z0-9+/\s]{32,}=*\s*")  # By magic bytes.
_FETCH_SECONDS = 60
_OTHER_FOLDER = ". If relative paths start at another folder, name it with --image-folder"
_ANIMATED = "with an image of several frames or pages, of which only the first is used"


class UnreadableImageError(ValueError):
    """`summary` leaves out the path, so that a report counts all such rows together."""

    def __init__(self, message: str, summary: str) -> None:
        super().__init__(message)
        self.summary = summary


class ImageReader:
    def __init__(
        self,
        processor: ImageProcessor,
        *,
        fetch: bool = False,
        columns: Sequence[str] = IMAGE_COLUMNS,
        folder: str | None = None,
    ) -> None:
        self._root = folder and Path(folder).expanduser()
        self.processor, self.columns, self._fetch = processor, columns, fetch
        self.store = ImageStore("prompts")  # A dataset gives each of its parts another.
        self.on_file: Callable[[str | None], Any] = lambda _: None  # Gets each path that is used.
        self.saw_image = False
        self.start_row(Path())

    def start_row(self, folder: Path) -> None:
        """Relative paths are taken from `folder`, unless the user has named another."""
        self._folder = (self._root or folder).absolute()
        # Each reply of a row shows its images again. The source is kept, so its id is not reused.
        self._seen: dict[Any, tuple[Any, ImageFile]] = {}

    @property
    def row_has_image(self) -> bool:
        return bool(self._seen)

    def column_of(self, row: Mapping[str, Any]) -> str | None:
        return next((name for name in self.columns if row.get(name) is not None), None)

    def sources_in(self, row: Mapping[str, Any]) -> list[Any] | None:
        """Return the entries of the row's `images` or `image` column, or None if it has neither."""
        if (column := self.column_of(row)) is None:
            return None
        return _entries(row[column])

    def listed_in(self, row: Mapping[str, Any], warn: Warn) -> list[ImageFile]:
        sources, images = self.sources_in(row) or [], []
        for number, source in enumerate(sources, 1):
            try:
                images.append(self.read(source, warn))
            except UnreadableImageError as error:
                entry = f"entry {number} of " * (len(sources) > 1)
                message = f"in {entry}'{self.column_of(row)}', {error}"
                raise UnreadableImageError(message, error.summary) from None
        return images

    def row_for(self, field: str, row: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return the row as one of its replies sees it. A rejected one may have other images."""
        own = row.get(REJECTED_IMAGES) if field == "rejected" and self.columns else None
        if own is None or not _entries(own):
            return row
        return {**row, self.columns[0]: own}

    def read(self, source: Any, warn: Warn) -> ImageFile:
        """Raise ValueError unless the whole image decodes."""
        if isinstance(source, ImageFile):
            return source
        key = source if isinstance(source, str) else id(source)
        if key not in self._seen:
            files.require_pillow()
            self.saw_image = True
            self._seen[key] = source, self._read(_unwrap(source), warn)
        return self._seen[key][1]

    def _read(self, source: Any, warn: Warn) -> ImageFile:
        from PIL import Image

        path, label = None, "an image"
        if isinstance(source, str) and _BASE64.fullmatch(source):
            source = f"data:;base64,{source}"
        if isinstance(source, str) and not source.startswith("data:"):
            path = self._local_path(source)
            # A URL's query may hold a signature.
            label = f"the image {printable(path or source.partition('?')[0]):.300}"
        try:
            if isinstance(source, Image.Image):
                image, data = source, None
            else:
                data = self._file_bytes(path) if path else self._bytes(source)
                image = files.decode(data)
            rgb = files.as_rgb(image)
        except ValueError as error:
            raise UnreadableImageError(f"{label} {error}", f"an image {error}") from None
        # Phones store a preview or a depth map as a photo's second frame.
        if image.format != "MPO" and _has_frames(image):
            warn(_ANIMATED)
        suffix = "png" if data is None else str(image.format).lower()
        digest = files.digest_of_bytes(data := data or files.as_png(rgb))
        if path is None:
            self.on_file(path := self.store.put(data, f"{digest}.{suffix}"))
        return ImageFile(path, digest, rgb.size)

    def _local_path(self, source: str) -> str | None:
        if source.startswith("file://"):
            source = urllib.request.url2pathname(source.removeprefix("file://"))
        return None if _SCHEME.match(source) else str(self._folder / os.path.expanduser(source))

    def _file_bytes(self, path: str) -> bytes:
        self.on_file(path)
        try:
            return files.read_file(path)
        except OSError as error:
            hint = _OTHER_FOLDER * (error.errno == ENOENT)
            raise ValueError(f"cannot be read: {error.strerror}{hint}") from None

    def _bytes(self, source: Any) -> bytes:
        if isinstance(source, bytes | bytearray):
            return bytes(source)
        if not isinstance(source, str):
            given = " ".join(f"{source!r:.60}".split())
            raise ValueError(f"must be a path, a URL, bytes or a PIL image, not {given}")
        if source.startswith("data:"):
            with suppress(ValueError):
                return base64.b64decode(source.partition(";base64,")[2])
            raise ValueError("is a data URL that is not valid base64")
        if not source.lower().startswith(("http://", "https://")):
            raise ValueError("is not at an http or https URL; download it, and give its path")
        if not self._fetch:
            raise ValueError("is at a URL. To download the images at URLs, pass --fetch-images")
        try:
            return _download(source)
        except (OSError, HTTPException, ValueError) as error:
            self.on_file(None)
            raise ValueError(f"did not download: {one_line(error)}") from None


def looks_like_images(cell: Any) -> bool:
    """Guess from a cell of some other column, without opening anything."""
    source = _unwrap(cell[0] if isinstance(cell, list) and cell else cell)
    if isinstance(source, str):
        has_suffix = files.SUFFIX.fullmatch(os.path.splitext(source.partition("?")[0])[1])
        return bool(has_suffix) or source.startswith("data:image/")
    return isinstance(source, bytes) or hasattr(source, "getpixel")


def _entries(cell: Any) -> list[Any]:
    if isinstance(cell, str) and cell.startswith("["):  # A table holds a list as text.
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError):
                return list(parse(cell))
    if isinstance(cell, list | tuple):
        return list(cell)
    return [] if isinstance(cell, str) and not cell.strip() else [cell]


def _unwrap(source: Any) -> Any:
    """Reach into the objects in which `datasets`, OpenAI, Anthropic and verl hold an image."""
    while isinstance(source, Mapping):
        if isinstance(encoded := source.get("base64") or source.get("data"), str):
            return encoded if encoded.startswith("data:") else f"data:;base64,{encoded}"
        if (key := next((k for k in _SOURCE_KEYS if source.get(k) is not None), None)) is None:
            break
        source = source[key]
    return os.fspath(source) if isinstance(source, os.PathLike) else source


def _has_frames(image: Any) -> bool:
    with suppress(Exception):  # It reads on in the file, which may be damaged there, or closed.
        return bool(getattr(image, "is_animated", False))
    return False


def _download(url: str) -> bytes:
    body, deadline = io.BytesIO(), time.monotonic() + _FETCH_SECONDS
    url = urllib.parse.quote(url, safe=string.punctuation)  # Spaces and non-ASCII, as browsers do.
    request = urllib.request.Request(url, headers={"User-Agent": "objectives-core"})
    with urllib.request.urlopen(request, timeout=_FETCH_SECONDS) as response:
        while chunk := response.read1(1 << 20):
            body.write(chunk)
            files.check_bytes(body.tell())
            if time.monotonic() > deadline:
                raise TimeoutError(f"it takes over {_FETCH_SECONDS} seconds")
    return body.getvalue()
