"""Run a model with a score head (a sequence classifier): one number per sequence."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from objectives_core.contract.tokens import Ints, TokenSequence
from objectives_core.models.runner import Runner, pad_batch

# A config key that marks a score head trained on texts that end with an EOS token.
SCORES_AFTER_EOS = "scores_after_eos"


class _HeadReached(Exception):
    """Ends a forward before the model pools, which it does by looking for its pad token."""


def token_head(module: Any) -> nn.Module | None:
    """Return the layer that a decoder applies to every token. An encoder pools first: None."""
    head = getattr(module, "score", None)
    return head if isinstance(head, nn.Module) else None


def last_token_only(sequence: TokenSequence) -> TokenSequence:
    """Return a copy whose only output is at its last token. It has no target."""
    return TokenSequence(sequence.ids, np.array([len(sequence.ids)]), images=sequence.images)


class ScoreRunner(Runner):
    def __call__(self, sequences: Sequence[TokenSequence]) -> list[Tensor]:
        """Return each sequence's score, float32 `[1]`."""
        sequences = [last_token_only(sequence) for sequence in sequences]
        hidden = self.forward_backbone(sequences)
        last = torch.stack([hidden[s].states[hidden[s].path[-1]] for s in sequences]).float()
        head = token_head(self.module)
        return list(last if head is None or self.plan.logit_transform is None else head(last))

    def token_scores(self, sequences: Sequence[TokenSequence]) -> list[Tensor]:
        """Return each sequence's scores at its scored tokens, float32 `[scored tokens]`."""
        shifted = [TokenSequence(s.ids, s.scored + 1, images=s.images) for s in sequences]
        hidden = self.forward_backbone(shifted)
        states = (hidden[s].states[self.tensor(hidden[s].path[s.logit_positions])] for s in shifted)
        return [self.module.score(x.float())[:, 0] for x in states]

    def _run_padded(self, sequences: Sequence[TokenSequence]) -> tuple[Tensor, list[Ints]]:
        if self.plan.logit_transform is not None:
            return super()._run_padded(sequences)
        ids, mask = (self.tensor(array) for array in pad_batch(sequences).values())
        ids = ids.masked_fill(mask == 0, self.module.config.get_text_config().pad_token_id)
        images = self._image_inputs(sequences[0])
        self._reset_rope()
        with self._forward_context(ids.numel()):
            scores = classifier_forward(self.module, input_ids=ids, attention_mask=mask, **images)
        return scores, [np.array([row]) for row in range(len(sequences))]

    def _head_inputs(self, inputs: dict[str, Any]) -> list[Tensor]:
        captured: list[Tensor] = []

        def capture(_: nn.Module, args: tuple[Tensor, ...]) -> None:
            captured.append(args[0])
            raise _HeadReached

        with self.module.score.register_forward_pre_hook(capture), suppress(_HeadReached):
            classifier_forward(self.module, **inputs)
        return captured


def classifier_forward(module: Any, **inputs: Any) -> Tensor:
    """Run the classifier's own forward, pooling included. Returns `[rows, labels]`."""
    no_cache = {"use_cache": False} if token_head(module) is not None else {}
    scores: Tensor = module(**inputs, **no_cache).logits
    return scores
