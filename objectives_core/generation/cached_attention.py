"""Attention backends that write to a static KV cache and read from it."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from objectives_core.contract.tokens import Ints
from objectives_core.models.attention import (
    AttentionBackend,
    AttentionInputs,
    MaskRule,
    attend_segment,
)
from objectives_core.models.hardware import matmul_dtype, to_device

# Finite, so that a part in which a window hides every key gets the weight 0, and not NaN.
_MASKED = -1e30


class KVCache:
    """Keys and values for each attention call of a forward: `[slots, kv_heads, length, dim]`."""

    def __init__(self, slots: int, length: int) -> None:
        self.slots, self.length, self._layers = slots, length, list[list[Tensor]]()

    def layer(self, call: int, like: list[Tensor]) -> list[Tensor]:
        """Return a call's keys and values. The first use allocates them, like `[heads, ·, dim]`."""
        if call == len(self._layers):
            shapes = [(self.slots, len(x), self.length, x.shape[-1]) for x in like]
            # RoPE returns float32 keys, which autocast would cast again for every token.
            dtype = matmul_dtype(like[1])
            self._layers.append([like[0].new_zeros(shape, dtype=dtype) for shape in shapes])
        return self._layers[call]

    def __getitem__(self, call: int) -> list[Tensor]:
        return self._layers[call]

    def write(self, call: int, slots: Tensor, places: Tensor, states: list[Tensor]) -> list[Tensor]:
        """Store keys and values, each `[kv_heads, tokens, dim]`, and return the call's cache."""
        for cached, new in zip(self.layer(call, states), states, strict=True):
            cached[slots, :, places] = new.transpose(0, 1).to(cached.dtype)
        return self._layers[call]

    def copy(self, slot: int, length: int) -> list[list[Tensor]]:
        return [[x[slot, :, :length].clone() for x in pair] for pair in self._layers]

    def load(self, slot: int, copied: list[list[Tensor]]) -> None:
        for call, states in enumerate(copied):
            for cached, values in zip(self.layer(call, states), states, strict=True):
                cached[slot, :, : values.shape[1]] = values

    def move(self, slot: int, to: int, length: int) -> None:
        for tensor in (tensor for pair in self._layers for tensor in pair):
            tensor[to, :, :length] = tensor[slot, :, :length]


@dataclass
class Prefill(AttentionBackend):
    """Attends as in training, and writes each prompt's keys and values to its slot."""

    attention: AttentionBackend
    cache: KVCache
    index: Tensor  # [3, cached tokens]: the slot, the position in it, and the place in the row.

    def attend(self, inputs: AttentionInputs) -> Tensor:
        slots, places, sources = self.index
        states = [x[0][:, sources] for x in (inputs.key, inputs.value)]
        self.cache.write(self.calls, slots, places, states)
        return self.attention.attend(inputs)


class Span(NamedTuple):
    """One row's new tokens, which are at the positions from `first` up to `end`."""

    slot: int
    prompt_slot: int
    start: int
    """The number of its tokens that are in the cache of prompts."""
    first: int
    end: int


class Append(AttentionBackend):
    """Attends for a packed row that holds several new tokens for each of some slots."""

    def __init__(
        self, own: KVCache, prompts: KVCache, spans: list[Span], device: torch.device
    ) -> None:
        self._own, self._prompts, self._spans = own, prompts, spans
        places = [np.broadcast_arrays(s.slot, np.arange(s.first, s.end) - s.start) for s in spans]
        self._slots, self._places = to_device(np.concatenate(places, axis=1), device)

    def attend(self, inputs: AttentionInputs) -> Tensor:
        new = [inputs.key[0], inputs.value[0]]
        own, outputs = self._own.write(self.calls, self._slots, self._places, new), []
        queries = inputs.query.to(own[0].dtype).split([s.end - s.first for s in self._spans], dim=2)
        for query, span in zip(queries, self._spans, strict=True):
            states = [x[None, span.slot, :, : span.end - span.start] for x in own]
            if span.start:
                heads = (
                    x[None, span.prompt_slot, :, : span.start] for x in self._prompts[self.calls]
                )
                states = [torch.cat(parts, dim=2) for parts in zip(heads, states, strict=True)]
            outputs.append(attend_segment(query, states[0], states[1], None, inputs))
        return torch.cat(outputs, dim=2).transpose(1, 2).contiguous()


def prompt_grid(prompt_slots: Ints, shape: tuple[int, int] | None = None) -> tuple[Ints, Ints]:
    """Arrange the rows as `[prompts, members]`. Also return each row's cell in that grid.

    A gap repeats row 0, and is never read.
    """
    members = np.tril(prompt_slots[:, None] == prompt_slots, -1).sum(1)
    grid = np.zeros(shape or (prompt_slots.max() + 1, members.max() + 1), np.int64)
    grid[prompt_slots, members] = np.arange(len(prompt_slots))
    return grid, prompt_slots * grid.shape[1] + members


