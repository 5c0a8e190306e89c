"""The base class of every objective, and the checks that one must pass."""

import inspect
import re
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Generic

from pydantic import BaseModel, ConfigDict
from torch import Tensor, nn

from objectives_core.contract.loss import Loss
from objectives_core.contract.model import Model
from objectives_core.contract.schema import Schema, data_fields
from objectives_core.contract.services import MORE_ROWS, PROGRESS, services_of
from objectives_core.contract.tokens import Tokens
from objectives_core.errors import UsageError

POLICY = "policy"
REFERENCE = "reference"
# Hooks ask for these by name as they do for models, but the engine supplies them.
STATE, REWARDS, PARAMETERS = SERVICES = "state", "rewards", "parameters"

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    Rows = TypeVar("Rows", bound=Schema, default=Any)
    Prepared = TypeVar("Prepared", bound=Schema, default=Rows)

    class _Batches(BaseModel, Generic[Rows, Prepared]): ...
else:
    Rows = Prepared = Any

    class _Batches(BaseModel):
        """Generic for type checkers only: pydantic's generics would constrain every subclass."""

        def __class_getitem__(cls, parameters):
            is_generic = issubclass(cls, Generic)
            return super().__class_getitem__(parameters) if is_generic else cls


class Objective(_Batches[Rows, Prepared]):
    """A name, a schema, hyperparameters as pydantic fields, and a loss.

    `setup`, `prepare` and `loss` ask for models by parameter name: `policy` is the one being
    trained, `reference` is by default the policy as it started, and any other is frozen and named
    by the user. `state` is a dict that lasts for the run, `rewards` the run's rewards, and
    `parameters` what `build_parameters` made. Objectives add and scale: `first + 0.2 * second`.

    With `Objective[Rows]` or `Objective[Rows, Prepared]` as the base, a type checker holds
    `prepare` and `loss` to those schemas.
    """

    model_config = ConfigDict(
        extra="forbid", frozen=True, validate_default=True, allow_inf_nan=False
    )

    name: ClassVar[str]
    schema: ClassVar[type[Schema]]  # type: ignore[assignment]
    waived_checks: ClassVar[Mapping[str, str]] = {}
    """Conformance checks that this objective fails by design, each with the reason."""
    # It has no default here, as that would shadow an existing plugin's field of this name.
    couples_rows: ClassVar[bool]
    """Set to True, and `loss` sees the whole batch, as a contrastive loss needs."""

    def row_schema(self) -> type[Schema]:
        """Return `schema`, or a subclass if the hyperparameters change what a row needs."""
        return self.schema

    def setup(self, *args: Any, **kwargs: Any) -> None:
        """Declare what the models need, before they load. Each parameter is a role's `Setup`."""

    def unused_roles(self) -> Collection[str]:
        """Name the models that these hyperparameters do not need. Hooks get None for them."""
        return ()

    def steps_per_batch(self) -> int:
        """Return how many optimizer steps to take on each prepared batch, like PPO's epochs."""
        return 1

    def build_parameters(self, policy: Model) -> nn.Module | None:
        """Build extra weights, such as a value head, to train and save beside the policy's."""
        return None

    def prepare(self, batch: Rows, *args: Any, **kwargs: Any) -> Prepared:
        """Process the whole batch once, without gradients, and return the batch for `loss`.

        Sampling, rewards, advantages and any other constant that couples rows belong here.
        """
        return batch  # type: ignore[return-value]

    def loss(self, batch: Prepared, *args: Any, **kwargs: Any) -> Loss:
        """Return a micro-batch's unreduced loss. Only with `couples_rows` may rows interact."""
        raise NotImplementedError

    def may_have_zero_gradient(self, batch: Prepared) -> Tensor | bool:
        """Hint at the rows, bool `[rows]` or all, that often give no gradient.

        They run apart from the others, and skip backward if their gradient does turn out to be 0.
        """
        return False

    def generate(
        self, prompts: Tokens, policy: Model, *, max_new_tokens: int, temperature: float
    ) -> Tokens:
        """Generate as a model trained with this objective should. By default, autoregressively."""
        return policy.sample(prompts, max_new_tokens=max_new_tokens, temperature=temperature)

    def __add__(self, other: "Objective") -> "Objective":
        return _sum((1, self), (1, other)) if isinstance(other, Objective) else NotImplemented

    def __radd__(self, other: int) -> "Objective":
        # `sum` starts from the integer 0.
        return self if other == 0 else NotImplemented

    def __sub__(self, other: "Objective") -> "Objective":
        return _sum((1, self), (-1, other)) if isinstance(other, Objective) else NotImplemented

    def __mul__(self, weight: float) -> "Objective":
        if not isinstance(weight, int | float):
            return NotImplemented
        return _sum((weight, self))

    __rmul__ = __mul__

    def _roles(self, hook: str) -> list[str]:
        unused = method(self, "unused_roles")()
        return [p.name for p in _role_parameters(self, hook) if p.name not in unused]

    def _service_keys(self, hook: str) -> dict[str, str]:
        return _annotated(self, hook)

    def _needs_rewards(self) -> bool:
        asked = (p for hook in ("prepare", "loss") for p in _role_parameters(self, hook))
        required = {p.name for p in asked if p.default is p.empty}
        return REWARDS in required and REWARDS in roles(self)


