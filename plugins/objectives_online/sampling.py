"""The sampling options that every objective with rollouts has."""

import ast
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from pydantic import BeforeValidator

from objectives_core import Schema
from objectives_online.options import Options, option, options

_PREPARE = ("prepare",)


def _stop_strings(value: object) -> object:
    """Accept one string, or a list, which on the command line is written as a string."""
    if isinstance(value, str) and value.startswith(('["', "['", "[]")):
        try:
            value = ast.literal_eval(value)
        except (ValueError, SyntaxError):
            raise ValueError('it starts as a list does, so write it as ["a", "b"]') from None
    value = [value] if isinstance(value, str) else value
    if isinstance(value, list | tuple) and "" in value:
        raise ValueError("a stop string cannot be empty")
    return value


class SamplingOptions(Options):
    """The options of `Model.sample`. At None, the run's flag applies."""

    if TYPE_CHECKING:  # Or an objective's `schema` would clash with pydantic's method.
        schema: ClassVar[type[Schema]]  # type: ignore[assignment]

    top_p: float | None = option(
        None,
        read_in=_PREPARE,
        gt=0,
        le=1,
        description="Sample from the likeliest tokens that hold this much mass. Default: --top-p.",
    )
    top_k: int | None = option(
        None,
        read_in=_PREPARE,
        ge=0,
        description="Sample from this many likeliest tokens; 0 is all. Default: --top-k.",
    )
    min_p: float | None = option(
        None,
        read_in=_PREPARE,
        ge=0,
        le=1,
        description="Drop tokens under this share of the top probability. Default: --min-p.",
    )
    stop: Annotated[tuple[str, ...] | None, BeforeValidator(_stop_strings)] = option(
        None,
        read_in=_PREPARE,
        description='End a completion at this string, or any of ["a", "b"]. Default: --stop.',
    )


def sampling_options(objective: SamplingOptions) -> dict[str, Any]:
    """Return the keywords for `Model.sample` that the objective sets."""
    own = options(objective)
    values = {"top_p": own.top_p, "top_k": own.top_k, "min_p": own.min_p, "stop": own.stop}
    return {name: value for name, value in values.items() if value is not None}
