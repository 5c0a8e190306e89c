"""The model that a plugin is handed for each role."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, overload

from torch import Tensor, isin, nn

from objectives_core.contract.tokens import Tokens


class Model(ABC):
    """A language model in some role. The engine picks layout, precision and splitting."""

    module: nn.Module
    """The transformers or peft model itself, for what the verbs do not cover."""

    tokenizer: Any
    """The one that made the batch's tokens, or with `Setup.use_own_tokenizer` the model's."""

    max_length: int
    """The run's --max-length. A sequence that a plugin builds should stay within it."""

    stop_ids: frozenset[int]
    """The tokens that end a reply."""

    updates: int
    """How many optimizer steps will move this model on the current batch: 0 in evaluation."""

    @property
    def hidden_size(self) -> int:
        """The width of `hidden_states`."""
        raise NotImplementedError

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
        *others: "Model | tuple[Model, Tokens] | Tensor",
        temperature: float = 1.0,
    ) -> Tensor:
        """Apply `function` to the logits that predict each scored token, a chunk at a time.

        It gets float32 `[chunk, vocabulary]`, then one argument for each of `others`: another
        model's logits, or the same tokens' part of a `[rows, tokens, ...]` tensor. It treats each
        token alone and returns `[chunk, ...]`. The result is `[rows, tokens, ...]`, 0 past a
        row's end. Logits over one vocabulary are cut to the narrowest.

        `(model, other_field)` reads that model on a field of its own, with the same `lengths`.
        """
        raise NotImplementedError

    def hidden_states(self, field: Tokens, /) -> Tensor:
        """What the head is given to predict each scored token: `[rows, tokens, hidden_size]`."""
        raise NotImplementedError

    def prompts(self, index: Tensor, /) -> Tokens:
        """These rows' prompts in this model's own tokens. Needs `Setup.use_own_tokenizer`."""
        raise NotImplementedError

    def sample(
        self,
        prompts: Tokens,
        /,
        *,
        max_new_tokens: int,
        temperature: float = 1.0,
        mixed_with: "Mapping[Model, float] | None" = None,
    ) -> Tokens:
        """One completion per row, as a field that scores it. Temperature 0 is greedy.

        A completion ends with its stop token, or without one at `max_new_tokens` or `max_length`.
        `mixed_with` gives other models a share in a weighted mean of logits; this one has the rest.
        """
        raise NotImplementedError

    def truncated(self, field: Tokens, /) -> Tensor:
        """bool `[rows]`: the scored tokens hold no stop token."""
        stops = field.ids.new_tensor(sorted(self.stop_ids))
        return ~(isin(field.ids, stops) & field.mask).any(-1)

    @abstractmethod
    def _logprobs(self, fields: tuple[Tokens, ...], temperature: float) -> tuple[Tensor, ...]: ...

    def _scores(self, fields: tuple[Tokens, ...]) -> tuple[Tensor, ...]:
        raise NotImplementedError
