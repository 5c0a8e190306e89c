"""What a hook can ask for by annotation, under any parameter name, and `SkipBatch`."""

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from numbers import Real
from typing import Any, get_args

from torch import Tensor

from objectives_core.errors import UsageError


@dataclass(frozen=True)
class Progress:
    """Where the run is, for schedules. Ask for it with `progress: Progress`."""

    step: int
    """The step being taken, from 1. In evaluation, the last one that was taken."""
    steps: int
    """The run's number of steps."""
    training: bool
    """False in evaluation."""


class Log:
    """Logs metrics of the whole batch from `prepare`. Ask for it with `log: Log`."""

    def __init__(self, _values: dict[str, float], _prefix: str = "") -> None:
        self._values, self._prefix = _values, _prefix

    def __call__(self, /, **metrics: float | Tensor) -> None:
        """Log each keyword: a number, or the mean of a tensor."""
        for name, value in metrics.items():
            if not isinstance(value, Real | Tensor):
                raise UsageError(f"The metric '{name}' must be a number or a tensor.")
            mean = value.double().mean() if isinstance(value, Tensor) else value
            self._values[self._prefix + name] = float(mean)


class MoreRows:
    """Draws further training batches in `prepare`. Ask for it with `more: MoreRows`."""

    LIMIT = 32

    def __init__(self, _draw: Callable[[], Any] = lambda: None) -> None:
        self._draw = _draw

    def __call__(self) -> Any:
        """Return the loader's next batch, which no later step then gets.

        It is None after `LIMIT` calls in one step, and always outside training.
        """
        return self._draw()


class SkipBatch(Exception):
    """Raise this in `prepare`, with a reason, to make no update. The step still counts."""


# Their keys among a hook's models. No parameter can have such a name, so no role is taken.
PROGRESS, LOG, MORE_ROWS = "<progress>", "<log>", "<more rows>"
_KEYS = {Progress: PROGRESS, Log: LOG, MoreRows: MORE_ROWS}


def with_prefix(log: Log, prefix: str) -> Log:
    return Log(log._values, prefix)


@cache
def services_of(function: Callable[..., Any]) -> dict[str, str]:
    """Map each parameter that is annotated as a service to that service's key."""
    namespace = getattr(inspect.unwrap(function), "__globals__", {})
    parameters = inspect.signature(function).parameters.values()
    keys = {p.name: _key_of(p.annotation, namespace) for p in parameters}
    return {name: key for name, key in keys.items() if key is not None}


def _key_of(annotation: Any, namespace: dict[str, Any]) -> str | None:
    if isinstance(annotation, str):  # As under `from __future__ import annotations`.
        try:
            return _key_of(eval(annotation, namespace), {})
        except Exception:  # It may be imported only for a type checker.
            words = re.findall(r"\w+", annotation)
            return next((key for cls, key in _KEYS.items() if cls.__name__ in words), None)
    options = (annotation, *get_args(annotation))
    return next((key for cls, key in _KEYS.items() if any(x is cls for x in options)), None)
