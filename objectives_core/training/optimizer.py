"""One update: check and clip the gradient, set the rate, and step."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from objectives_core.errors import NotFiniteError
from objectives_core.models.ranks import Ranks
from objectives_core.models.shards import is_sharded, local_part, placed_like
from objectives_core.settings import TrainSettings
from objectives_core.training.optimizer_choice import build_optimizer
from objectives_core.training.schedules import Schedule


class Optimizer:
    def __init__(
        self,
        parameters: Mapping[str, nn.Parameter],
        settings: TrainSettings,
        chosen: Mapping[str, Any],
        ranks: Ranks,
    ) -> None:
        """`chosen` has the run's `steps`, `warmup_steps` and peak `learning_rate`."""
        self._parameters, self._most, self._ranks = parameters, settings.max_grad_norm, ranks
        self.inner = build_optimizer(list(parameters.values()), settings, chosen["learning_rate"])
        self.as_built = {
            "optimizer": type(self.inner).__name__,
            "learning_rate": float(self.inner.param_groups[0]["lr"]),
        }
        """A factory may have chosen for itself."""
        self._schedule = Schedule(self.inner, settings, chosen["steps"], chosen["warmup_steps"])
        self.clear_gradients()

    def update(self, step: int) -> dict[str, float]:
        """Apply the accumulated gradient, and clear it."""
        self._ranks.sum_gradients(self._of_kind(sharded=False))
        metrics = self.make_ready(step)
        self.inner.step()
        self.clear_gradients()
        return metrics

    def make_ready(self, step: int) -> dict[str, float]:
        """All that comes between the whole gradient and the step."""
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
        if 0 < self._most < norm + 1e-6 and whole + shards:
            torch._foreach_mul_(whole + shards, self._most / (norm + 1e-6))
        return {"learning_rate": self._schedule.move_to(step), "grad_norm": norm.item()}

    def clear_gradients(self) -> None:
        for parameter in self._parameters.values():
            parameter.grad = None

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """The trained weights, and all that the optimizer remembers of each."""
        for name, parameter in self._parameters.items():
            yield name, parameter
            for key, value in sorted(self.inner.state.get(parameter, {}).items()):
                if isinstance(value, Tensor):
                    yield f"{name}:{key}", value

    def other_state(self) -> dict[str, dict[str, Any]]:
        """What it remembers that is not a tensor, such as a count."""
        states = ((n, self.inner.state.get(p, {})) for n, p in self._parameters.items())
        found = {n: {k: v for k, v in s.items() if not isinstance(v, Tensor)} for n, s in states}
        return {name: state for name, state in found.items() if state}

    def restore(
        self, saved: Mapping[str, Callable[[], Tensor]], other: dict[str, dict[str, Any]]
    ) -> None:
        """From what `tensors` and `other_state` gave. Each tensor is read only when needed."""
        for full_name, read in saved.items():
            name, _, key = full_name.partition(":")
            parameter, value = self._parameters[name], read()
            if key != "step" and value.shape == parameter.shape:
                value = placed_like(value, parameter)
            if key:
                other.setdefault(name, {})[key] = value
            else:
                parameter.detach().copy_(value)
        members = (p for group in self.inner.param_groups for p in group["params"])
        numbers = {id(parameter): number for number, parameter in enumerate(members)}
        state = {numbers[id(self._parameters[name])]: each for name, each in other.items()}
        self.inner.load_state_dict(self.inner.state_dict() | {"state": state})

    def _of_kind(self, sharded: bool) -> list[nn.Parameter]:
        return [p for p in self._parameters.values() if is_sharded(p) == sharded]
