"""Add and merge LoRA, and freeze, copy and recognise weights."""

import copy
import hashlib
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch import nn

from objectives_core.contract.setup import Needs
from objectives_core.errors import UsageError, one_line
from objectives_core.models.sources import base_of, is_peft_model


def mark_own_base(module: Any) -> None:
    """Note that the model is no longer the one that its name leads to, so an adapter needs it."""
    base_of(module)._differs_from_its_name = True


def has_own_base(module: Any) -> bool:
    return hasattr(base_of(module), "_differs_from_its_name")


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
    adapted = [part.base_layer for part in module.modules() if hasattr(part, "lora_A")]
    if len({layer.weight.data_ptr() for layer in adapted}) < len(adapted):
        raise UsageError("This adapter sits on tied weights and cannot be merged. Pass --lora.")
    return module.merge_and_unload().requires_grad_(True)


def fingerprint(module: Any, *, whole: bool = False) -> str:
    """A digest of a sample of every weight; unless `whole`, less an adapter that is trained."""
    digest, adapted = hashlib.blake2b(digest_size=16), is_peft_model(module) and not whole
    for parameter in module.parameters():
        if not (adapted and parameter.requires_grad):
            values = parameter.detach().flatten()
            digest.update(values[:: len(values) // 4093 + 1].cpu().numpy().tobytes())
    return digest.hexdigest()


def _is_frozen(name: str, needs: Needs) -> bool:
    return not set(needs.frozen).isdisjoint(name.split("."))


def freeze(module: Any, needs: Needs) -> None:
    for name, parameter in module.named_parameters():
        if _is_frozen(name, needs):
            parameter.requires_grad_(False)


def with_lora(module: Any, rank: int, alpha: int, needs: Needs) -> Any:
    head = _score_head(module) if needs.score_head else []
    excluded = [
        name
        for name, part in module.named_modules()
        if _only_looks_linear(part)
        or any(f"{name}.".startswith(f"{part}.") for part in head)
        or _is_frozen(name, needs)
    ]
    if any(hasattr(part, "A_log") for part in module.modules()):
        # A state-space mixer reads these weights directly, which would bypass an adapter.
        excluded += ["out_proj", "dt_proj"]
    config = LoraConfig(
        r=rank,
        lora_alpha=alpha,
        target_modules="all-linear",
        exclude_modules=excluded or None,
        fan_in_fan_out=any(type(part).__name__ == "Conv1D" for part in module.modules()),
        task_type="SEQ_CLS" if needs.score_head else None if needs.model_class else "CAUSAL_LM",
        modules_to_save=head or None,
    )
    try:
        return get_peft_model(module, config).eval()
    except ValueError as error:
        raise UsageError(f"--lora does not work on this model: {one_line(error)}.") from error


def _score_head(module: Any) -> list[str]:
    """The parts after the backbone, with an encoder's pooler. They may be new, so train in full."""
    parts = {name: part for name, part in module.named_children() if part is not module.base_model}
    if (pooler := getattr(module.base_model, "pooler", None)) is not None:
        parts[f"{module.base_model_prefix}.pooler"] = pooler
    return [name for name, part in parts.items() if list(part.parameters())]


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
