"""Group-relative advantages: several completions per prompt, each compared with its group."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import partial
from typing import TYPE_CHECKING, Literal

import torch
from pydantic import Field
from torch import Tensor

from objectives_core import (
    Log,
    Loss,
    Model,
    MoreRows,
    Rewards,
    Schema,
    SkipBatch,
    Tokens,
    UsageError,
)
from objectives_online.common import Online, Prompts, fill_missing_rewards
from objectives_online.correction import CorrectionOptions
from objectives_online.entropy import token_entropy, top_share
from objectives_online.group_options import GroupOptions
from objectives_online.options import options

if TYPE_CHECKING:
    from objectives_online.policy_gradient import PolicyGradient


class Rollouts(Schema):
    """A batch with one row per completion. The rows of a group are consecutive."""

    completion: Tokens
    advantage: Tensor
    """`[rows]`."""
    reward: Tensor
    """`[rows]`."""
    spread: Tensor
    """`[rows]`: the standard deviation of the group's rewards."""
    truncated: Tensor
    """`[rows]`, bool: the completion has no stop token."""
    length: Tensor
    """`[rows]`: the sampled length, even if the completion is masked out of the loss."""
    old: Tensor | None
    """`[rows, tokens]`: old log-probs, from the sampling policy. None if on-policy."""
    reference: Tensor | None
    """`[rows, tokens]`: the reference model's log-probs. None without a KL penalty."""

    def metrics(self) -> dict[str, Tensor]:
        return {
            "reward": self.reward,
            "reward_std": self.spread,
            "flat_groups": self.spread == 0,
            "completion_length": self.length,
            "truncated": self.truncated,
        }


class EntropyMasked(Rollouts):
    """Rollouts with the top-entropy mask. A subclass, as checkpoints name `Rollouts`' fields."""

    high_entropy: Tensor
    """`[rows, tokens]`, bool: the tokens that get a policy gradient."""
    high_entropy_share: float
    """Their share of the whole batch's scored tokens."""


def without_signal(batch: Schema) -> Tensor | bool:
    """Flag the rollouts that have neither an advantage nor a KL penalty."""
    if not isinstance(batch, Rollouts) or batch.reference is not None:
        return False
    return batch.advantage.reshape(len(batch), -1).eq(0).all(1)


def centre_and_std(reward: Tensor) -> tuple[Tensor, Tensor]:
    """Return rewards minus their mean, `[..., n]`, and their unbiased std, `[..., 1]`.

    A NaN reward is ignored and centres to 0. Float64 makes equal rewards centre to exactly 0.
    """
    valid = ~reward.isnan()
    centred = torch.where(valid, reward.double() - reward.double().nanmean(-1, keepdim=True), 0)
    count = valid.sum(-1, keepdim=True)
    variance = centred.square().sum(-1, keepdim=True) / (count - 1).clamp(min=1)
    return centred.float(), variance.sqrt().float()


deviations = centre_and_std  # An alias that third-party plugins import.


def group_advantages(rewards: Tensor, scale: Literal["group", "batch", "none"] = "group") -> Tensor:
    """Compare each reward with its group's. Both tensors are `[groups, completions]`.

    A = (reward - group mean) / (std + 1e-4), with the std of the group or the batch, or with no
    division. A NaN reward is left out of the statistics, and gets 0. arXiv:2402.03300.
    """
    centred, group_std = centre_and_std(rewards)
    if scale == "none":
        return centred
    std = {"group": group_std, "batch": centre_and_std(rewards.flatten())[1]}[scale]
    return centred / (std + 1e-4)


def sample_groups(
    objective: Online, batch: Prompts, policy: Model, size: int
) -> tuple[Tokens, Tensor]:
    """Sample `size` completions per prompt. Also return each one's dataset row index."""
    rows = torch.arange(len(batch)).repeat_interleave(size)
    return objective.roll_out(policy, batch.prompt[rows]), batch.index[rows]


