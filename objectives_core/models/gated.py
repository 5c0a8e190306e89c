"""A gated MLP that keeps two tensors of its inner width for backward, where autograd keeps four."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers.models.llama.modeling_llama import LlamaMLP


def is_gated(part: Any) -> bool:
    """Whether its forward is Llama's, instruction for instruction, as that of many families is."""
    code, known = getattr(type(part).forward, "__code__", None), LlamaMLP.forward.__code__
    if code is None or (code.co_code, code.co_names) != (known.co_code, known.co_names):
        return False
    return isinstance(part.act_fn, nn.Module) and not part.act_fn.state_dict()


class GatedProjection(torch.autograd.Function):
    """`W·x + b + scale·B·A·x` of `x = activation(gate) * value`, which backward makes again."""

    @staticmethod
    def forward(
        ctx: Any,
        gate: Tensor,
        value: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        down: Tensor | None,
        up: Tensor | None,
        scale: float,
        activation: nn.Module,
    ) -> Tensor:
        inner = (activation(gate) * value).to(weight.dtype)
        found, narrow = linear(inner, weight, bias), None
        if down is not None and up is not None:
            narrow = linear(inner, down)
            found.addmm_(narrow, up.T, alpha=scale)
        ctx.scale, ctx.activation = scale, activation
        ctx.save_for_backward(gate, value, weight, down, up, narrow)
        return found

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        gate, value, weight, down, up, narrow = ctx.saved_tensors
        _, _, for_weight, for_bias, for_down, for_up, *_ = ctx.needs_input_grad
        with torch.enable_grad():
            opened = ctx.activation(gate := gate.detach().requires_grad_())
        inner: Any = opened * value if for_weight or for_down else None
        by_inner, by_down = upstream @ weight, None
        if down is not None:
            by_narrow = (upstream @ up).mul_(ctx.scale)
            by_inner.addmm_(by_narrow, down)
            by_down = by_narrow.T @ inner if for_down else None
        by_value = by_inner * opened
        return (
            torch.autograd.grad(opened, gate, by_inner.mul_(value))[0],
            by_value,
            upstream.T @ inner if for_weight else None,
            upstream.sum(0) if for_bias else None,
            by_down,
            (upstream.T @ narrow).mul_(ctx.scale) if for_up else None,
            None,
            None,
        )