class DecodeStep(AttentionBackend):
    """Attends for a packed row that holds one new token for each slot in use.

    A prompt's rows attend to it together, as one sequence of queries. That result and the one for
    a row's own tokens are then weighted by their log-sum-exp, as in Hydragen (arXiv:2402.05099).
    """

    def __init__(
        self,
        own: KVCache,
        prompts: KVCache,
        lengths: tuple[int, int],
        by_slot: Tensor,
        grid: Tensor,
    ) -> None:
        """`lengths` bound the keys that are read from the two caches.

        `by_slot` is `[3, rows]`: the new token's position, how many of the row's tokens are in the
        cache of prompts, and its cell in `grid`.
        """
        self._own, self._prompts, self._grid = own, prompts, grid
        self._own_length, self._prompt_length = lengths
        self._positions, self._starts, self._cells = by_slot
        self._slots = torch.arange(by_slot.shape[1], device=by_slot.device)
        self._places = self._positions - self._starts
        self._masks: dict[MaskRule, tuple[Tensor, Tensor]] = {}

    def attend(self, inputs: AttentionInputs) -> Tensor:
        new, rows = [inputs.key[0], inputs.value[0]], len(self._slots)
        own = self._own.write(self.calls, self._slots, self._places, new)
        keys, values = (x[:rows, :, : self._own_length] for x in own)
        # GQA: the heads that share a KV head act as several queries of it, so no key is copied.
        query = inputs.query[0].transpose(0, 1).to(keys.dtype).contiguous()
        query = query.unflatten(1, (keys.shape[1], -1))  # [rows, kv_heads, repeats, dim]
        own_mask, prompt_mask = self._masks_for(inputs.rule, query)
        sinks = inputs.sinks
        if not self._prompt_length and inputs.softcap is None and sinks is None:
            output = scaled_dot_product_attention(
                query, keys, values, own_mask, scale=inputs.scaling
            )
        else:
            output, lse = _attend(query, keys, values, own_mask, inputs)
            if self._prompt_length:
                other, other_lse = self._attend_to_prompts(query, prompt_mask, inputs)
                weight = (other_lse - lse).sigmoid()[..., None]
                output, lse = output.float().lerp(other.float(), weight), lse.logaddexp(other_lse)
            if sinks is not None:  # A sink is one more key, whose value is 0.
                output = output * (lse - sinks.view(lse.shape[1:])).sigmoid()[..., None]
        return output.to(values.dtype).reshape(1, rows, inputs.query.shape[1], -1)

    def _attend_to_prompts(
        self, query: Tensor, mask: Tensor, inputs: AttentionInputs
    ) -> tuple[Tensor, Tensor]:
        count, members = self._grid.shape
        keys, values = (x[:count, :, : self._prompt_length] for x in self._prompts[self.calls])
        together = query[self._grid].transpose(1, 2).flatten(2, 3)  # [prompts, kv_heads, ·, dim]
        output, lse = (
            x.unflatten(2, (members, -1)).transpose(1, 2).flatten(0, 1)[self._cells]
            for x in _attend(together, keys, values, mask, inputs)
        )
        return output, lse

    def _masks_for(self, rule: MaskRule, query: Tensor) -> tuple[Tensor, Tensor]:
        """Return the additive masks for the rows' own tokens and for their prompts."""
        if rule not in self._masks:
            at, starts = self._positions.view(-1, 1, 1, 1), self._starts.view(-1, 1, 1, 1)
            own, prompt = (
                torch.arange(length, device=at.device).view(1, 1, 1, -1)
                for length in (self._own_length, self._prompt_length)
            )
            sees_own = rule.allows(at, own + starts) & (own + starts <= at)
            sees_prompt = (rule.allows(at, prompt) & (prompt < starts))[:, 0, 0][self._grid]
            sees_prompt = sees_prompt.repeat_interleave(query.shape[2], dim=1)[:, None]
            masks = (torch.where(x, 0.0, _MASKED).to(query.dtype) for x in (sees_own, sees_prompt))
            self._masks[rule] = next(masks), next(masks)
        return self._masks[rule]


def _attend(
    query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, inputs: AttentionInputs
) -> tuple[Tensor, Tensor]:
    """Return attention's output, and the float32 log-sum-exp of each query's scores."""
    scale, cap = inputs.scaling or query.shape[-1] ** -0.5, inputs.softcap
    if query.is_cpu and cap is None and keys.shape[-1] == values.shape[-1]:
        kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        output, lse = kernel(query, keys, values, attn_mask=mask, scale=scale)
        return output, lse
    scores = (query @ keys.mT).float() * scale
    scores = (scores if cap is None else torch.tanh(scores / cap) * cap) + mask
    return scores.softmax(-1).to(values.dtype) @ values, scores.logsumexp(-1)
