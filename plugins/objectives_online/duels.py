"""Two completions of each prompt, and which of them the reward prefers.

Unlike in TRL, `temperature` acts on the loss too, so that it assumes the distribution sampled.
"""

from typing import Literal

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import softplus

from objectives_core import Loss, Model, Rewards, Schema, Tokens
from objectives_online.common import Online, Prompts, filled, logged


class Duels(Schema):
    first: Tokens
    """From the policy."""
    second: Tokens | None
    lead: Tensor
    """The first's reward less the second's; 0 if either has none."""
    judged: Tensor
    reward: Tensor
    """The first's."""
    truncated: Tensor
    old: Tensor | None = None

    def metrics(self) -> dict[str, Tensor]:
        lengths = self.first.lengths
        return {"reward": self.reward, "completion_length": lengths, "truncated": self.truncated}


class Duelling(Online):
    max_new_tokens: int = Field(default=64, ge=1, description="Of each completion.")
    temperature: float = Field(
        default=0.9, gt=0, description="Of sampling, and of every log-probability in the loss."
    )
    beta: float = Field(default=0.1, gt=0, description="Strength of the pull to the reference.")
    missing_eos_penalty: float = Field(
        default=0.0, ge=0, description="Taken from the reward of an unfinished completion."
    )

    def duel(
        self, batch: Prompts, first: Tokens, second: Tokens, policy: Model, rewards: Rewards
    ) -> Duels:
        rows, index = list(range(len(batch))), batch.index.repeat_interleave(2)
        in_turn = [
            ids for pair in zip(first.tolist(), second.tolist(), strict=True) for ids in pair
        ]
        both = batch.prompt[sorted(2 * rows)].followed_by(in_turn)
        reward, truncated = rewards(both, index).view(-1, 2), policy.truncated(both).view(-1, 2)
        lead = -(reward - self.missing_eos_penalty * truncated).diff()[:, 0]
        return Duels(
            index=batch.index,
            first=first,
            second=second,
            lead=lead.nan_to_num(),
            judged=~lead.isnan(),
            reward=filled(reward[:, 0]),
            truncated=truncated[:, 0],
        )


class Ranking(Duelling):
    """The DPO loss on the pair, ranked by reward. In a tie the first is chosen."""

    loss_type: Literal["sigmoid", "ipo"] = Field(
        default="sigmoid", description="`ipo` is (margin - 1/(2β))², not divided by length."
    )

    def ranked(self, batch: Duels, policy: Model, reference: Model) -> tuple[Loss, Tensor]:
        """The loss, and the policy's log-probability of each second completion."""
        assert batch.second is not None
        fields, options = (batch.first, batch.second), {"temperature": self.temperature}
        ref_first, ref_second = reference.logprobs(*fields, **options)
        first, second = policy.logprobs(*fields, **options)
        ahead = (first - ref_first).sum(-1) - (second - ref_second).sum(-1)
        margin = torch.where(batch.lead >= 0, ahead, -ahead)
        ipo = self.loss_type == "ipo"
        cost = (margin - 0.5 / self.beta) ** 2 if ipo else softplus(-self.beta * margin)
        metrics = {"rewards/margins": self.beta * margin, "rewards/accuracies": margin > 0}
        metrics |= batch.metrics() | {"kl": first - ref_first}
        return Loss.per_row(cost * batch.judged) + logged(batch.first, **metrics), second.sum(-1)
