"""`Tokens`, a batch's token field: sequences of ids, and a loss mask of the scored tokens."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from objectives_core.contract.images import ImageToken, PlacedImage, images_in
from objectives_core.contract.pattern import CustomAttentionMask, Ints as Ints, Pattern
from objectives_core.contract.rollout import Rollout
from objectives_core.errors import UsageError


@dataclass(frozen=True, eq=False)
class TokenSequence:
    """One sequence: all its token ids, and the ascending positions of its scored tokens."""

    ids: Ints
    scored: Ints
    custom_mask: CustomAttentionMask | None = None
    """Set for a `Pattern`. `scored` then holds `Pattern.outputs`, in their order."""
    images: tuple[PlacedImage, ...] = ()
    row: int | None = None
    """Set on a dataset's prompt: the index of its row, which an environment is reset with."""
    rollout: Rollout | None = None
    """Set on a sample about which there is more to know than its tokens."""

    @classmethod
    def of(cls, ids: Iterable[int], scored: Iterable[int]) -> Self:
        return cls(np.fromiter(ids, np.int64), np.fromiter(scored, np.int64))

    @property
    def targets(self) -> Ints:
        return self.ids[self.scored] if self.custom_mask is None else self.custom_mask.targets

    @property
    def logit_positions(self) -> Ints:
        """The positions whose logits predict the targets."""
        return self.scored - 1 if self.custom_mask is None else self.scored

    @property
    def inputs(self) -> Ints:
        """The ids that the model must run: if causal, only those before the last scored token."""
        if self.custom_mask is not None:
            return self.ids
        end = self.scored[-1]
        return self.ids[: max([end, *(image.end for image in self.images if image.start < end)])]

    @property
    def can_run(self) -> bool:
        return len(self.scored) > 0 and self.logit_positions[0] >= 0

    @cached_property
    def key(self) -> Hashable:
        """A key that is equal for sequences with the same model input, whatever they score."""
        return self.content.tobytes() if self.custom_mask is None else self.custom_mask

    @cached_property
    def content(self) -> Ints:
        """`ids`, but an image's tokens are its digest, so that other images share no prefix."""
        content = self.ids.copy() if self.images else self.ids
        for image in self.images:
            content[image.start : image.end] = -1 - int(image.digest[:15], 16)
        return content


class SampledIds(list[int]):
    """A rollout's scored ids. As far as they are as drawn, they bring its observations along."""

    def __init__(self, source: TokenSequence, ids: Iterable[int] | None = None) -> None:
        super().__init__(source.targets.tolist() if ids is None else ids)
        self.source = source

    def __getitem__(self, index: Any) -> Any:
        is_prefix = isinstance(index, slice) and index.indices(len(self))[::2] == (0, 1)
        item = super().__getitem__(index)
        return SampledIds(self.source, item) if is_prefix else item

    def __add__(self, other: Any) -> Any:
        return SampledIds(self.source, super().__add__(other))

    def copy(self) -> "SampledIds":
        return SampledIds(self.source, self)


Rows = tuple[tuple[TokenSequence, ...], ...]
_ROWS_SHOWN, _IDS_SHOWN = 6, 8


@dataclass(frozen=True)
class TokenCount:
    """The number of scored tokens that a field has in the whole batch."""

    field: str
    total: int
    has_sampler_logprobs: bool = False


