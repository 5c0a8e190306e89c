"""The log-ratios that every DPO variant starts from, and the options that act on them.

Each option has a class of its own, so that a variant accepts only those that change its loss.
"""

from abc import abstractmethod
from dataclasses import dataclass

import torch
from pydantic import Field
from torch import Tensor

from objectives_core import Loss, Model, Objective, Pairs, Tokens
from objectives_preference.common import pair_metrics


@dataclass(frozen=True)
class Ratios:
    """log(π(reply) / π_ref(reply)) for both replies, as `[rows]`, and the metrics on them."""

    chosen: Tensor
    rejected: Tensor
    metrics: dict[str, Tensor]


class Anchored(Objective):
    """A reply's implicit reward is β · log(π(reply) / π_ref(reply)). arXiv:2305.18290."""

    schema = Pairs
    beta: float = Field(default=0.1, gt=0, description="Strength of the pull to the reference.")

    def total(self, batch: Pairs, per_token: Tensor) -> Tensor:
        """A reply's value from those of its tokens."""
        return per_token.sum(-1)

    def ratios(self, batch: Pairs, policy: Model, reference: Model) -> Ratios:
        # The reference goes first, while no graph of the policy's is held.
        ref_chosen, ref_rejected = reference.logprobs(batch.chosen, batch.rejected)
        chosen, rejected = policy.logprobs(batch.chosen, batch.rejected)  # [rows, tokens]
        better = self.total(batch, chosen - ref_chosen)  # [rows]
        worse = self.total(batch, rejected - ref_rejected)
        metrics = pair_metrics(self.beta * better, self.beta * worse, chosen, rejected)
        return Ratios(better, worse, metrics)


class LengthDesensitised(Anchored):
    """Adds `ld_alpha`, which discounts the tokens by which one reply outruns the other."""

    ld_alpha: float = Field(
        default=1.0, ge=0, le=1, description="Weight of the tokens past the shorter reply's length."
    )

    def total(self, batch: Pairs, per_token: Tensor) -> Tensor:
        shorter = torch.minimum(batch.chosen.lengths, batch.rejected.lengths)
        within = torch.arange(per_token.shape[-1], device=per_token.device) < shorter[:, None]
        return torch.where(within, per_token, self.ld_alpha * per_token).sum(-1)


class Weighted(Anchored):
    """Adds `use_weighting`, which makes off-policy pairs count for less. arXiv:2406.11827."""

    use_weighting: bool = Field(
        default=False, description="Weight pairs by how likely the policy is to write them (WPO)."
    )

    def pair_weights(self, batch: Pairs, policy: Model) -> Tensor:
        """`[rows]`, as constants: the product of the two replies' weights."""
        chosen, rejected = policy.logprobs(batch.chosen, batch.rejected)

        def log_weight(logprobs: Tensor, reply: Tokens) -> Tensor:
            calibrated = logprobs - policy.map_logits(_log_sum_of_squared_probabilities, reply)
            return calibrated.sum(-1) / reply.lengths

        with torch.no_grad():
            return (log_weight(chosen, batch.chosen) + log_weight(rejected, batch.rejected)).exp()


def _log_sum_of_squared_probabilities(logits: Tensor) -> Tensor:
    return logits.softmax(-1).square().sum(-1).log()


class RatioDPO(Weighted, LengthDesensitised):
    """A variant whose loss is a function of each pair's two log-ratios."""

    @abstractmethod
    def ratio_loss(self, batch: Pairs, chosen: Tensor, rejected: Tensor) -> Tensor:
        """Each pair's loss, from the log-ratios of its replies. They are not yet scaled by β."""

    def loss(self, batch: Pairs, policy: Model, reference: Model) -> Loss:
        ratios = self.ratios(batch, policy, reference)
        values = self.ratio_loss(batch, ratios.chosen, ratios.rejected)
        if self.use_weighting:
            values = values * self.pair_weights(batch, policy)
        return Loss.per_row(values, **ratios.metrics)
