"""Resolve `--environment` and `--tool`, and check them before any weights load."""

import inspect
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from pydantic import TypeAdapter
from transformers.utils.chat_template_utils import (
    DocstringParsingException,
    TypeHintParsingException,
    get_json_schema,
)

from objectives_core import registry
from objectives_core.config.settings import DataSettings
from objectives_core.contract.environment import Environment
from objectives_core.contract.rewards import function_name
from objectives_core.errors import UsageError, describe_error
from objectives_core.registry.files import FILE, load_member

_NOT_TOOLS = ("reset", "get_reward")


@dataclass(frozen=True)
class EnvironmentSpec:
    name: str
    make: Callable[[], Any]
    kind: type
    origin: str

    @property
    def steps(self) -> bool:
        """Whether it answers turns itself. Otherwise it has TRL's shape: methods are tools."""
        return issubclass(self.kind, Environment)

    @property
    def has_reward(self) -> bool:
        return self.steps or hasattr(self.kind, "get_reward")

    @property
    def methods(self) -> dict[str, Any]:
        members = () if self.steps else inspect.getmembers(self.kind, inspect.isfunction)
        return {n: f for n, f in members if not n.startswith("_") and n not in _NOT_TOOLS}

    @property
    def columns(self) -> list[str]:
        """The columns that `reset` names."""
        return [parameter.name for parameter in self._named]

    def reset_arguments(self, row: Mapping[str, Any]) -> dict[str, Any]:
        """Return the columns that `reset` takes. One that is null leaves a default as it is."""
        takes_all = any(p.kind is p.VAR_KEYWORD for p in self._parameters)
        optional = {p.name for p in self._named if p.default is not p.empty}
        taken = (name for name in row if (takes_all or name in self.columns) and name != "self")
        return {name: row[name] for name in taken if row[name] is not None or name not in optional}

    def check_columns(self, columns: Collection[str], source: str) -> None:
        for name in (p.name for p in self._named if p.default is p.empty):
            if name not in (*columns, "prompt"):
                raise UsageError(
                    f"{self.name}.reset takes `{name}`, which is not a column of {source}. It has: "
                    f"{', '.join(sorted(columns))}. Name a column with --column {name}=COLUMN."
                )

    @property
    def _parameters(self) -> list[inspect.Parameter]:
        return list(inspect.signature(self.kind.reset).parameters.values())[1:]  # type: ignore[attr-defined]

    @property
    def _named(self) -> list[inspect.Parameter]:
        return [p for p in self._parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]


@dataclass(frozen=True)
class EpisodeSpec:
    """What the policy talks to. It is false if the run has no episodes."""

    environment: EnvironmentSpec | None = None
    functions: dict[str, Callable[..., Any]] = field(default_factory=dict)
    schemas: tuple[dict[str, Any], ...] = ()
    """Of the functions and of the environment's methods, as the prompt lists them."""

    def __bool__(self) -> bool:
        return self.environment is not None or bool(self.functions)

    @classmethod
    def find(cls, settings: DataSettings) -> "EpisodeSpec":
        environment = None if settings.environment is None else _environment(settings.environment)
        tools = [(function_name(tool, "tool"), tool) for tool in map(_tool, settings.tool)]
        every = [*tools, *(environment.methods.items() if environment else ())]
        for name, count in Counter(name for name, _ in every).items():
            if count > 1:
                raise UsageError(f"Two tools are named '{name}'. Rename one of them.")
        return cls(environment, dict(tools), tuple(_schema(*tool) for tool in every))


def _tool(given: Any) -> Any:
    if not isinstance(given, str):
        return given
    if not (file := FILE.fullmatch(given)):
        raise UsageError(f"--tool takes FILE.py:FUNCTION, not {given!r}.")
    return load_member("tool", file["path"], file["member"])[0]


def _schema(name: str, function: Any) -> dict[str, Any]:
    try:
        try:
            described = get_json_schema(function)["function"]
        except (DocstringParsingException, TypeHintParsingException, AttributeError):
            # transformers wants a type and a docstring entry for every argument.
            parameters = TypeAdapter(function).json_schema()
            parameters["properties"].pop("self", None)
            parameters["required"] = [x for x in parameters.get("required", ()) if x != "self"]
            summary = inspect.getdoc(getattr(function, "func", function)) or name
            described = {"description": summary, "parameters": parameters}
    except Exception as error:
        raise UsageError(
            f"The tool {name} cannot be described to a model: {describe_error(error)}. Give it "
            "named arguments of types that JSON has."
        ) from error
    return {"type": "function", "function": {"name": name} | described}


def _environment(given: Any) -> EnvironmentSpec:
    make, name, origin, text = given, None, "", None
    if isinstance(given, str):
        entry, text = registry.find_with_text(given, "environment")
        make = entry.value if text is None else partial(entry.value, text)
        name, origin = entry.name, ("" if text is None else f":{text}") + f" ({entry.origin})"
    if not callable(make):
        raise UsageError("--environment takes a class, as each episode gets its own instance.")
    kind: Any = getattr(make, "func", make)
    label = name or getattr(kind, "__name__", "environment")
    try:
        inspect.signature(make).bind()
    except (TypeError, ValueError) as error:
        fix = "Give it one, as in NAME:TEXT" if text is None else f"Leave out ':{text}'"
        raise UsageError(
            f"The environment {label} cannot be made with {'no' if text is None else 'one'} "
            f"argument. {fix}, or change its constructor."
        ) from error
    try:
        if not isinstance(kind, type):  # Only an instance shows what a factory makes.
            kind = type(make())
    except Exception as error:
        reason = str(error).rstrip(".") if isinstance(error, UsageError) else describe_error(error)
        raise UsageError(f"The environment {label} cannot be made: {reason}.") from error
    spec = EnvironmentSpec(name or kind.__name__, make, kind, origin)
    if inspect.isabstract(kind):
        missing = ", ".join(sorted(kind.__abstractmethods__))
        raise UsageError(f"The environment {spec.name} needs a method {missing}.")
    if not callable(getattr(kind, "reset", None)):
        raise UsageError(f"The environment {spec.name} needs a method `reset(self, **row)`.")
    return spec
