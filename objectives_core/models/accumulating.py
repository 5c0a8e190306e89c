"""Add a micro-batch's gradient straight into that of the earlier ones.

Autograd would first make it as a tensor of its own, which for a vocabulary's weights is large.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding


def gradient_so_far(weight: Tensor) -> Tensor | None:
    """During backward: its `grad`, if autograd would do nothing but add to that."""
    if type(weight) is not nn.Parameter or weight.grad is None or weight.grad.is_sparse:
        return None
    # A distributed wrapper's hooks cannot be seen from here.
    watched = weight._backward_hooks or weight._post_accumulate_grad_hooks
    if watched or (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return None
    # False under `autograd.grad` and `backward(inputs=...)`, which must leave `grad` alone.
    return weight.grad if torch.autograd._is_checkpoint_valid() else None


def product_for(weight: Tensor, left: Tensor, right: Tensor) -> Tensor | None:
    """The gradient `left @ right`, or None if it has been added already."""
    if (total := gradient_so_far(weight)) is None or total.dtype != left.dtype:
        return left @ right
    total.addmm_(left, right)
    return None


def is_plain_table(part: Any) -> bool:
    return type(part) is nn.Embedding and not (
        part.max_norm is not None or part.scale_grad_by_freq or part.sparse
    )


def look_up(table: Any, input: Tensor) -> Tensor:
    """In place of the forward of a plain table, whose argument has this name."""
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
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, None, None]:
        weight, ids = ctx.saved_tensors
        if ctx.padding is not None:
            upstream = upstream.masked_fill((ids == ctx.padding % len(weight))[..., None], 0)
        so_far = gradient_so_far(weight)
        total = torch.zeros_like(weight) if so_far is None else so_far
        total.index_add_(0, ids.flatten(), upstream.reshape(-1, weight.shape[1]))
        return total if so_far is None else None, None, None
