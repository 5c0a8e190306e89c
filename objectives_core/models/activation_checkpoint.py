"""Activation checkpointing (gradient checkpointing) for as many layers as a forward pass needs.

Models run in eval mode, the one switch that disables every kind of dropout. It also disables
transformers' own checkpointing, so the layers are wrapped here.
"""

import copy
import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from torch import nn
from torch.utils.checkpoint import checkpoint

from objectives_core.models.fused_ops import patch_forwards

ContextFactory = Callable[[], AbstractContextManager[Any]]
# What decides, besides its weights, how a module computes: torch's hooks and mode, peft's state.
SWITCHES = {
    *("_forward_hooks", "_forward_hooks_with_kwargs", "_forward_hooks_always_called"),
    *("_forward_pre_hooks", "_forward_pre_hooks_with_kwargs", "training"),
    *("_disable_adapters", "_active_adapter", "scaling"),
}


class Recompute(NamedTuple):
    """What backward recomputes."""

    layers: Sequence[nn.Module] = ()
    mlps: Sequence[nn.Module] = ()
    """Further layers, in which only the MLP's gate and up projections are recomputed."""


def plan_recompute(
    mode: str, layers: Sequence[nn.Module], keep_fraction: float, mlp_fraction: float
) -> Recompute:
    """In mode `auto`, recompute just enough to keep `keep_fraction` of the activations.

    Recomputing an MLP frees `mlp_fraction` of its layer. MLPs go first: they cost least per byte.
    """
    if mode != "auto" or keep_fraction >= 1:
        return Recompute(layers if mode == "on" else ())
    excess = len(layers) * (1 - keep_fraction)  # In layers' worth of activations.
    num_layers = max(0, math.ceil((excess - len(layers) * mlp_fraction) / (1 - mlp_fraction)))
    num_mlps = max(0, math.ceil((excess - num_layers) / mlp_fraction)) if mlp_fraction else 0
    return Recompute(layers[:num_layers], layers[num_layers : num_layers + num_mlps])


def adapted_experts(layers: Iterable[nn.Module]) -> list[nn.Module]:
    """Find the experts that have LoRA. peft merges it into a copy of them for each forward pass."""
    outermost: dict[nn.Module, nn.Module] = {}  # peft nests a wrapper for each weight.
    for module in (module for layer in layers for module in layer.modules()):
        if type(module).__name__ == "ParamWrapper" and module.num_experts != 1:
            outermost.setdefault(module.get_base_layer(), module)  # type: ignore[operator]
    return list(outermost.values())


def checkpoint_layers(
    layers: Sequence[nn.Module], patches: ContextFactory
) -> AbstractContextManager[None]:
    """Checkpoint these layers. `patches` is entered again when backward recomputes one."""
    return patch_forwards(
        {layer: partial(recomputed, layer, layer.forward, patches) for layer in layers}
    )


def recomputed(
    layer: nn.Module,
    forward: Callable[..., Any],
    patches: ContextFactory,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Call `forward`, which runs `layer`, and again in backward in place of saving its tensors."""
    # A plugin may remove a hook, or switch an adapter back, before backward recomputes the layer.
    then = {
        part: {key: copy.copy(vars(part)[key]) for key in SWITCHES & vars(part).keys()}
        for part in layer.modules()
    }

    def run(*inputs: Any) -> Any:
        with patches():
            return forward(*inputs, **kwargs)

    def contexts() -> tuple[Any, Any]:
        return nullcontext(), _AsItWas(then)

    return checkpoint(run, *args, use_reentrant=False, context_fn=contexts)


@dataclass
class _AsItWas(AbstractContextManager[None]):
    """Puts back earlier attributes of modules. A graph that is retained enters it again."""

    attributes: dict[nn.Module, dict[str, Any]]

    def __enter__(self) -> None:
        self._swap()

    def __exit__(self, *_: object) -> None:
        self._swap()

    def _swap(self) -> None:
        for module, values in self.attributes.items():
            for key in values:
                values[key], vars(module)[key] = vars(module)[key], values[key]
