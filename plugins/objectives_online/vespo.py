from typing import Any, Self

import torch
from pydantic import Field, model_validator

from objectives_core import Loss, Model
from objectives_online.common import log_ratio
from objectives_online.correction import correction
from objectives_online.groups import Rollouts, with_entropy_bonus
from objectives_online.options import options
from objectives_online.policy_gradient import PolicyGradient


class VESPO(PolicyGradient):
    """Variational sequence-level soft policy optimisation: REINFORCE with a reshaped ratio.

    loss = -stop_grad(φ)·A·log π + β·KL per token, φ = W^k·exp(λ(1 - W)), with the whole
    completion's importance ratio W = π / π_old and GRPO's advantage A. arXiv:2602.10693.
    """

    name = "vespo"
    vespo_k_pos: float = Field(default=2.0, ge=0, description="Exponent k where A ≥ 0.")
    vespo_k_neg: float = Field(default=3.0, ge=0, description="Exponent k where A < 0.")
    vespo_lambda_pos: float = Field(default=3.0, gt=0, description="Decay λ where A ≥ 0.")
    vespo_lambda_neg: float = Field(default=2.0, gt=0, description="Decay λ where A < 0.")

    @model_validator(mode="after")
    def _weights_are_by_token(self) -> Self:
        if "sequence" in options(self).vllm_importance_sampling_mode:
            raise ValueError("vespo takes only a token_* vllm_importance_sampling_mode")
        return self

    def loss(self, batch: Rollouts, policy: Model) -> Loss:
        logprobs, advantage = self.logprobs(policy, batch.completion), batch.advantage
        k = torch.where(advantage < 0, self.vespo_k_neg, self.vespo_k_pos)
        decay = torch.where(advantage < 0, self.vespo_lambda_neg, self.vespo_lambda_pos)
        # The sampler's weights are factors of W. A token whose weight is 0 is left out.
        weights, mismatch = correction(self, logprobs, batch.old, batch.completion)
        kept = weights > 0
        log_w = (log_ratio(logprobs, batch.old) + weights.log()).where(kept, 0).sum(-1).detach()
        phi = (k * log_w - decay * log_w.expm1()).exp()  # [rows]
        losses = -(phi * advantage)[:, None] * logprobs * kept
        corrected: dict[str, Any] = {"sampler_corrected": True} if mismatch else {}
        loss = self.make_loss(batch, logprobs, losses, phi=phi, **corrected)
        return with_entropy_bonus(self, batch, policy, loss)
