"""Decide where a row's images stand: at typed parts, at markers in the text, or else first."""

import re
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

from objectives_core.contract.images import PlacedImage
from objectives_core.data.images.files import ImageFile
from objectives_core.data.images.reader import ImageReader
from objectives_core.data.messages import (
    IMAGE_MARK,
    IMAGES,
    Conversation,
    Message,
    text_or_conversation,
)
from objectives_core.data.report import Warn

MARKER = "<image>"
IN_COLUMN = "in the column 'images' or 'image'"
NO_VISION = "the model reads only text. Use a vision-language model"
_LONE_MARKER = f"with {MARKER} in the text but no image, so that it is read as text"


def in_conversation(
    conversation: Conversation, row: Mapping[str, Any], reader: ImageReader | None, warn: Warn
) -> Conversation:
    """Return the messages with an `ImageFile` for each image, in a part or in the row's column."""
    conversation = list(map(_from_ollama, conversation)) if reader else conversation
    sources = [source for message in conversation for source in message.get(IMAGES, ())]
    if reader is None:
        if sources:
            raise ValueError(f"it has an image, but {NO_VISION}")
        return conversation
    listed = reader.listed_in(row, warn)
    if not sources and not listed:
        _check_no_marker("\n".join(m["content"] for m in conversation), row, reader, warn)
        return conversation
    if not sources:
        conversation = _marked(conversation, len(listed), reader)
        sources = [source for message in conversation for source in message.get(IMAGES, ())]
    found, result = iter(_fill(sources, listed, reader, warn)), []
    for message in conversation:
        if IMAGES in message:
            if message["role"] == "assistant":
                raise ValueError("an assistant's message has an image, which no model can write")
            if message["content"].count(IMAGE_MARK) != len(message[IMAGES]):
                raise ValueError("beside an image, it has the code point U+FDD0; remove that")
            message = message | {IMAGES: tuple(next(found) for _ in message[IMAGES])}
        result.append(message)
    return result


def in_text(
    prompt: str, reply: str | None, row: Mapping[str, Any], reader: ImageReader | None, warn: Warn
) -> tuple[str, str | None, list[ImageFile]]:
    """Return the prompt and the reply with the model's placeholders, and the images for those."""
    if reader is None:
        return prompt, reply, []
    listed = reader.listed_in(row, warn)
    if not listed:
        _check_no_marker(f"{prompt}\n{reply}", row, reader, warn)
        return prompt, reply, []
    markers, slot = _markers(reader), reader.processor.slot
    (prompt, count), (text, more) = (markers.subn(lambda _: slot, x or "") for x in (prompt, reply))
    if count + more:
        _check_count(count + more, len(listed))
    else:
        prompt = slot * len(listed) + prompt
    return prompt, reply and text, listed


def share_out(
    texts: Sequence[tuple[str, Any]], row: Mapping[str, Any], reader: ImageReader | None
) -> list[Mapping[str, Any]]:
    """Return the row as each of several separate texts sees it: with the images that it marks."""
    sources = reader.sources_in(row) if reader and len(texts) > 1 else None
    if reader is None or not sources:
        return [row] * len(texts)
    counts = [_count_places(text_or_conversation(text, name), reader) for name, text in texts]
    if not any(counts):
        names = " or ".join(f"'{name}'" for name, _ in texts)
        raise ValueError(f"its images could belong to {names}; write {MARKER} where each stands")
    if set(counts) <= {0, len(sources)}:
        shares = [sources[:count] for count in counts]
    else:
        _check_count(sum(counts), len(sources))
        shares = [sources[end - n : end] for n, end in zip(counts, accumulate(counts), strict=True)]
    return [{**row, reader.columns[0]: share} for share in shares]


