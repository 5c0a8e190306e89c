"""The run folder: the model, metrics.jsonl and run.json."""

import json
import math
import os
from pathlib import Path
from typing import Any

from objectives_core.errors import UsageError, one_line
from objectives_core.models.sources import ModelSource, is_peft_model
from objectives_core.training.display import Display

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
        self.path = Path(os.path.expanduser(name))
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

    def abandon(self) -> None:
        """A run that made no step should not block the next try."""
        (self.path / _METRICS).unlink(missing_ok=True)
        (self.path / _RECORD).unlink(missing_ok=True)

    def log(self, metrics: dict[str, float]) -> None:
        with (self.path / _METRICS).open("a", encoding="utf-8") as file:
            file.write(to_json(metrics) + "\n")

    def save(self, module: Any, tokenizer: Any) -> None:
        from objectives_core.models import weights  # It imports peft, which `preview` can skip.

        if is_peft_model(module) and weights.has_own_base(module):
            # The original base lacks the head or tokens that the objective added.
            weights.without_adapter(module).save_pretrained(self.path)
            module.active_peft_config.base_model_name_or_path = str(self.path.resolve())
            module.save_pretrained(self.path, save_embedding_layers=False)
        else:
            module.save_pretrained(self.path)
        tokenizer.save_pretrained(self.path)
        if not is_peft_model(module):
            # An adapter that is trained on this object next must name these weights as its base.
            module.name_or_path = module.config.name_or_path = str(self.path.resolve())


def check_saveable(policy: ModelSource, lora: bool, display: Display) -> None:
    """Say now what would go wrong with the result of training a loaded model."""
    if policy.loaded is None or policy.has_adapter or policy.needs.score_head:
        return
    if lora:
        base = f"name {policy.name} as its base" if policy.name else "name no base"
        display.warn(
            f"The adapter will {base}. If the loaded model is not saved there as it is now, "
            "save it and train from its folder, or load the adapter onto it yourself."
        )
        return
    try:
        policy.loaded.generation_config.validate(strict=True)
    except ValueError as error:
        reason = " ".join(str(error).split())
        raise UsageError(f"The model could not be saved after training. {reason}") from error


def recorded(model: str) -> dict[str, Any]:
    """The contents of run.json, if `model` is a run folder."""
    path = Path(os.path.expanduser(model), _RECORD)
    if not model or not os.path.isfile(path):
        return {}
    try:
        record = json.loads(path.read_text(encoding="utf-8"))
        return dict(record, reference=record["reference"], objective=dict(record["objective"]))
    except (ValueError, KeyError, TypeError) as error:
        raise UsageError(
            f"{path} is damaged. Delete it, and pass --reference if one is needed."
        ) from error
