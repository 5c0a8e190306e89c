"""Callbacks: code that runs after each step."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from objectives_core.errors import UsageError


@dataclass(frozen=True)
class Step:
    """A step that has just ended."""

    metrics: Mapping[str, float]
    """Read-only. In `record`, exactly the step's line in metrics.jsonl."""
    model: Any
    tokenizer: Any
    output: Path


class Callback:
    """After a step every callback's `measure` runs, and only then any callback's `record`."""

    name: ClassVar[str]
    """What `--callback` calls it. An instance that is passed in Python needs none."""

    def measure(self, step: Step) -> Mapping[str, float]:
        """Metrics to add to the step's. It runs without gradients."""
        return {}

    def record(self, step: Step) -> None:
        """Take note of the step's metrics, which are now complete."""

    def close(self) -> None:
        """The run is over, whether it finished or failed."""


def check_callback(candidate: object) -> type[Callback]:
    if not (isinstance(candidate, type) and issubclass(candidate, Callback)):
        raise UsageError(f"{candidate!r} is not a subclass of objectives_core.Callback.")
    if not re.fullmatch(r"[A-Za-z0-9][\w.-]*", str(getattr(candidate, "name", ""))):
        raise UsageError(f'{candidate.__name__} needs a name, such as `name = "my-callback"`.')
    return candidate
