from string import Formatter

from pydantic import Field, field_validator

from objectives_core import Loss, Model, Objective, Setup
from objectives_distillation.gkd import GKD
from objectives_distillation.privileged import Privileged, with_template
from objectives_online.sampling import SamplingOptions, sampling_options


class SDFT(Objective, SamplingOptions):
    """Self-distillation fine-tuning: learn from an average of oneself that has seen the answer.

    loss = mean over a sampled completion's tokens of KL(π(· | prompt) ‖ π_ema(· | teacher_prompt)).
    arXiv:2601.19897.
    """

    name = "sdft"
    schema = Privileged
    distillation_alpha: float = Field(
        default=1.0, ge=0, le=1, description="0 is forward KL, 1 reverse KL, and between them JSD."
    )
    teacher_update_rate: float = Field(default=0.01, ge=0, le=1, description="The EMA's rate.")
    teacher_sync_steps: int = Field(default=1, ge=1, description="Steps between EMA updates.")
    temperature: float = Field(default=1.0, gt=0, description="For sampling and in the loss.")
    max_new_tokens: int = Field(default=256, ge=1, description="Maximum tokens in a completion.")
    teacher_prompt_template: str = Field(
        default=Privileged.template, description="The teacher's prompt, or its last user message."
    )
    num_loss_tokens_to_skip: int = Field(
        default=0,
        ge=0,
        description="Leave this many of a completion's first tokens out of the loss.",
    )

    @field_validator("teacher_prompt_template")
    @classmethod
    def _has_both_parts(cls, template: str) -> str:
        names = {name for _, name, _, _ in Formatter().parse(template) if name is not None}
        if names != {"prompt", "privileged_context"}:
            raise ValueError("it needs {prompt} and {privileged_context}; double any other braces")
        return template

    def row_schema(self) -> type[Privileged]:
        return with_template(self.teacher_prompt_template)

    def setup(self, teacher: Setup) -> None:
        teacher.follow_policy(every=self.teacher_sync_steps, mix=self.teacher_update_rate)

    def prepare(self, batch: Privileged, policy: Model) -> Privileged:
        sampled = policy.sample(
            batch.prompt,
            max_new_tokens=self.max_new_tokens,
            temperature=self.temperature,
            **sampling_options(self),
        )
        seen = batch.teacher_prompt.followed_by(sampled)
        return batch.replace(sampled=sampled, teacher_prompt=seen)

    def loss(self, batch: Privileged, policy: Model, teacher: Model) -> Loss:
        assert batch.sampled is not None
        divergence, skipped = (
            GKD(beta=self.distillation_alpha).divergence,
            self.num_loss_tokens_to_skip,
        )
        seen, lengths = (teacher, batch.teacher_prompt), batch.sampled.lengths
        values = policy.map_logits(divergence, batch.sampled, seen, temperature=self.temperature)
        losses = values[:, skipped:].sum(-1) / (lengths - skipped).clamp(min=1)
        return Loss.per_row(losses, completion_length=lengths)
