"""Unlike TRL's, `bnpo` averages over the whole batch, so it equals `dapo`."""

from typing import Literal, Self

from pydantic import Field, model_validator

from objectives_core import Loss, Model
from objectives_online.common import clipped_gain, k3, log_ratio, logged, row_mean
from objectives_online.groups import GroupRelative, Rollouts


class GRPO(GroupRelative):
    """Group relative policy optimisation: reinforce completions that beat their group's mean.

    With A = (reward - group mean) / (std + 1e-4) and r the ratio to the sampling policy, each token
    costs -min(r·A, clip(r, 1-ε, 1+ε_high)·A) + β·KL. arXiv:2402.03300.
    """

    name = "grpo"
    loss_type: Literal["dapo", "grpo", "bnpo", "dr_grpo", "cispo"] = Field(
        default="dapo",
        description="`dapo` and `bnpo` average over tokens, and `grpo` over rows' means. `dr_grpo` "
        "divides by rows times max_new_tokens. `cispo` is `dapo` on -sg(min(r, ε_high))·A·log p.",
    )
    importance_sampling_level: Literal["token", "sequence"] = Field(
        default="token", description="`sequence` takes the geometric mean of a row's ratios (GSPO)."
    )
    epsilon: float = Field(default=0.2, ge=0, description="How far the ratio may fall.")
    epsilon_high: float | None = Field(
        default=None,
        ge=0,
        description="How far it may rise. Default: epsilon. For `cispo` the cap itself, default 5.",
    )
    delta: float | None = Field(default=None, gt=1, description="Caps the unclipped ratio too.")
    use_bias_correction_kl: bool = Field(
        default=True, description="Multiply the KL term by each token's ratio, with its gradient."
    )

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.loss_type == "cispo" and (self.delta or self.epsilon != 0.2):
            raise ValueError("cispo has no use for epsilon or delta; its cap is epsilon_high")
        if not (self.beta or self.use_bias_correction_kl):
            raise ValueError("use_bias_correction_kl has no effect while beta is 0")
        return self

    def loss(self, batch: Rollouts, policy: Model) -> Loss:
        field, advantage = batch.completion, batch.advantage[:, None]
        logprobs = self.logprobs(policy, field)  # [rows, tokens]
        change = log_ratio(logprobs, batch.old)
        by_row = self.importance_sampling_level == "sequence"
        ratio = (row_mean(change, field)[:, None].expand_as(change) if by_row else change).exp()

        if self.loss_type == "cispo":
            cap = 5.0 if self.epsilon_high is None else self.epsilon_high
            gain, clipped = ratio.detach().clamp(max=cap) * advantage * logprobs, ratio > cap
        else:
            high = self.epsilon if self.epsilon_high is None else self.epsilon_high
            gain, clipped = clipped_gain(ratio, advantage, self.epsilon, high, self.delta)
        cost, metrics = -gain, batch.metrics() | {"ratio": ratio, "clipped": clipped}
        if batch.reference is not None:
            metrics["kl"] = kl = k3(logprobs, batch.reference)
            cost = cost + self.beta * (kl * change.exp() if self.use_bias_correction_kl else kl)

        if self.loss_type in ("grpo", "dr_grpo"):
            divisor = (
                field.lengths.clamp(min=1) if self.loss_type == "grpo" else self.max_new_tokens
            )
            return Loss.per_row((cost * field.mask).sum(-1) / divisor) + logged(field, **metrics)
        return Loss.per_token(cost, field, **metrics)
