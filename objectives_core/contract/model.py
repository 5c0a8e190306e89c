"""The model that a plugin is handed for each role."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, overload

from torch import Tensor, nn

from objectives_core.contract.tokens import Tokens


class Model(ABC):
    """A language model in some role. The engine picks layout, precision and splitting."""

    module: nn.Module
    """The transformers or peft model itself, for what the verbs do not cover."""

    tokenizer: Any
    """The transformers tokenizer that made the batch's tokens."""

    max_length: int
    """The run's --max-length. A sequence that a plugin builds should stay within it."""

    stop_ids: frozenset[int]
    """The tokens that end a reply."""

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

    @overload
    def scores(self, field: Tokens, /) -> Tensor: ...

    @overload
    def scores(self, first: Tokens, second: Tokens, /, *more: Tokens) -> tuple[Tensor, ...]: ...

    def scores(self, *fields: Tokens) -> Tensor | tuple[Tensor, ...]:
        """Each whole sequence's score, float32 `[rows]`. Needs `Setup.use_score_head`."""
        results = self._scores(fields)
        return results[0] if len(fields) == 1 else results

    def map_logits(
        self,
        function: Callable[..., Tensor],
        field: Tokens,
        /,
        *others: "Model | Tensor",
        temperature: float = 1.0,
    ) -> Tensor:
        """Apply `function` to the logits that predict each scored token, a chunk at a time.

        It gets float32 `[chunk, vocabulary]`, then one argument for each of `others`: another
        model's logits, or the same tokens' part of a `[rows, tokens, ...]` tensor. It treats each
        token alone and returns `[chunk, ...]`. The result is `[rows, tokens, ...]`, 0 past a
        row's end. Logits of different widths are cut to the narrowest.
        """
        raise NotImplementedError

    def sample(
        self, prompts: Tokens, /, *, max_new_tokens: int, temperature: float = 1.0
    ) -> Tokens:
        """One completion per row, as a field that scores it. Temperature 0 is greedy.

        A completion ends with its stop token, or without one at `max_new_tokens` or `max_length`.
        """
        raise NotImplementedError

    @abstractmethod
    def _logprobs(self, fields: tuple[Tokens, ...], temperature: float) -> tuple[Tensor, ...]: ...

    def _scores(self, fields: tuple[Tokens, ...]) -> tuple[Tensor, ...]:
        raise NotImplementedError
