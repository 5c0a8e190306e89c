"""Settings from a YAML or TOML file. Its keys are the flags' names, and `objective`."""

import os
import re
import tomllib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import yaml

from objectives_core.errors import UsageError, suggest
from objectives_core.settings import ModelSettings, TrainSettings
from objectives_core.textfile import TextFile

OBJECTIVE = "objective"


class _TextLoader(yaml.BaseLoader):  # type: ignore[misc]
    """Values stay text, as on the command line: YAML would make `no` false and `010` eight."""

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        keys = [key.value for key, _ in node.value]
        if twice := [key for key in keys if keys.count(key) > 1]:
            raise yaml.YAMLError(f"'{twice[0]}' is given twice")
        return super().construct_mapping(node, deep)

    def construct_scalar(self, node: Any) -> Any:
        is_null = node.style is None and node.value in ("", "~", "null", "Null", "NULL")
        return None if is_null else super().construct_scalar(node)


def read_config(
    name: str, settings: type[ModelSettings], note: Callable[[str], None]
) -> dict[str, Any]:
    """The file is checked as a whole for training; the keys that `settings` has are returned."""
    path = Path(os.path.expanduser(name))
    if path.suffix.lower() not in (".yaml", ".yml", ".toml"):
        raise UsageError(f"--config {name}: the name must end in .yaml, .yml or .toml.")
    with TextFile(path, note).open() as file:
        text = file.read()
    try:
        is_toml = path.suffix.lower() == ".toml"
        found = tomllib.loads(text) if is_toml else yaml.load(text, _TextLoader)
    except (tomllib.TOMLDecodeError, yaml.YAMLError) as error:
        raise UsageError(f"{name} cannot be read: {' '.join(str(error).split())}.") from error
    if not isinstance(found, dict):
        raise UsageError(f"{name} must give settings by name, as in `steps: 20`.")
    known, values = [OBJECTIVE, *TrainSettings.model_fields], {}
    for key, value in found.items():
        setting = re.sub(r"[-\s]", "_", str(key).strip().lower())
        if setting not in known:
            raise UsageError(f"{name}: unknown setting '{key}'. {suggest(setting, known)}")
        if setting in values:
            raise UsageError(f"{name}: '{setting}' is given twice.")
        values[setting] = value
    if not isinstance(values.get(OBJECTIVE, ""), str):
        raise UsageError(f"{name}: '{OBJECTIVE}' must be a name. Hyperparameters go under 'set'.")
    if isinstance(values.get("set"), dict):
        values["set"] = dict(_dotted(values["set"]))
    if isinstance(values.get("column"), dict):
        values["column"] = {name: "" if c is None else c for name, c in values["column"].items()}
    for key in ("data", "eval_data", "model"):
        if not isinstance(values.get(key), str | None):
            raise UsageError(
                f"{name}: '{key}' must be one name or path. Several files take a glob."
            )
    wanted = (OBJECTIVE, *settings.model_fields)
    return {key: value for key, value in values.items() if key in wanted and value is not None}


def _dotted(hyperparameters: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """TOML reads `term.beta = 1` as a table."""
    for name, value in hyperparameters.items():
        if isinstance(value, dict):
            yield from ((f"{name}.{key}", each) for key, each in value.items())
        else:
            yield name, value
