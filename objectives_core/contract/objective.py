"""The base class of every objective, and the checks that one must pass."""

import inspect
import re
from collections.abc import Callable
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict

from objectives_core.contract.loss import Loss
from objectives_core.contract.schema import Schema, data_fields
from objectives_core.errors import UsageError

POLICY = "policy"
REFERENCE = "reference"


class Objective(BaseModel):
    """A name, a schema, hyperparameters as pydantic fields, and a loss.

    `loss` and `prepare` ask for models by parameter name: `policy` is the one being trained,
    `reference` is by default the policy as it started, and any other is frozen and named by
    the user.
    """

    model_config = ConfigDict(
        extra="forbid", frozen=True, validate_default=True, allow_inf_nan=False
    )

    name: ClassVar[str]
    schema: ClassVar[type[Schema]]  # type: ignore[assignment]

    def prepare(self, batch: Any, *args: Any, **kwargs: Any) -> Schema:
        """See the whole batch once, without gradients, and return the batch that `loss` sees."""
        return batch  # type: ignore[no-any-return]

    def loss(self, batch: Any, *args: Any, **kwargs: Any) -> Loss:
        """The unreduced loss of a micro-batch. No row's value may depend on another row."""
        raise NotImplementedError


def roles_of(method: Callable[..., Any]) -> list[str]:
    """The models that a bound `loss` or `prepare` asks for."""
    _batch, *rest = inspect.signature(method).parameters.values()
    return [p.name for p in rest if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


def roles(objective: Objective) -> list[str]:
    return list(dict.fromkeys([POLICY, *roles_of(objective.prepare), *roles_of(objective.loss)]))


def check_objective(candidate: object) -> type[Objective]:
    """Refuse a class that the engine could not run, and say what it lacks."""
    if not (isinstance(candidate, type) and issubclass(candidate, Objective)):
        raise UsageError(f"{candidate!r} is not a subclass of objectives_core.Objective.")
    title = candidate.__name__
    name = getattr(candidate, "name", None)
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z0-9][\w.-]*", name):
        raise UsageError(
            f'{title} needs a name of letters, digits and hyphens, such as `name = "my-loss"`.'
        )
    # Left unset, `schema` resolves to pydantic's old method of that name.
    schema = getattr(candidate, "schema", None)
    if not (isinstance(schema, type) and issubclass(schema, Schema)):
        raise UsageError(f"{title} needs a schema class, such as `schema = Pairs`.")
    data_fields(schema)
    if candidate.loss is Objective.loss:
        raise UsageError(f"{title} needs a method `loss(self, batch, policy)`.")
    for method in (candidate.loss, candidate.prepare):
        parameters = inspect.signature(method).parameters.values()
        if len(parameters) < 2:
            raise UsageError(f"{title}.{method.__name__} must take `self`, then the batch.")
        for parameter in parameters:
            if parameter.default is not parameter.empty:
                raise UsageError(
                    f"{title}.{method.__name__} gives `{parameter.name}` a default, but each "
                    "parameter after the batch is a model. Make it a field of the class."
                )
    return candidate
