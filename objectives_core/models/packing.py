"""Sequence packing and prefix sharing for a forward pass, and splitting rows by a token budget."""

import enum
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from objectives_core.contract.images import PlacedImage
from objectives_core.contract.pattern import Bools
from objectives_core.contract.tokens import Ints, TokenSequence, common_prefix_length


class Layout(enum.StrEnum):
    """How sequences are arranged for one forward pass, fastest first."""

    TREE = "tree"
    """One packed row that holds a prefix tree, so that a common prefix runs once."""
    PACKED = "packed"
    """One packed row: the sequences concatenated, with no padding."""
    PLAIN = "plain"
    """A padded batch."""
    SINGLE = "plain, one sequence at a time"


PACKED_LAYOUTS = (Layout.TREE, Layout.PACKED)
# A custom attention mask runs in blocks of this many queries, each over only its unmasked keys.
CUSTOM_MASK_BLOCK = 128
# A shared prompt between these multiples of the token budget may exceed it. From the first on,
# running it again costs twice what recomputing does. By the second, a low budget splits any group.
_MIN_EXCESS_PROMPT, _MAX_EXCESS_PROMPT = 0.5, 8
# As a fraction of the budget. A shorter prefix saves less than bin packing by size does.
_MIN_SHARED_PREFIX = 1 / 8


@dataclass(frozen=True)
class Segment:
    """The next `length` tokens of a packed row. `path` indexes their keys, and ends with them."""

    length: int
    path: Ints
    mask: Bools | None = None
    """`[length, len(path)]`: a custom attention mask. With one, `path` may be in any order."""
    sees_ahead: Bools | None = None
    """`[length, length]`: which later tokens each token sees too, as within some models' images."""


@dataclass(frozen=True)
class PackedRow:
    ids: Ints
    positions: Ints
    """`[tokens]`, or `[axes, tokens]` for multimodal RoPE."""
    segments: list[Segment]
    paths: list[Ints]
    """For each sequence, in the caller's order: the indices of its tokens in `ids`."""
    images: tuple[PlacedImage, ...] = ()
    """In the order of their tokens in `ids`."""


def _lexicographic(ids: Ints) -> bytes:
    """A sort key that puts sequences with a common prefix side by side."""
    return ids.astype(">u8").tobytes()


def _walk_prefix_tree(
    sequences: Sequence[TokenSequence], share: bool
) -> Iterator[tuple[int, Ints, int]]:
    """Yield each sequence's index, its input ids, and the length of the prefix that it reuses.

    In sorted order, a sequence's longest common prefix is with its neighbour, so this walks the
    prefix tree depth first. A sequence with a custom attention mask shares no prefix.
    """
    inputs = [sequence.inputs for sequence in sequences]
    contents = [s.content[: len(ids)] for s, ids in zip(sequences, inputs, strict=True)]
    order: Sequence[int] = range(len(inputs))
    if share:
        order = sorted(order, key=lambda index: _lexicographic(contents[index]))
    previous = np.empty(0, np.int64)
    for index in order:
        causal = sequences[index].custom_mask is None
        prefix_len = common_prefix_length(previous, contents[index]) if share and causal else 0
        yield index, inputs[index], prefix_len
        previous = contents[index] if causal else previous[:0]


def pack(sequences: Sequence[TokenSequence], share: bool) -> PackedRow:
    """Concatenate sequences into one row. With `share`, a common prefix is stored once."""
    segments: list[Segment] = []
    ids, positions, paths = [], [], {}
    path, offset = np.empty(0, np.int64), 0
    for index, inputs, prefix_len in _walk_prefix_tree(sequences, share):
        new_len = len(inputs) - prefix_len
        path = np.concatenate([path[:prefix_len], np.arange(offset, offset + new_len)])
        paths[index] = path
        offset += new_len
        if custom_mask := sequences[index].custom_mask:
            ids.append(inputs)
            positions.append(custom_mask.positions)
            segments += _custom_mask_segments(custom_mask.sees, path)
        elif new_len:
            ids.append(inputs[prefix_len:])
            positions.append(np.arange(prefix_len, len(inputs)))
            segments.append(Segment(new_len, path))
    in_order = [paths[index] for index in range(len(sequences))]
    return PackedRow(np.concatenate(ids), np.concatenate(positions), segments, in_order)


def _custom_mask_segments(mask: Bools, path: Ints) -> Iterator[Segment]:
    for start in range(0, len(mask), CUSTOM_MASK_BLOCK):
        block = mask[start : start + CUSTOM_MASK_BLOCK]
        keys = np.flatnonzero(block.any(0))
        yield Segment(len(block), path[keys], block[:, keys])


def count_tokens(sequences: Sequence[TokenSequence], layout: Layout) -> int:
    """Count the tokens of a forward pass over these sequences, padding included."""
    if layout in PACKED_LAYOUTS:
        walk = _walk_prefix_tree(sequences, share=layout is Layout.TREE)
        return sum(len(inputs) - prefix_len for _, inputs, prefix_len in walk)
    lengths = [len(sequence.ids) for sequence in sequences]
    return len(lengths) * max(lengths, default=0) if layout is Layout.PLAIN else sum(lengths)


