"""Reward functions, as an objective meets them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from torch import Tensor

from objectives_core.contract.tokens import Tokens
from objectives_core.errors import UsageError

RewardFunction = Callable[..., Sequence[float | None]]


class Rewards(ABC):
    """The run's reward functions and models. `prepare` asks for them as `rewards`."""

    @abstractmethod
    def __call__(self, completions: Tokens, index: Tensor) -> Tensor:
        """`[rows]`: the weighted sum of the rewards; NaN where none applies.

        `index` says which row of the data each completion answers.
        """


def function_name(function: object, kind: str = "reward") -> str:
    if not callable(function) or isinstance(function, type):
        raise UsageError(f"{function!r} is not a {kind} function.")
    inner = getattr(function, "func", function)  # Of a functools.partial.
    return str(getattr(function, "name", getattr(inner, "__name__", type(inner).__name__)))
