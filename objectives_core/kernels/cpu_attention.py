"""Blockwise causal attention on a CPU, for all the segments of a packed row.

torch's kernel scores keys in tiles of 512 even if they are masked, and with an explicit mask it
scores all of them. Calling it on one block of queries at a time skips most masked keys,
both the later ones and those before a sliding window.
With GQA, the query heads of one KV head are stacked as one longer head, for larger matmuls.
"""

from collections.abc import Iterator, Sequence
from math import gcd, inf
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from objectives_core.kernels.cpu_allocator import empty
from objectives_core.models.autograd import first_order_only

# Smaller blocks waste fewer scores, but make less efficient matmuls.
BLOCK = 128
# Backward runs one thread per KV head. To use more, a block is split into parts at least this long.
_MIN_PART_ROWS = 48


class BlockwiseAttention:
    def __init__(self, q_lens: Sequence[int], k_lens: Sequence[int], gather: Tensor | None) -> None:
        """Take each segment's lengths. `gather` indexes their keys in the row; None if in order."""
        self._gather, self._spans = gather, list[tuple[slice, slice]]()
        q_start = k_start = 0
        for q_len, k_len in zip(q_lens, k_lens, strict=True):
            # The short block holds the earliest tokens, which have the fewest keys.
            for stop in range(q_len, 0, -BLOCK):
                block = slice(q_start + max(0, stop - BLOCK), q_start + stop)
                self._spans.append((block, slice(k_start, k_start + k_len - q_len + stop)))
            q_start, k_start = q_start + q_len, k_start + k_len
        self._mask_shape = min(BLOCK, max(q_lens)), max(k_lens)
        self._masks: dict[tuple[int, torch.dtype, int | None], Tensor] = {}

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float | None,
        window: int | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Attend causally. The inputs and the output are `[tokens, heads, head_dim]`."""
        sinks = None if sinks is None else sinks.float()
        output: Tensor = _BlockwiseAttentionFunction.apply(
            query, key, value, sinks, self, scale, window
        )  # type: ignore[no-untyped-call]
        return output

    def blocks(
        self, group: int, dtype: torch.dtype, window: int | None
    ) -> Iterator[tuple[slice, slice, Tensor]]:
        """Yield each block's slice of the stacked queries and the gathered keys, and its mask."""
        if (group, dtype, window) not in self._masks:
            # Every block's mask is a lower right corner of this one.
            queries, keys = self._mask_shape
            keys = min(keys, queries + window - 1) if window else keys
            hidden = torch.full((queries, keys), -inf, dtype=dtype, device="cpu")
            mask = hidden.triu(keys - queries + 1)
            if window:
                mask += hidden.tril_(keys - queries - window)
            self._masks[group, dtype, window] = mask.repeat_interleave(group, 0)
        mask = self._masks[group, dtype, window]
        for q_span, k_span in self._spans:
            if window:
                first = k_span.stop - (q_span.stop - q_span.start) - window + 1
                k_span = slice(max(k_span.start, first), k_span.stop)
            rows = slice(q_span.start * group, q_span.stop * group)
            yield rows, k_span, mask[rows.start - rows.stop :, k_span.start - k_span.stop :]

    def gather_keys(self, states: Tensor) -> Tensor:
        if self._gather is None:
            return states.contiguous()
        gathered = empty(states, len(self._gather), *states.shape[1:])
        return torch.index_select(states, 0, self._gather, out=gathered)

    def scatter_add_keys(self, gathered: Tensor, tokens: int) -> Tensor:
        if self._gather is None:
            return gathered
        total = gathered.new_zeros(tokens, *gathered.shape[1:])
        return total.index_add_(0, self._gather, gathered)


def _stack_heads(states: Tensor, kv_heads: int) -> Tensor:
    """Reshape `[tokens, heads, dim]` to `[tokens * heads / kv_heads, kv_heads, dim]`."""
    transposed = torch.unflatten(states, 1, (kv_heads, -1)).transpose(1, 2)
    return empty(transposed).copy_(transposed).flatten(0, 1)


def _unstack_heads(states: Tensor, tokens: int) -> Tensor:
    transposed = torch.unflatten(states, 0, (tokens, -1)).transpose(1, 2)
    return empty(transposed).copy_(transposed).flatten(1, 2)


