"""Sum replicated gradients over the ranks, starting while the last backward pass still runs.

The sum is plain, as each loss is already divided by the whole batch's count. Sharded parameters are
left out: FSDP reduces their gradients in every backward.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, distributed, nn

from objectives_core.distributed.context import DistContext
from objectives_core.distributed.dtensor import is_sharded

_BUCKET_ELEMENTS = 2**23


class GradReducer:
    """For one step. Every rank sends every bucket, in the same order, whatever its backward did.

    A bucket takes its gradients out of `.grad`. So one that arrives later is not lost: `finish`
    reduces it in a second round.
    """

    def __init__(self, dist: DistContext, parameters: Iterable[nn.Parameter]) -> None:
        replicated = [p for p in parameters if p.requires_grad and not is_sharded(p)]
        self._dist = dist
        # Backward reaches the last layer first.
        self._parameters = replicated[::-1] if dist.world_size > 1 else []
        self._unsent: list[list[nn.Parameter]] = []
        self._sent: list[tuple[list[nn.Parameter], Tensor, Any]] = []
        self._ready: set[Tensor] = set()
        self._had_grad: set[Tensor] = set()
        self._hooks = ExitStack()

    @contextmanager
    def last_micro_batches(self) -> Iterator[None]:
        """All ranks enter this, and use no other collective inside it."""
        self._unsent = [] if self._dist.strategy.name == "fsdp" else _buckets(self._parameters)
        try:
            with self._hooks:
                yield
        finally:
            while self._unsent:
                self._send(self._unsent.pop(0))

    def expect_last_backward(self) -> None:
        """From now on, send each bucket as soon as backward has added to all its gradients."""
        for parameter in (parameter for bucket in self._unsent for parameter in bucket):
            self._hooks.enter_context(parameter.register_post_accumulate_grad_hook(self._on_grad))

    def finish(self) -> None:
        """Leave the sums in `.grad`, or None where no rank had a gradient."""
        if not self._parameters:
            return
        flags = [[p.grad is not None, p in self._had_grad] for p in self._parameters]
        counts = self._dist.all_reduce(torch.tensor(flags).float().to(self._parameters[0].device))
        by_parameter = dict(zip(self._parameters, counts.tolist(), strict=True))
        for bucket in _buckets([p for p, (late, _) in by_parameter.items() if late]):
            self._send(bucket)
        while self._sent:
            bucket, flat, work = self._sent.pop(0)
            work.wait()
            totals = flat.split([parameter.numel() for parameter in bucket])
            for parameter, total in zip(bucket, totals, strict=True):
                if parameter.grad is None and any(by_parameter[parameter]):
                    parameter.grad = torch.zeros_like(parameter)
                if parameter.grad is not None:
                    parameter.grad.add_(total.view(parameter.shape))

    def _on_grad(self, parameter: Tensor) -> None:
        self._ready.add(parameter)
        while self._unsent and self._ready.issuperset(self._unsent[0]):
            self._send(self._unsent.pop(0))

    def _send(self, bucket: list[nn.Parameter]) -> None:
        self._had_grad.update(p for p in bucket if p.grad is not None)
        grads = (torch.zeros_like(p) if p.grad is None else p.grad for p in bucket)
        flat = torch.cat([grad.flatten() for grad in grads])
        for parameter in bucket:
            parameter.grad = None
        self._sent.append((bucket, flat, distributed.all_reduce(flat, async_op=True)))


def _buckets(parameters: list[nn.Parameter]) -> list[list[nn.Parameter]]:
    buckets, size = list[list[nn.Parameter]](), _BUCKET_ELEMENTS
    for parameter in parameters:
        if size >= _BUCKET_ELEMENTS:
            buckets.append([])
            size = 0
        buckets[-1].append(parameter)
        size += parameter.numel()
    return buckets
