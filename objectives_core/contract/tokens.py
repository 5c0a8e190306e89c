"""A batch's token field: sequences, and which of their tokens count."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from objectives_core.errors import UsageError

Ints = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class TokenSequence:
    """All that the model reads, and the ascending positions of the scored tokens in it."""

    ids: Ints
    scored: Ints

    @classmethod
    def of(cls, ids: Iterable[int], scored: Iterable[int]) -> Self:
        return cls(np.fromiter(ids, np.int64), np.fromiter(scored, np.int64))


Rows = tuple[tuple[TokenSequence, ...], ...]


@dataclass(frozen=True)
class Count:
    """How many scored tokens a field has in the whole batch."""

    field: str
    total: int


class Tokens:
    """One token sequence per row, of which some tokens are scored and the rest are context.

    Per-token tensors are `[rows, tokens]`: a row's scored tokens side by side, then zeros. The
    width is the whole batch's, also in a micro-batch, so values from `prepare` always line up.
    A `CompletionList` field has one more axis: `[rows, completions, tokens]`.
    """

    def __init__(
        self,
        sequences: Sequence[Sequence[int]],
        scored: Sequence[Sequence[bool]],
        *,
        device: torch.device | str = "cpu",
    ) -> None:
        """`scored[r][t]` says whether the token `sequences[r][t]` counts."""
        if [len(ids) for ids in sequences] != [len(flags) for flags in scored]:
            raise UsageError("Tokens needs one flag in `scored` for each id in `sequences`.")
        rows = tuple(
            (TokenSequence.of(ids, np.flatnonzero(flags)),)
            for ids, flags in zip(sequences, scored, strict=True)
        )
        self._set(rows, _row_shape(rows, grouped=False), torch.device(device), None)

    def _set(
        self, rows: Rows, shape: tuple[int, ...], device: torch.device, count: Count | None
    ) -> Self:
        self._rows, self._shape, self._device, self._count = rows, shape, device, count
        return self

    def __len__(self) -> int:
        return len(self._rows)

    def __repr__(self) -> str:
        return f"Tokens(shape={[len(self), *self._shape]})"

    def __getitem__(self, rows: Sequence[int] | slice | Tensor) -> "Tokens":
        """The given rows, in the given order."""
        picked = torch.arange(len(self))[rows.cpu() if isinstance(rows, Tensor) else rows]
        kept = tuple(self._rows[row] for row in picked.reshape(-1).tolist())
        return _blank()._set(kept, self._shape, self._device, None)

    @cached_property
    def lengths(self) -> Tensor:
        """`[rows]`: the number of scored tokens; 0 for a completion that a list lacks."""
        slots = self._shape[0] if self._grouped else 1
        counts = [[len(s.scored) for s in row] + [0] * (slots - len(row)) for row in self._rows]
        lengths = torch.tensor(counts, dtype=torch.long, device=self._device)
        return lengths.view(len(self), *self._shape[:-1])

    @cached_property
    def mask(self) -> Tensor:
        """`[rows, tokens]`: True up to each row's end."""
        return torch.arange(self._shape[-1], device=self._device) < self.lengths[..., None]

    @cached_property
    def ids(self) -> Tensor:
        """`[rows, tokens]`: the scored tokens."""
        flat = [torch.from_numpy(s.ids[s.scored]) for s in sequences_of(self)]
        return spread(self, torch.cat(flat).to(self._device))

    def tolist(self, *, context: bool = False) -> list[Any]:
        """Each row's scored ids, or with `context` its whole sequence."""
        lists = [
            [(s.ids if context else s.ids[s.scored]).tolist() for s in row] for row in self._rows
        ]
        return lists if self._grouped else [only for (only,) in lists]

    def followed_by(self, completions: "Tokens | Sequence[Sequence[int]]") -> "Tokens":
        """A new field in which these sequences are the context and `completions` are scored."""
        if self._grouped or (isinstance(completions, Tokens) and completions._grouped):
            raise UsageError("followed_by takes one sequence per row, not a CompletionList.")
        tails = completions.tolist() if isinstance(completions, Tokens) else completions
        if len(tails) != len(self):
            raise UsageError(f"followed_by got {len(tails)} completions for {len(self)} rows.")
        pairs = list(zip(self.tolist(context=True), tails, strict=True))
        return Tokens(
            [[*head, *tail] for head, tail in pairs],
            [[False] * len(head) + [True] * len(tail) for head, tail in pairs],
            device=self._device,
        )

    @property
    def _grouped(self) -> bool:
        return len(self._shape) == 2


# The rest is for the engine, which alone knows how a field is stored.


def _blank() -> Tokens:
    return Tokens.__new__(Tokens)


def _row_shape(rows: Rows, grouped: bool) -> tuple[int, ...]:
    width = max((len(s.scored) for row in rows for s in row), default=0)
    return (max(map(len, rows)), width) if grouped else (width,)


def collect(rows: Rows, *, grouped: bool, device: torch.device) -> Tokens:
    return _blank()._set(rows, _row_shape(rows, grouped), device, None)


def rows_of(field: Tokens) -> Rows:
    return field._rows


def sequences_of(field: Tokens) -> list[TokenSequence]:
    return [sequence for row in field._rows for sequence in row]


def part_of(field: Tokens, name: str, rows: Sequence[int], device: torch.device) -> Tokens:
    """Some rows, which remember how many scored tokens the whole field has."""
    count = Count(name, sum(len(sequence.scored) for sequence in sequences_of(field)))
    return _blank()._set(tuple(field._rows[row] for row in rows), field._shape, device, count)


def whole_batch_count(field: Tokens) -> Count | None:
    return field._count


def spread(field: Tokens, values: Tensor) -> Tensor:
    """One value per scored token, in order, as the field's zero-padded tensor."""
    mask = field.mask.to(values.device)
    return values.new_zeros(mask.shape).masked_scatter(mask, values)


def common_prefix(first: Sequence[int] | Ints, second: Sequence[int] | Ints) -> int:
    """How many ids two sequences start with in common."""
    shortest = min(len(first), len(second))
    differing = np.flatnonzero(np.asarray(first[:shortest]) != np.asarray(second[:shortest]))
    return int(differing[0]) if len(differing) else shortest
