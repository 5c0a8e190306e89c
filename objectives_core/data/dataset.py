"""One objective's tokenised rows, from one source or several, and the batches made from them."""

import hashlib
import math
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import groupby, islice
from typing import Any

import numpy as np
import torch

from objectives_core.contract.schema import ARRAY_KINDS, TOKEN_KINDS, Kind, Schema, data_fields
from objectives_core.contract.tokens import Ints, TokenSequence, tokens_from_rows
from objectives_core.data import numbers, preprocess, raw_rows
from objectives_core.data.encoder import ChatSettings, Encoder
from objectives_core.data.images import files, stored
from objectives_core.data.messages import as_plain_text
from objectives_core.data.mixture import Source
from objectives_core.data.part import Part, read_parts
from objectives_core.data.replies import encode_row
from objectives_core.data.report import Report
from objectives_core.errors import UsageError, name_rows

_STREAM_INDICES = 10**10  # How many row indices a stream is given, as its length is unknown.


class TokenDataset:
    """Tokenises every row when it is built, so that a bad row fails before any weights load.

    A row's *index* (`batch.index`) counts through the sources in turn, dropped rows included. Its
    *position* counts only the rows that were kept. Of a stream, only the first `window` rows have
    positions, and `later_windows` reads the rest.
    """

    def __init__(
        self,
        sources: Sequence[Source],
        schema: type[Schema],
        tokenizer: Any,
        options: preprocess.Options,
        *,
        window: int | None = None,
        rows_needed: int | None = None,
        check: Callable[[Part], None] = lambda _: None,
    ) -> None:
        """`check` sees each part before its rows are used."""
        self.sources, self.keeps_rows, self.rows_needed = sources, options.keep_rows, rows_needed
        self._schema, self._tokenizer = schema, tokenizer
        self._chat, self._check = options.chat, check
        self.max_rows = window if any(source.rows.streamed for source in sources) else None
        self._read = partial(read_parts, tokenizer=tokenizer, options=options)
        self.parts: list[Part] = []  # The first of each source.
        self._unread: dict[int, Iterator[Part] | None] = {}  # Of the streams that go on.
        self.offsets = [0]  # Each source's first index.
        for number, source in enumerate(sources):
            parts = self._read(
                source, self.schema_of(source), window=window if source.rows.streamed else None
            )
            self.parts.append(part := next(parts))
            check(part)
            end = self.offsets[-1] + part.report.rows_read
            if source.rows.streamed and len(part) == window:
                self._unread[number], end = parts, (end // _STREAM_INDICES + 1) * _STREAM_INDICES
            self.offsets.append(end)
        # A batch is no larger than a window, so it spans two at most.
        self._windows = [deque[Part](maxlen=2) for _ in sources]

        placed = zip(self.parts, self.offsets, strict=False)
        self.indices: Ints = np.concatenate([part.indices + offset for part, offset in placed])
        self.report = Report.total([part.report for part in self.parts])
        self.longest = max(part.longest for part in self.parts)
        self.has_conversations = any(part.has_conversations for part in self.parts)
        self.has_images = any(part.image_tokens for part in self.parts)
        self.columns = list(dict.fromkeys(name for part in self.parts for name in part.columns))
        self.fingerprint = self.parts[0].fingerprint
        if len(sources) > 1:
            mixture = [part.fingerprint for part in self.parts], [s.share for s in sources]
            terms = [source.terms for source in sources if source.terms] or ""
            self.fingerprint = hashlib.sha256(f"{mixture}{terms}".encode()).hexdigest()
        for field in (name for part in self.parts for name in part.entry_shapes):
            shapes = {tuple(p.entry_shapes[field]) for p in self.parts if field in p.entry_shapes}
            if len(shapes) > 1 and not sources[0].terms:
                raise UsageError(f"The entries of '{field}' have another shape in each source.")

    def __len__(self) -> int:
        return len(self.indices)

    def schema_of(self, source: Source) -> type[Schema]:
        return self._schema

    def source_of(self, index: int) -> Source:
        return self.sources[self._source_number(index)]

    @property
    def streams(self) -> list[int]:
        """The numbers of the sources that may have more rows than their first window."""
        return list(self._unread)

    @property
    def weights(self) -> "RowWeights | None":
        weighted = any(part.report.weighted for part in self._open_parts)
        return RowWeights(self._locate) if weighted else None

    @property
    def _open_parts(self) -> list[Part]:
        return [*self.parts, *(part for windows in self._windows for part in windows)]

    def hold_open(self, rows: int) -> None:
        """Keep enough of a stream's windows that this many rows in a row can all be read."""
        count = 1 + math.ceil(rows / (self.max_rows or rows))
        self._windows = [deque(windows, maxlen=count) for windows in self._windows]

    def later_windows(self, number: int) -> Iterator[Ints]:
        """Read on in a source, and yield each window's row indices. Older windows are deleted."""
        if number not in self._unread:
            return
        source = self.sources[number]
        again = islice(self._read(source, self.schema_of(source), window=self.max_rows), 1, None)
        parts, self._unread[number] = self._unread[number] or again, None
        for part in parts:
            self._check(part)
            if len(part):
                self._windows[number].append(part)
                self.columns += [name for name in part.columns if name not in self.columns]
                yield part.indices + self.offsets[number]

    def batch(self, positions: Sequence[int], device: torch.device) -> Schema:
        return self.collate(self.indices[list(positions)].tolist(), device)

    def collate(self, indices: Sequence[int], device: torch.device) -> Schema:
        records = [record for _, record in self._records(indices)]
        values: dict[str, Any] = {"index": torch.tensor(indices).to(device, non_blocking=True)}
        schema = self.schema_of(self.source_of(indices[0]))
        fields = {field.name: field for field in data_fields(schema)}
        for field in fields.values():
            cells = [record[field.name] for record in records]
            if field.kind in ARRAY_KINDS:
                is_float = any(field.name in part.float_fields for part in self._open_parts)
                is_int = field.kind is Kind.PER_TOKEN and not is_float
                by_reply = (
                    field.kind is Kind.PER_TOKEN
                    and fields[field.along or ""].kind is Kind.COMPLETION_LIST
                )
                dtype = torch.int64 if is_int else torch.float32
                values[field.name] = numbers.pad(field, cells, by_reply, dtype, device)
            elif field.kind in (*TOKEN_KINDS, Kind.OTHER_PROMPT):
                rows = tuple(_sequences(record, field.name) for record in records)
                if field.kind is Kind.PROMPT:
                    pairs = zip(rows, indices, strict=True)
                    rows = tuple((replace(row[0], row=index),) for row, index in pairs)
                grouped = field.kind is Kind.COMPLETION_LIST
                values[field.name] = tokens_from_rows(rows, grouped=grouped, device=device)
            elif field.kind is Kind.TEXT:
                values[field.name] = cells
            else:
                dtype = torch.bool if field.kind is Kind.FLAG else torch.float32
                values[field.name] = torch.tensor(cells, dtype=dtype).to(device, non_blocking=True)
        return schema(**values)

    def positions_of(self, indices: Sequence[int]) -> list[int]:
        positions: list[int] = self.indices.searchsorted(indices).tolist()
        return positions

    def raw_rows(self, indices: Sequence[int]) -> list[tuple[Any, dict[str, Any]]]:
        """Return each row's raw prompt (text, messages or None) and columns, by row index.

        The prompt's images are in the column `images`, as PIL images.
        """
        rows, opened = [], cache(files.open_image)  # A group repeats its row.
        for part, record in self._records(indices):
            prompt, columns = raw_rows.decode(record, trusted=part.private)
            if self.has_images or part.image_tokens:
                images = [opened(*image) for image in stored.prompt_images(record)]
                columns["images"] = columns.get("images") or images
                if "image" in self.columns and "image" not in columns:
                    columns["image"] = images[0] if len(images) == 1 else images or None
            rows.append((prompt, columns))
        return rows

    def prompt_images(self, indices: Sequence[int]) -> list[list[files.ImageFile]]:
        """Return the files of the images that `raw_rows` gives."""
        size = cache(lambda *image: files.open_image(*image).size)
        return [
            [files.ImageFile(*x, size(*x)) for x in stored.prompt_images(record)]
            for _, record in self._records(indices)
        ]

    def retokenize_prompts(self, tokenizer: Any, indices: Sequence[int]) -> list[list[int]]:
        """Tokenise each row's prompt with another tokenizer and its chat template."""
        chat = ChatSettings(template_options=self._chat.template_options)
        encoder, prompts = Encoder(tokenizer, chat=chat), []
        for index, (prompt, columns) in zip(indices, self.raw_rows(indices), strict=True):
            if prompt is None:
                prompt = self._tokenizer.decode(self._prompt_ids(index), skip_special_tokens=True)
            if not (isinstance(prompt, str) or tokenizer.chat_template):
                prompt = as_plain_text(prompt)
            try:
                ids = encode_row(encoder, prompt, [], columns, lambda _: None)[0].ids.tolist()
                prompts.append(ids or [encoder.start_token()])
            except ValueError as error:
                raise UsageError(f"{self.report.source}, {name_rows([index])}: {error}.") from error
        return prompts

    def row_images(self, index: int) -> list[tuple[str, str]]:
        """Return the path and digest of each distinct image in a row's tokens."""
        [(_, record)] = self._records([index])
        sequences = (x for field in stored.placed_images(record).values() for x in field)
        return list(dict.fromkeys((x.path, x.digest) for images in sequences for x in images))

    def _prompt_ids(self, index: int) -> list[int]:
        [(_, row)] = self._records([index])
        fields = data_fields(self.schema_of(self.source_of(index)))
        prompts = (row[field.name][0]["ids"] for field in fields if field.kind is Kind.PROMPT)
        return next(prompts, [])

    def _records(self, indices: Sequence[int]) -> Iterator[tuple[Part, Mapping[str, Any]]]:
        for part, places in groupby(map(self._locate, indices), key=lambda place: place[0]):
            columns = part.table[[position for _, position in places]]
            for cells in zip(*columns.values(), strict=True):
                yield part, dict(zip(columns, cells, strict=True))

    def _source_number(self, index: int) -> int:
        return bisect_right(self.offsets, index, 1, len(self.parts)) - 1

    def _locate(self, index: int) -> tuple[Part, int]:
        """Return the part that holds a row, and the row's position in it."""
        number = self._source_number(index)
        for part in (self.parts[number], *self._windows[number]):
            if (position := part.position_of(index - self.offsets[number])) is not None:
                return part, position
        raise UsageError(f"No row has the index {index}. Pass on `batch.index`, to `rewards` too.")


def _sequences(record: Mapping[str, Any], field: str) -> tuple[TokenSequence, ...]:
    sequences = [TokenSequence.of(**sequence) for sequence in record[field]]
    images = stored.placed_images(record).get(field) or [()] * len(sequences)
    return tuple(replace(s, images=x) for s, x in zip(sequences, images, strict=True))


class RowWeights:
    """Each row's weight, as `weights[batch.index]`."""

    def __init__(self, locate: Callable[[int], tuple[Part, int]]) -> None:
        self._locate = locate

    def __getitem__(self, index: torch.Tensor) -> torch.Tensor:
        places = map(self._locate, index.tolist())
        return torch.stack([p.weights[p.indices[position] - p.first_row] for p, position in places])
