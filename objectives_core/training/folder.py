"""The run folder: the model, metrics.jsonl and run.json."""

import json
import math
import os
from pathlib import Path
from typing import Any

from objectives_core.errors import UsageError, one_line

FORMAT_VERSION = 1
_RECORD, _METRICS = "run.json", "metrics.jsonl"
_SIGNS_OF_A_RUN = (_RECORD, _METRICS, "config.json", "adapter_config.json", "*.safetensors")


def to_json(values: dict[str, Any]) -> str:
    """One line of strict JSON, in which a metric that is not finite is null."""
    finite = {
        k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in values.items()
    }
    return json.dumps(finite)


class RunFolder:
    def __init__(self, name: str) -> None:
        """Checks that the folder can be used, and leaves no trace until `start`."""
        self.path = Path(name).expanduser()
        try:
            nearest = next(
                path for path in (self.path, *self.path.absolute().parents) if path.exists()
            )
        except OSError as error:
            raise UsageError(f"--output {name} cannot be used: {one_line(error)}.") from error
        if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
            raise UsageError(f"--output {name}: {nearest} is not a folder that can be written to.")
        for sign in _SIGNS_OF_A_RUN:
            if found := next(self.path.glob(sign), None):
                raise self._taken(found.name)

    def _taken(self, file: str) -> UsageError:
        return UsageError(
            f"--output {self.path} already holds a run or a model ({file}). "
            "Choose another folder, or delete this one."
        )

    def start(self, record: dict[str, Any]) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            (self.path / _METRICS).touch(exist_ok=False)
        except FileExistsError:
            raise self._taken(_METRICS) from None
        except OSError as error:
            raise UsageError(f"--output {self.path} cannot be used: {one_line(error)}.") from error
        text = json.dumps({"format": FORMAT_VERSION, **record}, indent=2)
        (self.path / _RECORD).write_text(text + "\n", encoding="utf-8")

    def abandon_if_unused(self) -> None:
        """A run that made no step should not block the next try."""
        if not (self.path / _METRICS).stat().st_size:
            (self.path / _METRICS).unlink()
            (self.path / _RECORD).unlink()

    def log(self, metrics: dict[str, float]) -> None:
        with (self.path / _METRICS).open("a", encoding="utf-8") as file:
            file.write(to_json(metrics) + "\n")

    def save(self, module: Any, tokenizer: Any) -> None:
        module.save_pretrained(self.path)
        tokenizer.save_pretrained(self.path)


def recorded_reference(model: str) -> str | None:
    """If `model` is a run folder: the reference of that run, where it had a name."""
    path = Path(model, _RECORD)
    if not model or not path.is_file():
        return None
    try:
        reference = json.loads(path.read_text(encoding="utf-8"))["reference"]
    except (ValueError, KeyError, TypeError) as error:
        raise UsageError(f"{path} is damaged. Name the reference with --reference.") from error
    return str(reference) if reference else None
