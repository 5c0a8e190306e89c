"""Unlike TRL's GKD, `temperature` acts on the loss as well as on sampling, and defaults to 1."""

import math
from typing import Any

import torch
from pydantic import Field
from torch import Tensor

from objectives_core import Demonstrations, Loss, Model, Objective, Setup


class Lessons(Demonstrations):
    by_student: bool = False


class Questions(Lessons):
    """For when every completion is written afresh, so that a row may come without one."""

    @classmethod
    def from_row(cls, row: dict[str, Any]) -> dict[str, Any]:
        chat = row.get("messages")
        unanswered = isinstance(chat, list) and all(
            isinstance(turn, dict) and turn.get("role") in ("system", "user") for turn in chat
        )
        only_prompt = "prompt" in row and not row.keys() & {"messages", "conversations", "text"}
        return {"completion": ""} | row if unanswered or only_prompt else row


class GKD(Objective):
    """Generalised knowledge distillation: match the teacher's next-token distributions.

    With teacher p, student q and M = βp + (1-β)q, the loss is the mean over tokens of
    β·KL(p‖M) + (1-β)·KL(q‖M). At β = 0 it is KL(p‖q), and at β = 1 KL(q‖p). arXiv:2306.13649.
    """

    name = "gkd"
    schema = Lessons
    beta: float = Field(default=0.5, ge=0, le=1, description="0 is forward KL, 1 reverse KL.")
    temperature: float = Field(default=1.0, gt=0, description="Of both models, and of sampling.")
    lmbda: float = Field(
        default=0.5, ge=0, le=1, description="The share of batches that the student writes."
    )
    seq_kd: bool = Field(
        default=False, description="The teacher writes the other batches, in place of the data."
    )
    max_new_tokens: int = Field(default=128, ge=1, description="Of a written completion.")

    def row_schema(self) -> type[Lessons]:
        return Questions if self.lmbda == 1 or self.seq_kd else Lessons

    def setup(self, teacher: Setup) -> None:
        teacher.advise_on_other_tokenizer("To distil across tokenizers, use the objective `gold`.")

    def prepare(self, batch: Lessons, policy: Model, teacher: Model) -> Lessons:
        by_student = torch.rand(()).item() < self.lmbda
        if not (by_student or self.seq_kd):
            return batch
        written = (policy if by_student else teacher).sample(
            batch.prompt, max_new_tokens=self.max_new_tokens, temperature=self.temperature
        )
        return batch.replace(completion=written, by_student=by_student)

    def loss(self, batch: Lessons, policy: Model, teacher: Model) -> Loss:
        field = batch.completion
        values = policy.map_logits(self.divergence, field, teacher, temperature=self.temperature)
        on_policy = torch.full_like(field.lengths, batch.by_student)
        return Loss.per_token(values, field, completion_length=field.lengths, on_policy=on_policy)

    def divergence(self, student: Tensor, teacher: Tensor) -> Tensor:
        q, p = student.log_softmax(-1), teacher.log_softmax(-1)  # [tokens, vocabulary]
        if self.beta in (0, 1):
            return _kl(q, p) if self.beta else _kl(p, q)
        # M is the mixture at which this sum is least, so no gradient would come through it.
        mixture = torch.logaddexp(p + math.log(self.beta), q.detach() + math.log1p(-self.beta))
        return self.beta * _kl(p, mixture) + (1 - self.beta) * _kl(q, mixture)


def _kl(first: Tensor, second: Tensor) -> Tensor:
    return (first.exp() * (first - second)).sum(-1)