def _split_padded(rows: Tensor, parts: int) -> Tensor:
    """Reshape to `[parts, rows / parts, ...]`, padded with zeros, which add to no gradient."""
    if padding := -len(rows) % parts:
        rows = pad(rows, (0, 0) * (rows.ndim - 1) + (0, padding))
    return torch.unflatten(rows, 0, (parts, -1))


class _BlockwiseAttentionFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        plan: BlockwiseAttention,
        scale: float | None,
        window: int | None,
    ) -> Tensor:
        stacked = _stack_heads(query, key.shape[1])
        output = empty(stacked)
        logsumexp = stacked.new_empty(stacked.shape[:2], dtype=torch.float32)
        queries, outputs, logsumexps, keys, values = (
            x.transpose(0, 1)[None]  # [1, kv_heads, tokens, ...]
            for x in (stacked, output, logsumexp, *map(plan.gather_keys, (key, value)))
        )
        flash_forward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        for q_span, k_span, mask in plan.blocks(len(stacked) // len(query), query.dtype, window):
            inputs = queries[:, :, q_span], keys[:, :, k_span], values[:, :, k_span]
            outputs[:, :, q_span], logsumexps[:, :, q_span] = flash_forward(
                *inputs, attn_mask=mask, scale=scale
            )
        if sinks is not None:
            # A sink only adds to softmax's denominator. Given that one, backward needs no change.
            sinks = sinks.view(key.shape[1], -1).T.repeat(len(query), 1)  # As `logsumexp`.
            output.mul_(torch.sigmoid(logsumexp - sinks)[..., None])
            logsumexp = torch.logaddexp(logsumexp, sinks)
        # o_proj saves the unstacked output anyway, so backward restacks it instead of saving both.
        output = _unstack_heads(output, len(query))
        ctx.plan, ctx.scale, ctx.window = plan, scale, window
        ctx.save_for_backward(stacked, key, value, output, logsumexp, sinks)
        return output

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, logsumexp, sinks = ctx.saved_tensors
        plan, tokens, threads = ctx.plan, len(output), torch.get_num_threads()
        grad_output, output = (_stack_heads(x, key.shape[1]) for x in (grad_output, output))
        grad_sinks = None
        if ctx.needs_input_grad[3]:
            by_row = (grad_output.float() * output).sum(2) * (sinks - logsumexp).exp()
            grad_sinks = -by_row.unflatten(0, (tokens, -1)).sum(0).T.flatten()
        gathered_kv = [plan.gather_keys(x) for x in (key, value)]
        grad_gathered_kv = [torch.zeros_like(x, dtype=torch.float32) for x in gathered_kv]
        keys, values = (x.transpose(0, 1) for x in gathered_kv)
        max_parts = threads // gcd(threads, key.shape[1])  # Enough to keep every thread busy.
        flash_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
        for q_span, k_span, mask in plan.blocks(len(query) // tokens, query.dtype, ctx.window):
            parts = max(1, min(max_parts, len(mask) // _MIN_PART_ROWS))
            per_query = [
                _split_padded(x[q_span], parts).transpose(1, 2)
                for x in (grad_output, query, output, logsumexp)
            ]
            grad_query, *grad_block_kv = flash_backward(
                *per_query[:2],
                *(x[:, k_span].expand(parts, -1, -1, -1) for x in (keys, values)),
                *per_query[2:],
                dropout_p=0.0,
                is_causal=False,
                attn_mask=_split_padded(mask, parts)[:, None],
                scale=ctx.scale,
            )
            # This block of `grad_output` is not read again, so it stores `grad_query`.
            grad_output[q_span] = grad_query.transpose(1, 2).flatten(0, 1)[: len(mask)]
            for total, grad_parts in zip(grad_gathered_kv, grad_block_kv, strict=True):
                for grad_part in grad_parts.transpose(1, 2):
                    total[k_span] += grad_part
        grad_key, grad_value = (plan.scatter_add_keys(x, len(key)) for x in grad_gathered_kv)
        return (
            _unstack_heads(grad_output, tokens),
            grad_key,
            grad_value,
            grad_sinks,
            None,
            None,
            None,
        )