def _role_parameters(objective: Objective, hook: str) -> list[inspect.Parameter]:
    parameters = list(inspect.signature(method(objective, hook)).parameters.values())
    models = parameters if hook == "setup" else parameters[1:]
    named = (p for p in models if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))
    return [p for p in named if p.name not in _annotated(objective, hook)]


def _annotated(objective: Objective, hook: str) -> dict[str, str]:
    bound = method(objective, hook)
    return services_of(getattr(bound, "__func__", bound))


def method(objective: Objective, hook: str) -> Any:
    # Looked up on the class, as a hyperparameter may have a hook's name.
    return inspect.getattr_static(type(objective), hook).__get__(objective, type(objective))


def _sum(*terms: tuple[float, Objective]) -> Objective:
    from objectives_core.contract.sums import Combination  # It subclasses Objective.

    for _, term in terms:
        if not isinstance(term, Combination):
            check_objective(type(term))
    return Combination.of(*terms)


def roles_of(objective: Objective, hook: str) -> list[str]:
    """Name the models and services that `setup`, `prepare` or `loss` asks for."""
    return objective._roles(hook)


def roles(objective: Objective) -> list[str]:
    asked = (role for hook in ("prepare", "loss", "setup") for role in roles_of(objective, hook))
    return list(dict.fromkeys([POLICY, *asked]))


def needs_rewards(objective: Objective) -> bool:
    """Whether a hook requires `rewards`. One that gives it the default None does not."""
    return objective._needs_rewards()


def zero_gradient_hint(objective: Objective, batch: Schema) -> Tensor | bool:
    return method(objective, "may_have_zero_gradient")(batch)  # type: ignore[no-any-return]


def asks_for_more_rows(objective: Objective) -> bool:
    return MORE_ROWS in objective._service_keys("prepare").values()


def steps_per_batch(objective: Objective) -> int:
    count = method(objective, "steps_per_batch")()
    if type(count) is not int or count < 1:
        raise UsageError(f"{objective.name}: `steps_per_batch` must return a whole number from 1.")
    return count


def row_schema(objective: Objective) -> type[Schema]:
    return method(objective, "row_schema")()  # type: ignore[no-any-return]


def couples_rows(objective: Objective) -> bool:
    return getattr(type(objective), "couples_rows", False) is True


def check_prepared(batch: object) -> Schema:
    if not isinstance(batch, Schema) or not len(batch):
        raise UsageError(
            "`prepare` must return a batch with rows, as `batch.replace(...)` is. "
            "To leave a batch out, raise SkipBatch."
        )
    return batch


def bind_hook(objective: Objective, hook: str, models: Mapping[str, Any]) -> Callable[..., Any]:
    """Bind the models and services that a hook asks for by name. Unused roles get None."""
    kwargs = dict.fromkeys(parameter.name for parameter in _role_parameters(objective, hook))
    kwargs |= {role: models.get(role) for role in roles_of(objective, hook)}
    kwargs |= {name: models.get(key) for name, key in objective._service_keys(hook).items()}
    return partial(method(objective, hook), **kwargs)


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
    for hook in (candidate.loss, candidate.prepare, candidate.setup):
        parameters = inspect.signature(hook).parameters.values()
        if len(parameters) < 2 and hook is not candidate.setup:
            raise UsageError(f"{title}.{hook.__name__} must take `self`, then the batch.")
        services = services_of(hook)
        if (services and hook is candidate.setup) or (
            set(services.values()) - {PROGRESS} and hook is not candidate.prepare
        ):
            raise UsageError(
                f"{title}.{hook.__name__} cannot have that service. `prepare` can ask for a Log "
                "and MoreRows, and `prepare` and `loss` for Progress. `loss` logs through its Loss."
            )
        for parameter in parameters:
            is_service = parameter.name == REWARDS or parameter.name in services
            optional = (is_service or hook is candidate.setup) and parameter.default is None
            if parameter.default is not parameter.empty and not optional:
                raise UsageError(
                    f"{title}.{hook.__name__} gives `{parameter.name}` a default, but each "
                    "parameter after the batch is a model. Make it a field of the class."
                )
    return candidate
