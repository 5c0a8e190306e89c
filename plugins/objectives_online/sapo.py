import torch
from pydantic import Field

from objectives_core import Loss, Model
from objectives_online.common import log_ratio
from objectives_online.groups import Rollouts, with_entropy_bonus
from objectives_online.policy_gradient import PolicyGradient


class SAPO(PolicyGradient):
    """Soft adaptive policy optimisation: GRPO with a smooth gate in place of the clip.

    loss = -(4 / τ)·sigmoid(τ(r - 1))·A + β·KL per token, averaged over each completion first, with
    the importance ratio r = π / π_old and GRPO's advantage A. arXiv:2511.20347.
    """

    name = "sapo"
    sapo_temperature_pos: float = Field(default=1.0, gt=0, description="τ where A > 0.")
    sapo_temperature_neg: float = Field(default=1.05, gt=0, description="τ where A < 0.")

    def loss(self, batch: Rollouts, policy: Model) -> Loss:
        logprobs, advantage = self.logprobs(policy, batch.completion), batch.advantage[:, None]
        tau = torch.where(advantage > 0, self.sapo_temperature_pos, self.sapo_temperature_neg)
        gate = 4 / tau * (tau * log_ratio(logprobs, batch.old).expm1()).sigmoid()
        loss = self.make_loss(batch, logprobs, -gate * advantage, average="completions")
        return with_entropy_bonus(self, batch, policy, loss)
