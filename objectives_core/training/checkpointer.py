"""Decide when to checkpoint: on schedule, on Ctrl-C or SIGTERM, and when a run fails."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from objectives_core.checkpoint.manager import CheckpointManager
from objectives_core.checkpoint.run_dir import RunDir
from objectives_core.training.engine import Engine
from objectives_core.training.optimizer import Optimizer
from objectives_core.training.signals import StopSignals, exit_as
from objectives_core.training.state import TrainState

_SECONDS_BETWEEN_CHECKPOINTS = 15 * 60


@dataclass
class Checkpointer:
    engine: Engine
    optimizer: Optimizer
    state: TrainState
    run_dir: RunDir
    manager: CheckpointManager
    save_every: int | None

    def __post_init__(self) -> None:
        self._dist, self._warn = self.engine.dist, self.engine.console.warn
        self._newest = self.state.step  # The step of the newest checkpoint; 0 if there is none.
        self._deadline = time.monotonic() + _SECONDS_BETWEEN_CHECKPOINTS
        self._signals = StopSignals(self._dist, self.engine.device, self._warn, self._save_to_stop)

    @contextmanager
    def guard(self) -> Iterator[None]:
        """Hold signals back until a step ends, and save a checkpoint if the block fails."""
        with self._signals.held():
            try:
                yield
            except BaseException as error:
                if self._dist.is_raised_on_all_ranks(error):
                    self._save_to_stop()
                raise
        if received := max(self._dist.all_gather(self._signals.received)):
            exit_as(received)

    def after_step(self, *, is_last: bool) -> None:
        """Save a checkpoint if one is due, or stop if any rank has had a signal."""
        votes = self._dist.all_gather((self._signals.received, time.monotonic() > self._deadline))
        received, overdue = map(max, zip(*votes, strict=True))
        if received:
            exit_as(received)
        due = self.state.step % self.save_every == 0 if self.save_every else overdue
        # With only an older checkpoint, a run that is extended later would repeat steps.
        if due or (is_last and (self.save_every or self._newest)):
            self._save()
            self._deadline = time.monotonic() + _SECONDS_BETWEEN_CHECKPOINTS

    def _save(self) -> None:
        state, pending = self.state, self.state.pending
        if not state.can_checkpoint or state.step == self._newest:
            return
        metadata = {
            "step": state.step,
            "token_budget": state.token_budget,
            "log_bytes": pending["log_bytes"] if pending else self.run_dir.log_sizes(),
            "extra_batches": state.extra_batches,
            "owed": pending,
            "unrecorded": state.unrecorded,
        }
        tensors = self.optimizer.tensors() | self.engine.frozen_weights.tensors()
        if self.manager.save(metadata, tensors, state.snapshots()):
            self._newest = state.step

    def _save_to_stop(self) -> None:
        self._save()
        if self._newest:
            self._warn(
                f"{self.run_dir.path} has a checkpoint of step {self._newest}. "
                "To go on from it, run the same command with --resume."
            )
