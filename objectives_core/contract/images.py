"""An image's place in a token sequence."""

from dataclasses import dataclass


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
