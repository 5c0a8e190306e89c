"""The model that a plugin is handed for each role."""

from abc import ABC, abstractmethod
from typing import Any, overload

from torch import Tensor, nn

from objectives_core.contract.tokens import Tokens


class Model(ABC):
    """A language model in some role. The engine picks layout, precision and splitting."""

    module: nn.Module
    """The transformers or peft model itself, for what the verbs do not cover."""

    tokenizer: Any
    """The transformers tokenizer that made the batch's tokens."""

    @overload
    def logprobs(self, field: Tokens, /, *, temperature: float = 1.0) -> Tensor: ...

    @overload
    def logprobs(
        self, first: Tokens, second: Tokens, /, *more: Tokens, temperature: float = 1.0
    ) -> tuple[Tensor, ...]: ...

    def logprobs(self, *fields: Tokens, temperature: float = 1.0) -> Tensor | tuple[Tensor, ...]:
        """Each scored token's log-probability: float32 `[rows, tokens]`, 0 past a row's end.

        One field gives a tensor and several give a tuple. Fields passed together run together,
        so the prompt that they share runs once. Asking again in one micro-batch costs nothing.
        """
        results = self._logprobs(fields, temperature)
        return results[0] if len(fields) == 1 else results

    @abstractmethod
    def _logprobs(self, fields: tuple[Tokens, ...], temperature: float) -> tuple[Tensor, ...]: ...
