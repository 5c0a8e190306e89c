"""Guard the hand-written backward passes, and find what a backward pass would reach."""

from collections.abc import Callable, Container, Iterator
from functools import wraps
from typing import Any, TypeVar

import torch
from torch import Tensor

from objectives_core.errors import UsageError

Backward = TypeVar("Backward", bound=Callable[..., Any])


class SecondOrderError(UsageError, RuntimeError):
    """Also a RuntimeError, as torch raises for an op that has no double backward."""


def first_order_only(backward: Backward) -> Backward:
    """Raise under `create_graph=True`.

    torch's `once_differentiable` lets a constant `grad_output` through, and the gradient then
    silently becomes a constant too.
    """

    @wraps(backward)
    def guarded(*args: Any) -> Any:
        if torch.is_grad_enabled():
            raise SecondOrderError(
                "The model verbs have no second-order gradient (create_graph=True). Run "
                "`policy.module` yourself for this term, with an eager attention implementation."
            )
        return backward(*args)

    return guarded  # type: ignore[return-value]


def graph_leaves(output: Tensor, stop_at: Container[Any] = ()) -> Iterator[Tensor]:
    """Yield each tensor that backward would give a gradient, without passing these nodes."""
    stack: list[Any] = [output.grad_fn]
    seen: set[Any] = {None}
    while stack:
        if (node := stack.pop()) in seen:
            continue
        seen.add(node)
        if hasattr(node, "variable"):
            yield node.variable
        elif node not in stop_at:
            stack += [following for following, _ in node.next_functions]
