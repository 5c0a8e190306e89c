"""Cross-tokenizer distillation batches: sample completions, and align the two models' tokens."""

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
from objectives_online.sampling import SamplingOptions, sampling_options


class LastReplies(Lessons):
    """A distillation batch in which only a conversation's last assistant turn is the completion."""

    completion: Completion = column("messages", "conversations", "text", in_sums="chosen")


class LastQuestions(LastReplies, Questions):
    """`LastReplies` that accepts prompt-only rows, for when every completion is sampled."""


class Side(Schema):
    """The completion in one model's tokens, grouped into spans that align with the other's."""

    completion: Tokens
    anchors: Tokens
    """Scores one token per span, the anchor, whose full distribution is compared."""
    factor_of: Tensor
    """`[rows, tokens]`: a token's 1-based span number; 0 for anchors and tokens in no span."""

    @classmethod
    def of(cls, index: Tensor, completion: Tokens, spans: list[list[range]], anchor: int) -> Self:
        """Build a side from each row's token ranges. `anchor` is 0 (first token) or -1 (last)."""
        sequences, positions = completion.tolist(context=True), completion.places.tolist()
        loss_mask = [[False] * len(ids) for ids in sequences]
        factor_of = [[0] * len(row) for row in positions]
        for row, row_spans in enumerate(spans):
            for number, span in enumerate(row_spans, 1):
                loss_mask[row][positions[row][span[anchor]]] = True
                factor_of[row][span.start : span.stop] = [
                    0 if n == span[anchor] else number for n in span
                ]
        anchors = Tokens(sequences, loss_mask, device=index.device)
        factors = index.new_tensor(factor_of)
        return cls(index=index, completion=completion, anchors=anchors, factor_of=factors)

    def scale(self, model: Model, temperature: float) -> Tensor:
        """Return the joint probability of each span's non-anchor tokens, `[rows, spans]`."""
        rows, spans = self.anchors.mask.shape
        # Column 0 collects the anchors and unaligned tokens, and is dropped.
        total = torch.zeros(rows, 1 + spans, device=self.index.device)
        if self.factor_of.any():
            logprobs = model.logprobs(self.completion, temperature=temperature)
            total = total.scatter_add(1, self.factor_of, logprobs.clamp(min=math.log(FLOOR)))
        return total[:, 1:].exp()


class Aligned(Schema):
    """A cross-tokenizer batch: the same completions in the student's and the teacher's tokens."""

    student: Side
    teacher: Side
    share: Tensor
    """`[rows]`: the fraction of the completion's tokens that are aligned."""
    by_student: bool
    """The student sampled the completions, so the batch is on-policy."""


class AcrossTokenizers(Objective, SamplingOptions):
    """Base class for cross-tokenizer distillation. A subclass defines `loss` on `Aligned`."""

    schema = LastReplies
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
    temperature: float = Field(default=1.0, gt=0, description="Temperature for sampling only.")
    use_extended_uld: bool = Field(
        default=True, description="Align tokens by their bytes. If false, align them by position."
    )
    uld_token_merge_strategy: Literal["observed", "bayesian"] = Field(
        default="observed",
        description="Compare distributions at a span's first token, or (`bayesian`) its last.",
    )
    uld_skip_eos: bool = Field(
        default=True, description="Exclude the stop token from the distance."
    )

    @model_validator(mode="after")
    def _check_writing_and_spans(self) -> Self:
        if self.lmbda == 1:
            refuse_changed(self, "seq_kd", when="while lmbda is 1")
        if not (self.lmbda or self.seq_kd):
            unused = "max_new_tokens", "temperature", *sampling_options(self)
            refuse_changed(self, *unused, when="while no model writes")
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
        teacher_prompts = matching_prompts(
            teacher.prompts(index), teacher, batch.prompt, batch.completion, policy
        )
        # The completion is in the source model's tokens, and is re-tokenised for the target model.
        if by_teacher:
            completion = self.write(teacher, teacher_prompts)
            source, target, target_prompts = teacher, policy, batch.prompt
        else:
            completion = self.write(policy, batch.prompt) if by_student else batch.completion
            source, target, target_prompts = policy, teacher, teacher_prompts
        by_bytes, with_eos = self.use_extended_uld, not self.uld_skip_eos
        rows = translate(
            completion, source, target, target_prompts, by_bytes=by_bytes, with_eos=with_eos
        )
        anchor = 0 if self.uld_token_merge_strategy == "observed" else -1
        retokenised = target_prompts.followed_by([row.ids for row in rows])
        sides = [
            Side.of(index, field, [[span[side] for span in row.spans] for row in rows], anchor)
            for side, field in enumerate([completion, retokenised])
        ]
        student_side, teacher_side = reversed(sides) if by_teacher else sides
        aligned_fraction = torch.tensor([row.share for row in rows], device=index.device)
        return Aligned(
            index=index,
            student=student_side,
            teacher=teacher_side,
            share=aligned_fraction,
            by_student=by_student,
        )

    def write(self, model: Model, prompts: Tokens) -> Tokens:
        """Sample a completion per prompt; an empty one if the prompt fills the model's context."""
        fits = prompts.lengths < model.max_length
        sampled = []
        if fits.any():
            sampled = model.sample(
                prompts[fits],
                max_new_tokens=self.max_new_tokens,
                temperature=self.temperature,
                **sampling_options(self),
            ).tolist()
        return prompts.followed_by([sampled.pop(0) if fit else [] for fit in fits.tolist()])
