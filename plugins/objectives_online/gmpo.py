import torch
from pydantic import Field

from objectives_core import Loss, Model
from objectives_online.common import k3, log_ratio, row_mean, token_metrics
from objectives_online.correction import correction, scale_gradient, scale_value
from objectives_online.groups import GroupRelative, Rollouts, trained_tokens, with_entropy_bonus


class GMPO(GroupRelative):
    """Geometric-mean policy optimisation: GRPO on the geometric mean of token importance ratios.

    loss = -A·exp(mean c) + β·mean KL per completion, with advantage A. The importance ratio r is
    clipped in log space: c = min(log r, ε_high) if A > 0, else max(log r, -ε). arXiv:2507.20673.
    """

    name = "gmpo"
    epsilon: float = Field(default=0.4, ge=0, description="Lower clip range ε of the log-ratio.")
    epsilon_high: float | None = Field(
        default=None, ge=0, description="Upper clip range ε_high. Default: epsilon."
    )

    def loss(self, batch: Rollouts, policy: Model) -> Loss:
        completion = batch.completion
        epsilon_high = self.epsilon if self.epsilon_high is None else self.epsilon_high
        logprobs = self.logprobs(policy, completion)  # [rows, tokens]
        log_ratios = log_ratio(logprobs, batch.old)
        positive = batch.advantage[:, None] > 0
        clipped = torch.where(
            positive, log_ratios.clamp(max=epsilon_high), log_ratios.clamp(min=-self.epsilon)
        )
        weights, mismatch = correction(self, logprobs, batch.old, completion)
        trained = trained_tokens(self, batch)
        mean = (scale_gradient(clipped, weights) * trained).sum(-1) / trained.sum(-1).clamp(min=1)
        # The mean weight is 0 for a row that is masked out.
        losses = scale_value(-batch.advantage * mean.exp(), row_mean(weights, completion))
        metrics = batch.metrics() | {"ratio": log_ratios.exp(), "clipped": clipped != log_ratios}
        if batch.reference is not None:
            metrics["kl"] = k3(logprobs, batch.reference)
            losses = losses + self.beta * row_mean(metrics["kl"], completion)
        loss = Loss.per_row(losses) + token_metrics(completion, **metrics, **mismatch)
        return with_entropy_bonus(self, batch, policy, loss)
