"""AdamW or SGD, with warm-up, a schedule and clipping."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from objectives_core.errors import NotFiniteError
from objectives_core.models.ranks import Ranks
from objectives_core.models.sharding import is_sharded, local_part, placed_like
from objectives_core.settings import TrainSettings

_MOMENTS = ("exp_avg", "exp_avg_sq")


class Optimizer:
    def __init__(
        self,
        parameters: Mapping[str, nn.Parameter],
        settings: TrainSettings,
        chosen: Mapping[str, Any],
        ranks: Ranks,
    ) -> None:
        """`chosen` has the run's `steps`, `warmup_steps` and peak `learning_rate`."""
        self._parameters, self._settings, self._ranks = parameters, settings, ranks
        self._steps, self._warmup_steps = chosen["steps"], chosen["warmup_steps"]
        self._peak_rate: float = chosen["learning_rate"]
        groups = [
            {"params": members, "weight_decay": settings.weight_decay if matrix else 0.0}
            for sharded in (False, True)
            for matrix in (True, False)
            if (members := [p for p in self._of_kind(sharded) if (p.ndim > 1) == matrix])
        ]
        self._inner: torch.optim.Optimizer = (
            torch.optim.AdamW(groups, lr=self._peak_rate, fused=True)
            if settings.optimizer == "adamw"
            else torch.optim.SGD(groups, lr=self._peak_rate)
        )
        self.clear_gradients()

    def rate(self, step: int) -> float:
        """Steps count from 1. Neither the first nor the last is wasted on a rate of 0."""
        if step <= self._warmup_steps:
            return float(self._peak_rate * step / (self._warmup_steps + 1))
        done = (step - 1 - self._warmup_steps) / (self._steps - self._warmup_steps)
        factors = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
        return float(self._peak_rate * factors[self._settings.schedule])

    def update(self, step: int) -> dict[str, float]:
        """Apply the accumulated gradient, and clear it."""
        self._ranks.sum_gradients(self._of_kind(sharded=False))
        whole, shards = (
            [local_part(p.grad) for p in self._of_kind(sharded) if p.grad is not None]
            for sharded in (False, True)
        )
        norm = nn.utils.get_total_norm(whole)
        if shards:
            squared = self._ranks.total(nn.utils.get_total_norm(shards).square())
            norm = (norm.square() + squared).sqrt()
        if not norm.isfinite():
            raise NotFiniteError("The gradient is not finite.")
        if 0 < self._settings.max_grad_norm < norm + 1e-6 and whole + shards:
            torch._foreach_mul_(whole + shards, self._settings.max_grad_norm / (norm + 1e-6))
        for group in self._inner.param_groups:
            group["lr"] = self.rate(step)
        self._inner.step()
        self.clear_gradients()
        return {"learning_rate": self.rate(step), "grad_norm": norm.item()}

    def clear_gradients(self) -> None:
        self._inner.zero_grad()

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """The trained weights, and all that the optimizer remembers of each."""
        for name, parameter in self._parameters.items():
            yield name, parameter
            for key, value in sorted(self._inner.state.get(parameter, {}).items()):
                yield f"{name}:{key}", value

    def restore(self, saved: Mapping[str, Callable[[], Tensor]]) -> None:
        """From what `tensors` gave, each read only when it is needed."""
        for name, parameter in self._parameters.items():
            with torch.no_grad():
                parameter.copy_(placed_like(saved[name](), parameter))
            if f"{name}:step" in saved:
                moments = {
                    key: placed_like(saved[f"{name}:{key}"](), parameter) for key in _MOMENTS
                }
                count = saved[f"{name}:step"]().to(parameter.device)
                self._inner.state[parameter] = {"step": count, **moments}

    def _of_kind(self, sharded: bool) -> list[nn.Parameter]:
        return [p for p in self._parameters.values() if is_sharded(p) == sharded]
