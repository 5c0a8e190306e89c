"""An image's place in a token sequence."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from objectives_core.errors import UsageError


@dataclass(frozen=True)
class PlacedImage:
    """Its pixels stay on disk until a model needs them."""

    path: str
    """A file that holds the encoded image."""
    digest: str
    """The SHA-256 of that file, in hex. Sequences share work only if these are equal."""
    start: int
    end: int
    """`ids[start:end]` runs from the image's first image token through its last."""


class ImageToken(int):
    """An image's first id in a list from `Tokens.tolist`.

    It brings the image along when a plugin slices and joins such lists into new `Tokens`.
    """

    image: PlacedImage

    @classmethod
    def of(cls, token: int, image: PlacedImage) -> "ImageToken":
        (marked := cls(token)).image = image
        return marked


def images_in(ids: Sequence[int], offset: int = 0) -> tuple[PlacedImage, ...]:
    """Find the images that a list of ids brings, at their places after `offset` other tokens."""
    images = []
    for start, token in enumerate(ids) if isinstance(ids, list | tuple) else ():
        if isinstance(token, ImageToken):
            end = start + token.image.end - token.image.start
            if end > len(ids) or ids[end - 1] != token:
                raise UsageError(
                    "A sequence was cut through an image. Keep all its tokens, or none."
                )
            images.append(replace(token.image, start=offset + start, end=offset + end))
    return tuple(images)
