"""Several completions of each prompt, compared with one another."""

from typing import Literal

import torch
from pydantic import Field
from torch import Tensor

from objectives_core import Model, Rewards, Schema, Tokens
from objectives_online.common import Online, Prompts, filled


class Rollouts(Schema):
    """One row per completion, a group's rows side by side."""

    completion: Tokens
    advantage: Tensor
    reward: Tensor
    spread: Tensor
    """The standard deviation of the group's rewards."""
    truncated: Tensor
    length: Tensor
    old: Tensor | None
    reference: Tensor | None

    def metrics(self) -> dict[str, Tensor]:
        return {
            "reward": self.reward,
            "reward_std": self.spread,
            "flat_groups": self.spread == 0,
            "completion_length": self.length,
            "truncated": self.truncated,
        }


def deviations(reward: Tensor) -> tuple[Tensor, Tensor]:
    """Along the last axis: each reward less the mean, and the unbiased standard deviation.

    NaN is left out and gives 0. Float64 makes equal rewards give exactly 0.
    """
    known = ~reward.isnan()
    centred = torch.where(known, reward.double() - reward.double().nanmean(-1, keepdim=True), 0)
    variance = centred.square().sum(-1, keepdim=True) / (known.sum(-1, keepdim=True) - 1).clamp(
        min=1
    )
    return centred.float(), variance.sqrt().float()


def sample_groups(
    objective: Online, batch: Prompts, policy: Model, size: int
) -> tuple[Tokens, Tensor]:
    """`size` completions of each prompt, and their `index`."""
    rows = torch.arange(len(batch)).repeat_interleave(size)
    return objective.roll_out(policy, batch.prompt[rows]), batch.index[rows]


class Grouped(Online):
    """A group of completions for each prompt, and a KL term that may be off."""

    num_generations: int = Field(default=8, ge=2, description="Completions of each prompt.")
    beta: float = Field(default=0.0, ge=0, description="Of the KL term. At 0 no reference loads.")

    def unused_roles(self) -> list[str]:
        return [] if self.beta else ["reference"]


class GroupRelative(Grouped):
    scale_rewards: Literal["group", "batch", "none"] = Field(
        default="group", description="Whose standard deviation divides the advantage."
    )
    mask_truncated_completions: bool = Field(
        default=False, description="Leave the tokens of unfinished completions out of the loss."
    )

    def prepare(
        self, batch: Prompts, policy: Model, reference: Model | None, rewards: Rewards
    ) -> Rollouts:
        completion, index = sample_groups(self, batch, policy, self.num_generations)
        reward = rewards(completion, index)
        centred, spread = deviations(reward.view(len(batch), -1))
        scale = (spread if self.scale_rewards == "group" else deviations(reward)[1]) + 1e-4
        truncated, length = policy.truncated(completion), completion.lengths
        if self.mask_truncated_completions:
            pairs = zip(completion.tolist(), truncated.tolist(), strict=True)
            prompts = batch.prompt[torch.arange(len(index)) // self.num_generations]
            completion = prompts.followed_by([[] if cut else ids for ids, cut in pairs])
        return Rollouts(
            index=index,
            completion=completion,
            advantage=(centred if self.scale_rewards == "none" else centred / scale).flatten(),
            reward=filled(reward),
            spread=spread.expand_as(centred).flatten(),
            truncated=truncated,
            length=length,
            old=self.old_logprobs(policy, completion),
            reference=None if reference is None else self.logprobs(reference, completion),
        )
