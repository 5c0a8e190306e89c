"""Add a new LoRA or other peft adapter to a model."""

import copy
import json
import os
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig, get_peft_config, get_peft_model
from torch import nn

from objectives_core.config.settings import ALL_EXPERTS
from objectives_core.config.switches import check_switches
from objectives_core.contract.setup import ModelRequirements
from objectives_core.errors import UsageError, as_usage_error
from objectives_core.hf_utils import is_peft_model, non_text_parts, unwrap_peft
from objectives_core.models.compact import reporting_float32
from objectives_core.models.freezing import is_frozen
from objectives_core.models.source import ModelSource
from objectives_core.models.storage import is_dense, is_matrix


def read_peft_config(name: str) -> dict[str, Any]:
    path = Path(os.path.expanduser(name))
    with as_usage_error(f"--peft-config {name} cannot be read", OSError, ValueError, TypeError):
        file = path / "adapter_config.json" if path.is_dir() else path
        options = dict(json.loads(file.read_text(encoding="utf-8-sig")))
    return options | {"inference_mode": False}


def add_adapter(module: Any, config: Any, source: ModelSource) -> Any:
    """Wrap `module` with a peft config, or a dict that overrides LoRA on all linear layers."""
    needs = source.needs
    if not isinstance(config, dict | PeftConfig):
        raise UsageError("--peft-config takes a file, a peft config or a dict of LoRA's options.")
    if getattr(module, "_hf_peft_config_loaded", False):
        raise UsageError(
            f"{source.label} has an adapter already, which a new one would replace. To train it "
            "further, pass its folder, or load it with peft's PeftModel and is_trainable=True."
        )
    with as_usage_error("--lora does not work on this model", KeyError, TypeError, ValueError):
        if isinstance(config, dict):
            config = get_peft_config(_lora_options(module, needs, config))
            check_switches(type(config), vars(config), "peft_config")
        config = copy.deepcopy(config)
        check_adapter(config, "The peft config")
        init = getattr(config, "init_lora_weights", True)
        trains_bias = getattr(config, "bias", "none") != "none"
        if init not in (True, False, "gaussian", "orthogonal") or trains_bias:
            raise ValueError(
                "its `init_lora_weights` or `bias` would change the base weights, which the "
                "reference shares. Leave both at their defaults"
            )
        config.revision = source.commit  # So that the adapter finds these very weights again.
        config.task_type = None if needs.model_class else "CAUSAL_LM"
        if needs.score_head:
            config.task_type = "SEQ_CLS"
            head = _score_head_names(module)
            config.modules_to_save = sorted({*head, *(config.modules_to_save or [])})
        with reporting_float32():  # Or peft would round the new adapter to its base's dtype.
            return get_peft_model(module, config).eval()


def check_adapter(config: Any, label: str) -> None:
    """Refuse prompt tuning and aLoRA: they depend on a sequence's offset, which packing moves."""
    if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
        raise UsageError(f"{label} has a prompt-tuning or activated adapter; use plain LoRA.")


def frozen_experts(module: Any, peft_config: Any) -> str | None:
    """Say how to adapt a mixture of experts, if a new adapter on "all-linear" has left them out."""
    options = read_peft_config(peft_config) if isinstance(peft_config, str) else peft_config or {}
    options = options if isinstance(options, dict) else vars(options)
    on_all_layers = options.get("target_modules", "all-linear") == "all-linear"
    if not (is_peft_model(module) and on_all_layers) or options.get("target_parameters"):
        return None
    if not _expert_weights(unwrap_peft(module)):
        return None
    return (
        "The experts of this model are not linear layers, so --lora leaves them frozen. To adapt "
        "them too, at more memory, pass --lora-experts."
    )


def _expert_weights(module: Any) -> list[str]:
    """Name the weights of fused experts that have no adapter."""
    return [
        f"{path}.{name}"
        for path, layer in module.named_modules()
        for name, weight in layer.named_parameters(recurse=False)
        if weight.ndim == 3 and is_matrix(layer, weight) and "base_layer" not in path
    ]


def _lora_options(module: Any, needs: ModelRequirements, options: dict[str, Any]) -> dict[str, Any]:
    if options.get("peft_type", "LORA") != "LORA":
        return options
    head = _score_head_names(module) if needs.score_head else []
    # An objective that runs the model itself may give it more than text.
    is_used = needs.vision_tower == "train" or (needs.model_class and needs.vision_tower == "auto")
    unused = [] if is_used else non_text_parts(module)
    excluded = [
        name
        for name, part in module.named_modules()
        if _is_nonstandard_linear(part)
        or any(f"{name}.".startswith(f"{part}.") for part in (*head, *unused))
        or (hasattr(part, "weight") and is_frozen(needs, f"{name}.weight"))
    ]
    if any(hasattr(part, "A_log") for part in module.modules()):
        # A state-space mixer reads these weights directly, which would bypass an adapter.
        excluded += ["out_proj", "dt_proj"]
    if options.get("target_parameters") == ALL_EXPERTS:
        if not (names := [x for x in _expert_weights(module) if not is_frozen(needs, x)]):
            raise UsageError("This model has no fused experts to adapt. Leave out --lora-experts.")
        options = options | {"target_parameters": names}
    return {
        "peft_type": "LORA",
        "target_modules": "all-linear",
        "exclude_modules": excluded or None,
        "fan_in_fan_out": any(type(part).__name__ == "Conv1D" for part in module.modules()),
    } | options


def _score_head_names(module: Any) -> list[str]:
    """Name the modules after the backbone, and any pooler. They may be new, so they train fully."""
    parts = {name: part for name, part in module.named_children() if part is not module.base_model}
    if (pooler := getattr(module.base_model, "pooler", None)) is not None:
        parts[f"{module.base_model_prefix}.pooler"] = pooler
    return [name for name, part in parts.items() if list(part.parameters())]


def _is_nonstandard_linear(layer: nn.Module) -> bool:
    """Detect MoE routers and grouped layers, which subclass Linear but have other signatures."""
    if not isinstance(layer, nn.Linear) or type(layer).forward is nn.Linear.forward:
        return False
    if not is_dense(layer.weight):
        return False  # A quantised layer.
    try:
        output = layer(torch.zeros(1, layer.in_features, device=layer.weight.device))
        return bool(output.shape != (1, layer.out_features))
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):
        return True
