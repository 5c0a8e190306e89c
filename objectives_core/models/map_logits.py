"""Apply a plugin's function to the full logits, with one chunk of them in memory at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from objectives_core.errors import UsageError
from objectives_core.models.autograd import first_order_only, graph_leaves
from objectives_core.models.lm_head import LMHead, chunk_slices

# About how many chunk-sized tensors the function creates, which autograd saves for backward.
_TEMPORARIES = 4
# The LM head is fastest on whole chunks, and the function on tiles that fit in a CPU's cache.
_TILES_PER_CHUNK = {"cpu": 32, "cuda": _TEMPORARIES}


@dataclass(frozen=True)
class Argument:
    values: Tensor
    """`[tokens, ...]`: hidden states for `head`, or with no head a tensor from the plugin."""
    head: LMHead | None = None
    vocabulary: object = None
    """Arguments with the same vocabulary have their logits truncated to the same width."""


def map_chunks(function: Callable[..., Tensor], arguments: Sequence[Argument]) -> Tensor:
    """Apply `function` chunk by chunk to the arguments' logits or values: `[tokens, ...]`."""
    mapper, values = _ChunkMapper(function, arguments), [argument.values for argument in arguments]
    if not len(values[0]):
        return mapper.forward(*values)
    results: list[Tensor] = []
    for chunk in [] if mapper.trains_a_head else mapper.split(values, 1):
        if (result := mapper.forward_with_grads(chunk)) is None:
            break
        results.append(result)
    done = sum(map(len, results))
    if done < len(values[0]):  # Fall back to activation checkpointing.
        rest = mapper.split([tensor[done:] for tensor in values], _TEMPORARIES)
        results += [_run_checkpointed(mapper.forward, chunk) for chunk in rest]
    return torch.cat(results)


class _ChunkMapper:
    def __init__(self, function: Callable[..., Tensor], arguments: Sequence[Argument]) -> None:
        self._function, self._arguments = function, arguments
        widths = [(id(arg.vocabulary), arg.head.width(arg.values)) for arg in arguments if arg.head]
        self._widths = {key: min(n for other, n in widths if other == key) for key, _ in widths}
        self.trains_a_head = torch.is_grad_enabled() and any(
            argument.head.trained for argument in arguments if argument.head
        )

    def split(self, values: Sequence[Tensor], divisor: int) -> list[tuple[Tensor, ...]]:
        """Split the tensors along the token axis, into parts of `1 / divisor` of a chunk."""
        first, width = values[0], divisor * max(self._widths.values())
        count = len(list(chunk_slices(len(first), width, first.device)))
        # Avoid parts of one token: a `squeeze` in the function would drop their token axis.
        count = max(1, min(count, len(first) // 2))
        sizes = [len(first) // count + (n < len(first) % count) for n in range(count)]
        return list(zip(*(tensor.split(sizes) for tensor in values), strict=True))

    def forward(self, *parts: Tensor) -> Tensor:
        pairs = zip(self._arguments, parts, strict=True)
        return self._call_function([a.head.linear(part) if a.head else part for a, part in pairs])

    def forward_with_grads(self, parts: Sequence[Tensor]) -> Tensor | None:
        """Run the function and differentiate it at once, so that backward needs no logits.

        Returns None unless it gives one value per token that depends on `parts` alone.
        """
        needs_grad = [part.requires_grad and torch.is_grad_enabled() for part in parts]
        with torch.no_grad():
            pairs = zip(self._arguments, parts, strict=True)
            outputs = [a.head.linear_no_grad(part) if a.head else part.clone() for a, part in pairs]
        results, differentiable = [], False
        for tiles in self.split(outputs, _TILES_PER_CHUNK[parts[0].device.type]):
            flagged = zip(tiles, needs_grad, strict=True)
            leaves = [tile.detach().requires_grad_(needed) for tile, needed in flagged]
            # Clone: the function may write to its inputs, and the gradients overwrite the tiles.
            result = self._call_function([leaf.clone() for leaf in leaves])
            grad_leaves = [leaf for leaf in leaves if leaf.requires_grad]
            grads: Sequence[Tensor | None] = [None] * len(grad_leaves)
            if result.requires_grad:
                if result.ndim != 1 or not _depends_only_on(result, grad_leaves):
                    return None
                grads = torch.autograd.grad(result.sum(), grad_leaves, allow_unused=True)
                differentiable = True
            results.append(result.detach())
            for leaf, grad in zip(grad_leaves, grads, strict=True):
                if grad is None:
                    leaf.detach().zero_()
                else:
                    leaf.detach().copy_(grad.to_dense())
        result = torch.cat(results)
        for arg, part, grad_logits in zip(self._arguments, parts, outputs, strict=True):
            if differentiable and part.requires_grad:
                grad_input = arg.head.grad_input(grad_logits) if arg.head else grad_logits
                result = _PrecomputedGrad.apply(result, part, grad_input)  # type: ignore[no-untyped-call]
        return result

    def _call_function(self, outputs: Sequence[Tensor]) -> Tensor:
        inputs = (
            a.head.logits(x)[:, : self._widths[id(a.vocabulary)]] if a.head else x
            for a, x in zip(self._arguments, outputs, strict=True)
        )
        result = self._function(*inputs)
        if not isinstance(result, Tensor) or result.shape[:1] != outputs[0].shape[:1]:
            raise UsageError(
                "The function given to map_logits must return a tensor with one entry per token, "
                "as `logits.logsumexp(-1)` is. Reduce over the vocabulary only."
            )
        return result


def _run_checkpointed(run: Callable[..., Tensor], parts: Sequence[Tensor]) -> Tensor:
    """Run under activation checkpointing, and check that the recomputation gives equal values."""
    results: list[Tensor] = []

    def run_and_compare(*parts: Tensor) -> Tensor:
        result = run(*parts)
        results.append(result.detach())
        if not torch.allclose(results[0], results[-1], rtol=1e-3, atol=1e-5, equal_nan=True):
            raise UsageError(
                "The function given to map_logits gave other values when it ran again in "
                "backward. It may read a variable that has changed since, such as a loop's, or "
                "draw from a generator. Bind values with functools.partial, and pass noise in as "
                "a tensor."
            )
        return result

    with set_checkpoint_early_stop(False):
        result: Tensor = checkpoint(run_and_compare, *parts, use_reentrant=False)
    return result


class _PrecomputedGrad(torch.autograd.Function):
    """Pass `value` `[tokens]` through, with `grad` `[tokens, ...]` as its gradient for `part`."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, part: Tensor, grad: Tensor) -> Tensor:
        ctx.save_for_backward(grad)
        return value.clone()

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor, None]:
        (grad,) = ctx.saved_tensors
        return grad_output, grad * grad_output.view(-1, *[1] * (grad.ndim - 1)), None


def _depends_only_on(result: Tensor, leaves: Sequence[Tensor]) -> bool:
    """Return False if `result` also needs a gradient for another tensor, such as a captured one."""
    return all(any(found is leaf for leaf in leaves) for found in graph_leaves(result))
