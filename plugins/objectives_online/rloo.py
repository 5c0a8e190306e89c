from pydantic import Field, field_validator

from objectives_core import Loss, Model, Rewards
from objectives_online.common import Prompts, clipped_gain, filled, log_ratio, logged
from objectives_online.groups import Grouped, Rollouts, deviations, sample_groups


class RLOO(Grouped):
    """REINFORCE with the mean of a prompt's other completions as the baseline.

    A = R' - the others' mean of R', where R' = reward - β·log(sampler / reference). With r the
    whole completion's ratio, each costs -min(r·A, clip(r, 1-ε, 1+ε_high)·A). arXiv:2402.14740.
    """

    name = "rloo"
    num_generations: int = Field(default=2, ge=2, description="Completions of each prompt.")
    beta: float = Field(default=0.05, ge=0, description="Of the KL term. At 0 no reference loads.")
    epsilon: float = Field(default=0.2, ge=0, description="How far the ratio may fall.")
    epsilon_high: float | None = Field(
        default=None, ge=0, description="How far it may rise. Default: epsilon."
    )
    reward_clip_range: tuple[float, float] | None = Field(
        default=None, description="LOW,HIGH: clip the reward to this, before the KL term."
    )
    normalize_advantages: bool = Field(default=False, description="Standardise A over the batch.")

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
        shaped = reward.clamp(*self.reward_clip_range) if self.reward_clip_range else reward
        old, frozen = self.old_logprobs(policy, completion), None
        if reference is not None:
            frozen = self.logprobs(reference, completion)
            shaped = shaped - self.beta * (self.logprobs(policy, completion) - frozen).sum(-1)
        groups = shaped.view(len(batch), -1)
        known = (~groups.isnan()).sum(-1, keepdim=True)
        # R - the others' mean = (R - the mean of all) * n / (n - 1)
        advantage = (deviations(groups)[0] * known / (known - 1).clamp(min=1)).flatten()
        if self.normalize_advantages:
            centred, spread = deviations(advantage.masked_fill(reward.isnan(), float("nan")))
            advantage = centred / (spread + 1e-4)
        return Rollouts(
            index=index,
            completion=completion,
            advantage=advantage,
            reward=filled(reward),
            spread=deviations(reward.view_as(groups))[1].expand_as(groups).flatten(),
            truncated=policy.truncated(completion),
            length=completion.lengths,
            old=old,
            reference=frozen,
        )

    def loss(self, batch: Rollouts, policy: Model) -> Loss:
        logprobs = self.logprobs(policy, batch.completion)
        ratio = log_ratio(logprobs.sum(-1), None if batch.old is None else batch.old.sum(-1)).exp()
        high = self.epsilon if self.epsilon_high is None else self.epsilon_high
        gain, clipped = clipped_gain(ratio, batch.advantage, self.epsilon, high)
        kl = {} if batch.reference is None else {"kl": logprobs - batch.reference}
        metrics = batch.metrics() | {"ratio": ratio, "clipped": clipped} | kl
        return Loss.per_row(-gain) + logged(batch.completion, **metrics)
