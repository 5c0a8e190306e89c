"""MiniLLM: on-policy distillation by policy gradient on the reverse KL.

Unlike in TRL, discounting starts at each token, the advantage is detached, and padding is always
masked. `temperature` applies to sampling and to both models in the loss, so there is no
`kd_temperature`. Of GRPO's options, only the clip range is supported.
"""

from typing import Self

import torch
from pydantic import Field, model_validator
from torch import Tensor
from torch.nn.functional import pad

from objectives_core import Loss, Model, Rewards, Schema, Setup, Tokens, UsageError
from objectives_distillation.unused import refuse_changed
from objectives_online.common import (
    Online,
    Prompts,
    clipped_surrogate,
    fill_missing_rewards,
    log_ratio,
)
from objectives_online.correction import CorrectionOptions, correction
from objectives_online.groups import centre_and_std, sample_groups


class Attempts(Schema):
    """A batch of the student's rollouts, with one row per completion."""

    completion: Tokens
    old: Tensor | None
    """`[rows, tokens]`: old log-probs, from the sampling policy. None if on-policy."""
    task_advantage: Tensor
    """`[rows]`: GRPO's advantage from the reward functions; 0 if there are none."""
    reward: Tensor | None
    """`[rows]`. None without reward functions."""


class MiniLLM(Online, CorrectionOptions):
    """On-policy distillation by policy gradient: reward tokens that the teacher finds likelier.

    With teacher p, student q and r = log p(y) - log q(y), token t has the advantage
    A = Σ_{i≥t} gamma^(i-t)·r_i, plus GRPO's advantage if there are reward functions.
    loss = -min(w·A, clip(w, 1-ε, 1+ε)·A) + KL(q‖p) per token, with the importance ratio
    w = q / q_old. arXiv:2306.08543.
    """

    name = "minillm"
    gamma: float = Field(default=0.0, ge=0, le=1, description="Discount factor.")
    length_normalization: bool = Field(
        default=True, description="Divide each return by the sum of its discounts."
    )
    rkl_advantage: bool = Field(
        default=True, description="Add the discounted reverse-KL returns to the advantage."
    )
    single_step_decomposition: bool = Field(
        default=True, description="Add each token's reverse KL over the whole vocabulary."
    )
    epsilon: float = Field(default=0.2, ge=0, description="Clip range ε of the importance ratio.")
    num_generations: int | None = Field(
        default=None,
        ge=1,
        description="Completions sampled per prompt. Default: 1, or 8 with rewards.",
    )

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if not (self.rkl_advantage or self.single_step_decomposition):
            raise ValueError("the teacher needs rkl_advantage or single_step_decomposition")
        if not self.rkl_advantage:
            refuse_changed(self, "gamma", when="without rkl_advantage")
        if not self.gamma:
            refuse_changed(self, "length_normalization", when="while gamma is 0")
        if self.passes == 1:
            refuse_changed(self, "epsilon", when="with one pass, where the ratio is 1")
        return self

    def setup(self, teacher: Setup) -> None:
        teacher.advise_on_other_tokenizer("To distil across tokenizers, use the objective `gold`.")

    def prepare(self, batch: Prompts, policy: Model, rewards: Rewards | None = None) -> Attempts:
        group_size = self.num_generations or (1 if rewards is None else 8)
        if rewards is not None and group_size == 1:
            raise UsageError(
                "minillm compares the rewards of a prompt's completions, so with --reward it needs "
                "num_generations of 2 or more."
            )
        if rewards is None and not self.rkl_advantage and self.epsilon != 0.2:
            raise UsageError("minillm: epsilon has no effect without rkl_advantage or --reward.")
        completion, index = sample_groups(self, batch, policy, group_size)
        advantage, reward = torch.zeros(len(index), device=index.device), None
        if rewards is not None:
            reward = rewards(completion, index)
            centred, std = centre_and_std(reward.view(len(batch), group_size))
            advantage = (centred / (std + 1e-4)).flatten()
            reward = fill_missing_rewards(reward)
        old = self.old_logprobs(policy, completion)
        return Attempts(
            index=index, completion=completion, old=old, task_advantage=advantage, reward=reward
        )

    def loss(self, batch: Attempts, policy: Model, teacher: Model) -> Loss:
        completion, advantage = batch.completion, batch.task_advantage[:, None]
        metrics = {
            "completion_length": completion.lengths,
            "truncated": policy.truncated(completion),
        }
        if batch.reward is not None:
            metrics["reward"] = batch.reward
        logprobs = self.logprobs(policy, completion)  # [rows, tokens]
        if self.rkl_advantage:
            old_logprobs = logprobs.detach() if batch.old is None else batch.old
            token_rewards = self.logprobs(teacher, completion) - old_logprobs
            advantage = advantage + self.returns(token_rewards, completion.mask)
            metrics["sampled_kl"] = -token_rewards
        ratio = log_ratio(logprobs, batch.old).exp()
        surrogate, clipped = clipped_surrogate(ratio, advantage, self.epsilon, self.epsilon)
        weights, mismatch = correction(self, logprobs, batch.old, completion)
        per_token_loss = -surrogate * weights
        metrics |= mismatch
        if self.single_step_decomposition:
            kl = policy.map_logits(_reverse_kl, completion, teacher, temperature=self.temperature)
            per_token_loss = per_token_loss + kl
            metrics["kl"] = kl
        return Loss.per_token(per_token_loss, completion, ratio=ratio, clipped=clipped, **metrics)

    def returns(self, reward: Tensor, mask: Tensor) -> Tensor:
        """Compute discounted returns from per-token rewards. All tensors are `[rows, tokens]`."""
        total = _discounted_cumsum(torch.where(mask, reward, 0), self.gamma)
        if self.length_normalization:
            return total / _discounted_cumsum(mask.float(), self.gamma).clamp(min=1)
        return total


def _discounted_cumsum(values: Tensor, gamma: float) -> Tensor:
    """Compute Σ_{i≥t} gamma^(i-t)·values_i by a parallel scan, with no division by gamma^t."""
    stride = 1
    while stride < values.shape[-1]:
        values = values + gamma**stride * pad(values[..., stride:], (0, stride))
        stride *= 2
    return values


def _reverse_kl(student: Tensor, teacher: Tensor) -> Tensor:
    log_q, log_p = student.log_softmax(-1), teacher.log_softmax(-1)  # [tokens, vocabulary]
    return (log_q.exp() * (log_q - log_p)).sum(-1)
