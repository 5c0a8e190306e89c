"""Decoding with a static KV cache, for models that run on a packed layout.

The cache is allocated once, and prompts are prefilled without padding. The model keeps no cache
of its own: the backends in `cached_attention.py` answer its attention calls from ours.

Each row has a slot for its own tokens. If rows have the same prompt, as a group of rollouts does,
prompts go in a second cache, where each is stored once and attended to once.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from objectives_core.contract.tokens import Ints, TokenSequence
from objectives_core.generation.cached_attention import (
    Append,
    DecodeStep,
    KVCache,
    Prefill,
    Span,
    prompt_grid,
)
from objectives_core.generation.cuda_graph import GraphedStep, GraphRecord
from objectives_core.generation.decoders import Decoder, Past, Pasts, position_offsets
from objectives_core.generation.sampling import group_by_prompt
from objectives_core.models.lm_head import LMHead
from objectives_core.models.memory import sampling_bytes
from objectives_core.models.packing import Layout, split_by_budget
from objectives_core.models.runner import Runner
from objectives_core.models.scorer import last_token_only

# A CUDA graph is captured anew when its rows halve, down to this many, or its keys grow by a step.
_FEWEST_GRAPH_ROWS, _GRAPH_LENGTH_STEP = 16, 256


@dataclass(frozen=True, eq=False)
class _Shared:
    """A copy of one prompt's keys and values, which the pasts of its rows have in common."""

    length: int
    states: list[list[Tensor]]


