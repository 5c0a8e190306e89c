"""Rows that hold token ids in place of text: padded, packed or as they are."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from objectives_core.contract.schema import SCORED_KINDS, TOKEN_KINDS, DataField, Kind
from objectives_core.contract.tokens import Ints, common_prefix
from objectives_core.data.messages import parse_json
from objectives_core.data.report import Remark

_IGNORED_LABEL = -100
_SCORE_MASKS = ("completion_mask", "assistant_masks")


@dataclass(frozen=True)
class Ids:
    """One sequence as the user tokenised it."""

    ids: Ints
    scored: Ints | None
    """None if the row does not say."""


class _Reader:
    """Takes the columns that go with one column of ids out of a row."""

    def __init__(
        self, row: Mapping[str, Any], pad_id: int | None, remark: Callable[[Remark], None]
    ) -> None:
        self._remark = remark
        self.row, self.used, self._pad_id = dict(row), set[str](), pad_id

    def column_of(self, name: str) -> str | None:
        if _is_ids(self.row.get(name)):
            return name
        columns = (f"{name}_ids", f"{name}_input_ids", f"input_ids_{name}")
        return next((column for column in columns if column in self.row), None)

    def sequences(self, column: str, owner: str) -> list[Ids]:
        ids = self._ints(column)
        if (ids < 0).any():
            raise ValueError(f"'{column}' has a negative token id")
        mask = self._beside(owner, "attention_mask", column, len(ids))
        positions = self._beside(owner, "position_ids", column, len(ids))
        scored = self._scored(owner, column, ids)
        if mask is None:
            kept = np.arange(np.flatnonzero(ids != self._pad_id).max(initial=-1) + 1)
            if len(kept) < len(ids):
                self._remark(Remark.UNPADDED)
        else:
            kept = np.flatnonzero(mask)
        if not len(kept):
            raise ValueError(f"'{column}' has no tokens besides padding")
        pieces = np.split(kept, _starts(kept, mask, positions, column))
        return [Ids(ids[p], None if scored is None else np.flatnonzero(scored[p])) for p in pieces]

    def _scored(self, owner: str, column: str, ids: Ints) -> Any:
        masks = [self._beside(owner, name, column, len(ids)) for name in _SCORE_MASKS]
        if (labels := self._beside(owner, "labels", column, len(ids))) is not None:
            masks.append(labels != _IGNORED_LABEL)
            if (labels != ids)[labels != _IGNORED_LABEL].any():
                raise ValueError(f"each label must be the id at its place, or {_IGNORED_LABEL}")
        given = [mask != 0 for mask in masks if mask is not None]
        return np.all(given, axis=0) if given else None

    def _beside(self, owner: str, what: str, column: str, length: int) -> Any:
        names = (f"{owner}_{what}", f"{what}_{owner}") if owner else (what,)
        name = next((name for name in names if name in self.row), None)
        if name is None:
            return None
        if len(values := self._ints(name)) != length:
            raise ValueError(f"'{name}' has {len(values)} entries, but '{column}' has {length}")
        return values

    def _ints(self, column: str) -> Ints:
        self.used.add(column)
        value = self.row.pop(column)
        value = _listed(parse_json(value, f"'{column}'") if isinstance(value, str) else value)
        flags = isinstance(value, list) and "mask" in column
        value = [int(x) if isinstance(x, bool) else x for x in value] if flags else value
        if not _is_ids(value) or max(map(abs, value)) >= 2**31:
            raise ValueError(f"'{column}' must be a list of whole numbers, not {value!r:.60}")
        return np.array(value, np.int64)


def unpack(
    row: Mapping[str, Any],
    fields: tuple[DataField, ...],
    pad_id: int | None,
    remark: Callable[[Remark], None],
) -> tuple[list[Mapping[str, Any]], set[str]]:
    """The rows in this one, with `Ids` in their token fields, and the columns that this read.

    A row that has its replies as text is returned as it is.
    """
    tokens = [field for field in fields if field.kind in TOKEN_KINDS]
    replies = [field for field in tokens if field.kind in SCORED_KINDS] or tokens
    names = [name for field in replies for name in (field.name, *field.aliases)]
    if any(name in row and not _is_ids(row[name]) for name in names):
        return [row], set()
    reader = _Reader(row, pad_id, remark)
    columns = {field.name: reader.column_of(field.name) for field in tokens}
    found = {name: reader.sequences(column, name) for name, column in columns.items() if column}
    if not any(field.name in found for field in replies):
        if "input_ids" not in row or not replies:
            return [row], set()
        found = _dealt(reader.sequences("input_ids", ""), [field.name for field in replies])
    if stray := [name for name in reader.row if name.endswith(("position_ids", "attention_mask"))]:
        raise ValueError(
            f"it is unclear which ids '{stray[0]}' describes. Name it after its field, as in "
            f"'{replies[0].name}_{stray[0]}', or remove it"
        )
    count = len(next(iter(found.values())))
    if any(len(sequences) != count for sequences in found.values()):
        counts = " and ".join(f"{len(each)} for '{name}'" for name, each in found.items())
        raise ValueError(f"it packs different numbers of sequences: {counts}")
    # A prompt that is left as text is already inside the ids.
    as_text = {name for field in tokens for name in (field.name, *field.aliases)}
    rest = {name: value for name, value in reader.row.items() if name not in as_text}
    rows = [rest | {name: each[n] for name, each in found.items()} for n in range(count)]
    _deal_values(rows, fields)
    if count > 1:
        remark(Remark.UNPACKED)
    return list(rows), reader.used


def _listed(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _is_ids(value: Any) -> bool:
    value = _listed(value)
    return isinstance(value, list | tuple) and bool(value) and all(type(x) is int for x in value)


def _starts(kept: Ints, mask: Ints | None, positions: Ints | None, column: str) -> Ints:
    """Where in `kept` a new sequence begins: at a position of 0, or where the mask counts up."""
    by_mask = kept[:0] if mask is None else np.flatnonzero(np.diff(mask[kept])) + 1
    if positions is None:
        if (np.delete(np.diff(kept), by_mask - 1) > 1).any():
            raise ValueError(
                f"the attention mask of '{column}' has a gap inside a sequence. "
                "If the row is packed, add position ids that start at 0 for each sequence"
            )
        return by_mask
    starts = np.flatnonzero(positions[kept[1:]] == 0) + 1
    runs = np.split(positions[kept], starts)
    if not all(np.array_equal(run, np.arange(len(run))) for run in runs):
        raise ValueError(f"the position ids of '{column}' must count up from 0 in each sequence")
    if len(runs) > 1 and min(map(len, runs)) == 1:
        raise ValueError(
            f"the position ids of '{column}' give a sequence of one token. "
            "If that is padding, mark it with 0 in an attention mask"
        )
    if len(by_mask) and not np.array_equal(by_mask, starts):
        raise ValueError(f"the attention mask and position ids of '{column}' split it differently")
    return starts


def _dealt(sequences: list[Ids], names: list[str]) -> dict[str, list[Ids]]:
    """Packed sequences fill the fields in turn."""
    order = f"{', '.join(names)}, then {names[0]} again"
    if len(sequences) % len(names):
        raise ValueError(
            f"'input_ids' holds {len(sequences)} sequences, but they must come as {order}. "
            "Mark where each starts with a 0 in 'position_ids'"
        )
    rows = len(sequences) // len(names)
    if rows > 1 and len(names) > 1:
        size = len(names)
        in_turn = _shared([sequences[n * size : (n + 1) * size] for n in range(rows)])
        in_blocks = _shared([sequences[n::rows] for n in range(rows)])
        if min(in_blocks) > max(in_turn):
            raise ValueError(
                f"by their prompts, 'input_ids' has every '{names[0]}' first. Pack them as {order}"
            )
    return {name: sequences[n :: len(names)] for n, name in enumerate(names)}


def _shared(groups: list[list[Ids]]) -> list[int]:
    return [min(common_prefix(a.ids, b.ids) for a, b in pairwise(group)) for group in groups]


def _deal_values(rows: list[dict[str, Any]], fields: tuple[DataField, ...]) -> None:
    """A list of numbers or flags has one for each packed row; a single one holds for all."""
    scalars = [field for field in fields if field.kind in (Kind.NUMBER, Kind.FLAG, Kind.TEXT)]
    for name in {name for field in scalars for name in (field.name, *field.aliases)}:
        if isinstance(values := _listed(rows[0].get(name)), list | tuple):
            if len(values) != len(rows):
                raise ValueError(f"'{name}' has {len(values)} values for {len(rows)} packed rows")
            for row, value in zip(rows, values, strict=True):
                row[name] = value
