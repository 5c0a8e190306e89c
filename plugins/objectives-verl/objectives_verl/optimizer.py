"""AdamW with the run's own schedule. verl's has no linear decay, and steps once per batch."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch


class ScheduledAdamW(torch.optim.AdamW):
    """Takes each update's learning rate from a JSON list. Only matrices decay."""

    def __init__(self, parameters: Iterable[torch.Tensor], rates_file: str, **options: Any) -> None:
        trained = [parameter for parameter in parameters if parameter.requires_grad]
        groups: list[dict[str, Any]] = [
            {"params": [p for p in trained if p.ndim > 1]},
            {"params": [p for p in trained if p.ndim <= 1], "weight_decay": 0.0},
        ]
        # A group's keys are saved with the optimizer, so the count survives a resume.
        super().__init__([group | {"updates": 0} for group in groups if group["params"]], **options)
        self._rates = json.loads(Path(rates_file).read_text())

    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            group["lr"] = self._rates[min(group["updates"], len(self._rates) - 1)]
            group["updates"] += 1
        return super().step(closure)