class StaticKVCacheDecoder(Decoder):
    def __init__(self, runner: Runner, max_length: int, graphs: GraphRecord | None = None) -> None:
        self._runner, self._max_length = runner, max_length
        self._graphed = graphs and GraphedStep(graphs, runner.device)
        self._copies: dict[int, _Shared] = {}  # By slot in the cache of prompts.
        room = sampling_bytes(runner, runner.runtime.token_budget) // 2
        self._patches = runner.layer_patches(weight_cache_bytes=room)

    @cached_property
    def _head(self) -> LMHead:
        """Fetched after a forward, as under FSDP that is what gathers it."""
        return self._runner.head(1.0)

    def start(self, prompts: Sequence[TokenSequence], pasts: Pasts = ()) -> Tensor:
        known = {row: past for row, past in enumerate(pasts) if past is not None}
        fresh = [row for row in range(len(prompts)) if row not in known]
        groups = [[fresh[n] for n in group] for group in group_by_prompt(prompts[r] for r in fresh)]
        shares = len(groups) < len(fresh)

        # All of these are by row. Tokens before `_starts` are in the cache of prompts.
        self._slots = np.arange(len(prompts))
        self._lengths = np.array([len(prompt.ids) for prompt in prompts])
        self._offsets = position_offsets(self._runner, prompts)
        self._prompt_slots, self._starts = np.zeros((2, len(prompts)), np.int64)
        for slot, rows in enumerate(groups if shares else ()):
            self._prompt_slots[rows], self._starts[rows] = slot, self._lengths[rows]
        slot_of: dict[_Shared, int] = {}
        for row, past in known.items():
            if shared := past.shared:
                slot = slot_of.setdefault(shared, shares * len(groups) + len(slot_of))
                self._prompt_slots[row], self._starts[row] = slot, shared.length
        self._group_sizes = Counter(self._prompt_slots.tolist())

        room = np.full(len(prompts), self._max_length - self._lengths.max())
        for row, past in known.items():
            room[row] = past.room or room[row]
        self._own = KVCache(len(prompts), int((self._lengths - self._starts + room).max()))
        self._prompts = KVCache(int(self._prompt_slots.max()) + 1, int(self._starts.max()))
        for shared, slot in slot_of.items():
            self._prompts.load(slot, shared.states)
        logits = self._resume(prompts, known) | self._prefill(prompts, groups, shares)
        return torch.stack([logits[row] for row in range(len(prompts))])

    def extend(self, rows: list[int], tokens: list[int]) -> Tensor:
        by_row = self._slots, self._lengths, self._offsets, self._prompt_slots, self._starts
        self._slots, self._lengths, self._offsets, self._prompt_slots, self._starts = (
            values[rows] for values in by_row
        )
        self._compact()
        states = self._decode(np.array(tokens))
        self._lengths = self._lengths + 1
        return self._head(states[self._runner.tensor(self._slots)])

    def past(self, row: int) -> Past:
        length, start, slot = (
            int(x[row]) for x in (self._lengths, self._starts, self._prompt_slots)
        )
        if start and slot not in self._copies:
            self._copies[slot] = _Shared(start, self._prompts.copy(slot, start))
        states = self._own.copy(int(self._slots[row]), length - start)
        size = length - start + start / self._group_sizes[slot]
        return Past(length, size, states, self._copies[slot] if start else None)

    def _decode(self, tokens: Ints) -> Tensor:
        """Run one token of each row, and return the states by slot."""
        order, runner = self._slots.argsort(), self._runner
        graphed = self._graphed if self._graphed and not self._graphed.record.failed else None
        lengths = int((self._lengths - self._starts).max()) + 1, int(self._starts.max())
        rows, grid_shape = len(order), None
        if graphed:
            rows, lengths, grid_shape = self._fixed_shape(rows, lengths[0])
        grid, cells = prompt_grid(self._prompt_slots[order], grid_shape)
        by_row = np.stack([tokens, self._lengths + self._offsets, self._lengths, self._starts])
        # A row of padding writes to a slot that is free.
        by_slot = np.pad(np.vstack([by_row[:, order], cells]), [(0, 0), (0, rows - len(order))])
        own, prompts, patches = self._own, self._prompts, self._patches

        def forward(by_slot: Tensor, grid: Tensor) -> Tensor:
            step = DecodeStep(own, prompts, lengths, by_slot[2:], grid)
            return runner.forward_packed(by_slot[0], by_slot[1], step, patches=patches)

        if graphed:
            return graphed(forward, [by_slot, grid], (rows, lengths))
        return forward(runner.tensor(by_slot), runner.tensor(grid))

    def _fixed_shape(self, count: int, length: int) -> tuple[int, tuple[int, int], tuple[int, int]]:
        """Round up the rows, the keys of both caches and the grid, so that they seldom change."""
        rows = self._own.slots
        while rows // 2 >= max(count, _FEWEST_GRAPH_ROWS):
            rows //= 2
        length = min(length + -length % _GRAPH_LENGTH_STEP, self._own.length)
        grid = self._prompts.slots, max(self._group_sizes.values())
        return rows, (length, self._prompts.length), grid

    def _prefill(
        self, prompts: Sequence[TokenSequence], groups: list[list[int]], shares: bool
    ) -> dict[int, Tensor]:
        """Run each distinct prompt once, and return its rows' logits."""
        runner, layout, logits = self._runner, self._runner.plan.layout, dict[int, Tensor]()
        distinct = [last_token_only(prompts[rows[0]]) for rows in groups]
        for numbers in split_by_budget(
            [[s] for s in distinct], layout, runner.runtime.token_budget
        ):
            row = runner.pack([distinct[number] for number in numbers], layout)
            slots = numbers if shares else [groups[number][0] for number in numbers]
            pairs = zip(slots, row.paths, strict=True)
            places = [np.broadcast_arrays(slot, np.arange(len(path)), path) for slot, path in pairs]
            index, attention = (
                runner.tensor(np.concatenate(places, 1)),
                runner.attention(row.segments),
            )
            prefill = Prefill(attention, self._prompts if shares else self._own, index)
            ends = np.array([path[-1] for path in row.paths])
            states = runner.forward_packed(
                row.ids, row.positions, prefill, np.unique(ends), self._patches, row.images
            )
            for number, values in zip(numbers, self._last_logits(states, ends), strict=True):
                logits |= dict.fromkeys(groups[number], values)
        return logits

    def _resume(
        self, prompts: Sequence[TokenSequence], pasts: dict[int, Past]
    ) -> dict[int, Tensor]:
        """Put each past in its row's slot, run only the tokens after it, and return the logits."""
        runner, rows, logits = self._runner, list(pasts), dict[int, Tensor]()
        for row, past in pasts.items():
            self._own.load(row, past.states)
            past.states.clear()  # Or it would be held twice.
        tails = [prompts[row].ids[pasts[row].length :] for row in rows]
        costs = [[last_token_only(TokenSequence.of(tail, ()))] for tail in tails]
        for numbers in split_by_budget(costs, Layout.PACKED, runner.runtime.token_budget):
            spans = [
                Span(
                    row,
                    self._prompt_slots[row],
                    self._starts[row],
                    pasts[row].length,
                    self._lengths[row],
                )
                for row in (rows[number] for number in numbers)
            ]
            ids = np.concatenate([tails[number] for number in numbers])
            positions = [np.arange(s.first, s.end) + self._offsets[s.slot] for s in spans]
            ends = np.cumsum([len(tails[number]) for number in numbers]) - 1
            append = Append(self._own, self._prompts, spans, runner.device)
            states = runner.forward_packed(
                ids, np.concatenate(positions), append, ends, self._patches
            )
            logits.update(
                zip((s.slot for s in spans), self._last_logits(states, ends), strict=True)
            )
        return logits

    def _last_logits(self, states: Tensor, ends: Ints) -> Tensor:
        return self._head(states[self._runner.tensor(ends)])

    def _compact(self) -> None:
        """Move rows into the slots that finished rows left, so that the first slots are in use."""
        count = len(self._slots)
        moving = np.flatnonzero(self._slots >= count)
        for row, free in zip(moving, np.setdiff1d(np.arange(count), self._slots), strict=True):
            self._own.move(self._slots[row], free, self._lengths[row] - self._starts[row])
            self._slots[row] = free
