"""Add a micro-batch's gradient straight into that of the earlier ones.

Autograd would first make it as a tensor of its own, which for a vocabulary's weights is large.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding


def gradient_to_add_to(weight: Tensor) -> Tensor | None:
    """During backward: the weight's `grad`, if autograd would do nothing but add to it."""
    if type(weight) is not nn.Parameter or not weight.requires_grad or weight.grad is None:
        return None
    # A distributed wrapper hooks autograd's own nodes, which cannot be seen from here.
    wrapped = torch.distributed.is_available() and torch.distributed.is_initialized()
    if wrapped or weight._backward_hooks or weight._post_accumulate_grad_hooks:
        return None
    # torch's only test for a `backward()` of all weights. `autograd.grad` must leave `grad` alone.
    plain = torch.autograd._is_checkpoint_valid() and not torch.is_grad_enabled()
    return weight.grad if plain and not weight.grad.is_sparse else None


def add_or_return(weight: Tensor, left: Tensor, right: Tensor) -> Tensor | None:
    """Add `left @ right` to the weight's `grad`, or return it for autograd to do so."""
    if (total := gradient_to_add_to(weight)) is None or total.dtype != left.dtype:
        return left @ right
    total.addmm_(left, right)
    return None


def is_plain_table(part: Any) -> bool:
    return type(part) is nn.Embedding and not (
        part.max_norm is not None or part.scale_grad_by_freq or part.sparse
    )


def look_up(table: Any, input: Tensor) -> Tensor:
    """Stands in for `nn.Embedding.forward`, so `input` has the name that it has there."""
    if type(table.weight) is nn.Parameter and table.weight.grad is not None:
        found: Tensor = _Lookup.apply(table.weight, input, table.padding_idx)  # type: ignore[no-untyped-call]
        return found
    return nn.Embedding.forward(table, input)


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, ids: Tensor, padding: int | None) -> Tensor:
        ctx.save_for_backward(weight, ids)
        ctx.padding = padding
        return embedding(ids, weight)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, None, None]:
        weight, ids = ctx.saved_tensors
        if ctx.padding is not None:
            upstream = upstream.masked_fill((ids == ctx.padding)[..., None], 0)
        so_far = gradient_to_add_to(weight)
        total = torch.zeros_like(weight) if so_far is None else so_far
        total.index_add_(0, ids.flatten(), upstream.reshape(-1, weight.shape[1]))
        return total if so_far is None else None, None, None
