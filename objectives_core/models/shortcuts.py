"""Cheaper forwards for parts of a model, which stand in for its own during one pass."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn
from torch.nn.functional import linear
from torch.nn.modules import module as every_module

Forwards = Mapping[nn.Module, Callable[..., Any]]
Operands = tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]
"""An adapted layer's weight and bias, and its adapter's two matrices unless they are merged."""


@contextmanager
def replacing(forwards: Forwards) -> Iterator[None]:
    own = [vars(part).get("forward") for part in forwards]
    for part, forward in forwards.items():
        vars(part)["forward"] = forward
    try:
        yield
    finally:
        for part, forward in zip(forwards, own, strict=True):
            del vars(part)["forward"]
            if forward is not None:
                vars(part)["forward"] = forward


class Shortcuts:
    def __init__(self, module: Any, layers: Sequence[nn.Module]) -> None:
        self._adapted = [part for part in module.modules() if type(part) is lora.Linear]
        # A router's balancing loss reads every token.
        routed = hasattr(module.config.get_text_config(), "output_router_logits")
        last = getattr(layers[-1], "mlp", None) if layers and not routed else None
        self._last_mlp = last if isinstance(last, nn.Module) else None

    @property
    def adapted_weights(self) -> int:
        return sum(layer.in_features * layer.out_features for layer in self._adapted)

    def forwards(
        self, dtype: torch.dtype, read: Tensor | None, kept: dict[nn.Module, Operands] | None
    ) -> Forwards:
        """`read`: the tokens of a flat row whose last state is used, unless all are.

        `kept` holds operands from pass to pass, and so needs weights that stay as they are.
        """
        found: dict[nn.Module, Callable[..., Any]] = {}
        if not _hooks_on_every_module():
            found |= {
                layer: partial(_adapted, layer, name, dtype, kept)
                for layer in self._adapted
                if (name := _plain_adapter(layer)) is not None
            }
        if read is not None and self._last_mlp is not None:
            found[self._last_mlp] = partial(_only_at, self._last_mlp.forward, read)
        return found


def _only_at(forward: Callable[..., Tensor], read: Tensor, states: Tensor) -> Tensor:
    """No token attends to what the last layer's MLP gives, so it matters only where it is read."""
    found = forward(states.index_select(1, read))
    return found.new_zeros(*states.shape[:2], found.shape[2]).index_copy(1, read, found)


def _hooks_on_every_module() -> bool:
    kinds = ("forward", "forward_pre", "backward", "backward_pre")
    return any(getattr(every_module, f"_global_{kind}_hooks") for kind in kinds)


def _plain_adapter(layer: Any) -> str | None:
    """Its name, if the layer computes just `Wx + b + scale·BAx` and nothing watches its parts."""
    names = [name for name in layer.active_adapters if name in layer.lora_A]
    if len(names) != 1 or layer.disable_adapters or layer.merged or layer.lora_variant:
        return None
    dropout, down, up = (
        each[names[0]] for each in (layer.lora_dropout, layer.lora_A, layer.lora_B)
    )
    drops = dropout.training and not isinstance(dropout, nn.Identity)
    if drops or "forward" in vars(layer) or not all(map(_bare, (layer.base_layer, down, up))):
        return None
    return str(names[0]) if down.bias is None and up.bias is None else None


def _bare(part: Any) -> bool:
    hooked = part._forward_hooks or part._forward_pre_hooks
    hooked = hooked or part._backward_hooks or part._backward_pre_hooks
    return type(part) is nn.Linear and not hooked and "forward" not in vars(part)


def _adapted(
    layer: Any,
    name: str,
    dtype: torch.dtype,
    kept: dict[nn.Module, Operands] | None,
    inputs: Tensor,
    *more: Any,
    **named: Any,
) -> Any:
    """The adapter's product adds into the base's, which spares peft's casts and two passes."""
    kind = inputs.device.type
    low = torch.is_autocast_enabled(kind)
    expected = torch.get_autocast_dtype(kind) if low else inputs.dtype
    if more or named or expected != dtype or type(layer.base_layer.weight) is not nn.Parameter:
        return lora.Linear.forward(layer, inputs, *more, **named)
    if kept is not None and layer not in kept:
        kept[layer] = _lasting(_operands(layer, name, dtype), layer.scaling[name])
    weight, bias, down, up = _operands(layer, name, dtype) if kept is None else kept[layer]
    rows = inputs.reshape(-1, inputs.shape[-1]).to(dtype)
    found = linear(rows, weight, bias)
    if down is not None and up is not None:
        found.addmm_(linear(rows, down), up.T, alpha=layer.scaling[name])
    return found.view(*inputs.shape[:-1], len(weight))


def _operands(layer: Any, name: str, dtype: torch.dtype) -> Operands:
    base, down, up = layer.base_layer, layer.lora_A[name], layer.lora_B[name]
    bias = None if base.bias is None else base.bias.to(dtype)
    return base.weight.to(dtype), bias, down.weight.to(dtype), up.weight.to(dtype)


def _lasting(operands: Operands, scale: float) -> Operands:
    """Merged into a copy, as unmerging would drift. Not in bf16, which would round it away."""
    weight, bias, down, up = operands
    if weight.dtype != torch.float32 or down is None or up is None:
        return operands
    # A sharded model frees its own bias after each pass.
    own_bias = None if bias is None else bias.clone()
    return torch.addmm(weight.T, down.T, up.T, alpha=scale).T, own_bias, None, None
