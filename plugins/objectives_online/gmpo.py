import torch
from pydantic import Field

from objectives_core import Loss, Model
from objectives_online.common import k3, log_ratio, logged, row_mean
from objectives_online.groups import GroupRelative, Rollouts


class GMPO(GroupRelative):
    """GRPO on the geometric mean of a completion's ratios, each clipped in log space.

    With c = min(log r, ε_high) if A > 0, else max(log r, -ε), each completion costs
    -A·exp(mean c) + β·mean KL. arXiv:2507.20673.
    """

    name = "gmpo"
    epsilon: float = Field(default=0.4, ge=0, description="How far a log-ratio may fall.")
    epsilon_high: float | None = Field(
        default=None, ge=0, description="How far it may rise. Default: epsilon."
    )

    def loss(self, batch: Rollouts, policy: Model) -> Loss:
        field, high = (
            batch.completion,
            self.epsilon if self.epsilon_high is None else self.epsilon_high,
        )
        logprobs = self.logprobs(policy, field)
        change = log_ratio(logprobs, batch.old)
        rising = batch.advantage[:, None] > 0
        held = torch.where(rising, change.clamp(max=high), change.clamp(min=-self.epsilon))
        cost = -batch.advantage * row_mean(held, field).exp() * (field.lengths > 0)
        metrics = batch.metrics() | {"ratio": change.exp(), "clipped": held != change}
        if batch.reference is not None:
            metrics["kl"] = k3(logprobs, batch.reference)
            cost = cost + self.beta * row_mean(metrics["kl"], field)
        return Loss.per_row(cost) + logged(field, **metrics)
