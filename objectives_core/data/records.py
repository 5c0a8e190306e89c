"""Turn one row's values into what is stored for it: parsed, tokenised and fitted to a length."""

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np

from objectives_core.contract.schema import ARRAY_KINDS, DataField, Kind
from objectives_core.contract.tokens import TokenSequence
from objectives_core.data import numbers
from objectives_core.data.encoder import Encoder
from objectives_core.data.images import slots
from objectives_core.data.images.sequences import image_tokens
from objectives_core.data.messages import text_or_conversation
from objectives_core.data.pretokenized import Ids
from objectives_core.data.replies import Reply, encode_row, join_ids, raw_prompt
from objectives_core.data.report import RowWarning, Warn

RAW_PROMPT = "raw prompt"  # No field can have this name.
_FLAGS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


@dataclass(frozen=True)
class LengthLimit:
    max_length: int
    long_rows: str  # "cut", "split" or "drop".
    bos_id: int | None
    with_images: int | None = None  # If set, a row's image tokens are added, up to this length.

    def of(self, *sequences: TokenSequence) -> int:
        return min(self.max_length + image_tokens(*sequences), self.with_images or self.max_length)


def make_records(
    fields: tuple[DataField, ...],
    values: Mapping[str, Any],
    row: Mapping[str, Any],
    encoder: Encoder,
    limit: LengthLimit,
    warn: Warn,
) -> list[dict[str, Any]]:
    """Return the fields' values: once, never if the row is dropped, or for each piece of it.

    Raise ValueError if the row is bad.
    """
    if apart := tuple(replace(f, stands_alone=False) for f in fields if f.stands_alone):
        if limit.long_rows == "split":  # Pieces of two documents would not pair up.
            limit = replace(limit, long_rows="cut")
        rest = tuple(field for field in fields if not field.stands_alone)
        first, second = (make_records(x, values, row, encoder, limit, warn) for x in (apart, rest))
        return [one | other for one, other in zip(first, second, strict=False)]

    record: dict[str, Any] = {}
    prompt, prompt_field, replies = None, None, []
    for field in fields:
        name, value = field.name, values[field.name]
        if field.kind in _PARSERS:
            record[name] = _PARSERS[field.kind](value, name)
        elif field.kind is Kind.PROMPT:
            prompt_field, prompt = name, value
        elif field.kind is Kind.OTHER_PROMPT:
            record[name] = [_encode(encoder, name, value, [], row, warn)[0]]
            if len(record[name][0].ids) >= limit.of(*record[name]):
                warn(RowWarning.TOO_LONG)
                return []
        elif field.kind not in ARRAY_KINDS:
            items = _parse_list(value, name) if field.kind is Kind.COMPLETION_LIST else [value]
            replies += [(field, item) for item in items]
    if prompt is None and not replies:
        return _with_arrays([record], fields, values, {})

    if prompt_field is None and all(field.kind is Kind.TRANSCRIPT for field, _ in replies):
        # Each stands alone, so a start that they happen to share is no prompt.
        rows = slots.share_out([(f.name, item) for f, item in replies], row, encoder.images)
        pairs = zip(replies, rows, strict=True)
        alone = [_encode(encoder, "", None, [reply], own, warn) for reply, own in pairs]
        prompt_tokens, sequences, raw = alone[0][0], [x[1][0] for x in alone], alone[0][2]
    else:
        prompt_tokens, sequences, raw = _encode(encoder, prompt_field, prompt, replies, row, warn)
    record[RAW_PROMPT] = raw
    if not all(len(sequence.scored) for sequence in sequences or [prompt_tokens]):
        warn(RowWarning.NOTHING_TO_SCORE)
        return []

    def by_field(in_order: list[TokenSequence]) -> dict[str, list[TokenSequence]]:
        tokens = {field.name: list[TokenSequence]() for field, _ in replies}
        for (field, _), sequence in zip(replies, in_order, strict=True):
            tokens[field.name].append(sequence)
        return tokens

    records = [
        record | by_field(fitted) | ({prompt_field: [opening]} if prompt_field else {})
        for opening, fitted in _fit(prompt_tokens, sequences, encoder, limit, warn)
    ]
    return _with_arrays(records, fields, values, by_field(sequences))


def _encode(
    encoder: Encoder,
    prompt_field: str | None,
    prompt: Any,
    replies: list[tuple[DataField, Any]],
    row: Mapping[str, Any],
    warn: Warn,
) -> tuple[TokenSequence, list[TokenSequence], Any]:
    """Return the prompt's tokens, each reply's after that prompt, and the prompt untokenised."""
    if isinstance(replies[0][1] if replies else prompt, Ids):
        opening, sequences = join_ids(encoder, prompt, [item for _, item in replies], warn)
        if images := encoder.images:
            token = images.processor.image_token_id
            if images.sources_in(row) or any(token in s.ids for s in (opening, *sequences)):
                raise ValueError("a row of token ids cannot have images; give it as messages")
        return opening, sequences, None
    content = None if prompt is None else text_or_conversation(prompt, str(prompt_field))
    texts = [
        Reply(f.name, text_or_conversation(item, f.name), f.kind is Kind.TRANSCRIPT)
        for f, item in replies
    ]
    encoded = encode_row(encoder, content, texts, row, warn)
    return *encoded, raw_prompt(content, texts, row, encoder.settings, encoder.images)


