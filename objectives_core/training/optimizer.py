"""AdamW with warm-up, a schedule and clipping."""

import math

import torch
from torch import nn

from objectives_core.errors import NotFiniteError
from objectives_core.models.sources import is_peft_model
from objectives_core.settings import TrainSettings


class Optimizer:
    def __init__(self, policy: nn.Module, settings: TrainSettings, steps: int) -> None:
        self._parameters = [p for p in policy.parameters() if p.requires_grad]
        self._settings, self._steps = settings, steps
        default_rate = 1e-4 if is_peft_model(policy) else 1e-5
        self.peak_rate = default_rate if settings.learning_rate is None else settings.learning_rate
        self.warmup_steps = steps // 10 if settings.warmup_steps is None else settings.warmup_steps
        matrices = [p for p in self._parameters if p.ndim > 1]
        vectors = [p for p in self._parameters if p.ndim <= 1]
        groups = [
            {"params": matrices, "weight_decay": settings.weight_decay},
            {"params": vectors, "weight_decay": 0.0},
        ]
        self._adamw = torch.optim.AdamW(groups, lr=self.peak_rate, fused=True)
        self._adamw.zero_grad()

    def rate(self, step: int) -> float:
        """Steps count from 1. Neither the first nor the last is wasted on a rate of 0."""
        if step <= self.warmup_steps:
            return self.peak_rate * step / (self.warmup_steps + 1)
        done = (step - 1 - self.warmup_steps) / (self._steps - self.warmup_steps)
        factors = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
        return self.peak_rate * factors[self._settings.schedule]

    def update(self, step: int) -> dict[str, float]:
        """Apply the accumulated gradient, and clear it."""
        norm = nn.utils.get_total_norm([p.grad for p in self._parameters if p.grad is not None])
        if not norm.isfinite():
            raise NotFiniteError("The gradient is not finite.")
        if self._settings.max_grad_norm:
            nn.utils.clip_grads_with_norm_(self._parameters, self._settings.max_grad_norm, norm)
        for group in self._adamw.param_groups:
            group["lr"] = self.rate(step)
        self._adamw.step()
        self._adamw.zero_grad()
        return {"learning_rate": self.rate(step), "grad_norm": norm.item()}
