"""Truncated importance sampling, for rollouts whose sampler is not exactly the policy."""

import math
import warnings
from typing import Literal, Self, get_args

import torch
from pydantic import model_validator
from torch import Tensor

from objectives_core import Tokens, UsageError
from objectives_online.options import Options, changed_options, option, options, reads

Mode = Literal["token_truncate", "token_mask", "sequence_truncate", "sequence_mask"]
_PREFIX, _LOSS = "vllm_importance_sampling_", ("loss",)


def sampler_weights(
    logprobs: Tensor,
    old: Tensor | None,
    completion: Tokens,
    *,
    mode: Mode = "token_truncate",
    clip_min: float | None = None,
    clip_max: float | None = 3.0,
) -> tuple[Tensor, dict[str, Tensor]]:
    """Return the weights for a policy-gradient loss, `[rows, tokens]`, and metrics to log.

    w = π_old / π_sampler, of each token or of its whole completion, without a gradient. Outside
    the bounds it is clamped (`*_truncate`) or 0 (`*_mask`). `old` is as for `log_ratio`. A row
    without `sampler_logprobs` has w = 1, and if no row has them there are no metrics.
    """
    if mode not in get_args(Mode):
        raise UsageError(f"`mode` must be one of {get_args(Mode)}, not {mode!r}.")
    if (sampled := completion.sampler_logprobs) is None:
        return torch.ones_like(logprobs), {}
    unknown = sampled.isnan() | ~completion.mask
    gap = ((logprobs if old is None else old).detach() - sampled).masked_fill(unknown, 0)
    ratio = (gap.sum(-1, keepdim=True).expand_as(gap) if "sequence" in mode else gap).exp()
    bounded = ratio.clamp(clip_min or 0, math.inf if clip_max is None else clip_max)
    outside = (bounded != ratio) & ~unknown
    weights = (bounded.masked_fill(outside, 0) if "mask" in mode else bounded).masked_fill(
        unknown, 1
    )
    return weights, {
        "sampler_gap": gap.abs(),
        "sampler_weight": weights,
        "sampler_clipped": outside,
    }


class CorrectionOptions(Options):
    """The options of `sampler_weights`, under TRL's names."""

    vllm_importance_sampling_correction: bool = option(
        True, read_in=_LOSS, description="With --sampler, weight the loss by π_old / π_sampler."
    )
    vllm_importance_sampling_mode: Mode = option(
        "token_truncate",
        read_in=_LOSS,
        description="Weight tokens or completions, and clamp or zero a weight out of bounds.",
    )
    vllm_importance_sampling_clip_max: float | None = option(
        3.0, read_in=_LOSS, gt=0, description="Upper bound of that weight."
    )
    vllm_importance_sampling_clip_min: float | None = option(
        None, read_in=_LOSS, ge=0, description="Lower bound of that weight."
    )

    @model_validator(mode="after")
    def _correction_options_agree(self) -> Self:
        own = options(self)
        if not own.vllm_importance_sampling_correction and (tuned := _tuned(self)):
            raise ValueError(f"{tuned[0]} has no effect without {_PREFIX}correction")
        low, high = own.vllm_importance_sampling_clip_min, own.vllm_importance_sampling_clip_max
        if low is not None and high is not None and low >= high:
            raise ValueError(f"{_PREFIX}clip_min must be below {_PREFIX}clip_max")
        return self


def warn_if_uncorrected(objective: CorrectionOptions, completion: Tokens) -> None:
    """Warn, as a run may resume with another sampler, though not with other options."""
    if completion.sampler_logprobs is None:
        if tuned := _tuned(objective):
            warnings.warn(f"{tuned[0]} has no effect without a --sampler.", stacklevel=1)
    elif not reads(type(objective), "loss", "sampler_logprobs"):
        warnings.warn(
            f"{type(objective).__name__}.loss does not correct for the sampler's log-probs. Use "
            "`make_loss` or `sampler_weights`.",
            stacklevel=1,
        )


def _tuned(objective: CorrectionOptions) -> list[str]:
    names = (name for name in changed_options(objective) if name.startswith(_PREFIX))
    return [name for name in names if name != f"{_PREFIX}correction"]


def correction(
    objective: CorrectionOptions, logprobs: Tensor, old: Tensor | None, completion: Tokens
) -> tuple[Tensor, dict[str, Tensor]]:
    """`sampler_weights` with the objective's options. Switched off, it still logs the gap."""
    own = options(objective)
    weights, metrics = sampler_weights(
        logprobs,
        old,
        completion,
        mode=own.vllm_importance_sampling_mode,
        clip_min=own.vllm_importance_sampling_clip_min,
        clip_max=own.vllm_importance_sampling_clip_max,
    )
    if metrics and not own.vllm_importance_sampling_correction:
        return torch.ones_like(weights), {"sampler_gap": metrics["sampler_gap"]}
    return weights, metrics


def scale_gradient(values: Tensor, weights: Tensor) -> Tensor:
    """Return `values` as they are, with their gradient multiplied by `weights`."""
    return values.detach() + weights * (values - values.detach())


def scale_value(values: Tensor, weights: Tensor) -> Tensor:
    """Multiply `values` by `weights`, and leave their gradient as it is."""
    return values + (weights - 1) * values.detach()
