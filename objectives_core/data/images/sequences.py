"""Put images in token sequences, and keep them whole and unscored as the sequences are cut."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np

from objectives_core.contract.tokens import TokenSequence
from objectives_core.data.images.files import ImageFile
from objectives_core.data.images.processor import ImageProcessor
from objectives_core.data.turns import Span


def expand(
    text: str, spans: Sequence[Span], images: Sequence[ImageFile], processor: ImageProcessor
) -> tuple[str, list[Span]]:
    """Replace each placeholder as the processor would, and move the spans along."""
    placeholder = processor.placeholder
    first, *rest = text.split(placeholder)
    if len(rest) > len(images):
        raise ValueError(f"its text has a {placeholder} with no image for it; remove that")
    if len(rest) < len(images):
        raise ValueError(
            f"the chat template shows only {len(rest)} of its {len(images)} images. Put them in "
            "the user's messages, or pass another --chat-template"
        )
    texts = [processor.expansion(image.size).text for image in images]
    growth = [0, *accumulate(len(expansion) - len(placeholder) for expansion in texts)]

    def moved(offset: int) -> int:
        return offset + growth[text.count(placeholder, 0, offset)]

    pieces = (expansion + after for expansion, after in zip(texts, rest, strict=True))
    return first + "".join(pieces), [Span(s.turn, moved(s.start), moved(s.end)) for s in spans]


def unscore_images(sequence: TokenSequence, processor: ImageProcessor | None) -> TokenSequence:
    """Take the image tokens and their wrappers out of the loss mask."""
    if processor is None or not sequence.images:
        return sequence
    is_text = np.ones(len(sequence.ids), bool)
    for image in sequence.images:
        before, after = processor.wrappers(image)
        is_text[max(image.start - before, 0) : image.end + after] = False
    return replace(sequence, scored=sequence.scored[is_text[sequence.scored]])


def whole_length(sequence: TokenSequence, length: int) -> int:
    """Shorten `length` to the last scored token, if the cut would lose all or part of an image."""
    if not sequence.images or sequence.images[-1].end <= length:
        return length
    return int(sequence.scored[sequence.scored < length].max(initial=-1)) + 1


def image_tokens(*sequences: TokenSequence) -> int:
    """Count the tokens within the images of the sequence that has the most."""
    return max(sum(image.end - image.start for image in s.images) for s in sequences)
