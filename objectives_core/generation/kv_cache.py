"""Decoding with a static KV cache, for models that run on a packed layout.

The cache is allocated once, and prompts are prefilled without padding. The model keeps no cache
of its own: an attention backend answers its attention calls from ours, in the order they come.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import inf

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from objectives_core.contract.tokens import Ints, TokenSequence
from objectives_core.generation.decoders import Decoder, Past, Pasts, position_offsets
from objectives_core.generation.sampling import group_by_prompt
from objectives_core.models.attention import (
    AttentionBackend,
    AttentionInputs,
    MaskRule,
    attend_segment,
    softcap_attention,
)
from objectives_core.models.hardware import matmul_dtype
from objectives_core.models.lm_head import LMHead
from objectives_core.models.memory import sampling_bytes
from objectives_core.models.packing import Layout, split_by_budget
from objectives_core.models.runner import Runner
from objectives_core.models.scorer import last_token_only

# Keys and values for each attention call, `[slots, kv_heads, max_length, head_dim]`.
KVCache = list[tuple[Tensor, Tensor]]


class StaticKVCacheDecoder(Decoder):
    def __init__(self, runner: Runner, max_length: int) -> None:
        self._runner, self._max_length = runner, max_length
        self._cache: KVCache = []
        room = sampling_bytes(runner, runner.runtime.token_budget) // 2
        self._patches = runner.layer_patches(weight_cache_bytes=room)

    @cached_property
    def _head(self) -> LMHead:
        """Fetched after a forward, as under FSDP that is what gathers it."""
        return self._runner.head(1.0)

    def start(self, prompts: Sequence[TokenSequence], pasts: Pasts = ()) -> Tensor:
        self._slots = np.arange(len(prompts))
        self._lengths = np.array([len(prompt.ids) for prompt in prompts])
        self._offsets = position_offsets(self._runner, prompts)  # By row.
        known = {slot: past for slot, past in enumerate(pasts) if past is not None}
        logits = self._resume(prompts, known) if known else {}
        logits |= self._prefill(prompts, [n for n in range(len(prompts)) if n not in known])
        return torch.stack([logits[slot] for slot in range(len(prompts))])

    def past(self, row: int) -> Past:
        slot, length = self._slots[row], int(self._lengths[row])
        return Past(length, [[x[slot, :, :length].clone() for x in pair] for pair in self._cache])

    def _prefill(self, prompts: Sequence[TokenSequence], slots: list[int]) -> dict[int, Tensor]:
        """Run each distinct prompt once, and copy its keys and values to its rows' slots."""
        runner, layout = self._runner, self._runner.plan.layout
        groups = group_by_prompt(prompts[slot] for slot in slots)
        slots_by_prompt = [[slots[number] for number in group] for group in groups]
        distinct = [last_token_only(prompts[same[0]]) for same in slots_by_prompt]
        logits_by_slot: dict[int, Tensor] = {}
        for group in split_by_budget([[s] for s in distinct], layout, runner.runtime.token_budget):
            row = runner.pack([distinct[number] for number in group], layout)
            copies = [(slots_by_prompt[n], path) for n, path in zip(group, row.paths, strict=True)]
            index = runner.tensor(_copy_index(copies))
            attention = runner.attention(row.segments)
            prefill = _Prefill(attention, self._cache, index, len(prompts), self._max_length)
            ends = np.array([path[-1] for path in row.paths])
            needed = np.unique(ends)
            states = runner.forward_packed(
                row.ids, row.positions, prefill, needed, self._patches, row.images
            )
            logits = self._head(states[runner.tensor(ends)])
            for (same, _), prompt_logits in zip(copies, logits, strict=True):
                logits_by_slot |= dict.fromkeys(same, prompt_logits)
        return logits_by_slot

    def _resume(
        self, prompts: Sequence[TokenSequence], pasts: dict[int, Past]
    ) -> dict[int, Tensor]:
        """Put each past in its slot, and run only the tokens after it."""
        runner, slots, logits_by_slot = self._runner, list(pasts), dict[int, Tensor]()
        for keys, values in pasts[slots[0]].states:
            self._cache.append(_allocate(keys[None], values[None], len(prompts), self._max_length))
        for slot, past in pasts.items():
            for pair, states in zip(self._cache, past.states, strict=True):
                pair[0][slot, :, : past.length], pair[1][slot, :, : past.length] = states
            past.states.clear()  # Or the cache would be held twice.
        tails = [prompts[slot].ids[pasts[slot].length :] for slot in slots]
        rows = [[last_token_only(TokenSequence.of(tail, ()))] for tail in tails]
        for group in split_by_budget(rows, Layout.PACKED, runner.runtime.token_budget):
            spans = [(slots[n], pasts[slots[n]].length, self._lengths[slots[n]]) for n in group]
            ids = np.concatenate([tails[number] for number in group])
            positions = np.concatenate([np.arange(a, b) + self._offsets[n] for n, a, b in spans])
            ends = np.cumsum([len(tails[number]) for number in group]) - 1
            append = _Append(self._cache, spans, runner)
            states = runner.forward_packed(ids, positions, append, ends, self._patches)
            logits = self._head(states[runner.tensor(ends)])
            logits_by_slot.update(zip((slots[number] for number in group), logits, strict=True))
        return logits_by_slot

    def extend(self, rows: list[int], tokens: list[int]) -> Tensor:
        self._slots, self._lengths = self._slots[rows], self._lengths[rows]
        self._offsets = self._offsets[rows]
        self._compact()
        by_slot = self._slots.argsort()
        positions = self._lengths[by_slot]
        step = _DecodeStep(self._cache, self._runner.tensor(positions), int(positions.max()) + 1)
        ids, positions = np.array(tokens)[by_slot], positions + self._offsets[by_slot]
        states = self._runner.forward_packed(ids, positions, step, patches=self._patches)
        self._lengths = self._lengths + 1
        return self._head(states[self._runner.tensor(self._slots)])

    def _compact(self) -> None:
        """Move rows into the slots that finished rows left, so that the first slots are in use."""
        count = len(self._slots)
        moving = np.flatnonzero(self._slots >= count)
        for row, free in zip(moving, np.setdiff1d(np.arange(count), self._slots), strict=True):
            slot, length = self._slots[row], self._lengths[row]
            for tensor in (tensor for pair in self._cache for tensor in pair):
                tensor[free, :, :length] = tensor[slot, :, :length]
            self._slots[row] = free


