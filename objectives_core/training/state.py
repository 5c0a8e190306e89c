"""The train state: all that changes during a run, apart from weights and optimizer tensors."""

from dataclasses import dataclass, field
from typing import Any, TypedDict

import torch

from objectives_core.checkpoint.manager import Checkpoint
from objectives_core.checkpoint.serialization import Snapshot, load_values
from objectives_core.contract.schema import Schema
from objectives_core.distributed.context import DistContext
from objectives_core.models.logprob_cache import RunLogprobCache
from objectives_core.training.metrics import Metrics
from objectives_core.training.optimizer import Optimizer


class PendingStep(TypedDict):
    """A step that was taken, but whose evaluation or callbacks raised."""

    metrics: Metrics
    samples: list[dict[str, Any]]
    log_bytes: dict[str, int]  # The logs' sizes before its lines.


@dataclass
class TrainState:
    """Row order and randomness follow from the seed and the counters, so neither is saved."""

    token_budget: int
    step: int = 0
    extra_batches: int = 0
    """Batches that `prepare` has drawn through `MoreRows`, in the steps that are finished."""
    drawn: int = 0
    """And in the step that is running."""
    total_steps: int = 1
    objective_state: dict[str, Any] = field(default_factory=dict)
    """The dict that hooks receive as `state`."""
    prepared: tuple[Schema, Metrics, Metrics] | None = None
    """The batch from `prepare`, its mean rewards and what it logged, while it has passes left."""
    logprob_cache: RunLogprobCache | None = None
    """Only in a loop that commits each step."""
    pending: PendingStep | None = None
    unrecorded: bool = False
    """The last step is logged, but the callbacks' `record` of it has not completed."""
    can_checkpoint: bool = True
    """False while the weights, this state and the logs are not all at the same step."""
    _committed: dict[str, Snapshot] = field(default_factory=dict)

    @classmethod
    def start(
        cls,
        token_budget: int,
        optimizer: Optimizer,
        checkpoint: Checkpoint | None,
        device: torch.device,
    ) -> "TrainState":
        """Begin a run. A checkpoint also restores the weights and the optimizer."""
        cache = RunLogprobCache()
        state = cls(token_budget, total_steps=optimizer.config.steps, logprob_cache=cache)
        if checkpoint is not None:
            path = checkpoint.path
            optimizer.load(checkpoint.tensor_files, load_values(path, "optimizer", device))
            state.step, state.pending = checkpoint.metadata["step"], checkpoint.metadata["owed"]
            state.unrecorded = checkpoint.metadata.get("unrecorded", False)
            state.extra_batches = checkpoint.metadata.get("extra_batches", 0)
            state.objective_state = load_values(path, "state", device)
            if prepared := load_values(path, "batch", device):
                batch, rewards, *logged = prepared  # Older checkpoints have nothing logged.
                state.prepared = batch, rewards, dict(*logged)
            if (path / "frozen.json").is_file():  # Older checkpoints have none.
                cache.load_state_dict(load_values(path, "frozen", device))
        state._take_snapshots(optimizer)
        return state

    def commit(self, dist: DistContext, optimizer: Optimizer) -> None:
        """Mark a step boundary: what `rollback` returns to, and what a checkpoint saves."""
        self.extra_batches, self.drawn = self.extra_batches + self.drawn, 0
        if self.logprob_cache is not None:
            self.logprob_cache.commit(dist)
        self._take_snapshots(optimizer)

    def rollback(self, device: torch.device) -> None:
        self.drawn = 0
        if self.logprob_cache is not None:
            self.logprob_cache.rollback()
        self.objective_state = self._committed["state"].values(device)
        self.prepared = self._committed["batch"].values(device)

    def snapshots(self) -> dict[str, Snapshot]:
        """Return the last step boundary, by file name in a checkpoint."""
        cache = (self.logprob_cache or RunLogprobCache()).state_dict()
        return self._committed | {"frozen": Snapshot.of(cache, "The frozen models' values")}

    def _take_snapshots(self, optimizer: Optimizer) -> None:
        self._committed = {
            "state": Snapshot.of(self.objective_state, "state"),
            "batch": Snapshot.of(self.prepared, "The batch from `prepare`"),
            "optimizer": Snapshot.of(optimizer.non_tensor_state(), "The optimizer's state"),
        }
