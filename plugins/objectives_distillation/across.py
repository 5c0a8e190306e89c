"""A batch for two tokenizers: who writes the completions, and which tokens are compared."""

import math
from typing import Literal, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor

from objectives_core import Completion, Model, Objective, Schema, Setup, Tokens, column
from objectives_distillation.alignment import matching_prompts, translate
from objectives_distillation.distances import FLOOR
from objectives_distillation.gkd import Lessons, Questions
from objectives_distillation.unused import refuse_changed


class LastReplies(Lessons):
    completion: Completion = column("messages", "conversations", "text", in_sums="chosen")


class LastQuestions(LastReplies, Questions):
    """For when every completion is written afresh, so that a row may come without one."""


class Side(Schema):
    """The completion in one model's tokens."""

    completion: Tokens
    anchors: Tokens
    """Scores one token of each span: the one whose whole distribution is compared."""
    factor_of: Tensor
    """`[rows, tokens]`: for a span's other tokens its number, from 1; otherwise 0."""

    @classmethod
    def of(cls, index: Tensor, completion: Tokens, spans: list[list[range]], anchor: int) -> Self:
        sequences, places = completion.tolist(context=True), completion.places.tolist()
        scored = [[False] * len(ids) for ids in sequences]
        factor_of = [[0] * len(row) for row in places]
        for row, runs in enumerate(spans):
            for number, run in enumerate(runs, 1):
                scored[row][places[row][run[anchor]]] = True
                factor_of[row][run.start : run.stop] = [number * (n != run[anchor]) for n in run]
        anchors = Tokens(sequences, scored, device=index.device)
        factors = index.new_tensor(factor_of)
        return cls(index=index, completion=completion, anchors=anchors, factor_of=factors)

    def scale(self, model: Model, temperature: float) -> Tensor:
        """`[rows, spans]`: the product of the probabilities of each span's other tokens."""
        rows, spans = self.anchors.mask.shape
        total = torch.zeros(rows, 1 + spans, device=self.index.device)
        if self.factor_of.any():
            logprobs = model.logprobs(self.completion, temperature=temperature)
            total = total.scatter_add(1, self.factor_of, logprobs.clamp(min=math.log(FLOOR)))
        return total[:, 1:].exp()


class Aligned(Schema):
    student: Side
    teacher: Side
    share: Tensor
    by_student: bool


class AcrossTokenizers(Objective):
    schema = LastReplies
    lmbda: float = Field(
        default=0.5, ge=0, le=1, description="The share of batches that the student writes."
    )
    seq_kd: bool = Field(
        default=False, description="The teacher writes the other batches, in place of the data."
    )
    max_new_tokens: int = Field(default=128, ge=1, description="Of a written completion.")
    temperature: float = Field(default=1.0, gt=0, description="Of sampling only.")
    use_extended_uld: bool = Field(
        default=True, description="Pair tokens by bytes. Otherwise the nth meets the nth."
    )
    uld_token_merge_strategy: Literal["observed", "bayesian"] = Field(
        default="observed", description="Compare at a span's first token, or (`bayesian`) its last."
    )
    uld_skip_eos: bool = Field(default=True, description="Do not compare at the stop token.")

    @model_validator(mode="after")
    def _check_writing_and_spans(self) -> Self:
        if self.lmbda == 1:
            refuse_changed(self, "seq_kd", when="while lmbda is 1")
        if not (self.lmbda or self.seq_kd):
            refuse_changed(self, "max_new_tokens", "temperature", when="while no model writes")
        if not self.use_extended_uld:
            refuse_changed(self, "uld_token_merge_strategy", when="without use_extended_uld")
        return self

    def row_schema(self) -> type[LastReplies]:
        return LastQuestions if self.lmbda == 1 or self.seq_kd else LastReplies

    def setup(self, teacher: Setup) -> None:
        teacher.use_own_tokenizer()

    def prepare(self, batch: LastReplies, policy: Model, teacher: Model) -> Aligned:
        index, by_student = batch.index, torch.rand(()).item() < self.lmbda
        by_teacher = self.seq_kd and not by_student
        asked = matching_prompts(
            teacher.prompts(index), teacher, batch.prompt, batch.completion, policy
        )
        if by_teacher:
            written, writer, reader, prompts = (
                self.write(teacher, asked),
                teacher,
                policy,
                batch.prompt,
            )
        else:
            written = self.write(policy, batch.prompt) if by_student else batch.completion
            writer, reader, prompts = policy, teacher, asked
        by_bytes, with_eos = self.use_extended_uld, not self.uld_skip_eos
        rows = translate(written, writer, reader, prompts, by_bytes=by_bytes, with_eos=with_eos)
        anchor = 0 if self.uld_token_merge_strategy == "observed" else -1
        sides = [
            Side.of(index, field, [[span[n] for span in row.spans] for row in rows], anchor)
            for n, field in enumerate([written, prompts.followed_by([row.ids for row in rows])])
        ]
        mine, theirs = reversed(sides) if by_teacher else sides
        share = torch.tensor([row.share for row in rows], device=index.device)
        return Aligned(
            index=index, student=mine, teacher=theirs, share=share, by_student=by_student
        )

    def write(self, model: Model, prompts: Tokens) -> Tokens:
        """A prompt that fits the student may fill the teacher. Its completion is then empty."""
        fits = prompts.lengths < model.max_length
        drawn = []
        if fits.any():
            drawn = model.sample(
                prompts[fits], max_new_tokens=self.max_new_tokens, temperature=self.temperature
            ).tolist()
        return prompts.followed_by([drawn.pop(0) if fit else [] for fit in fits.tolist()])
