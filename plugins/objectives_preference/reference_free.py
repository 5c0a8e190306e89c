"""What CPO and SimPO share: rewards from the policy alone, and a likelihood term."""

from abc import abstractmethod

from pydantic import Field
from torch import Tensor

from objectives_core import Loss, Model, Objective, Pairs, Tokens
from objectives_preference.common import SMOOTHING, pair_metrics

NLL_WEIGHT = "Weight of the chosen replies' negative log-likelihood."


class ReferenceFree(Objective):
    """A loss on the reward margin, plus `cpo_alpha` times the chosen replies' NLL per token."""

    schema = Pairs
    beta: float = Field(default=0.1, gt=0, description="Scale of the rewards.")
    cpo_alpha: float = Field(default=1.0, ge=0, description=NLL_WEIGHT)
    label_smoothing: float = Field(default=0.0, ge=0, lt=0.5, description=SMOOTHING)

    @abstractmethod
    def reward(self, logprob: Tensor, reply: Tokens) -> Tensor:
        """Each reply's reward, from its summed log-probability."""

    @abstractmethod
    def pair_loss(self, margin: Tensor) -> Tensor:
        """Each pair's loss, from the chosen reward minus the rejected one."""

    def loss(self, batch: Pairs, policy: Model) -> Loss:
        chosen, rejected = policy.logprobs(batch.chosen, batch.rejected)
        better = self.reward(chosen.sum(-1), batch.chosen)
        worse = self.reward(rejected.sum(-1), batch.rejected)
        metrics = pair_metrics(better, worse, chosen, rejected)
        preference = Loss.per_row(self.pair_loss(better - worse), **metrics)
        return preference + self.cpo_alpha * Loss.per_token(-chosen, batch.chosen, nll=-chosen)
