"""`PolicyGradient`: the stable base class for losses on groups of rewarded rollouts."""

from typing import Self

import torch
from pydantic import Field, model_validator
from torch import Tensor

from objectives_core import Log, Loss, Model, MoreRows, Rewards, Schema, UsageError
from objectives_online.common import Average, Online, Prompts, average_loss, k3, log_ratio
from objectives_online.correction import CorrectionOptions, correction
from objectives_online.group_options import GroupOptions
from objectives_online.groups import (
    Rollouts,
    group_advantages,
    prepare_groups,
    trained_tokens,
    without_signal,
)
from objectives_online.options import options


class PolicyGradient(Online, GroupOptions, CorrectionOptions):
    """Base class that samples a group of completions per prompt, and computes their advantages.

    A subclass defines `loss` on the `Rollouts`, and passes its per-token losses to `make_loss`.
    It thus names its own models and services, as any objective does.
    """

    num_generations: int = Field(default=8, ge=2, description="Completions sampled per prompt.")
    beta: float = Field(
        default=0.0, ge=0, description="KL penalty coefficient. At 0 no reference model is loaded."
    )
    use_bias_correction_kl: bool = Field(
        default=True, description="Multiply each token's KL penalty by its importance ratio."
    )

    @model_validator(mode="after")
    def _kl_option_is_used(self) -> Self:
        if not (self.beta or self.use_bias_correction_kl):
            raise ValueError("use_bias_correction_kl has no effect while beta is 0")
        return self

    @model_validator(mode="after")
    def _advantages_are_used(self) -> Self:
        is_replaced = getattr(type(self), "advantages", None) is not PolicyGradient.advantages
        if is_replaced and options(self).multi_objective_aggregation != "sum_then_normalize":
            raise ValueError("normalize_then_sum would leave this class's own `advantages` unused")
        return self

    def unused_roles(self) -> list[str]:
        return [] if self.beta else ["reference"]

    def may_have_zero_gradient(self, batch: Schema) -> Tensor | bool:
        return without_signal(batch)

    def advantages(self, rewards: Tensor) -> Tensor:
        """Turn rewards into advantages, both `[prompts, num_generations]`. NaN means no reward."""
        return group_advantages(rewards, self.scale_rewards)

    def prepare(
        self,
        batch: Prompts,
        policy: Model,
        reference: Model | None,
        rewards: Rewards,
        more: MoreRows | None = None,
        log: Log | None = None,
    ) -> Rollouts:
        return prepare_groups(self, batch, policy, reference, rewards, more, log, self.advantages)

    def make_loss(
        self,
        batch: Rollouts,
        logprobs: Tensor,
        losses: Tensor,
        /,
        *,
        average: Average = "tokens",
        beta: float | None = None,
        sampler_corrected: bool = False,
        **metrics: Tensor,
    ) -> Loss:
        """Add the KL penalty to `losses`, average them, and log the family's metrics.

        `logprobs` is the policy's, `[rows, tokens]`. `losses` has that shape, or `[rows, 1]` for
        one value at all of a completion's tokens. `beta` replaces the hyperparameter for this call.
        The top-entropy mask applies to `losses`, and so do the sampler's importance weights, unless
        `sampler_corrected` says that they already hold them.
        """
        if losses.shape not in (logprobs.shape, (len(batch), 1)):
            raise UsageError(
                f"{self.name}: make_loss needs losses of shape {list(logprobs.shape)} or "
                f"[{len(batch)}, 1], not {list(losses.shape)}."
            )
        beta = self.beta if beta is None else beta
        losses, ratio = losses.expand_as(logprobs), log_ratio(logprobs, batch.old).exp()
        weights, mismatch = correction(self, logprobs, batch.old, batch.completion)
        losses = losses * trained_tokens(self, batch) * (1 if sampler_corrected else weights)
        family = batch.metrics() | {"ratio": ratio, "clipped": torch.zeros_like(ratio)} | mismatch
        if batch.reference is not None:
            family["kl"] = kl = k3(logprobs, batch.reference)
            losses = losses + beta * (kl * ratio if self.use_bias_correction_kl else kl)
        elif beta:
            raise UsageError(
                f"{self.name}: make_loss got beta={beta}, but the rollouts have no reference "
                "log-probs. Set the hyperparameter beta above 0, which loads the reference."
            )
        completion = batch.completion
        return average_loss(losses, completion, average, self.max_new_tokens, family | metrics)
