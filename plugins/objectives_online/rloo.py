from pydantic import Field, field_validator

from objectives_core import Loss, Model, Rewards
from objectives_online.common import (
    Prompts,
    clipped_surrogate,
    fill_missing_rewards,
    log_ratio,
    row_mean,
    token_metrics,
)
from objectives_online.correction import correction, scale_gradient, scale_value
from objectives_online.groups import Grouped, Rollouts, centre_and_std, sample_groups


class RLOO(Grouped):
    """REINFORCE leave-one-out: the baseline is the mean reward of the prompt's other completions.

    loss = -min(r·A, clip(r, 1-ε, 1+ε_high)·A) per completion, with the sequence-level importance
    ratio r = π / π_old. The advantage is A = R - the other completions' mean R, where
    R = reward - β·log(π_old / π_ref). arXiv:2402.14740.
    """

    name = "rloo"
    num_generations: int = Field(default=2, ge=2, description="Completions sampled per prompt.")
    beta: float = Field(
        default=0.05, ge=0, description="KL penalty coefficient. At 0 no reference model is loaded."
    )
    epsilon: float = Field(
        default=0.2, ge=0, description="Lower clip range ε of the importance ratio."
    )
    epsilon_high: float | None = Field(
        default=None, ge=0, description="Upper clip range ε_high. Default: epsilon."
    )
    reward_clip_range: tuple[float, float] | None = Field(
        default=None, description="LOW,HIGH: clip rewards to this range, before the KL penalty."
    )
    normalize_advantages: bool = Field(
        default=False, description="Normalise advantages to mean 0 and std 1 over the batch."
    )

    @field_validator("reward_clip_range", mode="before")
    @classmethod
    def _read_range(cls, value: object) -> object:
        return value.strip("[]() ").split(",") if isinstance(value, str) else value

    @field_validator("reward_clip_range")
    @classmethod
    def _check_range(cls, value: tuple[float, float] | None) -> tuple[float, float] | None:
        if value and value[0] >= value[1]:
            raise ValueError("the lower bound comes first")
        return value

    def prepare(
        self, batch: Prompts, policy: Model, reference: Model | None, rewards: Rewards
    ) -> Rollouts:
        completion, index = sample_groups(self, batch, policy, self.num_generations)
        reward = rewards(completion, index)
        shaped_reward = reward.clamp(*self.reward_clip_range) if self.reward_clip_range else reward
        old_logprobs, ref_logprobs = self.old_logprobs(policy, completion), None
        if reference is not None:
            ref_logprobs = self.logprobs(reference, completion)
            kl = (self.logprobs(policy, completion) - ref_logprobs).sum(-1)
            shaped_reward = shaped_reward - self.beta * kl
        groups = shaped_reward.view(len(batch), -1)  # [prompts, num_generations]
        n = (~groups.isnan()).sum(-1, keepdim=True)
        # Leave-one-out: R - the others' mean = (R - the mean of all) * n / (n - 1)
        advantage = (centre_and_std(groups)[0] * n / (n - 1).clamp(min=1)).flatten()
        if self.normalize_advantages:
            centred, std = centre_and_std(advantage.masked_fill(reward.isnan(), float("nan")))
            advantage = centred / (std + 1e-4)
        return Rollouts(
            index=index,
            completion=completion,
            advantage=advantage,
            reward=fill_missing_rewards(reward),
            spread=centre_and_std(reward.view_as(groups))[1].expand_as(groups).flatten(),
            truncated=policy.truncated(completion),
            length=completion.lengths,
            old=old_logprobs,
            reference=ref_logprobs,
        )

    def loss(self, batch: Rollouts, policy: Model) -> Loss:
        logprobs = self.logprobs(policy, batch.completion)
        old_logprob = None if batch.old is None else batch.old.sum(-1)
        weights, mismatch = correction(self, logprobs, batch.old, batch.completion)
        ratio = log_ratio(scale_gradient(logprobs, weights).sum(-1), old_logprob).exp()  # [rows]
        high = self.epsilon if self.epsilon_high is None else self.epsilon_high
        surrogate, clipped = clipped_surrogate(ratio, batch.advantage, self.epsilon, high)
        kl = {} if batch.reference is None else {"kl": logprobs - batch.reference}
        metrics = batch.metrics() | {"ratio": ratio, "clipped": clipped} | kl | mismatch
        losses = scale_value(-surrogate, row_mean(weights, batch.completion))
        return Loss.per_row(losses) + token_metrics(batch.completion, **metrics)