class Tokens:
    """One token sequence per row. *Scored* tokens are in the loss mask; the rest are context.

    Per-token tensors are `[rows, tokens]`: only a row's scored tokens, right-padded with zeros. The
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
        """Build a field from ids and a loss mask: `scored[r][t]` flags `sequences[r][t]`.

        Ids from `tolist` bring their images along, whose tokens are never scored.
        """
        if [len(ids) for ids in sequences] != [len(flags) for flags in scored]:
            raise UsageError("Tokens needs one flag in `scored` for each id in `sequences`.")
        pairs = zip(sequences, scored, strict=True)
        rows = tuple(
            (_sequence(ids, np.flatnonzero(flags), images_in(ids)),) for ids, flags in pairs
        )
        self._set(rows, _row_shape(rows, grouped=False), torch.device(device), None)

    @classmethod
    def from_patterns(
        cls, patterns: Sequence[Pattern], *, device: torch.device | str = "cpu"
    ) -> "Tokens":
        """Build a field with custom attention masks. Its scored ids are the patterns' targets."""

        def ints(values: Tensor) -> Ints:
            return values.cpu().numpy().astype(np.int64)

        def sequence(pattern: Pattern) -> TokenSequence:
            sees = pattern.sees.cpu().numpy().copy()
            custom_mask = CustomAttentionMask(ints(pattern.positions), sees, ints(pattern.targets))
            return TokenSequence(ints(pattern.ids), ints(pattern.outputs), custom_mask)

        rows = tuple((sequence(pattern),) for pattern in patterns)
        return tokens_from_rows(rows, grouped=False, device=torch.device(device))

    def _set(
        self, rows: Rows, shape: tuple[int, ...], device: torch.device, count: TokenCount | None
    ) -> Self:
        self._rows, self._shape, self._device, self._count = rows, shape, device, count
        return self

    def __len__(self) -> int:
        return len(self._rows)

    def __repr__(self) -> str:
        lines = [f"Tokens(shape={[len(self), *self._shape]})"]
        for number, row in enumerate(self._rows[:_ROWS_SHOWN]):
            lines += [f"  {number}: {_show(sequence)}" for sequence in row]
        return "\n".join(lines + ["  ..."] * (len(self) > _ROWS_SHOWN))

    def __getitem__(self, rows: Sequence[int] | slice | Tensor) -> "Tokens":
        """Select rows, in the given order. The padded width stays the same."""
        picked = torch.arange(len(self))[rows.cpu() if isinstance(rows, Tensor) else rows]
        kept = tuple(self._rows[row] for row in picked.reshape(-1).tolist())
        return with_shape(kept, self._shape, self._device)

    @cached_property
    def lengths(self) -> Tensor:
        """`[rows]`: the number of scored tokens; 0 for a completion that a list lacks."""
        return torch.from_numpy(host_lengths(self)).to(self._device, non_blocking=True)

    @cached_property
    def mask(self) -> Tensor:
        """bool `[rows, tokens]`: the loss mask, True at scored tokens and False at padding."""
        return torch.arange(self._shape[-1], device=self._device) < self.lengths[..., None]

    @cached_property
    def ids(self) -> Tensor:
        """`[rows, tokens]`: the ids of the scored tokens, and 0 at padding."""
        flat = [torch.from_numpy(s.targets) for s in sequences_of(self)]
        return pad_to_field(self, torch.cat(flat).to(self._device, non_blocking=True))

    @cached_property
    def places(self) -> Tensor:
        """`[rows, tokens]`: each scored token's position in its whole sequence, from 0."""
        flat = [torch.from_numpy(s.scored) for s in sequences_of(self)]
        return pad_to_field(self, torch.cat(flat).to(self._device, non_blocking=True))

    @cached_property
    def sampler_logprobs(self) -> Tensor | None:
        """`[rows, tokens]`: the log-probs with which a `--sampler` drew these tokens.

        It is None if the policy drew them itself, and NaN in a row that has none when others do.
        """
        sequences = sequences_of(self)
        known = [s.rollout.logprobs if s.rollout else None for s in sequences]
        in_batch = self._count is not None and self._count.has_sampler_logprobs
        if all(values is None for values in known) and not in_batch:
            return None
        flat = [
            np.full(len(s.scored), np.nan, np.float32) if values is None else values
            for s, values in zip(sequences, known, strict=True)
        ]
        return pad_to_field(self, torch.from_numpy(np.concatenate(flat)).to(self._device))

    @classmethod
    def concat(cls, fields: "Sequence[Tokens]") -> "Tokens":
        """Return the rows of all `fields` in turn, padded to the longest of them."""
        if len({field._grouped for field in fields}) != 1:
            raise UsageError("concat takes one or more fields, all or none a CompletionList.")
        rows = tuple(row for field in fields for row in field._rows)
        return tokens_from_rows(rows, grouped=fields[0]._grouped, device=fields[0]._device)

    def tolist(self, *, context: bool = False) -> list[Any]:
        """Return each row's scored ids, or with `context` its whole sequence, without padding."""

        def ids(sequence: TokenSequence) -> Any:
            if context or (len(sequence.scored) == len(sequence.ids) > 0 and sequence.images):
                return _with_images(sequence)
            return SampledIds(sequence) if sequence.rollout else sequence.targets.tolist()

        lists = [list(map(ids, row)) for row in self._rows]
        return lists if self._grouped else [only for (only,) in lists]

    def followed_by(self, completions: "Tokens | Sequence[Sequence[int]]") -> "Tokens":
        """Return a new field with these sequences as the context and `completions` scored.

        An episode keeps the unscored observations between its turns.
        """
        return self._append("followed_by", completions, scored=True, keep_scored=False)

    def extended(self, ids: "Tokens | Sequence[Sequence[int]]", scored: bool = True) -> "Tokens":
        """Return a new field with `ids` appended to each row. What was scored stays scored."""
        return self._append("extended", ids, scored=scored, keep_scored=True)

    def _append(self, method: str, ids: Any, *, scored: bool, keep_scored: bool) -> "Tokens":
        if self._grouped or (isinstance(ids, Tokens) and ids._grouped):
            raise UsageError(f"{method} takes one sequence per row, not a CompletionList.")
        if any(sequence.custom_mask for sequence in sequences_of(self)):
            raise UsageError(f"{method} takes sequences in causal order, not patterns.")
        tails = ids.tolist() if isinstance(ids, Tokens) else ids
        if len(tails) != len(self):
            raise UsageError(f"{method} got {len(tails)} completions for {len(self)} rows.")
        rows = []
        for head, tail in zip(sequences_of(self), tails, strict=True):
            # A prompt lists all of its tokens as scored, but is context.
            kept = head.scored.tolist() if keep_scored and head.can_run else []
            rows.append((_joined(head, kept, tail, scored),))
        return tokens_from_rows(tuple(rows), grouped=False, device=self._device)

    @property
    def _grouped(self) -> bool:
        return len(self._shape) == 2


