"""A plugin's function of the full logits, with only one chunk of them alive at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from objectives_core.errors import UsageError
from objectives_core.models.head import chunks_of

# The function makes several tensors of a chunk's size, and autograd keeps them.
_TEMPORARIES = 4


@dataclass(frozen=True)
class Argument:
    values: Tensor
    """`[tokens, ...]`: a model's states, or the plugin's own values."""
    head: Callable[[Tensor], Tensor] | None = None
    vocabulary: object = None
    """Logits over the same one are cut to the same width."""


def map_chunks(function: Callable[..., Tensor], arguments: Sequence[Argument]) -> Tensor:
    """`[tokens, ...]`: `function` of each argument's logits or values."""
    with torch.no_grad():
        full = [(id(a.vocabulary), a.head(a.values[:0]).shape[1]) for a in arguments if a.head]
    widths = {key: min(n for other, n in full if other == key) for key, _ in full}
    width = max(widths.values())

    def run(*parts: Tensor) -> Tensor:
        given = (
            part if a.head is None else _first_columns(a.head(part), widths[id(a.vocabulary)])
            for a, part in zip(arguments, parts, strict=True)
        )
        result = function(*given)
        if not isinstance(result, Tensor) or result.shape[:1] != parts[0].shape[:1]:
            raise UsageError(
                "The function given to map_logits must return a tensor with one entry per token, "
                "as `logits.logsumexp(-1)` is. Reduce over the vocabulary only."
            )
        return result

    first = arguments[0].values
    if not len(first):
        return run(*(argument.values for argument in arguments))
    sizes = [len(first[rows]) for rows in chunks_of(len(first), _TEMPORARIES * width, first.device)]
    chunks = list(zip(*(argument.values.split(sizes) for argument in arguments), strict=True))
    if not torch.is_grad_enabled():
        return torch.cat([run(*parts) for parts in chunks])
    results: list[Tensor] = []
    for parts in chunks:
        if (result := _with_slopes(run, parts)) is None:
            break
        results.append(result)
    return torch.cat(results + [_recomputed(run, parts) for parts in chunks[len(results) :]])


def _recomputed(run: Callable[..., Tensor], parts: Sequence[Tensor]) -> Tensor:
    """Run now and again in backward, which must find the same values."""
    results: list[Tensor] = []

    def compared(*parts: Tensor) -> Tensor:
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
        result: Tensor = checkpoint(compared, *parts, use_reentrant=False)
    return result


def _first_columns(logits: Tensor, width: int) -> Tensor:
    return logits if logits.shape[1] == width else logits[:, :width]


def _with_slopes(run: Callable[..., Tensor], parts: Sequence[Tensor]) -> Tensor | None:
    """Differentiate now, while the logits exist, so that backward need not make them again.

    That holds for one value per token that depends on `parts` alone; otherwise None.
    """
    leaves = [part.detach().requires_grad_(part.requires_grad) for part in parts]
    result = run(*leaves)
    if not result.requires_grad:
        return result
    if result.ndim != 1 or not _depends_only_on(result, leaves):
        return None
    moving = [(p, leaf) for p, leaf in zip(parts, leaves, strict=True) if p.requires_grad]
    slopes = torch.autograd.grad(result.sum(), [leaf for _, leaf in moving], allow_unused=True)
    result = result.detach()
    for (part, _), slope in zip(moving, slopes, strict=True):
        if slope is not None:
            result = _Linear.apply(result, part, slope)  # type: ignore[no-untyped-call]
    return result


class _Linear(torch.autograd.Function):
    """`value` as it is, with the derivative `slope` by `part`, token by token."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, part: Tensor, slope: Tensor) -> Tensor:
        ctx.save_for_backward(slope)
        return value.clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, None]:
        (slope,) = ctx.saved_tensors
        return upstream, slope * upstream.view(-1, *[1] * (slope.ndim - 1)), None


def _depends_only_on(result: Tensor, leaves: Sequence[Tensor]) -> bool:
    """False if a trained head, or a tensor that the function closes over, needs a gradient too."""
    waiting, seen = [result.grad_fn], set()
    while waiting:
        if (node := waiting.pop()) is None or node in seen:
            continue
        seen.add(node)
        if hasattr(node, "variable") and not any(node.variable is leaf for leaf in leaves):
            return False
        waiting += [before for before, _ in node.next_functions]
    return True
