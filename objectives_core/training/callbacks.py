"""Run the callbacks of a step in their stated order."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from types import MappingProxyType
from typing import Any

import torch

from objectives_core import registry
from objectives_core.contract.callback import Callback, Step
from objectives_core.errors import UsageError


def find_callbacks(given: Sequence[Any]) -> list[Callback]:
    """Each is an instance, a class, a name or a file."""
    callbacks = []
    for each in given:
        found = registry.find(each, "callback").value if isinstance(each, str) else each
        if isinstance(found, type) and issubclass(found, Callback):
            try:
                inspect.signature(found).bind()
            except TypeError as error:
                raise UsageError(
                    f"The callback {found.__name__} takes arguments. Pass an instance in Python."
                ) from error
            found = found()
        if not isinstance(found, Callback):
            raise UsageError(f"--callback takes a name, a file or a Callback, not {each!r}.")
        callbacks.append(found)
    return callbacks


class Callbacks(ExitStack):
    """Leaving it closes every callback."""

    def __init__(self, callbacks: Sequence[Callback], step: Callable[..., Step]) -> None:
        super().__init__()
        self._callbacks, self._step = callbacks, step
        for each in reversed(callbacks):
            self.callback(each.close)

    def measure(self, metrics: dict[str, float]) -> dict[str, float]:
        for callback in self._callbacks:
            with torch.no_grad():
                added = callback.measure(self._step(MappingProxyType(metrics)))
            where = f"{type(callback).__name__}.measure"
            try:
                added = {str(name): float(value) for name, value in added.items()}
            except (AttributeError, TypeError, ValueError) as error:
                raise UsageError(f"{where} must return a dict of numbers.") from error
            if taken := sorted(added.keys() & metrics.keys()):
                raise UsageError(f"{where} gives '{taken[0]}', which the step has. Rename it.")
            metrics = metrics | added
        return metrics

    def record(self, metrics: dict[str, float]) -> None:
        for callback in self._callbacks:
            callback.record(self._step(MappingProxyType(metrics)))
