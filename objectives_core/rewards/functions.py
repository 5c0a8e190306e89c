"""Call reward functions with TRL's keyword arguments, and check what they return."""

import inspect
import json
from collections.abc import Awaitable, Collection, Iterator, Mapping, Sequence, Set
from concurrent.futures import Future, as_completed
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any

from objectives_core.errors import RewardError, describe_error, name_rows
from objectives_core.rewards.spec import Reward
from objectives_core.threads import is_async, on_event_loop

ENVIRONMENTS = "environments"
_COPIES: dict[str, Any] = {
    "completion_ids": lambda arrays: [ids.tolist() for ids in arrays],
    ENVIRONMENTS: list,
}


@dataclass(frozen=True)
class TrainerState:
    """The fields of transformers' `TrainerState` that a run here has. Any other one raises."""

    global_step: int = 0
    """Optimizer steps that are finished."""
    max_steps: int = 1
    epoch: float = 0.0
    log_history: Sequence[Mapping[str, float]] = ()
    is_world_process_zero: bool = True  # Reward functions run on the main rank alone.
    is_local_process_zero: bool = True


@dataclass(frozen=True)
class Inputs:
    """Completions to score. Each list has one entry per completion."""

    rows: list[int]
    lists: dict[str, list[Any]]
    """`prompts`, `completions`, `completion_ids` (as arrays) and the dataset's columns."""
    unparsed: list[Any]
    """`completions` without the tokenizer's `response_template` applied."""
    trainer_state: TrainerState

    def of_row(self, row: int) -> "Inputs":
        return self.select([number for number, other in enumerate(self.rows) if other == row])

    def select(self, numbers: Sequence[int]) -> "Inputs":
        def pick(values: list[Any]) -> list[Any]:
            return [values[number] for number in numbers]

        lists = {name: pick(values) for name, values in self.lists.items()}
        return replace(self, rows=pick(self.rows), lists=lists, unparsed=pick(self.unparsed))


@dataclass
class Output:
    """What one reward returned and logged."""

    values: Sequence[float | None] = ()
    metrics: dict[str, list[float]] = field(default_factory=dict)
    extras: dict[str, list[Any]] = field(default_factory=dict)

    def log_metric(self, name: str, value: float) -> None:
        self.metrics.setdefault(str(name), []).append(float(value))

    def log_extra(self, column: str, values: Collection[Any]) -> None:
        text = json.dumps(list(values), default=_as_json)
        plain = json.loads(text, parse_constant=lambda _: None)  # Strict JSON has no NaN.
        self.extras.setdefault(str(column), []).extend(plain)


def call_functions(rewards: Sequence[Reward], inputs: Inputs) -> dict[str, Output]:
    """Return each function's output by label. Async functions run together, after the others."""
    outputs = {reward.label: Output() for reward in rewards}
    running: dict[Future[Any], Reward] = {}
    with ExitStack() as unfinished:
        for reward in sorted(rewards, key=lambda reward: is_async(reward.source)):
            with _naming_rows(reward, inputs):
                running[future := _start(reward, inputs, outputs[reward.label])] = reward
            unfinished.callback(future.cancel)
        for future in as_completed(running):
            with _naming_rows(running[future], inputs):
                outputs[running[future].label].values = future.result()
    return outputs


def _start(reward: Reward, inputs: Inputs, output: Output) -> Future[list[float | None]]:
    function: Any = reward.source
    returned = function(**_arguments(reward, inputs, output))
    if inspect.isawaitable(returned):
        return on_event_loop(_await(returned))
    future = Future[list[float | None]]()
    future.set_result(_as_floats(returned))
    return future


def _arguments(reward: Reward, inputs: Inputs, output: Output) -> dict[str, Any]:
    """Return the arguments that the function takes, as copies that it is free to change."""
    lists = dict(inputs.lists)
    if getattr(reward.source, "reads_whole_text", False):
        lists["completions"] = inputs.unparsed
    arguments = {
        name: _COPIES.get(name, deepcopy)(values)
        for name, values in lists.items()
        if reward.takes(name)
    }
    services = {"log_metric": output.log_metric, "log_extra": output.log_extra}
    others = {"trainer_state": inputs.trainer_state, **services}
    return arguments | {name: value for name, value in others.items() if reward.takes(name)}


def _as_floats(returned: Any) -> list[float | None]:
    # Iterating over these would give keys, characters or another order.
    if isinstance(returned, Mapping | Set | str | bytes):
        raise TypeError(f"it returned a {type(returned).__name__}, not a list of numbers")
    return [None if value is None else float(value) for value in returned]


def _as_json(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


async def _await(returned: Awaitable[Any]) -> list[float | None]:
    return _as_floats(await returned)


@contextmanager
def _naming_rows(reward: Reward, inputs: Inputs) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        where = name_rows(_failing_rows(reward, inputs, type(error)))
        raise RewardError(
            f"The reward {reward.label} failed on {where}, with {describe_error(error)}."
        ) from error


def _failing_rows(reward: Reward, inputs: Inputs, kind: type) -> list[int]:
    """Find the rows on which a reward also fails alone. If there are none, return all."""
    distinct, failing = sorted(set(inputs.rows)), []
    for row in distinct if len(distinct) > 1 else []:
        try:
            _start(reward, inputs.of_row(row), Output()).result()
        except Exception as error:
            failing += [row] if type(error) is kind else []
    return failing or distinct
