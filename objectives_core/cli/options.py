"""Command-line flags, made from the settings' own fields."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, Literal, TypeVar, get_args, get_origin

import click
from click.core import ParameterSource
from pydantic.fields import FieldInfo

from objectives_core.config import OBJECTIVE, read_config
from objectives_core.errors import UsageError
from objectives_core.settings import DataSettings, ModelSettings, as_mapping, flag

Command = TypeVar("Command", bound=Callable[..., Any])


def flags_of(settings: type[ModelSettings]) -> Callable[[Command], Command]:
    configurable = issubclass(settings, DataSettings)

    def decorate(command: Command) -> Command:
        if configurable:
            text = "A YAML or TOML file of these settings and `objective`. Flags override it."
            command = click.option("--config", metavar="FILE", help=text)(command)
        fields = sorted(settings.model_fields.items(), key=lambda item: not item[1].is_required())
        for name, field in reversed(fields):
            command = _option(name, field, field.is_required() and not configurable)(command)
        return command

    return decorate


def _option(name: str, field: FieldInfo, required: bool) -> Callable[[Command], Command]:
    """Values stay text: the settings check them, in the same words as for Python."""
    kind, text = field.annotation, field.description or ""
    if kind is bool:
        names = f"{flag(name)}/{flag('no_' + name)}"
        return click.option(names, is_flag=True, default=field.default, help=text)
    if get_origin(kind) is dict:
        return click.option(flag(name), multiple=True, metavar="NAME=VALUE", help=text)
    if get_origin(kind) is list:
        return click.option(flag(name), multiple=True, metavar="TEXT", help=text)
    if not field.is_required() and field.default is not None:
        text += f" Default: {field.default}."
    parts = get_args(kind) or (kind,)
    if get_origin(kind) is Literal:
        metavar = "|".join(parts)
    else:
        metavar = "N" if int in parts else "X" if float in parts else "TEXT"
    return click.option(flag(name), required=required, metavar=metavar, help=text)


def given(values: dict[str, Any]) -> dict[str, Any]:
    """Only the flags that the user typed."""
    source = click.get_current_context().get_parameter_source
    return {name: v for name, v in values.items() if source(name) is not ParameterSource.DEFAULT}


def configured(
    name: str | None, flags: dict[str, Any], settings: type[ModelSettings]
) -> tuple[str, dict[str, Any]]:
    """The objective and its settings: the config file's, overridden by what was typed."""
    typed = given(flags)
    path = typed.pop("config", None)
    values = read_config(path, settings, partial(click.echo, err=True)) if path else {}
    named = values.pop(OBJECTIVE, None)
    for pair in (("steps", "epochs"), ("eval_data", "eval_split")):
        if typed.keys() & set(pair):
            values = {key: value for key, value in values.items() if key not in pair}
    if typed.get("lora") is False:
        values = {key: value for key, value in values.items() if not key.startswith("lora_")}
    for key in typed.keys() & values.keys():
        if get_origin(settings.model_fields[key].annotation) is dict:
            with suppress(TypeError, ValueError):  # The settings will say what is wrong.
                typed[key] = as_mapping(values[key]) | as_mapping(typed[key])
    values |= typed
    if not (name := name or named):
        raise UsageError("Name an objective, here or as `objective` in a --config file.")
    for key, field in settings.model_fields.items():
        if field.is_required() and key not in values:
            raise click.UsageError(f"Missing option '{flag(key)}'.")
    return name, values
