"""Store a row's images beside its tokens. The data's fingerprint has their digests, not paths."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import astuple
from typing import Any

from objectives_core.contract.images import PlacedImage
from objectives_core.contract.tokens import TokenSequence
from objectives_core.data.images.files import ImageFile
from objectives_core.data.messages import CONTENT_KEYS, IMAGE_PARTS, IMAGES, content_parts

PLACED, OF_PROMPT = "placed images", "images of the prompt"  # No field can have these names.


def encode(fields: Mapping[str, Sequence[TokenSequence]]) -> tuple[str | None, str]:
    """Return the `PLACED` cell, and the same without paths. Both are empty if there is no image."""
    if not any(sequence.images for field in fields.values() for sequence in field):
        return None, ""
    placed = {name: [list(map(astuple, s.images)) for s in field] for name, field in fields.items()}
    content = [[image[1:] for image in images] for field in placed.values() for images in field]
    return json.dumps(placed), json.dumps(content)


def placed_images(record: Mapping[str, Any]) -> dict[str, list[tuple[PlacedImage, ...]]]:
    """Return the images of each sequence, by field."""
    return {
        name: [tuple(PlacedImage(*image) for image in images) for images in field]
        for name, field in json.loads(record.get(PLACED) or "{}").items()
    }


def encode_files(images: Sequence[ImageFile]) -> str:
    return json.dumps([(image.path, image.digest) for image in images])


def prompt_images(record: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Return the path and digest of each."""
    return [(path, digest) for path, digest in json.loads(record.get(OF_PROMPT) or "[]")]


def without_sources(value: Any, in_content: bool = False) -> Any:
    """Reduce each image in a cell's messages to `{"type": "image"}`. Leave other cells alone."""
    if isinstance(value, Mapping):
        if IMAGES in value:
            return {k: v for k, v in value.items() if k != IMAGES} | {
                "content": content_parts(dict(value))
            }
        if in_content and value.get("type") in IMAGE_PARTS:
            return {"type": "image"}
        items = {key: without_sources(item, key in CONTENT_KEYS) for key, item in value.items()}
        return value if all(items[key] is item for key, item in value.items()) else items
    if isinstance(value, list):
        entries = [without_sources(item, in_content) for item in value]
        return value if all(a is b for a, b in zip(entries, value, strict=True)) else entries
    return value
