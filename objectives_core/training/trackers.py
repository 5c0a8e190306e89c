"""Send each step's metrics to accelerate's trackers."""

from collections.abc import Sequence
from typing import Any

import torch

from objectives_core.contract.callback import Callback, Step
from objectives_core.errors import UsageError, suggest
from objectives_core.training.folder import RunFolder


class Trackers(Callback):
    """They start with the first step, so a run that fails to start leaves nothing in them."""

    def __init__(self, names: Sequence[Any], folder: RunFolder, device: torch.device) -> None:
        from accelerate import tracking

        self._folder, self._device, self._classes = folder, device, tracking.LOGGER_TYPE_TO_CLASS
        self._given, self._started = names, list[Any]()
        installed = set(map(str, tracking.get_available_trackers()))
        for name in names:
            if isinstance(name, tracking.GeneralTracker):
                continue
            if name not in self._classes:
                raise UsageError(
                    f"--tracker {name} is unknown. {suggest(str(name), self._classes)}"
                )
            if name not in installed:
                raise UsageError(f"--tracker {name} is not installed. Run: pip install {name}")

    def record(self, step: Step) -> None:
        if not self._started:
            self._start()
        values = {name: value for name, value in step.metrics.items() if name != "step"}
        for name, tracker in zip(self._given, self._started, strict=True):
            # MLflow refuses a "#", which numbers the terms of a sum.
            named = (
                {k.replace("#", "_"): v for k, v in values.items()} if name == "mlflow" else values
            )
            tracker.log(named, step=int(step.metrics["step"]))

    def close(self) -> None:
        for tracker in self._started:
            tracker.finish()

    def _start(self) -> None:
        from accelerate import PartialState

        PartialState(cpu=self._device.type == "cpu")  # Its trackers ask it which process logs.
        plain = bool | int | float | str
        settings = {
            k: v if isinstance(v, plain) else str(v)
            for k, v in self._folder.logged().settings().items()
        }
        for name in self._given:
            tracker = self._new(name) if isinstance(name, str) else name
            tracker.start()
            self._started.append(tracker)
            tracker.store_init_configuration(dict(settings))

    def _new(self, name: str) -> Any:
        cls, folder = self._classes[name], self._folder.path.resolve()
        return cls(name, str(folder)) if cls.requires_logging_directory else cls(folder.name)
