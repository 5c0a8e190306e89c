"""Unlike TRL's MiniLLM, the discount counts from each token, the advantage has no gradient, and
padding enters nothing. `temperature` acts on sampling and on both models in the loss, so there is
no `kd_temperature`. Of GRPO's options, only the clip range is here."""

from typing import Self

import torch
from pydantic import Field, model_validator
from torch import Tensor
from torch.nn.functional import pad

from objectives_core import Loss, Model, Rewards, Schema, Setup, Tokens, UsageError
from objectives_distillation.unused import refuse_changed
from objectives_online.common import Online, Prompts, clipped_gain, filled, log_ratio
from objectives_online.groups import deviations, sample_groups


class Attempts(Schema):
    completion: Tokens
    old: Tensor | None
    task_advantage: Tensor
    reward: Tensor | None


class MiniLLM(Online):
    """Distil by policy gradient: reward the student's tokens that the teacher finds likelier.

    With teacher p, student q and r = log p(y) - log q(y), token t has the advantage
    A = Σ_{i≥t} gamma^(i-t)·r_i, plus GRPO's if there are rewards. With w the ratio to the sampling
    policy, it costs -min(w·A, clip(w, 1-ε, 1+ε)·A) + KL(q‖p). arXiv:2306.08543.
    """

    name = "minillm"
    gamma: float = Field(default=0.0, ge=0, le=1, description="The discount on later tokens.")
    length_normalization: bool = Field(
        default=True, description="Divide each return by the sum of its discounts."
    )
    rkl_advantage: bool = Field(default=True, description="Put the returns in the advantage.")
    single_step_decomposition: bool = Field(
        default=True, description="Add each token's reverse KL over the whole vocabulary."
    )
    epsilon: float = Field(default=0.2, ge=0, description="How far the ratio may move.")
    num_generations: int | None = Field(
        default=None, ge=1, description="Completions of each prompt. Default: 1, or 8 with rewards."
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
        size = self.num_generations or (1 if rewards is None else 8)
        if rewards is not None and size == 1:
            raise UsageError(
                "minillm compares the rewards of a prompt's completions, so with --reward it needs "
                "num_generations of 2 or more."
            )
        if rewards is None and not self.rkl_advantage and self.epsilon != 0.2:
            raise UsageError("minillm: epsilon has no effect without rkl_advantage or --reward.")
        completion, index = sample_groups(self, batch, policy, size)
        advantage, reward = torch.zeros(len(index), device=index.device), None
        if rewards is not None:
            reward = rewards(completion, index)
            centred, spread = deviations(reward.view(len(batch), size))
            advantage, reward = (centred / (spread + 1e-4)).flatten(), filled(reward)
        old = self.old_logprobs(policy, completion)
        return Attempts(
            index=index, completion=completion, old=old, task_advantage=advantage, reward=reward
        )

    def loss(self, batch: Attempts, policy: Model, teacher: Model) -> Loss:
        field, advantage = batch.completion, batch.task_advantage[:, None]
        metrics = {"completion_length": field.lengths, "truncated": policy.truncated(field)}
        if batch.reward is not None:
            metrics["reward"] = batch.reward
        logprobs = self.logprobs(policy, field)  # [rows, tokens]
        if self.rkl_advantage:
            old = logprobs.detach() if batch.old is None else batch.old
            gap = self.logprobs(teacher, field) - old
            advantage, metrics["sampled_kl"] = advantage + self.returns(gap, field.mask), -gap
        ratio = log_ratio(logprobs, batch.old).exp()
        gain, clipped = clipped_gain(ratio, advantage, self.epsilon, self.epsilon)
        cost = -gain
        if self.single_step_decomposition:
            kl = policy.map_logits(_reverse_kl, field, teacher, temperature=self.temperature)
            cost, metrics["kl"] = cost + kl, kl
        return Loss.per_token(cost, field, ratio=ratio, clipped=clipped, **metrics)

    def returns(self, reward: Tensor, mask: Tensor) -> Tensor:
        total = _discounted(torch.where(mask, reward, 0), self.gamma)
        if self.length_normalization:
            return total / _discounted(mask.float(), self.gamma).clamp(min=1)
        return total


def _discounted(values: Tensor, gamma: float) -> Tensor:
    """Σ_{i≥t} gamma^(i-t)·values_i. Each round doubles the reach, and none divides by a power."""
    reach = 1
    while reach < values.shape[-1]:
        values = values + gamma**reach * pad(values[..., reach:], (0, reach))
        reach *= 2
    return values


def _reverse_kl(student: Tensor, teacher: Tensor) -> Tensor:
    q, p = student.log_softmax(-1), teacher.log_softmax(-1)  # [tokens, vocabulary]
    return (q.exp() * (q - p)).sum(-1)
