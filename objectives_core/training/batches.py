"""Which rows make each batch, and how a batch is cut into micro-batches."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor

from objectives_core.contract.schema import Schema
from objectives_core.contract.tokens import (
    Tokens,
    TokenSequence,
    part_of,
    rows_of,
    sequences_of,
    to_run,
)
from objectives_core.data.table import TokenTable
from objectives_core.errors import UsageError


@dataclasses.dataclass(frozen=True)
class Split:
    """The rows of a table that are trained on, or held out."""

    table: TokenTable
    places: Sequence[int]

    @classmethod
    def whole(cls, table: TokenTable) -> "Split":
        return cls(table, range(len(table)))

    def __len__(self) -> int:
        return len(self.places)

    def batches_per_epoch(self, size: int) -> int:
        return math.ceil(len(self) / size)

    def draws(self, size: int, seed: int | None) -> Iterator[tuple[float, list[int]]]:
        """Endlessly: the epochs done after a batch, and its rows. No seed means no shuffle."""
        for epoch in count():
            order = np.asarray(self.places)
            if seed is not None:
                order = np.random.default_rng([seed, epoch]).permutation(order)
            for start in range(0, len(order), size):
                done = min(start + size, len(order)) / len(order)
                yield epoch + done, order[start : start + size].tolist()


def hold_out(rows: Split, share: float, seed: int) -> tuple[Split, Split]:
    held = max(1, round(share * len(rows)))
    if held >= len(rows):
        raise UsageError(f"--eval-split {share} leaves none of the {len(rows)} rows to train on.")
    order = np.random.default_rng(seed).permutation(np.asarray(rows.places))
    kept, held_out = (np.sort(part).tolist() for part in (order[held:], order[:held]))
    return Split(rows.table, kept), Split(rows.table, held_out)


def _values(batch: Schema) -> dict[str, Any]:
    return {field.name: getattr(batch, field.name) for field in dataclasses.fields(batch)}


def sequences_in(batch: Schema) -> list[TokenSequence]:
    fields = (value for value in _values(batch).values() if isinstance(value, Tokens))
    return [sequence for field in fields for sequence in sequences_of(field)]


def sequences_by_row(batch: Schema) -> list[list[TokenSequence]]:
    """What the models may be asked to run. A prompt is not: it is inside its completions."""
    rows: list[list[TokenSequence]] = [[] for _ in range(len(batch))]
    for name, value in _values(batch).items():
        if _is_per_row(value) and len(value) != len(batch):
            raise UsageError(
                f"The batch from `prepare` has {len(batch)} rows in `index`, but {len(value)} in "
                f"`{name}`. A tensor or list needs one entry per row; what all rows share goes in "
                "a number, a tensor with no dimensions, or a tuple of numbers."
            )
        members = value.values() if isinstance(value, dict) else value
        if isinstance(value, dict | tuple) and any(map(_is_per_row, members)):
            raise UsageError(
                f"`{name}` in the batch from `prepare` is a {type(value).__name__}, which is not "
                "split by row. Give each tensor or list in it a field of its own."
            )
        if isinstance(value, Schema):
            for row, inner in zip(rows, sequences_by_row(value), strict=True):
                row += inner
        elif isinstance(value, Tokens):
            for row, sequences in zip(rows, rows_of(value), strict=True):
                row += sequences
    return [to_run(row) for row in rows]


def _is_per_row(value: Any) -> bool:
    return isinstance(value, Tokens | Schema | list) or (
        isinstance(value, Tensor | np.ndarray) and value.ndim > 0
    )


def micro_batch(batch: Schema, rows: list[int], device: torch.device, path: str = "") -> Schema:
    parts = {}
    for name, value in _values(batch).items():
        if isinstance(value, Tokens):
            value = part_of(value, path + name, rows, device)
        elif isinstance(value, Schema):
            value = micro_batch(value, rows, device, f"{path}{name}.")
        elif isinstance(value, Tensor):
            value = (value[rows] if value.ndim else value).to(device)
        elif isinstance(value, np.ndarray) and value.ndim:
            value = value[rows]
        elif isinstance(value, list):
            value = [value[row] for row in rows]
        parts[name] = value
    return batch.replace(**parts)