def _allocate(keys: Tensor, values: Tensor, slots: int, length: int) -> tuple[Tensor, Tensor]:
    first, second = (x.new_zeros(slots, x.shape[1], length, x.shape[3]) for x in (keys, values))
    return first, second


def _copy_index(copies: list[tuple[list[int], Ints]]) -> Ints:
    """Turn each prompt's slots and path in the packed row into `_Prefill.index`."""
    parts = (
        np.broadcast_arrays(slot, np.arange(len(path)), path)
        for slots, path in copies
        for slot in slots
    )
    return np.concatenate([np.stack(part) for part in parts], axis=1)


@dataclass
class _Prefill(AttentionBackend):
    """Attends as in training, and writes each prompt's keys and values to its slots."""

    attention: AttentionBackend
    cache: KVCache
    index: Tensor  # [3, cached tokens]: the slot, the position in it, and the place in the row.
    num_slots: int
    max_length: int

    def attend(self, inputs: AttentionInputs) -> Tensor:
        # RoPE returns float32 keys, which autocast would cast again for every token.
        new = [x.to(matmul_dtype(x)) for x in (inputs.key, inputs.value)]
        if self.calls == len(self.cache):
            self.cache.append(_allocate(new[0], new[1], self.num_slots, self.max_length))
        slots, positions, sources = self.index
        for cached, states in zip(self.cache[self.calls], new, strict=True):
            cached[slots, :, positions] = states[0].transpose(0, 1)[sources]
        return self.attention.attend(inputs)


class _Append(AttentionBackend):
    """Attends for a packed row that holds several new tokens for each of some slots."""

    def __init__(self, cache: KVCache, spans: list[tuple[int, int, int]], runner: Runner) -> None:
        """A span is a slot, and the first position and the end of its new tokens."""
        self._cache, self._spans = cache, spans
        places = [np.broadcast_arrays(slot, np.arange(start, end)) for slot, start, end in spans]
        self._slots, self._positions = runner.tensor(np.concatenate(places, axis=1))

    def attend(self, inputs: AttentionInputs) -> Tensor:
        keys, values = self._cache[self.calls]
        for cached, new in ((keys, inputs.key), (values, inputs.value)):
            cached[self._slots, :, self._positions] = new[0].transpose(0, 1).to(cached.dtype)
        queries = inputs.query.to(keys.dtype).split([e - s for _, s, e in self._spans], dim=2)
        outputs = [
            attend_segment(query, keys[None, n, :, :end], values[None, n, :, :end], None, inputs)
            for query, (n, _, end) in zip(queries, self._spans, strict=True)
        ]
        return torch.cat(outputs, dim=2).transpose(1, 2).contiguous()


class _DecodeStep(AttentionBackend):
    """Attends for a packed row that holds one new token for each slot in use."""

    def __init__(self, cache: KVCache, positions: Tensor, length: int) -> None:
        self._cache, self._positions, self._length = cache, positions, length
        self._slots = torch.arange(len(positions), device=positions.device)
        self._masks: dict[MaskRule, Tensor] = {}

    def attend(self, inputs: AttentionInputs) -> Tensor:
        keys, values = self._cache[self.calls]
        for cached, new in ((keys, inputs.key), (values, inputs.value)):
            cached[self._slots, :, self._positions] = new[0].transpose(0, 1).to(cached.dtype)
        rows, heads = len(self._slots), inputs.query.shape[1]
        keys, values = keys[:rows, :, : self._length], values[:rows, :, : self._length]
        # GQA: the heads that share a KV head act as several queries of it, so no key is copied.
        query = inputs.query[0].transpose(0, 1).contiguous().unflatten(1, (keys.shape[1], -1))
        mask = self._mask(inputs.rule).to(query.dtype)
        if inputs.softcap is None:
            output = scaled_dot_product_attention(query, keys, values, mask, scale=inputs.scaling)
        else:
            output = softcap_attention(query, keys, values, mask, inputs.scaling, inputs.softcap)
        return output.reshape(1, rows, heads, -1)

    def _mask(self, rule: MaskRule) -> Tensor:
        if rule not in self._masks:
            query = self._positions.view(-1, 1, 1, 1)
            key = torch.arange(self._length, device=query.device).view(1, 1, 1, -1)
            self._masks[rule] = torch.where(rule.allows(query, key) & (key <= query), 0.0, -inf)
        return self._masks[rule]