def in_raw_prompt(
    prompt: Conversation, columns: Mapping[str, Any], placed: Sequence[PlacedImage]
) -> Conversation:
    """Give a prompt from `raw_rows` the files of its `placed` images, to be tokenised again."""
    if not placed:
        return prompt
    pairs = zip(placed, columns["images"], strict=True)
    found = (ImageFile(image.path, image.digest, opened.size) for image, opened in pairs)
    messages: Any = text_or_conversation(prompt, "prompt")
    return [
        m | {IMAGES: tuple(next(found) for _ in m[IMAGES])} if IMAGES in m else m for m in messages
    ]


def images_of(conversation: Conversation) -> list[ImageFile]:
    return [image for message in conversation for image in message.get(IMAGES, ())]


def _count_places(text: str | Conversation, reader: ImageReader) -> int:
    """Count the markers or parts that the row's column must fill."""
    messages: Conversation = [{"content": text}] if isinstance(text, str) else text
    if sources := [source for message in messages for source in message.get(IMAGES, ())]:
        return sum(source is None or type(source) is int for source in sources)
    return sum(len(_markers(reader).findall(message["content"])) for message in messages)


def _from_ollama(message: Message) -> Message:
    """Ollama lists a message's images beside its content."""
    if IMAGES in message or not isinstance(sources := message.get("images"), list) or not sources:
        return message
    rest = {key: value for key, value in message.items() if key != "images"}
    return rest | {"content": IMAGE_MARK * len(sources) + rest["content"], IMAGES: tuple(sources)}


def _markers(reader: ImageReader) -> re.Pattern[str]:
    """Text that is in the chat template already has the model's own markers."""
    forms = (reader.processor.slot, reader.processor.placeholder, MARKER)
    return re.compile("|".join(map(re.escape, forms)))


def _marked(conversation: Conversation, count: int, reader: ImageReader) -> Conversation:
    """Make an image part of each marker. With none, the images open the first user turn."""

    def with_parts(message: Message, content: str, parts: int) -> Message:
        return message | {"content": content, IMAGES: (None,) * parts} if parts else message

    markers = _markers(reader)
    marked = [with_parts(m, *markers.subn(IMAGE_MARK, m["content"])) for m in conversation]
    if not any(IMAGES in message for message in marked):
        first = next((n for n, m in enumerate(marked) if m["role"] == "user"), None)
        if first is None:
            raise ValueError("it has images, but no message of the user to put them in")
        turn = marked[first]
        marked[first] = with_parts(turn, IMAGE_MARK * count + turn["content"], count)
    return marked


def _fill(
    sources: list[Any], listed: list[ImageFile], reader: ImageReader, warn: Warn
) -> list[ImageFile]:
    """A part has its own image, or an index into the column, or None for the column's next."""
    from_column = [s for s in sources if s is None or type(s) is int]
    indices = [n if index is None else index for n, index in enumerate(from_column)]
    if indices and not reader.columns:
        raise ValueError("it has image parts, but --column images= leaves no image to fill them")
    if indices and set(indices) != set(range(len(listed))):
        _check_count(len(indices), len(listed))
        raise ValueError(f"its image parts must have each 'index' from 0 to {len(listed) - 1}")
    taken = (listed[index] for index in indices)
    found = [next(taken) if s is None or type(s) is int else reader.read(s, warn) for s in sources]
    if not set(listed) <= set(found):
        raise ValueError(
            "its messages hold their own images, and its column has others, which would not be "
            "seen. Remove the column, or pass --column images="
        )
    return found


def _check_count(places: int, images: int) -> None:
    if places != images:
        raise ValueError(
            f"it has {images} image{'s' * (images != 1)} {IN_COLUMN}, but "
            f"{places} image part{'s' * (places != 1)} or {MARKER} marker{'s' * (places != 1)} "
            "to fill. Give it one for each"
        )


def _check_no_marker(text: str, row: Mapping[str, Any], reader: ImageReader, warn: Warn) -> None:
    if MARKER in text:
        if reader.column_of(row):
            _check_count(text.count(MARKER), 0)
        warn(_LONE_MARKER)
