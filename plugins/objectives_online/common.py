"""What the online objectives share: prompts, sampling, and a few formulas."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

import torch
from pydantic import Field
from torch import Tensor

from objectives_core import Loss, Model, Objective, Prompt, Schema, Tokens, column

_REPLYING = ("assistant", "gpt", "function_call")


class Prompts(Schema):
    prompt: Prompt = column("messages", "conversations")
    from_row_is_pure = True

    @classmethod
    def from_row(cls, row: dict[str, Any]) -> dict[str, Any]:
        """A whole conversation is asked again without its last reply."""
        name = next((key for key in ("prompt", "messages", "conversations") if key in row), "")
        turns = _unwritten(row.get(name))
        if not (isinstance(turns, list) and len(turns) > 1 and isinstance(turns[-1], dict)):
            return row
        last = {str(key).strip().lower(): value for key, value in turns[-1].items()}
        speaker = str(last.get("role") or last.get("from")).strip().lower()
        if speaker not in _REPLYING:
            return row
        if name == "prompt":
            raise ValueError("'prompt' ends with the assistant's turn; end it with the user's")
        return row | {"prompt": turns[:-1]}


def _unwritten(cell: Any) -> Any:
    """A table holds messages as JSON, or as Python prints them."""
    if isinstance(cell, str) and re.match(r"\s*\[\s*\{", cell):
        for read in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError):
                return read(cell.strip())
    return cell


class Online(Objective):
    schema = Prompts
    max_new_tokens: int = Field(default=512, ge=1, description="Of each completion.")
    temperature: float = Field(
        default=1.0, gt=0, description="Of sampling, and of every log-probability in the loss."
    )
    passes: int = Field(default=1, ge=1, description="Optimizer steps on each batch of rollouts.")

    def steps_per_batch(self) -> int:
        return self.passes

    def roll_out(self, model: Model, prompts: Tokens, **options: Any) -> Tokens:
        return model.sample(
            prompts, max_new_tokens=self.max_new_tokens, temperature=self.temperature, **options
        )

    def logprobs(self, model: Model, completion: Tokens) -> Tensor:
        return model.logprobs(completion, temperature=self.temperature)

    def old_logprobs(self, policy: Model, completion: Tokens) -> Tensor | None:
        """None if the policy is still the sampler when `loss` runs, which saves a pass."""
        return self.logprobs(policy, completion) if policy.updates > 1 else None


def giving_way(*offers: Any) -> list[Any]:
    """Other plugins may have had these names first, and their users' programs must still work."""
    for offer in offers:
        offer.gives_way = True
    return list(offers)


def log_ratio(logprobs: Tensor, old: Tensor | None) -> Tensor:
    return logprobs - (logprobs.detach() if old is None else old)


def k3(logprobs: Tensor, reference: Tensor) -> Tensor:
    """Per token, an estimate of KL(policy ‖ reference) that is never negative."""
    gap = (reference - logprobs).clamp(max=40)  # Beyond this, the gradient's norm would overflow.
    return gap.expm1() - gap


def clipped_gain(
    ratio: Tensor, advantage: Tensor, low: float, high: float, cap: float | None = None
) -> tuple[Tensor, Tensor]:
    """min(ratio·A, clip(ratio)·A), and where the clip has removed the gradient."""
    free = (ratio if cap is None else ratio.clamp(max=cap)) * advantage
    held = ratio.clamp(1 - low, 1 + high) * advantage
    return torch.minimum(free, held), held < free


def row_mean(values: Tensor, field: Tokens) -> Tensor:
    return (values * field.mask).sum(-1) / field.lengths.clamp(min=1)


def filled(reward: Tensor) -> Tensor:
    """A completion that no reward applies to gets the mean of the others."""
    return torch.where(reward.isnan(), reward.nanmean().nan_to_num(), reward)


def logged(field: Tokens, /, **metrics: Tensor) -> Loss:
    """A loss of 0, which lets a loss over rows report means over tokens."""
    return Loss.per_token(torch.zeros_like(field.mask), field, **metrics)