# The rest is for the engine, which alone knows how a field is stored.


def _joined(
    head: TokenSequence, kept: list[int], tail: Sequence[int], scored: bool
) -> TokenSequence:
    added, rollout = np.arange(len(tail)), None
    if isinstance(tail, SampledIds):
        source, drawn = tail.source, common_prefix_length(tail, tail.source.targets)
        start, rollout = int(source.scored[0]), source.rollout
        assert rollout is not None
        is_intact = scored and not kept and drawn == len(tail) == len(source.scored)
        same_prompt = np.array_equal(head.ids, rollout.prompt)
        if same_prompt and not kept and _digests(head) == _digests(source):
            if is_intact:
                return replace(source)
            head = replace(source, ids=source.ids[:start])  # With any text from `reset`.
        elif not np.array_equal(source.ids[:start], rollout.prompt):
            raise UsageError(
                "An episode cannot follow another prompt, which lacks the text that the "
                "environment's `reset` added. Put that text in the data, and return None."
            )
        end = int(source.scored[drawn - 1]) + 1 if drawn else start
        added = np.concatenate([source.scored[:drawn], end + np.arange(len(tail) - drawn)]) - start
        tail = [*source.ids[start:end].tolist(), *tail[drawn:]]
        rollout = replace(rollout, prompt=head.ids, logprobs=None) if is_intact else None
    positions = [*kept, *(added + len(head.ids) if scored else ())]
    images = head.images + images_in(tail, len(head.ids))
    return replace(_sequence([*head.ids.tolist(), *tail], positions, images), rollout=rollout)


def _sequence(ids: Any, scored: Any, images: tuple[PlacedImage, ...]) -> TokenSequence:
    sequence = replace(TokenSequence.of(ids, scored), images=images)
    if not (images and sequence.can_run):  # A prompt lists all of its tokens as scored.
        return sequence
    return replace(sequence, scored=sequence.scored[sequence.content[sequence.scored] >= 0])


