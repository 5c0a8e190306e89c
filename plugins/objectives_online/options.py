"""Hyperparameters that a base class can gain without breaking the subclasses that already exist.

Such an *option* gives way to whatever a subclass itself defines under its name. So the base
classes read it as `options(self).top_k`, and never as `self.top_k`.
"""

import inspect
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from types import CodeType, FunctionType, SimpleNamespace
from typing import Annotated, Any, ClassVar, Self, TypeVar, cast

from pydantic import BaseModel, Field, model_validator
from pydantic.fields import FieldInfo

_Owner = TypeVar("_Owner", bound=BaseModel)


def option(default: Any, *, read_in: tuple[str, ...], **field: Any) -> Any:
    """Declare an option, as `Field` would. It acts only if each hook in `read_in` reads it."""
    return Field(default, json_schema_extra={"gives_way": True, "read_in": [*read_in]}, **field)


@dataclass(frozen=True)
class _NewDefault:
    value: Any


def new_default(value: Any) -> Any:
    """Change an inherited option's default: `top_p: float | None = new_default(0.9)`."""
    return _NewDefault(value)


def options(objective: _Owner) -> _Owner:
    """Return the options as attributes. One whose name a subclass took is at its default."""
    cls = type(objective)
    values = {
        name: getattr(objective, name) if _is_option(cls.model_fields.get(name)) else field.default
        for name, field in _declared(cls).items()
    }
    return cast(_Owner, SimpleNamespace(**values))


def changed_options(objective: BaseModel) -> list[str]:
    values = vars(options(objective))
    return [name for name, f in _declared(type(objective)).items() if values[name] != f.default]


class Options(BaseModel):
    """Base of a mixin of options. It lets them give way, and refuses one set but never read."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        # This runs before pydantic collects the class's fields.
        super().__init_subclass__(**kwargs)
        annotations = dict(inspect.get_annotations(cls))
        for name, field in _declared(cls).items():
            if isinstance(value := vars(cls).get(name), _NewDefault):
                annotations[name] = Annotated[field.annotation, field]
                setattr(cls, name, value.value)
            elif name not in annotations:
                annotations |= _own_definition(cls, name)
        cls.__annotations__ = annotations

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        super().__pydantic_init_subclass__(**kwargs)
        for name in _declared(cls).keys() & cls.model_fields.keys():
            inherited = [_fields(base)[name] for base in cls.__bases__ if name in _fields(base)]
            if inherited and all(map(_is_option, inherited)) and _is_own(cls, name):
                warnings.warn(
                    f"{cls.__name__}.{name} is the class's own field, so the built-in option of "
                    f"that name is off. To change that option's default instead, write "
                    f"`{name}: ... = objectives_online.new_default(VALUE)`.",
                    stacklevel=3,
                )

    @model_validator(mode="after")
    def _options_are_read(self) -> Self:
        cls = type(self)
        for name in changed_options(self):
            for hook in cast(Any, cls.model_fields[name].json_schema_extra)["read_in"]:
                if not reads(cls, hook, name):
                    raise ValueError(
                        f"{name} has no effect, because {cls.__name__}'s `{hook}` does not call "
                        "the inherited code that applies it"
                    )
        return self


@cache
def reads(cls: type, hook: str, name: str) -> bool:
    """Tell whether `hook`, or a method or function that it names in turn, mentions `name`."""
    pending, seen = _definitions(cls, hook)[:1], set()
    while pending:
        function = inspect.unwrap(pending.pop())
        if function in seen or not inspect.isfunction(function):
            continue
        seen.add(function)
        names = set(_names(function.__code__))
        if name in names:
            return True
        for called in names:
            methods = _definitions(cls, called)
            # A method that names itself calls `super()`.
            after = [n + 1 for n, m in enumerate(methods) if inspect.unwrap(m) is function]
            pending += methods[max(after, default=0) :][:1]
            found = [function.__globals__.get(called)]
            if inspect.isclass(found[0]) or inspect.ismodule(found[0]):
                found = [inspect.getattr_static(found[0], member, None) for member in names]
            pending += [
                x for x in found if isinstance(x, FunctionType | classmethod | staticmethod)
            ]
    return False


def _definitions(cls: type, name: str) -> list[Any]:
    found = (vars(base).get(name) for base in cls.__mro__)
    return [method for method in found if inspect.isfunction(method)]


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _fields(cls: type) -> dict[str, FieldInfo]:
    return cast(dict[str, FieldInfo], vars(cls).get("__pydantic_fields__", {}))


def _is_option(field: FieldInfo | None) -> bool:
    extra = field.json_schema_extra if field else None
    return isinstance(extra, dict) and "gives_way" in extra


def _is_own(cls: type, name: str) -> bool:
    defines = name in vars(cls) or name in inspect.get_annotations(cls)
    return defines and not _is_option(_fields(cls).get(name))


def _declared(cls: type) -> dict[str, FieldInfo]:
    """Return the options of `cls` and its bases, each as it was first declared."""
    fields = (pair for base in cls.__mro__ for pair in _fields(base).items())
    return {name: field for name, field in fields if _is_option(field)}


def _own_definition(cls: type, name: str) -> dict[str, Any]:
    """Put a subclass's or mixin's definition of `name` before the option, and annotate it."""
    owner = next((base for base in cls.__mro__ if _is_own(base, name)), None)
    if owner is None or not any(_is_option(_fields(base).get(name)) for base in cls.__bases__):
        return {}
    if field := _fields(owner).get(name):
        setattr(cls, name, field)
        return {name: field.annotation}
    if name in vars(owner):
        setattr(cls, name, vars(owner)[name])
    return {name: inspect.get_annotations(owner).get(name, ClassVar[Any])}