@dataclass(frozen=True)
class Groups:
    """Sampled and rewarded completions, before their advantages and log-probs are computed."""

    prompt: Tokens
    completion: Tokens
    index: Tensor
    reward: Tensor
    """`[groups, size]`: the weighted sum of the rewards."""
    score: Tensor
    """`[groups, size]`: what the advantages are computed from."""

    @classmethod
    def sample(
        cls,
        objective: Online,
        batch: Prompts,
        policy: Model,
        rewards: Rewards,
        size: int,
        normalize_each: bool = False,
    ) -> "Groups":
        completion, index = sample_groups(objective, batch, policy, size)
        if normalize_each:  # GDPO, arXiv:2601.05242.
            each, weights = rewards.separately(completion, index)
            each = each.T.reshape(len(weights), len(batch), size)
            weights, missing = weights[:, None, None], each.isnan().all(0)
            reward = (weights * each).nansum(0).masked_fill(missing, torch.nan)
            score = (weights * group_advantages(each)).sum(0).masked_fill(missing, torch.nan)
        else:
            reward = score = rewards(completion, index).view(len(batch), size)
        return cls(batch.prompt[torch.arange(len(index)) // size], completion, index, reward, score)

    @classmethod
    def join(cls, parts: "list[Groups]", keep: Tensor) -> "Groups":
        """Concatenate `parts`, and keep the groups that `keep` flags."""
        rows = keep.repeat_interleave(parts[0].reward.shape[1])
        return cls(
            Tokens.concat([part.prompt for part in parts])[rows],
            # The outer call drops the padding that only the other rows needed.
            Tokens.concat([Tokens.concat([part.completion for part in parts])[rows]]),
            torch.cat([part.index for part in parts])[rows],
            torch.cat([part.reward for part in parts])[keep],
            torch.cat([part.score for part in parts])[keep],
        )

    def have_signal(self, policy: Model, mask_truncated: bool) -> Tensor:
        """Return bool `[groups]`: a completion in the loss differs from its group's mean."""
        differs = centre_and_std(self.score)[0] != 0
        if mask_truncated:
            differs &= ~policy.truncated(self.completion).view_as(differs)
        return differs.any(-1)

    def rollouts(
        self,
        objective: Online,
        policy: Model,
        reference: Model | None,
        advantages: Callable[[Tensor], Tensor],
        mask_truncated: bool,
    ) -> Rollouts:
        """Compute all that `loss` holds fixed."""
        completion, reward = self.completion, self.reward
        advantage = advantages(self.score.clone())  # An override may work in place.
        if advantage.shape != reward.shape:
            raise UsageError(
                f"{objective.name}: `advantages` must return the shape of the rewards, "
                f"{list(reward.shape)}, not {list(advantage.shape)}."
            )
        truncated, length = policy.truncated(completion), completion.lengths
        if mask_truncated:
            pairs = zip(completion.tolist(), truncated.tolist(), strict=True)
            completion = self.prompt.followed_by([[] if is_cut else ids for ids, is_cut in pairs])
        return Rollouts(
            index=self.index,
            completion=completion,
            advantage=advantage.flatten(),
            reward=fill_missing_rewards(reward.flatten()),
            spread=centre_and_std(reward)[1].expand_as(reward).flatten(),
            truncated=truncated,
            length=length,
            old=objective.old_logprobs(policy, completion),
            reference=None if reference is None else objective.logprobs(reference, completion),
        )


def group_rollouts(
    objective: Online,
    batch: Prompts,
    policy: Model,
    reference: Model | None,
    rewards: Rewards,
    *,
    size: int,
    advantages: Callable[[Tensor], Tensor],
    mask_truncated: bool,
) -> Rollouts:
    """Sample and reward `size` completions per prompt, and compute all that `loss` holds fixed."""
    groups = Groups.sample(objective, batch, policy, rewards, size)
    return groups.rollouts(objective, policy, reference, advantages, mask_truncated)


class Grouped(Online, CorrectionOptions):
    """Base class with a group of completions per prompt, and an optional KL penalty."""

    num_generations: int = Field(default=8, ge=2, description="Completions sampled per prompt.")
    beta: float = Field(
        default=0.0, ge=0, description="KL penalty coefficient. At 0 no reference model is loaded."
    )

    def unused_roles(self) -> list[str]:
        return [] if self.beta else ["reference"]

    def may_have_zero_gradient(self, batch: Schema) -> Tensor | bool:
        return without_signal(batch)


class GroupRelative(Grouped, GroupOptions):
    """Base class of GRPO and GMPO. A new objective should subclass `PolicyGradient`."""

    def prepare(
        self,
        batch: Prompts,
        policy: Model,
        reference: Model | None,
        rewards: Rewards,
        more: MoreRows | None = None,
        log: Log | None = None,
    ) -> Rollouts:
        advantages = partial(group_advantages, scale=self.scale_rewards)
        return prepare_groups(self, batch, policy, reference, rewards, more, log, advantages)


def prepare_groups(
    objective: "GroupRelative | PolicyGradient",
    batch: Prompts,
    policy: Model,
    reference: Model | None,
    rewards: Rewards,
    more: MoreRows | None,
    log: Log | None,
    advantages: Callable[[Tensor], Tensor],
) -> Rollouts:
    """`group_rollouts` with the objective's options: GDPO, dynamic sampling, the entropy mask."""
    own, mask_truncated = options(objective), objective.mask_truncated_completions
    normalize_each = own.multi_objective_aggregation == "normalize_then_sum"
    if normalize_each:
        # Every group's scores have mean 0, so this centres and scales them over the batch.
        advantages = partial(group_advantages, scale="batch")

    def sample(prompts: Prompts) -> Groups:
        size = objective.num_generations
        return Groups.sample(objective, prompts, policy, rewards, size, normalize_each)

    if own.dynamic_sampling and policy.updates:
        if more is None:
            raise UsageError(
                f"{objective.name}: for dynamic_sampling, `prepare` must take `more: MoreRows` "
                "and `log: Log`, and pass them to `super().prepare`."
            )
        has_signal = partial(Groups.have_signal, policy=policy, mask_truncated=mask_truncated)
        groups = _refill(batch, sample, has_signal, more, own.max_refills, log)
    else:
        groups = sample(batch)
    rollouts = groups.rollouts(objective, policy, reference, advantages, mask_truncated)
    return with_entropy_mask(objective, rollouts, policy)


def _refill(
    batch: Prompts,
    sample: Callable[[Prompts], Groups],
    has_signal: Callable[[Groups], Tensor],
    more: MoreRows,
    max_refills: int,
    log: Log | None,
) -> Groups:
    """Sample until `len(batch)` groups have signal, or keep the fewer found. arXiv:2503.14476."""
    parts = [sample(batch)]
    signal = has_signal(parts[0])
    while signal.sum() < len(batch) and len(parts) <= max_refills and (prompts := more()):
        parts.append(sample(prompts))
        signal = torch.cat([signal, has_signal(parts[-1])])
    keep = signal & (signal.cumsum(0) <= len(batch))
    if log is not None:
        log(
            refills=len(parts) - 1,
            kept_groups=keep.sum(),
            dropped_groups=(~signal).sum(),
            surplus_groups=(signal & ~keep).sum(),
            sampled_reward=fill_missing_rewards(torch.cat([part.reward for part in parts])),
        )
    if not keep.any():
        raise SkipBatch(f"none of {len(signal)} groups has a completion with an advantage")
    return Groups.join(parts, keep)


def with_entropy_mask(
    objective: "GroupRelative | PolicyGradient", batch: Rollouts, policy: Model
) -> Rollouts:
    """Add the top-entropy mask. It is made in `prepare`, as its threshold is the whole batch's."""
    if (share := options(objective).top_entropy_quantile) == 1:
        return batch
    entropy = token_entropy(policy, batch.completion, objective.temperature)
    high = top_share(entropy, batch.completion.mask, share)
    return EntropyMasked(
        **{field.name: getattr(batch, field.name) for field in fields(Rollouts)},
        high_entropy=high,
        high_entropy_share=max(int(high.sum()), 1) / max(int(batch.completion.lengths.sum()), 1),
    )


def trained_tokens(objective: "GroupRelative | PolicyGradient", batch: Rollouts) -> Tensor:
    """Return bool `[rows, tokens]`: the tokens that get a policy gradient."""
    if options(objective).top_entropy_quantile == 1:
        return batch.completion.mask
    if not isinstance(batch, EntropyMasked):
        raise UsageError(
            f"{objective.name}: for top_entropy_quantile, `prepare` must return the batch of "
            "`super().prepare`, changed only by `replace`."
        )
    return batch.high_entropy


def with_entropy_bonus(
    objective: "GroupRelative | PolicyGradient", batch: Rollouts, policy: Model, loss: Loss
) -> Loss:
    """Subtract `entropy_coef` times the mean entropy of the trained tokens."""
    if not (coefficient := options(objective).entropy_coef):
        return loss
    entropy = token_entropy(policy, batch.completion, objective.temperature)
    if isinstance(batch, EntropyMasked):
        bonus = entropy * batch.high_entropy / batch.high_entropy_share
    else:
        bonus = entropy
    return loss - coefficient * Loss.per_token(bonus, batch.completion, entropy=entropy)
