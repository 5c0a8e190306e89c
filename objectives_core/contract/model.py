"""`Model`: what an objective receives for each role, such as `policy` or `reference`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, overload

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from objectives_core.contract.tokens import Tokens, TokenSequence, pad_to_field, sequences_of


class Model(ABC):
    """A language model in one role. The engine handles packing, precision and micro-batching."""

    module: nn.Module
    """The underlying transformers or peft model, for what the methods below do not cover."""

    tokenizer: Any
    """The tokenizer of the batch's tokens, or with `Setup.use_own_tokenizer` the model's own."""

    max_length: int
    """The run's --max-length. A sequence that a plugin builds should stay within it."""

    stop_ids: frozenset[int]
    """The ids of the stop tokens, such as EOS, that end a completion."""

    updates: int
    """The number of optimizer steps on the current batch: 0 in evaluation or for a frozen model.
    If it is at most 1, the update is on-policy and you need no old log-probs."""

    @property
    def hidden_size(self) -> int:
        """The size of the last axis of `hidden_states`."""
        raise NotImplementedError

    @overload
    def logprobs(
        self, field: Tokens, /, *, temperature: float = 1.0, layer: int | None = None
    ) -> Tensor: ...

    @overload
    def logprobs(
        self,
        first: Tokens,
        second: Tokens,
        /,
        *more: Tokens,
        temperature: float = 1.0,
        layer: int | None = None,
    ) -> tuple[Tensor, ...]: ...

    def logprobs(
        self, *fields: Tokens, temperature: float = 1.0, layer: int | None = None
    ) -> Tensor | tuple[Tensor, ...]:
        """Return each scored token's log-probability: float32 `[rows, tokens]`, 0 at padding.

        One field gives a tensor and several give a tuple. Fields passed together share a forward
        pass, so their common prompt runs once. A repeated call in one micro-batch is cached.
        With `layer`, the final norm and the head read those `hidden_states`: an early exit.
        """
        if layer is None:
            results = self._logprobs(fields, temperature)
        else:
            results = self._early_logprobs(fields, temperature, layer)
        return results[0] if len(fields) == 1 else results

    @overload
    def scores(self, field: Tokens, /) -> Tensor: ...

    @overload
    def scores(self, first: Tokens, second: Tokens, /, *more: Tokens) -> tuple[Tensor, ...]: ...

    def scores(self, *fields: Tokens) -> Tensor | tuple[Tensor, ...]:
        """Return one score per sequence, float32 `[rows]`. Needs `Setup.use_score_head`."""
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

        `function` gets float32 logits `[chunk, vocab]`, then one argument for each of `others`: a
        model's logits, or the matching slice of a `[rows, tokens, ...]` tensor. It must treat
        tokens independently and return `[chunk, ...]`. The result is `[rows, tokens, ...]`, 0 at
        padding. Logits of models that share a tokenizer are truncated to the smallest `vocab`.

        `(model, other_field)` runs that model on another field, which must have the same `lengths`.
        """
        raise NotImplementedError

    def token_scores(self, field: Tokens, /) -> Tensor:
        """Return the score head's output at each scored token, which it sees: `[rows, tokens]`."""
        raise NotImplementedError

    def hidden_states(self, field: Tokens, /, layer: int | None = None) -> Tensor:
        """Return the state that predicts each scored token: `[rows, tokens, hidden_size]`.

        That is the state at the token before it. By default it is the LM head's input. `layer`
        indexes transformers' `output_hidden_states`: 0 is the embeddings, and -1 the last.
        """
        raise NotImplementedError

    def prompts(self, index: Tensor, /) -> Tokens:
        """Tokenise these dataset rows' prompts for this model. Needs `Setup.use_own_tokenizer`."""
        raise NotImplementedError

    def sample(
        self,
        prompts: Tokens,
        /,
        *,
        max_new_tokens: int,
        temperature: float = 1.0,
        mixed_with: "Mapping[Model, float] | None" = None,
        top_p: float | None = None,
        top_k: int | None = None,
        min_p: float | None = None,
        stop: str | Sequence[str] | None = None,
    ) -> Tokens:
        """Sample one completion per row, as the scored tokens of a new field that holds the prompt.

        A completion ends with its stop token or a `stop` string, or is truncated at
        `max_new_tokens`, at the model's limit, or at a `--max-length` that the user gave.
        Temperature 0 is greedy. `mixed_with` maps other models to their weights in a weighted mean
        of logits; this model's weight is 1 minus their sum.

        `top_p`, `top_k`, `min_p` and `stop` default to the run's flags. They change what is drawn,
        and not what `logprobs` returns. With `--environment` or `--tool`, a prompt of the batch
        gives a whole episode, in which only the model's own tokens are scored and counted.
        """
        raise NotImplementedError

    def truncated(self, field: Tokens, /) -> Tensor:
        """Return bool `[rows]`: True where a row ends with no stop token or stop string.

        An episode is truncated if it ran out of tokens, and not if it ran out of turns.
        """

        def stops(sequence: TokenSequence) -> NDArray[np.bool_]:
            if sequence.rollout is None:
                return np.isin(sequence.targets, list(self.stop_ids))
            return np.full(len(sequence.scored), sequence.rollout.finished)

        flat = torch.from_numpy(np.concatenate(list(map(stops, sequences_of(field)))))
        return ~pad_to_field(field, flat.to(field.lengths.device)).any(-1)

    @abstractmethod
    def _logprobs(self, fields: tuple[Tokens, ...], temperature: float) -> tuple[Tensor, ...]: ...

    def _early_logprobs(
        self, fields: tuple[Tokens, ...], temperature: float, layer: int
    ) -> tuple[Tensor, ...]:
        raise NotImplementedError

    def _scores(self, fields: tuple[Tokens, ...]) -> tuple[Tensor, ...]:
        raise NotImplementedError