def _with_arrays(
    records: list[dict[str, Any]],
    fields: tuple[DataField, ...],
    values: Mapping[str, Any],
    uncut: Mapping[str, list[TokenSequence]],
) -> list[dict[str, Any]]:
    """Add the `PerToken` and `NumberList` fields, cut as the fields that they lie along were."""
    for field in (field for field in fields if field.kind in ARRAY_KINDS):
        along = next((other for other in fields if other.name == field.along), None)
        arrays = numbers.parse(field, values[field.name], along, uncut.get(field.along or "", []))
        if along is None or (field.kind, along.kind) == (Kind.NUMBER_LIST, Kind.COMPLETION_LIST):
            pieces = [arrays] * len(records)
        else:
            pieces = list(numbers.cut(arrays, [record[along.name] for record in records]))
        for record, piece in zip(records, pieces, strict=True):
            record[field.name] = piece
    return records


Fitted = tuple[TokenSequence, list[TokenSequence]]  # A prompt, and each reply after that prompt.


def _fit(
    prompt: TokenSequence,
    sequences: list[TokenSequence],
    encoder: Encoder,
    limit: LengthLimit,
    warn: Warn,
) -> list[Fitted]:
    max_length = limit.of(prompt, *sequences)
    is_long = any(len(sequence.ids) > max_length for sequence in sequences)
    if is_long and limit.long_rows == "drop":
        warn(RowWarning.DROPPED_LONG)
        return []
    # A reply's later pieces would lack their prompt, and a score head judges a text as a whole.
    is_document = len(sequences) == 1 and _scores_all(sequences[0])
    if is_long and limit.long_rows == "split" and is_document and not encoder.scoring:
        warn(RowWarning.SPLIT)
        return list(_pieces(sequences[0], limit))
    truncated = [encoder.truncate(sequence, max_length) for sequence in sequences]
    if len(prompt.ids) >= max_length or not all(len(s.scored) for s in truncated):
        warn(RowWarning.TOO_LONG)
        return []
    if is_long:
        warn(RowWarning.CUT)
    if is_long and limit.long_rows == "split":
        warn(RowWarning.NOT_SPLIT)
    if len(truncated) > 1 and all(
        np.array_equal(truncated[0].content, s.content) for s in truncated
    ):
        warn(RowWarning.IDENTICAL)
    return [(prompt, truncated)]


def _scores_all(sequence: TokenSequence) -> bool:
    return not sequence.images and np.array_equal(sequence.scored, np.arange(1, len(sequence.ids)))


def _pieces(document: TokenSequence, limit: LengthLimit) -> Iterator[Fitted]:
    """Split so that each scored token is scored once. Its piece holds the token before it."""
    ids, start, end = document.ids, 1, len(document.ids)
    # A model that was trained with a BOS needs one at the start of every sequence.
    bos = ids[: int(ids[0] == limit.bos_id and limit.max_length > 2)]
    while start < end:
        context = np.concatenate([bos if start > 1 else bos[:0], ids[start - 1 : start]])
        stop = min(end, start + limit.max_length - len(context))
        piece = np.concatenate([context, ids[start:stop]])
        scored = np.arange(len(context), len(piece))
        yield TokenSequence(context, np.arange(len(context))), [TokenSequence(piece, scored)]
        start = stop


def _parse_list(value: Any, name: str) -> list[Any]:
    with suppress(TypeError, ValueError):
        value = json.loads(value)  # A cell of a table holds its list as JSON text.
    if not isinstance(value, list | tuple) or not value:
        raise ValueError(f"'{name}' must be a list of one or more replies, not {value!r:.60}")
    return list(value)


def parse_number(value: Any, name: str) -> float:
    try:
        parsed = float(value) if isinstance(value, Real | str) else math.nan
    except (ValueError, OverflowError):
        parsed = math.nan
    if not abs(parsed) <= float(np.finfo(np.float32).max):
        raise ValueError(f"'{name}' must be a finite number, not {value!r:.60}")
    return parsed


def _parse_flag(value: Any, name: str) -> bool:
    word = str(value).strip().lower().removesuffix(".0")
    if word not in _FLAGS:
        raise ValueError(f"'{name}' must be true or false, not {value!r:.60}")
    return _FLAGS[word]


def _parse_text(value: Any, name: str) -> str:
    if not isinstance(value, str):
        raise ValueError(f"'{name}' must be text, not {value!r:.60}")
    return value


_PARSERS = {Kind.NUMBER: parse_number, Kind.FLAG: _parse_flag, Kind.TEXT: _parse_text}