def _with_images(sequence: TokenSequence) -> list[int]:
    ids: list[int] = sequence.ids.tolist()
    for image in sequence.images:
        ids[image.start] = ImageToken.of(ids[image.start], image)
    return ids


def _digests(sequence: TokenSequence) -> list[str]:
    return [image.digest for image in sequence.images]


def _show(sequence: TokenSequence) -> str:
    ids = sequence.targets.tolist()
    shown = " ".join(map(str, ids[:_IDS_SHOWN])) + " ..." * (len(ids) > _IDS_SHOWN)
    return f"{len(ids)} of {len(sequence.ids)} tokens scored: [{shown}]"


def _row_shape(rows: Rows, grouped: bool) -> tuple[int, ...]:
    width = max((len(s.scored) for row in rows for s in row), default=0)
    return (max(map(len, rows)), width) if grouped else (width,)


def tokens_from_rows(rows: Rows, *, grouped: bool, device: torch.device) -> Tokens:
    return with_shape(rows, _row_shape(rows, grouped), device)


def rows_of(field: Tokens) -> Rows:
    return field._rows


def sequences_of(field: Tokens) -> list[TokenSequence]:
    return [sequence for row in field._rows for sequence in row]


def select_rows(field: Tokens, name: str, rows: Sequence[int], device: torch.device) -> Tokens:
    """Select a micro-batch's rows, recording the whole batch's token count for `Loss.per_token`."""
    sequences = sequences_of(field)
    is_served = any(s.rollout and s.rollout.logprobs is not None for s in sequences)
    count = TokenCount(name, sum(len(sequence.scored) for sequence in sequences), is_served)
    selected = tuple(field._rows[row] for row in rows)
    return Tokens.__new__(Tokens)._set(selected, field._shape, device, count)


def with_shape(rows: Rows, shape: tuple[int, ...], device: torch.device) -> Tokens:
    return Tokens.__new__(Tokens)._set(rows, shape, device, None)


def shape_of(field: Tokens) -> tuple[int, ...]:
    """Return the padded shape of one row: `(tokens,)` or `(completions, tokens)`."""
    return field._shape


def add_padding(field: Tokens, extra: int) -> Tokens:
    return with_shape(field._rows, tuple(size + extra for size in field._shape), field._device)


def whole_batch_count(field: Tokens) -> TokenCount | None:
    return field._count


def host_lengths(field: Tokens) -> Ints:
    """Return `field.lengths` as an array, which can be read without waiting for a GPU."""
    slots = field._shape[0] if field._grouped else 1
    counts = [[len(s.scored) for s in row] + [0] * (slots - len(row)) for row in field._rows]
    return np.array(counts, np.int64).reshape(len(field), *field._shape[:-1])


def pad_to_field(field: Tokens, values: Tensor) -> Tensor:
    """Scatter `[scored tokens, ...]` into the field's zero-padded `[rows, tokens, ...]`."""
    # Indexing by a mask on the GPU would wait for its count, in forward and again in backward.
    mask = np.arange(field._shape[-1]) < host_lengths(field)[..., None]
    index = torch.from_numpy(np.stack(mask.nonzero())).to(values.device, non_blocking=True)
    return values.new_zeros((*mask.shape, *values.shape[1:])).index_put(index.unbind(), values)


def distinct_inputs(sequences: Iterable[TokenSequence]) -> list[TokenSequence]:
    """Deduplicate sequences by `key`, keeping the one with the longest `inputs`."""
    longest: dict[Hashable, TokenSequence] = {}
    for seq in sequences:
        if seq.can_run and len(seq.inputs) > len(longest.setdefault(seq.key, seq).inputs):
            longest[seq.key] = seq
    return list(longest.values())


def common_prefix_length(first: Sequence[int] | Ints, second: Sequence[int] | Ints) -> int:
    shortest = min(len(first), len(second))
    differing = np.flatnonzero(np.asarray(first[:shortest]) != np.asarray(second[:shortest]))
    return int(differing[0]) if len(differing) else shortest
