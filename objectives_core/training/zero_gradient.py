"""Skip the backward pass of a micro-batch whose gradient is exactly zero.

An objective only hints at such rows. What decides is the loss's gradient with respect to the
model's outputs, which costs almost nothing.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from objectives_core.contract.objective import zero_gradient_hint
from objectives_core.contract.schema import Schema
from objectives_core.errors import UsageError
from objectives_core.models.autograd import graph_leaves
from objectives_core.training.engine import Engine


def skippable_rows(engine: Engine, batch: Schema) -> frozenset[int]:
    """Return the rows that the objective hints at, unless they would run backward anyway."""
    objective, hint = engine.objective, zero_gradient_hint(engine.objective, batch)
    # FSDP's ranks go in lockstep. A router loss has a gradient, and would change with the split.
    if hint is False or engine.dist.strategy.name == "fsdp" or engine.policy.runner.router_weight:
        return frozenset()
    if hint is True:
        return frozenset(range(len(batch)))
    if not isinstance(hint, Tensor) or hint.shape != (len(batch),):
        raise UsageError(
            f"{objective.name}: `may_have_zero_gradient` must give one bool, or a tensor of shape "
            f"[{len(batch)}] with a bool per row."
        )
    return frozenset(row for row, flag in enumerate(hint.tolist()) if flag)


def skip_backward(loss: Tensor, model_outputs: Sequence[Tensor]) -> bool:
    """If backward would add only zeros to `.grad`, leave `.grad` as it would, and return True."""
    boundary = {output.grad_fn for output in model_outputs}
    if not model_outputs or any(True for _ in graph_leaves(loss, boundary)):
        return False  # Some weight is reached in another way, as a value head is.
    grads = torch.autograd.grad(loss, model_outputs, retain_graph=True, allow_unused=True)
    if (used := [x.flatten() for x in grads if x is not None]) and torch.cat(used).any():
        return False
    for weight in graph_leaves(loss):
        if weight.grad is None:  # An optimizer skips None, but steps by its momentum on zeros.
            weight.grad = torch.zeros_like(weight)
    return True
