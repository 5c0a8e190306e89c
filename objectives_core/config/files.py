"""Read settings from a YAML or TOML file, whose keys are the flags' names, and `objective`."""

import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, get_origin

from objectives_core.config.dialects import KNOWN_KEYS, OBJECTIVE, translate
from objectives_core.config.parsing import parse_config
from objectives_core.config.settings import ALTERNATIVES, DataSettings, as_mapping, flag
from objectives_core.errors import UsageError, suggest
from objectives_core.textfile import Note

_TRUST = "trust_remote_code"
_HELD_OUT = {"eval_data", "eval_split"}


def apply_config_file(
    objective: Any, flags: dict[str, Any], kind: type[DataSettings], note: Note
) -> tuple[Any, dict[str, Any]]:
    """Return the objective and the settings of the file `config`, overridden by the flags."""
    flags = dict(flags)
    if (path := flags.pop("config", None)) is not None:
        name = objective if isinstance(objective, str) else None
        values, is_translated = _read(os.fspath(path), name, note)
        named = values.pop(OBJECTIVE, None)
        objective = named if objective is None or isinstance(objective, str) else objective
        # The file may have come with the model, as a run's config.yaml does.
        asks = str(values.pop(_TRUST, False)).lower() not in ("false", "no", "off", "0")
        if asks and _TRUST not in flags:
            note(f"{path}: a file cannot switch on '{_TRUST}'. To do so, pass {flag(_TRUST)}.")
        values = {key: value for key, value in values.items() if key in kind.model_fields}
        if is_translated and "data" in flags and _brings_held_out_rows(values, flags):
            values = {k: v for k, v in values.items() if k not in (*_HELD_OUT, "eval_every")}
            note(
                f"{path}: --data replaces the file's dataset, and so its held-out rows too. "
                "To evaluate, pass --eval-data or --eval-split."
            )
        # Other trainers take their tools in code, so the file's limit may have nothing to act on.
        has_episodes = any((values | flags).get(key) for key in ("tool", "environment"))
        if is_translated and not has_episodes and values.pop("max_turns", None):
            note(f"{path}: its limit on tool calls has no effect without --tool or --environment.")
        flags = _merge(values, flags, kind)
    if objective is None:
        raise UsageError("Name an objective, here or as `objective` in a --config file.")
    return objective, flags


def _brings_held_out_rows(values: dict[str, Any], flags: dict[str, Any]) -> bool:
    """In other trainers' configs, the held-out rows are a part of the dataset that is named."""
    return "data" in values and bool(_HELD_OUT & values.keys()) and not _HELD_OUT & flags.keys()


def _merge(
    values: dict[str, Any], flags: dict[str, Any], kind: type[DataSettings]
) -> dict[str, Any]:
    # An empty flag, as in --push-to-hub "", takes back the file's value.
    unset = {key for key in flags.keys() & values.keys() if _is_empty_text(flags[key])}
    flags = {key: value for key, value in flags.items() if key not in unset}
    values = {key: value for key, value in values.items() if key not in unset}
    # A flag for one of two alternatives overrides the file's value for the other.
    overridden = {key for group in ALTERNATIVES if flags.keys() & set(group) for key in group}
    if flags.get("lora") is False:
        overridden |= {"lora_r", "lora_alpha", "lora_experts", "peft_config"}
        overridden |= {"merge", "base_precision"}
    if "model" in values and flags.get("model", values["model"]) != values["model"]:
        overridden.add("revision")  # It belongs to the file's model.
    for key in flags.keys() & values.keys():
        if get_origin(kind.model_fields[key].annotation) is dict:
            with suppress(TypeError, ValueError):  # Validation will explain the bad value.
                flags[key] = as_mapping(values[key]) | as_mapping(flags[key])
    return {key: value for key, value in values.items() if key not in overridden} | flags


def _is_empty_text(value: Any) -> bool:
    first = value[0] if isinstance(value, tuple) and len(value) == 1 else value
    return isinstance(first, str) and not first


def _read(name: str, objective: str | None, note: Note) -> tuple[dict[str, Any], bool]:
    """Return a config's settings, and whether a dialect translated them.

    The keys are checked against the training settings, whatever the command.
    """
    values = parse_config(name, note)
    _check_names(name, values, OBJECTIVE)
    unknown = [key for key in values if key not in KNOWN_KEYS]
    translated = translate(name, values, objective, note) if unknown else None
    if unknown and translated is None:
        advice = suggest(unknown[0], KNOWN_KEYS)
        raise UsageError(f"{name}: unknown setting '{unknown[0]}'. {advice}")
    values = translated or values | ({OBJECTIVE: objective} if objective else {})
    _check_names(name, values, OBJECTIVE, "model")
    if isinstance(values.get("set"), dict):
        values["set"] = dict(_flatten(values["set"]))
    if isinstance(values.get("column"), dict):
        values["column"] = {key: "" if c is None else c for key, c in values["column"].items()}
    return {key: value for key, value in values.items() if value is not None}, bool(translated)


def _check_names(name: str, values: dict[str, Any], *keys: str) -> None:
    for key in keys:
        if not isinstance(values.get(key), str | None):
            raise UsageError(f"{name}: '{key}' must be a single name.")


def _flatten(hyperparameters: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Restore dotted names: TOML reads `term.beta = 1` as a table."""
    for name, value in hyperparameters.items():
        if isinstance(value, dict):
            yield from ((f"{name}.{key}", item) for key, item in value.items())
        else:
            yield name, value
