"""Shared by the online objectives: the prompt schema, rollouts and policy-gradient maths."""

import ast
import json
import re
from contextlib import suppress
from typing import Any, Literal, get_args

import torch
from pydantic import Field
from torch import Tensor

from objectives_core import (
    Loss,
    Model,
    Objective,
    Prompt,
    Schema,
    Tokens,
    UsageError,
    column,
    giving_way as giving_way,
)
from objectives_online.correction import CorrectionOptions, warn_if_uncorrected
from objectives_online.sampling import SamplingOptions, sampling_options

_ASSISTANT_ROLES = ("assistant", "gpt", "model", "function_call", "tool_call")
Average = Literal["tokens", "completions", "max_new_tokens"]


class Prompts(Schema):
    """A prompt-only dataset row."""

    prompt: Prompt = column("messages", "conversations")
    from_row_is_pure = True

    @classmethod
    def from_row(cls, row: dict[str, Any]) -> dict[str, Any]:
        """Turn a full conversation into a prompt by dropping its final assistant turn."""
        name = next((key for key in ("prompt", "messages", "conversations") if key in row), "")
        turns = _parse_messages(row.get(name))
        if not (isinstance(turns, list) and len(turns) > 1 and isinstance(turns[-1], dict)):
            return row
        last_turn = {str(key).strip().lower(): value for key, value in turns[-1].items()}
        role = str(last_turn.get("role") or last_turn.get("from")).strip().lower()
        if role not in _ASSISTANT_ROLES:
            return row
        if name == "prompt":
            return row  # A prefill, which the sample continues.
        return row | {"prompt": turns[:-1]}


def _parse_messages(cell: Any) -> Any:
    """Parse messages stored as a JSON string or a Python repr, as in a CSV cell."""
    if isinstance(cell, str) and re.match(r"\s*\[\s*\{", cell):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError):
                return parse(cell.strip())
    return cell


class Online(Objective, SamplingOptions):
    """Base class for objectives that train on rollouts: completions sampled during training."""

    schema = Prompts
    max_new_tokens: int = Field(default=512, ge=1, description="Maximum tokens in a completion.")
    temperature: float = Field(
        default=1.0, gt=0, description="Temperature for sampling and for log-probs in the loss."
    )
    passes: int = Field(
        default=1,
        ge=1,
        description="Optimizer steps per batch of rollouts (num_iterations in TRL's GRPO).",
    )

    def steps_per_batch(self) -> int:
        return self.passes

    def roll_out(self, model: Model, prompts: Tokens, **options: Any) -> Tokens:
        """Sample one completion per prompt. `options` go to `Model.sample`."""
        options = sampling_options(self) | options
        completion = model.sample(
            prompts, max_new_tokens=self.max_new_tokens, temperature=self.temperature, **options
        )
        if isinstance(self, CorrectionOptions) and model.updates:
            warn_if_uncorrected(self, completion)
        return completion

    def logprobs(self, model: Model, completion: Tokens) -> Tensor:
        """Return per-token log-probs at the sampling temperature, `[rows, tokens]`."""
        return model.logprobs(completion, temperature=self.temperature)

    def old_logprobs(self, policy: Model, completion: Tokens) -> Tensor | None:
        """Return the sampling policy's log-probs, `[rows, tokens]`, or None if on-policy.

        With at most one step per batch, `loss` detaches its own log-probs, saving a forward pass.
        """
        return self.logprobs(policy, completion) if policy.updates > 1 else None


def log_ratio(logprobs: Tensor, old: Tensor | None) -> Tensor:
    """Return the log importance ratio, log π - log π_old, elementwise. arXiv:1707.06347.

    On-policy, `old` is None: the result is then 0, but has the gradient of log π.
    """
    return logprobs - (logprobs.detach() if old is None else old)


def k3(logprobs: Tensor, reference: Tensor) -> Tensor:
    """Estimate KL(policy ‖ reference) from the log-probs of tokens that the policy sampled.

    k3 = r - 1 - log r ≥ 0, r = π_ref / π, elementwise. Schulman's estimator, arXiv:2402.03300.
    """
    # Without the clamp, the gradient norm could overflow.
    ref_log_ratio = (reference - logprobs).clamp(max=40)
    return ref_log_ratio.expm1() - ref_log_ratio


def clipped_surrogate(
    ratio: Tensor, advantage: Tensor, low: float, high: float, cap: float | None = None
) -> tuple[Tensor, Tensor]:
    """Return PPO's clipped surrogate, to be maximised, and a mask of where clipping is active.

    surrogate = min(ratio·A, clip(ratio, 1 - low, 1 + high)·A), elementwise. arXiv:1707.06347.
    For a ratio `[rows, tokens]`, A is `[rows, 1]` or `[rows, tokens]`. `cap` is an upper bound on
    the ratio in the first term (TRL's `delta`).
    """
    unclipped = (ratio if cap is None else ratio.clamp(max=cap)) * advantage
    clipped = ratio.clamp(1 - low, 1 + high) * advantage
    return torch.minimum(unclipped, clipped), clipped < unclipped


def row_mean(values: Tensor, field: Tokens) -> Tensor:
    """Average `[rows, tokens]` over each row's scored tokens: `[rows]`, 0 for a row with none."""
    return (values * field.mask).sum(-1) / field.lengths.clamp(min=1)


def fill_missing_rewards(reward: Tensor) -> Tensor:
    """Replace NaN, where no reward function applied, with the mean of the other rewards."""
    return torch.where(reward.isnan(), reward.nanmean().nan_to_num(), reward)


def token_metrics(field: Tokens, /, **metrics: Tensor) -> Loss:
    """Return a zero loss that carries metrics, so that a per-row loss can log per-token means."""
    return Loss.per_token(torch.zeros_like(field.mask), field, **metrics)


def average_loss(
    losses: Tensor, field: Tokens, average: Average, max_new_tokens: int, metrics: dict[str, Tensor]
) -> Loss:
    """Average `[rows, tokens]` as DAPO (`tokens`), GRPO (`completions`) or Dr. GRPO does."""
    if average not in get_args(Average):
        raise UsageError(f"`average` must be one of {get_args(Average)}, not {average!r}.")
    if average == "tokens":
        return Loss.per_token(losses, field, **metrics)
    divisor = field.lengths.clamp(min=1) if average == "completions" else max_new_tokens
    return Loss.per_row((losses * field.mask).sum(-1) / divisor) + token_metrics(field, **metrics)


# Aliases that third-party plugins import.
clipped_gain = clipped_surrogate
filled = fill_missing_rewards
logged = token_metrics
