"""Load weights, add LoRA, and make frozen copies. Weights are float32 and dropout is off."""

import copy
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from torch import nn
from transformers import AutoModelForCausalLM

from objectives_core.errors import UsageError, one_line
from objectives_core.models.sources import ModelSource


def load(source: ModelSource, device: torch.device, *, frozen: bool) -> Any:
    """A caller's own model is returned itself only if it is to be trained."""
    module = _read(source) if source.loaded is None else source.loaded
    if getattr(module, "is_quantized", False):
        raise UsageError(f"{source.label} is quantised, which is not supported yet.")
    adapter = module.active_peft_config if isinstance(module, PeftModel) else None
    # Both kinds depend on where a sequence starts in its row, which a flat layout moves.
    if adapter and (
        adapter.is_prompt_learning or getattr(adapter, "alora_invocation_tokens", None)
    ):
        raise UsageError(
            f"{source.label} has a prompt-tuning or activated adapter; use plain LoRA."
        )
    if frozen:
        module = frozen_view(module)
    return module.to(device=device, dtype=torch.float32).eval()


def _read(source: ModelSource) -> Any:
    try:
        module, report = AutoModelForCausalLM.from_pretrained(
            source.adapter_base or source.name,
            dtype=torch.float32,
            trust_remote_code=False,
            output_loading_info=True,
        )
        if missing := sorted(report["missing_keys"]):
            raise ValueError(f"it has no weights for {missing[0]}, which would start at random")
        if source.adapter_base is None:
            return module
        return PeftModel.from_pretrained(module, source.name, is_trainable=True)
    except Exception as error:
        raise UsageError(f"{source.label} did not load: {one_line(error)}.") from error


def frozen_view(module: Any) -> Any:
    """The same weights, in no more memory, as a separate module that takes no gradients."""
    views = {id(p): nn.Parameter(p.detach(), requires_grad=False) for p in module.parameters()}
    # Some layers hold on to their last activations, which cannot be copied with their graph.
    held = (value for part in module.modules() for value in vars(part).values())
    states = {id(t): t.detach() for t in held if isinstance(t, torch.Tensor) and not t.is_leaf}
    return copy.deepcopy(module, views | states)


def apart_from(policy: Any, frozen: Any) -> Any:
    """Give a frozen model its own copy of just those weights that training will change."""
    changing = {p.data_ptr() for p in policy.parameters() if p.requires_grad}
    for parameter in frozen.parameters():
        if parameter.data_ptr() in changing:
            parameter.data = parameter.data.clone()
    return frozen


def without_adapter(module: Any) -> Any:
    return frozen_view(module).unload()


def merged(module: Any) -> Any:
    """An adapter folded into its base, ready for full tuning."""
    return module.merge_and_unload().requires_grad_(True)


def with_lora(module: Any, rank: int, alpha: int) -> Any:
    excluded = [name for name, part in module.named_modules() if _only_looks_linear(part)]
    if any(hasattr(part, "A_log") for part in module.modules()):
        # A state-space mixer reads these weights directly, which would bypass an adapter.
        excluded += ["out_proj", "dt_proj"]
    config = LoraConfig(
        r=rank,
        lora_alpha=alpha,
        target_modules="all-linear",
        exclude_modules=excluded or None,
        fan_in_fan_out=any(type(part).__name__ == "Conv1D" for part in module.modules()),
        task_type="CAUSAL_LM",
    )
    try:
        return get_peft_model(module, config).eval()
    except ValueError as error:
        raise UsageError(f"--lora does not work on this model: {one_line(error)}.") from error


def _only_looks_linear(part: nn.Module) -> bool:
    """Routers and grouped layers subclass Linear, but take or give something else."""
    if not isinstance(part, nn.Linear) or type(part).forward is nn.Linear.forward:
        return False
    try:
        return bool(
            part(part.weight.new_zeros(1, part.in_features)).shape != (1, part.out_features)
        )
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):
        return True
