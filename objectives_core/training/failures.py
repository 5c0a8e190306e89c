"""When a step fails: retry it if memory ran out, or else say which step and rows it was."""

import gc
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

import torch

from objectives_core.contract.schema import Schema
from objectives_core.errors import NotFiniteError, TrainingError, name_rows
from objectives_core.training.engine import Engine
from objectives_core.training.out_of_memory import AT_ANY_BUDGET, allocation_failure
from objectives_core.training.state import TrainState

_MIN_TOKEN_BUDGET = 16


@dataclass
class _Attempt(AbstractContextManager[None]):
    single_process: bool
    token_budget: int
    out_of_memory: bool = False

    def __exit__(self, _: object, error: BaseException | None, __: object) -> bool:
        if (failure := allocation_failure(error)) is None:
            return False
        if self.token_budget // 2 < _MIN_TOKEN_BUDGET:
            failure.add_note(AT_ANY_BUDGET)
            return False
        self.out_of_memory = self.single_process
        return self.out_of_memory


def retry_on_oom(
    engine: Engine, state: TrainState, undo: Callable[[], None] = lambda: None
) -> Iterator[AbstractContextManager[None]]:
    """Yield attempts, halving the token budget each time, until one fits in memory.

    Use it as `for attempt in retry_on_oom(...): with attempt: ...`. With several ranks there is no
    retry, as the others are already waiting in a collective.
    """
    while True:
        yield (attempt := _Attempt(engine.dist.world_size == 1, state.token_budget))
        if not attempt.out_of_memory:
            return
        undo()
        state.token_budget //= 2
        gc.collect()
        torch.cuda.empty_cache()
        engine.console.warn(
            f"Out of memory, so the step is made again with a token budget of {state.token_budget}."
        )


@contextmanager
def naming_step(step: int, batch: Schema) -> Iterator[None]:
    """Add the step and its rows to a `TrainingError`."""
    try:
        yield
    except TrainingError as error:
        rows = name_rows(sorted(batch.index.tolist()))
        message = f"Stopped before step {step}, whose batch is {rows}. {error}"
        if isinstance(error, NotFiniteError):
            message += " Check those rows, or lower --learning-rate."
        raise TrainingError(message) from error
