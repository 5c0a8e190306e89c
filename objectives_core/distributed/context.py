"""Collectives between the ranks of a run. With one process, nothing is sent."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar

import torch
from accelerate import PartialState
from accelerate.utils import gather_object
from torch import Tensor, distributed, nn

from objectives_core.errors import TrainingError, UsageError

T = TypeVar("T")
# Long, as the other ranks wait while one writes a checkpoint. A dead rank is noticed at once.
_TIMEOUT = timedelta(hours=2)
# These are raised on all ranks. Any other error ends its process, and the launcher ends the job.
_SYNCED_ERRORS = (UsageError, TrainingError, SystemExit, KeyboardInterrupt)


def process_state(*, cpu: bool) -> PartialState:
    """Return accelerate's state. The first call starts the process group, and fixes its timeout."""
    return PartialState(cpu=cpu, timeout=_TIMEOUT)


class ParallelStrategy:
    """How ranks hold a model. This base is DDP: each has all weights, and runs independently."""

    name = "ddp"

    def before_backward(self, loss: Tensor) -> Tensor:
        """Wait until this rank may run backward, and return the tensor to call it on."""
        return loss

    def barrier(self) -> None:
        """Return once no rank needs this one for another forward or backward pass."""


@dataclass(frozen=True)
class DistContext:
    world_size: int = 1
    rank: int = 0
    strategy: ParallelStrategy = field(default_factory=ParallelStrategy)

    @classmethod
    def join(cls, device: torch.device) -> "DistContext":
        """Join the process group that torchrun or accelerate launched, if there is one."""
        if int(os.environ.get("WORLD_SIZE", "1")) == 1:
            return cls()
        if missing := [name for name in ("RANK", "MASTER_ADDR") if name not in os.environ]:
            raise UsageError(
                f"WORLD_SIZE asks for several processes, but {missing[0]} is not set. "
                "Start them with torchrun or accelerate launch, or unset WORLD_SIZE."
            )
        state = process_state(cpu=device.type == "cpu")
        return cls(state.num_processes, state.process_index)

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def all_gather(self, value: T) -> list[T]:
        return [value] if self.world_size == 1 else list(gather_object([value]))

    def all_reduce(self, value: Tensor) -> Tensor:
        """Sum over ranks, in place."""
        if self.world_size > 1:
            distributed.all_reduce(value)
        return value

    def broadcast_from_main(self, parameters: Iterable[nn.Parameter]) -> None:
        for parameter in parameters if self.world_size > 1 else ():
            distributed.broadcast(parameter.data, 0)

    def require_same(self, value: object, what: str) -> None:
        if any(other != value for other in self.all_gather(value)):
            raise UsageError(f"The processes have different {what}. Each must be given the same.")

    @contextmanager
    def sync_errors(self) -> Iterator[None]:
        """Wait for all ranks at the end of the block, and raise any rank's error on all of them."""
        try:
            yield
        except _SYNCED_ERRORS as error:
            self._exchange(error)
        else:
            self._exchange(None)

    def run_and_gather(self, work: Callable[[], T]) -> list[T]:
        """Run `work` on every rank and return all results. Errors are synced as above."""
        outcome: Any
        try:
            outcome = work()
        except _SYNCED_ERRORS as error:
            outcome = error
        return self._exchange(outcome)

    def on_main(self, work: Callable[[], T]) -> T:
        """Run `work` on the main rank, and return its result on all."""
        results: list[Any] = self.run_and_gather(work if self.is_main else lambda: None)
        return results[0]  # type: ignore[no-any-return]

    def is_raised_on_all_ranks(self, error: BaseException) -> bool:
        """Only then may a handler use collectives, for example to save a checkpoint."""
        return self.world_size == 1 or isinstance(error, _SYNCED_ERRORS)

    def _exchange(self, outcome: Any) -> list[Any]:
        self.strategy.barrier()
        outcomes = self.all_gather(outcome)
        for result in outcomes:
            if isinstance(result, _SYNCED_ERRORS):
                raise result
        return outcomes
