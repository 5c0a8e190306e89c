"""The options that GRPO's family shares."""

from typing import Literal, Self

from pydantic import Field, model_validator

from objectives_core import MoreRows
from objectives_online.options import Options, option, options


class GroupOptions(Options):
    """How groups become advantages, and which of their completions and tokens are trained on."""

    scale_rewards: Literal["group", "batch", "none"] = Field(
        default="group",
        description="Divide advantages by the reward std of the group or batch, or not at all.",
    )
    mask_truncated_completions: bool = Field(
        default=False, description="Exclude truncated completions from the loss."
    )
    multi_objective_aggregation: Literal["sum_then_normalize", "normalize_then_sum"] = option(
        "sum_then_normalize",
        read_in=("prepare",),
        description="`normalize_then_sum` normalises each reward in its group first (GDPO).",
    )
    dynamic_sampling: bool = option(
        False,
        read_in=("prepare",),
        description="Replace groups of equal rewards with those of further prompts (DAPO).",
    )
    max_refills: int = option(
        8,
        read_in=("prepare",),
        ge=0,
        le=MoreRows.LIMIT,
        description="Further batches of prompts that dynamic sampling may draw for one batch.",
    )
    entropy_coef: float = option(
        0.0, read_in=("loss",), description="Weight of a bonus for the mean token entropy."
    )
    top_entropy_quantile: float = option(
        1.0,
        read_in=("prepare", "loss"),
        ge=0,
        le=1,
        description="Train on this share of the batch's tokens, those of highest entropy.",
    )

    @model_validator(mode="after")
    def _group_options_agree(self) -> Self:
        own = options(self)
        if own.max_refills != 8 and not own.dynamic_sampling:
            raise ValueError("max_refills has no effect without dynamic_sampling")
        if (
            own.multi_objective_aggregation != "sum_then_normalize"
            and self.scale_rewards != "group"
        ):
            raise ValueError("scale_rewards has no effect with normalize_then_sum")
        return self
