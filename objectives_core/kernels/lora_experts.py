"""LoRA on fused experts as low-rank products. peft merges it into a copy of all experts instead."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import grouped_mm, pad

from objectives_core.models.compact import CompactWeight, suits_grouped_mm

# `grouped_mm` needs rows of whole multiples of 16 bytes, so the rank is padded to this.
_RANK_ALIGNMENT = 8


def weight_names(experts: Any) -> tuple[str, str]:
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def is_supported(experts: Any, dtype: torch.dtype) -> bool:
    """transformers sets these attributes on the experts that it can run as grouped matmuls."""
    unusual = ("has_post_expert_norm", "_is_expert_parallel")
    return (
        hasattr(experts, "has_gate")
        and not any(getattr(experts, name, False) for name in unusual)
        and all(suits_grouped_mm(getattr(experts, name), dtype) for name in weight_names(experts))
    )


def forward(
    experts: Any,
    adapters: Mapping[str, tuple[Any, str]],
    dtype: torch.dtype,
    hidden: Tensor,  # [tokens, hidden]
    chosen: Tensor,  # [tokens, top_k]
    weights: Tensor,
) -> Tensor:
    """`adapters` gives peft's wrapper of each adapted weight, and the name of its adapter."""
    expert_of_row, order = chosen.flatten().sort()
    numbers = torch.arange(experts.num_experts, device=hidden.device)
    offsets = torch.searchsorted(expert_of_row, numbers, right=True, out_int32=True)
    token_of_row = order // chosen.shape[1]

    def project(x: Tensor, name: str) -> Tensor:
        x, weight = x.to(dtype), getattr(experts, name)
        weight = weight if isinstance(weight, CompactWeight) else weight.to(dtype)
        output = grouped_mm(x, weight if experts.is_transposed else weight.mT, offs=offsets)
        if name in adapters:
            lora_A, lora_B = (factor.to(dtype) for factor in _factors(*adapters[name]))
            output += grouped_mm(grouped_mm(x, lora_A.mT, offs=offsets), lora_B, offs=offsets)
        if experts.has_bias:
            output += getattr(experts, f"{name}_bias").index_select(0, expert_of_row)
        return output

    up, down = weight_names(experts)
    activation = experts._apply_gate if experts.has_gate else experts.act_fn
    rows = project(activation(project(hidden.index_select(0, token_of_row), up)), down)
    rows = rows.index_select(0, order.argsort()).view(*chosen.shape, -1)
    return (rows * weights[..., None]).sum(1).to(hidden.dtype)


def _factors(wrapper: Any, adapter: str) -> tuple[Tensor, Tensor]:
    """Return A, `[experts, rank, in]`, and B with its scale, `[experts, rank, out]`."""
    rank = wrapper.r[adapter]
    lora_A = wrapper.lora_A[adapter].weight.unflatten(0, (-1, rank))
    lora_B = wrapper.lora_B[adapter].weight.unflatten(1, (rank, -1)).permute(2, 1, 0)
    padding = 0, 0, 0, -rank % _RANK_ALIGNMENT
    return pad(lora_A, padding), pad(lora_B * wrapper.scaling[adapter], padding).contiguous()
