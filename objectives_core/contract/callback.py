"""Callbacks: code that runs after each step."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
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
    history: Sequence[Mapping[str, float]] = ()
    """The lines of metrics.jsonl so far, also those from before a resume."""
    has_held_out: bool = False
    _requests: list[tuple[str, str]] = field(default_factory=list, repr=False)

    def stop(self, reason: str) -> None:
        """End the run after this step. The model is saved as usual."""
        self._requests.append(("stop", reason))

    def save(self, name: str) -> None:
        """Save the model as it is now in this folder of the run's, over any earlier one."""
        if not re.fullmatch(r"\w[\w-]*", name) or name == "checkpoints":
            raise UsageError(f"`save` takes a new folder's plain name, not {name!r}.")
        self._requests.append(("save", name))


def requests_of(step: Step) -> list[tuple[str, str]]:
    return step._requests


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
