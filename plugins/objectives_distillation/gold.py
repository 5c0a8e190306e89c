"""Unlike TRL's GOLD:

- `observed` is the documented merge. TRL's code reads each distribution one token late.
- The writer's ids are used as drawn, `seq_kd` works, and sampling is at temperature 1 by default,
  with no top-p.
- Both sides of a span hold the same bytes. Leftovers make no span; they lower the metric `aligned`.
- The hybrid loss matches tokens by bytes, not by name, so "Ġred" meets "▁red".
- One `uld_skip_eos` serves both sides, and a reply that was cut keeps its last token.
"""

from functools import partial
from typing import Self

import torch
from pydantic import Field, model_validator
from torch import Tensor

from objectives_core import Loss, Model
from objectives_distillation.across import AcrossTokenizers, Aligned
from objectives_distillation.distances import hybrid, overlap, uld
from objectives_distillation.unused import refuse_changed


class GOLD(AcrossTokenizers):
    """Distil from a teacher with another tokenizer, by comparing sorted probabilities.

    Tokens are grouped into spans of the same bytes. On each side a span is one token's distribution
    times the probabilities of its other tokens. With the teacher's p and the student's q, the loss
    is the mean over rows of the mean over spans of ‖sort(q) - sort(p)‖₁ (ULD, arXiv:2402.12030).
    """

    name = "gold"
    uld_student_temperature: float = Field(default=1.0, gt=0, description="In the distance.")
    uld_teacher_temperature: float = Field(default=1.0, gt=0, description="In the distance.")
    uld_distillation_weight: float = Field(default=1.0, gt=0, description="Of the distance.")
    uld_crossentropy_weight: float = Field(
        default=0.0, ge=0, description="Of the student's cross-entropy on the completion."
    )
    uld_use_hybrid_loss: bool = Field(
        default=False, description="Use GKD's divergence on the tokens that both vocabularies have."
    )
    beta: float = Field(default=0.5, ge=0, le=1, description="0 is forward KL, 1 reverse KL.")
    uld_hybrid_matched_weight: float | None = Field(
        default=None, gt=0, description="Default: those tokens' share of the teacher's vocabulary."
    )
    uld_hybrid_unmatched_weight: float | None = Field(
        default=None, ge=0, description="Of ULD on the other tokens. Default: the remaining share."
    )

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        weights = "uld_hybrid_matched_weight", "uld_hybrid_unmatched_weight"
        if not self.uld_use_hybrid_loss:
            refuse_changed(self, "beta", *weights, when="without uld_use_hybrid_loss")
        if (self.uld_hybrid_matched_weight is None) != (self.uld_hybrid_unmatched_weight is None):
            raise ValueError(f"set both {' and '.join(weights)}, or neither")
        return self

    def loss(self, batch: Aligned, policy: Model, teacher: Model) -> Loss:
        mine, theirs, field = batch.student, batch.teacher, batch.student.completion
        their_scale = theirs.scale(teacher, self.uld_teacher_temperature)
        # Before the anchors, which may end sooner: this pass then serves both.
        nll = -policy.logprobs(field) if self.uld_crossentropy_weight else None
        scale = mine.scale(policy, self.uld_student_temperature)
        distance = partial(self.distance, policy, teacher)
        each = policy.map_logits(
            distance, mine.anchors, (teacher, theirs.anchors), scale, their_scale
        )
        mean = each.sum(-1) / mine.anchors.lengths.clamp(min=1)
        loss = self.uld_distillation_weight * Loss.per_row(
            mean,
            distance=mean,
            aligned=batch.share,
            spans=mine.anchors.lengths,
            completion_length=field.lengths,
            on_policy=torch.full_like(field.lengths, batch.by_student),
        )
        if nll is None:
            return loss
        return loss + self.uld_crossentropy_weight * Loss.per_token(nll, field, nll=nll)

    def distance(
        self, policy: Model, teacher: Model, q: Tensor, p: Tensor, q_scale: Tensor, p_scale: Tensor
    ) -> Tensor:
        q = (q / self.uld_student_temperature).softmax(-1) * q_scale[:, None]
        p = (p / self.uld_teacher_temperature).softmax(-1) * p_scale[:, None]
        if not self.uld_use_hybrid_loss:
            return uld(q, p)
        ids = overlap(policy.tokenizer, teacher.tokenizer, (q.shape[1], p.shape[1]), q.device)
        matched, unmatched = self.uld_hybrid_matched_weight, self.uld_hybrid_unmatched_weight
        if matched is None or unmatched is None:
            matched = ids.shared / p.shape[1]
            unmatched = 1 - matched
        return hybrid(q, p, ids, self.beta, (matched, unmatched))