def split_by_budget(
    rows: Sequence[Sequence[TokenSequence]], layout: Layout, budget: int
) -> list[list[int]]:
    """Group row indices so that each group fits the token budget. A longer row runs alone."""
    return split_across_ranks(1, rows, layout, budget)[0]


def split_across_ranks(
    world_size: int,
    rows: Sequence[Sequence[TokenSequence]],
    layout: Layout,
    budget: int,
    *,
    recomputes: bool = False,
) -> list[list[list[int]]]:
    """Balance the rows' tokens over the ranks, and return each rank's `split_by_budget`.

    If backward `recomputes` what is over the budget, a group may exceed it by a long shared prompt.
    """
    sizes = [count_tokens(row, layout) for row in rows]
    share = -(-sum(sizes) // world_size)

    def with_excess(prompt: int) -> int:
        may_exceed = _MIN_EXCESS_PROMPT * budget < prompt <= _MAX_EXCESS_PROMPT * budget
        return min(budget + prompt if may_exceed else budget, share)

    if layout is Layout.TREE:
        bundles = _bundle_by_prompt(rows, sizes, with_excess) if recomputes else []
        if len(bundles) < world_size:  # A rank would be idle.
            bundles = _bundle_by_prompt(rows, sizes, lambda _: min(budget, share))
    else:
        bundles = [_Bundle([row], size) for row, size in enumerate(sizes)]
    bins = balance_load([bundle.tokens for bundle in bundles], world_size)
    per_rank = [[bundles[index] for index in indices] for indices in bins]
    if layout is Layout.TREE:
        per_rank = [_merge_by_prefix(assigned, budget) for assigned in per_rank]
    return [_first_fit_decreasing(assigned, rows, layout, budget) for assigned in per_rank]


def balance_load(costs: Sequence[int], num_bins: int) -> list[list[int]]:
    """Assign indices to bins greedily: the costliest first, each to the least loaded bin."""
    bins: list[list[int]] = [[] for _ in range(num_bins)]
    loads = [0] * num_bins
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        lightest = loads.index(min(loads))
        bins[lightest].append(index)
        loads[lightest] += costs[index]
    return bins


@dataclass
class _Bundle:
    """Rows that run in the same forward pass."""

    rows: list[int]
    tokens: int
    prompt: Ints = field(default_factory=lambda: np.empty(0, np.int64))


def _bundle_by_prompt(
    rows: Sequence[Sequence[TokenSequence]], sizes: list[int], max_tokens: Callable[[int], int]
) -> list[_Bundle]:
    """Keep rows with one prompt, such as a group of rollouts, together so that it runs once."""
    bundles: list[_Bundle] = []
    open_bundles: dict[bytes, _Bundle] = {}
    for index, (row, size) in enumerate(zip(rows, sizes, strict=True)):
        is_causal = row and not row[0].custom_mask
        prompt = row[0].content[: row[0].scored[0]] if is_causal else np.empty(0, np.int64)
        bundle = open_bundles.get(prompt.tobytes()) if len(prompt) > 1 else None
        if bundle is not None and bundle.tokens + size - len(prompt) <= max_tokens(len(prompt)):
            bundle.rows.append(index)
            bundle.tokens += size - len(prompt)
        else:
            open_bundles[prompt.tobytes()] = _Bundle([index], size, prompt)
            bundles.append(open_bundles[prompt.tobytes()])
    return bundles


def _merge_by_prefix(bundles: list[_Bundle], budget: int) -> list[_Bundle]:
    """Join bundles whose prompts start alike, as questions on one document do, while they fit."""
    if not bundles:
        return []
    by_prompt = sorted(bundles, key=lambda bundle: _lexicographic(bundle.prompt))
    into = by_prompt[0]
    for previous, bundle in pairwise(by_prompt):
        shared = common_prefix_length(previous.prompt, bundle.prompt)
        added = bundle.tokens - shared
        if shared >= _MIN_SHARED_PREFIX * budget and into.tokens + added <= budget:
            into.rows += bundle.rows
            into.tokens += added
            bundle.rows = []
        else:
            into = bundle
    return [bundle for bundle in bundles if bundle.rows]


def _first_fit_decreasing(
    bundles: list[_Bundle], rows: Sequence[Sequence[TokenSequence]], layout: Layout, budget: int
) -> list[list[int]]:
    """Bin-pack the bundles, largest first. A padded group is therefore as wide as its first row."""

    def width(bundle: _Bundle) -> int:
        return max((len(sequence.ids) for sequence in rows[bundle.rows[0]]), default=0)

    padded = layout is Layout.PLAIN
    groups: list[_Bundle] = []
    for bundle in sorted(bundles, key=lambda item: -(width(item) if padded else item.tokens)):
        for group in groups:
            cost = len(rows[bundle.rows[0]]) * width(group) if padded else bundle.tokens
            if group.tokens + cost <= budget:
                group.rows += bundle.rows
                group.tokens += cost
                break
        else:
            groups.append(bundle)
    return [sorted(group.rows) for group in groups]
