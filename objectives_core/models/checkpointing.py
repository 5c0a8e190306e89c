"""Gradient checkpointing for a chosen number of layers, one pass at a time.

Models run in eval mode, the one switch that reaches every kind of dropout. That disables
transformers' own checkpointing, so the layers are wrapped here.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from objectives_core.models.shortcuts import replacing

Setting = Callable[[], AbstractContextManager[Any]]


def checkpointable_layers(module: nn.Module) -> list[nn.Module]:
    if isinstance(module, GradientCheckpointingLayer):
        return [module]
    return [layer for child in module.children() for layer in checkpointable_layers(child)]


def layers_to_recompute(mode: str, layers: int, tokens: int, budget: int) -> int:
    """`auto` recomputes just enough to keep the activations of a `budget`-token pass."""
    if mode == "auto":
        return math.ceil(layers * max(0.0, 1 - budget / tokens))
    return layers if mode == "on" else 0


def recomputing(layers: Sequence[nn.Module], setting: Setting) -> AbstractContextManager[None]:
    """`setting` puts the model back as it is now, for the recomputation during backward."""
    return replacing({layer: partial(_checkpointed, layer.forward, setting) for layer in layers})


def _checkpointed(
    forward: Callable[..., Any], setting: Setting, /, *args: Any, **kwargs: Any
) -> Any:
    def run(*inputs: Any) -> Any:
        with setting():
            return forward(*inputs, **kwargs)

    return checkpoint(run, *args, use_reentrant=False)
