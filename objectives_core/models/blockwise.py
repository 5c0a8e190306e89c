"""Causal attention for all the segments of a flat row, on a CPU.

torch's kernel scores every query against keys in runs of 512, hidden or not, and under a mask
against all of them. Given a block of queries at a time, it is spared most of the hidden ones.
"""

from collections.abc import Iterator, Sequence
from math import inf
from typing import Any

import torch
from torch import Tensor

from objectives_core.models.allocator import empty

# Smaller blocks waste fewer scores, but make less efficient products.
BLOCK = 128
# Backward gives each key head to one thread. From this many scores, each query head pays instead.
_SCORES_TO_SPREAD = 2**15


class Blocks:
    def __init__(self, queries: Sequence[int], keys: Sequence[int], gather: Tensor | None) -> None:
        """Each segment's numbers of queries and keys, and where the keys stand, if not in order."""
        self._gather, self._spans = gather, list[tuple[slice, slice]]()
        query = key = 0
        for own, seen in zip(queries, keys, strict=True):
            count = -(-own // BLOCK)
            for start, stop in ((own * n // count, own * (n + 1) // count) for n in range(count)):
                span = slice(query + start, query + stop), slice(key, key + seen - own + stop)
                self._spans.append(span)
            query, key = query + own, key + seen
        # Every block's mask is a lower right corner of this one.
        rows, columns = min(BLOCK, max(queries)), max(keys)
        self._mask = torch.full((rows, columns), -inf, device="cpu").triu_(columns - rows + 1)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """All are `[tokens, heads, width]`."""
        inputs = (each.contiguous() for each in (query, key, value))
        found: Tensor = _Attention.apply(*inputs, self, scale)  # type: ignore[no-untyped-call]
        return found

    def each(self, dtype: torch.dtype) -> Iterator[tuple[slice, slice, Tensor]]:
        """Its queries, its keys among those of `along_paths`, and its mask."""
        mask = self._mask.to(dtype)
        for own, seen in self._spans:
            yield own, seen, mask[own.start - own.stop :, seen.start - seen.stop :]

    def along_paths(self, states: Tensor) -> Tensor:
        if self._gather is None:
            return states
        found = empty(states, len(self._gather), *states.shape[1:])
        return torch.index_select(states, 0, self._gather, out=found)

    def summed_by_token(self, along_paths: Tensor, tokens: int) -> Tensor:
        if self._gather is None:
            return along_paths
        total = along_paths.new_zeros(tokens, *along_paths.shape[1:])
        return total.index_add_(0, self._gather, along_paths)


def _batched(states: Tensor, groups: int = 1) -> Tensor:
    """`[tokens, heads, ...]` as `[groups, heads / groups, tokens, ...]`."""
    return torch.unflatten(states, 1, (-1, groups)).transpose(0, 2)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, blocks: Blocks, scale: float | None
    ) -> Tensor:
        output = empty(query)
        totals = query.new_empty(query.shape[:2], dtype=torch.float32)
        queries, outputs, all_totals = map(_batched, (query, output, totals))
        keys, values = (_batched(blocks.along_paths(each)) for each in (key, value))
        for own, seen, mask in blocks.each(query.dtype):
            inputs = queries[:, :, own], keys[:, :, seen], values[:, :, seen]
            outputs[:, :, own], all_totals[:, :, own] = (
                torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
                    *inputs, attn_mask=mask, scale=scale
                )
            )
        ctx.blocks, ctx.scale = blocks, scale
        ctx.save_for_backward(query, key, value, output, totals)
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, totals = ctx.saved_tensors
        blocks, upstream, by_query = ctx.blocks, upstream.contiguous(), torch.empty_like(query)
        paths = [blocks.along_paths(each) for each in (key, value)]
        by_paths = [torch.zeros_like(each, dtype=torch.float32) for each in paths]
        for own, seen, mask in blocks.each(query.dtype):
            groups = query.shape[1] // key.shape[1] if mask.numel() >= _SCORES_TO_SPREAD else 1
            first, *others = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
                *(_batched(each[own], groups) for each in (upstream, query)),
                *(_batched(each[seen]).expand(groups, -1, -1, -1) for each in paths),
                *(_batched(each[own], groups) for each in (output, totals)),
                0.0,
                False,
                attn_mask=mask,
                scale=ctx.scale,
            )
            _batched(by_query[own], groups).copy_(first)
            for total, by_group in zip(by_paths, others, strict=True):
                for part in by_group.transpose(1, 2):
                    total[seen] += part
        return by_query, *(blocks.summed_by_token(x, len(key)) for x in by_paths), None, None
