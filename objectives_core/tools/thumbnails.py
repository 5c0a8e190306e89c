"""Small copies of a logged row's images, to embed in the report."""

import base64
import io
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from objectives_core.data.images.files import open_image
from objectives_core.errors import TrainingError, one_line

_SIDE, _PER_ROW, _PER_PAGE = 128, 4, 64  # A thumbnail of noise takes 12 KB.


@dataclass(frozen=True)
class Thumbnail:
    text: str
    url: str | None = None
    """Without it, the text is shown, and says why."""


def is_logged_images(cell: Any) -> bool:
    """A reward function may log a column of its own as `images`."""
    return isinstance(cell, list) and all(
        isinstance(image, dict) and image.keys() == {"path", "sha256"} for image in cell
    )


class Thumbnails:
    """Makes those of one page."""

    def __init__(self) -> None:
        self._count = 0

    def __call__(self, images: list[dict[str, str]]) -> Iterator[Thumbnail]:
        shown = images[: min(_PER_ROW, _PER_PAGE - self._count)]
        self._count += len(shown)
        yield from (_thumbnail(image["path"], image["sha256"]) for image in shown)
        if len(images) > len(shown):
            yield Thumbnail(f"{len(images) - len(shown)} not shown")


def _thumbnail(path: str, digest: str) -> Thumbnail:
    try:
        image = open_image(path, digest)
    except (TrainingError, ImportError, ValueError) as error:
        return Thumbnail(one_line(error))
    image.thumbnail((_SIDE, _SIDE))
    image.info.clear()  # A comment would be saved with it, however long.
    image.save(buffer := io.BytesIO(), "JPEG")
    return Thumbnail(path, f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}")
