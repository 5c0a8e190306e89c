"""Decode an image file into RGB pixels, as a viewer would show it."""

import hashlib
import io
import os
import re
import stat
import warnings
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import numpy as np

from objectives_core.errors import TrainingError, UsageError, one_line

MAX_PIXELS, MAX_BYTES = 80_000_000, 500_000_000
MAX_ASPECT = 200  # Processors scale the shorter side up, so a thin strip would fill the memory.
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
SUFFIX = re.compile(r"\.(png|jpe?g|webp|gif|bmp|tiff?|avif|ppm)", re.IGNORECASE)


class ImageSetupError(UsageError):
    """No image can be read, whatever the row, so --skip-bad-rows does not apply."""


@dataclass(frozen=True)
class ImageFile:
    """An image that has been checked. Two are equal if their content is."""

    path: str
    digest: str
    size: tuple[int, int]  # Width and height, after any EXIF rotation.

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ImageFile) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)


def require_pillow() -> None:
    if find_spec("PIL") is None:
        raise ImageSetupError("Images need Pillow: pip install 'objectives-core[images]'.")


def digest_of_bytes(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def read_file(path: str) -> bytes:
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):
        raise ValueError("is not a file")
    check_bytes(status.st_size)
    with open(path, "rb") as file:
        return file.read()


def check_bytes(count: int) -> None:
    if count > MAX_BYTES:
        raise ValueError(f"is over the limit of {MAX_BYTES // 10**6} MB; scale it down")


def open_image(path: str, digest: str) -> Any:
    """Return the RGB PIL image in a file that was checked when the data was read."""
    try:
        data = read_file(path)
    except (OSError, ValueError) as error:
        raise TrainingError(f"The image {path} can no longer be read: {one_line(error)}.") from None
    if digest_of_bytes(data) != digest:
        raise TrainingError(f"The image {path} has changed since the data was read.")
    return as_rgb(decode(data))


def decode(data: bytes) -> Any:
    """Read only the header, so that `as_rgb` can refuse a large image before decoding it."""
    from PIL import Image

    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            return Image.open(io.BytesIO(data), formats=FORMATS)
    except Image.DecompressionBombError:
        raise ValueError(_too_many_pixels("")) from None
    except Exception:
        raise ValueError(f"is not an image in one of the formats {', '.join(FORMATS)}") from None


def as_rgb(image: Any) -> Any:
    """Apply the EXIF orientation, scale 16 bits to 8, and put what is transparent on white."""
    from PIL import Image, ImageOps

    width, height = image.size
    if width * height > MAX_PIXELS:
        raise ValueError(_too_many_pixels(f" ({width}x{height})"))
    if not 0 < max(width, height) <= MAX_ASPECT * min(width, height):
        raise ValueError(
            f"is {width}x{height} pixels, but a side may be at most {MAX_ASPECT} times the other"
        )
    try:
        image = ImageOps.exif_transpose(image)
    except Exception as error:  # Pillow's decoders raise many kinds.
        raise ValueError(f"is damaged ({one_line(error)})") from None
    if image.mode.startswith(("I", "F")):  # `convert` would clip these at 255.
        values = np.asarray(image)
        if image.mode == "F" or values.min() < 0 or values.max() > 65535:
            raise ValueError("has 32-bit values, of which none is white; save it in 8 or 16 bits")
        image = Image.fromarray(((values.astype(np.uint32) + 128) // 257).astype(np.uint8))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")


def as_png(image: Any) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "PNG", compress_level=1, icc_profile=None)
    return buffer.getvalue()


def _too_many_pixels(size: str) -> str:
    return f"is over the limit of {MAX_PIXELS // 10**6} million pixels{size}; scale it down"
