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

from objectives_core.models.gated import GatedProjection, is_gated
from objectives_core.models.hardware import product_dtype

_HOOKS = ("forward", "forward_pre", "backward", "backward_pre")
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
        for part, before in zip(forwards, own, strict=True):
            del vars(part)["forward"]
            if before is not None:
                vars(part)["forward"] = before


class Shortcuts:
    def __init__(self, module: Any, layers: Sequence[nn.Module]) -> None:
        self._adapted = [part for part in module.modules() if type(part) is lora.Linear]
        self._gated: list[Any] = [part for part in module.modules() if is_gated(part)]
        # A router's balancing loss reads every token.
        routed = hasattr(module.config.get_text_config(), "output_router_logits")
        last = getattr(layers[-1], "mlp", None) if layers and not routed else None
        self._last_mlp = last if isinstance(last, nn.Module) else None
        # Hooks on these would see unfinished states. A sharded model has some.
        earlier = {part for layer in layers[:-1] for part in layer.modules()}
        self._late = set(module.modules()) - earlier - {module.get_input_embeddings()}

    @property
    def adapted_weights(self) -> int:
        return sum(layer.in_features * layer.out_features for layer in self._adapted)

    def forwards(
        self, dtype: torch.dtype, read: Tensor | None, kept: dict[nn.Module, Operands] | None
    ) -> Forwards:
        """`read`: the tokens of a flat row whose last state is used, unless all are.

        `kept` holds operands from pass to pass, and so needs weights that stay as they are.
        """
        if _hooks_on_every_module():
            return {}
        names = {
            layer: name for layer in self._adapted if (name := _plain_adapter(layer)) is not None
        }
        found: dict[nn.Module, Callable[..., Any]] = {
            layer: partial(_adapted, layer, name, dtype, kept) for layer, name in names.items()
        }
        for mlp in self._gated if torch.is_grad_enabled() else ():
            down = mlp.down_proj
            plain = _bare(down) or (down in names and _unwatched(down))
            if plain and _unwatched(mlp.act_fn) and "forward" not in vars(mlp):
                found[mlp] = partial(_gated, mlp, names.get(down), dtype)
        last = self._last_mlp
        if read is not None and last is not None and not any(map(_hooked, self._late)):
            found[last] = partial(_only_at, found.get(last, last.forward), read)
        return found


def _only_at(forward: Callable[..., Tensor], read: Tensor, states: Tensor) -> Tensor:
    """No token attends to what the last layer's MLP gives, so it matters only where it is read."""
    found = forward(states.index_select(1, read))
    return found.new_zeros(*states.shape[:2], found.shape[2]).index_copy(1, read, found)


def _hooks_on_every_module() -> bool:
    return any(getattr(every_module, f"_global_{kind}_hooks") for kind in _HOOKS)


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
    """A quantised weight is of another type. So is a sharded one, but not while its layer runs."""
    weight = part.weight if type(part) is nn.Linear else None
    return (type(weight) is nn.Parameter or hasattr(weight, "full_tensor")) and _unwatched(part)


def _hooked(part: Any) -> bool:
    return any(getattr(part, f"_{kind}_hooks") for kind in _HOOKS)


def _unwatched(part: Any) -> bool:
    return not _hooked(part) and "forward" not in vars(part)


def _gated(mlp: Any, name: str | None, dtype: torch.dtype, states: Tensor) -> Any:
    if product_dtype(states) != dtype:
        return type(mlp).forward(mlp, states)
    gate, value = (part(states).flatten(0, -2) for part in (mlp.gate_proj, mlp.up_proj))
    scale = 0 if name is None else mlp.down_proj.scaling[name]
    operands = _operands(mlp.down_proj, name, dtype)
    found = GatedProjection.apply(gate, value, *operands, scale, mlp.act_fn)  # type: ignore[no-untyped-call]
    return found.unflatten(0, states.shape[:-1])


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
    if more or named or product_dtype(inputs) != dtype:
        return lora.Linear.forward(layer, inputs, *more, **named)
    if kept is not None and layer not in kept:
        kept[layer] = _lasting(_operands(layer, name, dtype), layer.scaling[name])
    weight, bias, down, up = _operands(layer, name, dtype) if kept is None else kept[layer]
    rows = inputs.reshape(-1, inputs.shape[-1]).to(dtype)
    found = linear(rows, weight, bias)
    if down is not None and up is not None:
        found.addmm_(linear(rows, down), up.T, alpha=layer.scaling[name])
    return found.view(*inputs.shape[:-1], len(weight))


def _operands(layer: Any, name: str | None, dtype: torch.dtype) -> Operands:
    base = layer if name is None else layer.base_layer
    weight, bias = base.weight.to(dtype), None if base.bias is None else base.bias.to(dtype)
    if name is None:
        return weight, bias, None, None
    return weight, bias, layer.lora_A[name].weight.to(dtype), layer.lora_B[name].weight.to(dtype)


def _lasting(operands: Operands, scale: float) -> Operands:
    """Merged into a copy, as unmerging would drift. Not in bf16, which would round it away."""
    weight, bias, down, up = operands
    if weight.dtype != torch.float32 or down is None or up is None:
        return operands
    # A sharded model frees its own bias after each pass.
    own_bias = None if bias is None else bias.clone()
    return torch.addmm(weight.T, down.T, up.T, alpha=scale).T, own_bias, None, None
