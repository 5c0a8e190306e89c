"""`Rewards`: how an objective scores its rollouts."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from torch import Tensor

from objectives_core.contract.tokens import Tokens
from objectives_core.errors import UsageError

RewardFunction = Callable[..., Sequence[float | None]]


class Rewards(ABC):
    """The run's reward functions and models. `prepare` gets them by a parameter named `rewards`."""

    @abstractmethod
    def __call__(self, completions: Tokens, index: Tensor) -> Tensor:
        """Return each completion's weighted sum of rewards, `[rows]`, with NaN where none applies.

        `index`, `[rows]`, gives the dataset row that each completion answers, as in `batch.index`.
        """

    def separately(self, completions: Tokens, index: Tensor) -> tuple[Tensor, Tensor]:
        """Return each reward unweighted, `[rows, rewards]`, and the weights, `[rewards]`."""
        total = self(completions, index)
        return total[:, None], total.new_ones(1)


def function_name(function: object, kind: str = "reward") -> str:
    if not callable(function) or isinstance(function, type):
        raise UsageError(f"{function!r} is not a {kind} function.")
    inner = getattr(function, "func", function)  # Unwrap a functools.partial.
    return str(getattr(function, "name", getattr(inner, "__name__", type(inner).__name__)))
