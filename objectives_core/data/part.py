"""One source's tokens in memory-mapped Arrow files: all of them, or a window of a stream."""

import json
import math
import os
from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from safetensors.torch import load

from objectives_core.contract.schema import Schema
from objectives_core.data import preprocess
from objectives_core.data.cache import cache_key, cached
from objectives_core.data.images.store import MANIFEST, ImageStore, is_unchanged
from objectives_core.data.mixture import Source
from objectives_core.data.report import Report

_WINDOW_ROWS = 10_000


class Part:
    """Consecutive rows of a source. Row indices count from the source's start, dropped rows too."""

    def __init__(self, folder: Path, private: bool, store: ImageStore) -> None:
        metadata, self._store = _metadata(folder), store  # Its files last as long as it does.
        self.private, self.report = private, Report.from_dict(metadata["report"])
        self.first_row: int = metadata["first_row"]
        self.longest: int = metadata["longest"]
        self.highest_id: int = metadata["highest_id"]
        self.has_conversations: bool = metadata["has_conversations"]
        self.image_tokens: int = metadata["image_tokens"]  # The most that a sequence has.
        self.columns: list[str] = metadata["columns"]
        self.float_fields: list[str] = metadata["float_fields"]  # The other arrays hold integers.
        self.entry_shapes: dict[str, list[int]] = metadata["entry_shapes"]
        self.fingerprint: str = metadata["fingerprint"]
        numbers = load((folder / preprocess.NUMBERS).read_bytes())
        self.indices = numbers["indices"].numpy()  # Of the rows that were kept.
        self.weights: torch.Tensor = numbers["weights"]  # Of all rows, from `first_row`.
        self.table = Dataset.from_file(str(folder / preprocess.TOKENS))

    def __len__(self) -> int:
        return len(self.indices)

    def position_of(self, index: int) -> int | None:
        position = int(self.indices.searchsorted(index))
        return position if position < len(self) and self.indices[position] == index else None


def stream_window(rows_needed: int, batch_size: int) -> int:
    """Return how many rows of a stream to read, and shuffle, at a time."""
    return min(rows_needed, math.ceil(_WINDOW_ROWS / batch_size) * batch_size)


def read_parts(
    source: Source,
    schema: type[Schema],
    tokenizer: Any,
    options: preprocess.Options,
    window: int | None,
) -> Iterator[Part]:
    """Yield the whole source as one part, or else `window` rows at a time, each when asked for."""
    rows = source.rows
    start = partial(preprocess.Preprocessor, rows, source.renames, schema, tokenizer, options)
    if window is None:
        identity = None if rows.streamed else rows.identity()
        plain = asdict(replace(options, processor=None))
        settings = [plain, list(source.renames.items()), rows.max_chars]
        if options.processor:  # Paths to images may be relative.
            settings += [options.processor.options, os.getcwd()]
        key, store = cache_key(identity, schema, tokenizer, settings), ImageStore(rows.name)
        yield cached(
            key,
            lambda folder, private: start().write(folder, private, store),
            partial(Part, store=store),
            partial(_has_same_images, store=store, options=options),
        )
        return
    preprocessor = start()
    for number in count():
        store = ImageStore(f"{rows.name}, window {number}")
        write = partial(preprocessor.write, store=store, max_rows=window)
        yield (part := cached(None, write, partial(Part, store=store)))
        if len(part) < window:
            return


def _metadata(folder: Path) -> Any:
    return json.loads((folder / preprocess.METADATA).read_text(encoding="utf-8"))


def _has_same_images(folder: Path, store: ImageStore, options: preprocess.Options) -> bool:
    """Which files the rows name, and whether they need the processor, is known only once read."""
    if options.processor is None or not (folder / MANIFEST).stat().st_size:
        return True
    store.hold()
    return (
        is_unchanged(folder / MANIFEST)
        and _metadata(folder)["processor"] == options.processor.identity
    )
