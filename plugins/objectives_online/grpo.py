"""GRPO and its variants. Unlike TRL's, `bnpo` averages over the whole batch, so equals `dapo`."""

from typing import Literal, Self

from pydantic import Field, model_validator

from objectives_core import Loss, Model
from objectives_online.common import (
    Average,
    average_loss,
    clipped_surrogate,
    k3,
    log_ratio,
    row_mean,
)
from objectives_online.correction import correction
from objectives_online.groups import GroupRelative, Rollouts, trained_tokens, with_entropy_bonus

_AVERAGES: dict[str, Average] = {"grpo": "completions", "dr_grpo": "max_new_tokens"}


class GRPO(GroupRelative):
    """Group relative policy optimisation: reinforce completions that beat their group's mean.

    loss = -min(r·A, clip(r, 1-ε, 1+ε_high)·A) + β·KL per token, with the importance ratio
    r = π / π_old and the advantage A = (reward - group mean) / (std + 1e-4). arXiv:2402.03300.
    """

    name = "grpo"
    loss_type: Literal["dapo", "grpo", "bnpo", "dr_grpo", "cispo"] = Field(
        default="dapo",
        description="`dapo` and `bnpo` average over all tokens; `grpo` averages each completion "
        "first. `dr_grpo` divides by completions times max_new_tokens. `cispo` is "
        "`dapo` on -stop_grad(min(r, ε_high))·A·log π.",
    )
    importance_sampling_level: Literal["token", "sequence"] = Field(
        default="token",
        description="`sequence` uses the geometric mean of a completion's token ratios (GSPO).",
    )
    epsilon: float = Field(
        default=0.2, ge=0, description="Lower clip range ε of the importance ratio."
    )
    epsilon_high: float | None = Field(
        default=None,
        ge=0,
        description="Upper clip range ε_high. Default: epsilon. For `cispo`, the cap on the ratio "
        "itself, default 5.",
    )
    delta: float | None = Field(
        default=None, gt=1, description="Upper bound on the unclipped ratio (two-sided clipping)."
    )
    use_bias_correction_kl: bool = Field(
        default=True,
        description="Multiply the KL penalty by the token's importance ratio, not detached.",
    )

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.loss_type == "cispo" and (self.delta or self.epsilon != 0.2):
            raise ValueError("cispo has no use for epsilon or delta; its cap is epsilon_high")
        if not (self.beta or self.use_bias_correction_kl):
            raise ValueError("use_bias_correction_kl has no effect while beta is 0")
        return self

    def loss(self, batch: Rollouts, policy: Model) -> Loss:
        completion, advantage = batch.completion, batch.advantage[:, None]
        logprobs = self.logprobs(policy, completion)  # [rows, tokens]
        log_ratios = log_ratio(logprobs, batch.old)
        if self.importance_sampling_level == "sequence":
            ratio = row_mean(log_ratios, completion)[:, None].expand_as(log_ratios).exp()
        else:
            ratio = log_ratios.exp()

        weights, mismatch = correction(self, logprobs, batch.old, completion)
        metrics = batch.metrics() | {"ratio": ratio} | mismatch
        if self.loss_type == "cispo":
            cap = 5.0 if self.epsilon_high is None else self.epsilon_high
            surrogate = ratio.detach().clamp(max=cap) * advantage * logprobs
            metrics["clipped"] = ratio > cap
        else:
            high = self.epsilon if self.epsilon_high is None else self.epsilon_high
            surrogate, clipped = clipped_surrogate(ratio, advantage, self.epsilon, high, self.delta)
            metrics["clipped"] = clipped
        per_token_loss = -surrogate * weights * trained_tokens(self, batch)
        if batch.reference is not None:
            metrics["kl"] = kl = k3(logprobs, batch.reference)
            if self.use_bias_correction_kl:
                kl = kl * log_ratios.exp()
            per_token_loss = per_token_loss + self.beta * kl

        average = _AVERAGES.get(self.loss_type, "tokens")
        loss = average_loss(per_token_loss, completion, average, self.max_new_tokens, metrics)
        return with_entropy_bonus(self, batch, policy, loss)
