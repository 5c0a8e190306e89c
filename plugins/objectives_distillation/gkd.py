"""GKD. Unlike in TRL, `temperature` applies to the loss as well as sampling, and defaults to 1."""

import math
from typing import Any, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor

from objectives_core import Demonstrations, Loss, Model, Objective, Setup
from objectives_online.sampling import SamplingOptions, sampling_options


class Lessons(Demonstrations):
    """A distillation batch: prompts, with completions from the dataset or sampled by a model."""

    by_student: bool = False
    """The student sampled the completions, so the batch is on-policy."""


class Questions(Lessons):
    """A distillation batch that accepts prompt-only rows, for when every completion is sampled."""

    @classmethod
    def from_row(cls, row: dict[str, Any]) -> dict[str, Any]:
        messages = row.get("messages")
        unanswered = isinstance(messages, list) and all(
            isinstance(turn, dict) and turn.get("role") in ("system", "user") for turn in messages
        )
        prompt_only = "prompt" in row and not row.keys() & {"messages", "conversations", "text"}
        return {"completion": ""} | row if unanswered or prompt_only else row


class GKD(Objective, SamplingOptions):
    """Generalised knowledge distillation: match the teacher's next-token distributions.

    loss = β·KL(p‖M) + (1-β)·KL(q‖M) per token, the generalised Jensen-Shannon divergence (JSD) of
    teacher p and student q, with M = βp + (1-β)q. At β = 0 it is the forward KL(p‖q), and at β = 1
    the reverse KL(q‖p). arXiv:2306.13649.
    """

    name = "gkd"
    schema = Lessons
    beta: float = Field(
        default=0.5, ge=0, le=1, description="JSD interpolation: 0 is forward KL, 1 reverse KL."
    )
    temperature: float = Field(
        default=1.0, gt=0, description="Temperature for sampling and for both models in the loss."
    )
    lmbda: float = Field(
        default=0.5,
        ge=0,
        le=1,
        description="Fraction of batches that the student samples (on-policy).",
    )
    seq_kd: bool = Field(
        default=False, description="Sequence-level KD: the teacher samples the off-policy batches."
    )
    max_new_tokens: int = Field(
        default=128, ge=1, description="Maximum tokens in a sampled completion."
    )

    @model_validator(mode="after")
    def _sampling_options_are_used(self) -> Self:
        if not (self.lmbda or self.seq_kd) and (unused := sampling_options(self)):
            raise ValueError(f"{min(unused)} has no effect while no model writes")
        return self

    def row_schema(self) -> type[Lessons]:
        return Questions if self.lmbda == 1 or self.seq_kd else Lessons

    def setup(self, teacher: Setup) -> None:
        teacher.advise_on_other_tokenizer("To distil across tokenizers, use the objective `gold`.")

    def prepare(self, batch: Lessons, policy: Model, teacher: Model) -> Lessons:
        by_student = torch.rand(()).item() < self.lmbda
        if not (by_student or self.seq_kd):
            return batch
        sampler = policy if by_student else teacher
        completion = sampler.sample(
            batch.prompt,
            max_new_tokens=self.max_new_tokens,
            temperature=self.temperature,
            **sampling_options(self),
        )
        return batch.replace(completion=completion, by_student=by_student)

    def loss(self, batch: Lessons, policy: Model, teacher: Model) -> Loss:
        completion = batch.completion
        jsd = policy.map_logits(self.divergence, completion, teacher, temperature=self.temperature)
        on_policy = torch.full_like(completion.lengths, batch.by_student)
        return Loss.per_token(
            jsd, completion, completion_length=completion.lengths, on_policy=on_policy
        )

    def divergence(self, student: Tensor, teacher: Tensor) -> Tensor:
        """Return the generalised JSD, `[tokens]`, from logits, `[tokens, vocabulary]`."""
        log_q, log_p = student.log_softmax(-1), teacher.log_softmax(-1)
        if self.beta in (0, 1):
            return _kl(log_q, log_p) if self.beta else _kl(log_p, log_q)
        # M minimises this sum, so the gradient through M is zero and M can be detached.
        log_m = torch.logaddexp(
            log_p + math.log(self.beta), log_q.detach() + math.log1p(-self.beta)
        )
        return self.beta * _kl(log_p, log_m) + (1 - self.beta) * _kl(log_q, log_m)


def _kl(log_p: Tensor, log_q: Tensor) -> Tensor:
    return (log_p.exp() * (log_p - log_q)).sum(-1)
