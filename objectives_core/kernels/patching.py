"""Decide which submodules get a fused forward: LoRA layers, MLPs, mixers and decoder layers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from objectives_core.distributed.dtensor import is_sharded
from objectives_core.hf_utils import decoder_layers, is_output_recorder
from objectives_core.kernels import delta_net, llama, lora_experts
from objectives_core.kernels.lora_linear import DecodeLinear, LoRALinear, RMSNorm, project
from objectives_core.kernels.swiglu import swiglu
from objectives_core.models.activation_checkpoint import adapted_experts
from objectives_core.models.compact import DTYPE_HOOKS, stored
from objectives_core.models.fused_ops import Forwards, LayerPatches
from objectives_core.models.hardware import matmul_dtype
from objectives_core.models.quantized import is_4bit_linear
from objectives_core.models.storage import is_dense

_HOOK_KINDS = ("forward", "forward_pre", "backward", "backward_pre")


class PatchableModules:
    """The submodules of one model for which there is a fused forward."""

    def __init__(self, model: Any) -> None:
        modules, layers = list(model.modules()), decoder_layers(model)
        self._lora_linears = [module for module in modules if _is_lora_linear(module)]
        self._mlps = [module for module in modules if llama.is_gated_mlp(module)]
        self._layers = [layer for layer in layers if llama.is_llama_layer(layer)]
        self._lora_experts = adapted_experts(layers)
        self._delta_nets = [module for module in modules if delta_net.is_delta_net(module)]
        # The last layer may skip tokens, except where a router's load-balancing loss reads all.
        has_router = hasattr(model.config.get_text_config(), "output_router_logits")
        self._last_layer = layers[-1] if layers and not has_router else None
        # A hook on one of these would see the skipped tokens' states. FSDP adds such hooks.
        earlier = {module for layer in layers[:-1] for module in layer.modules()}
        self._see_last_layer = set(modules) - earlier - {model.get_input_embeddings()}

    def patches(self, dtype: torch.dtype, weight_cache_bytes: int | None) -> LayerPatches:
        """Check again before each forward: hooks, adapters and modules can change at any time."""
        if any(getattr(torch_module, f"_global_{kind}_hooks") for kind in _HOOK_KINDS):
            return LayerPatches()
        active = {linear: _plain_adapter(linear) for linear in self._lora_linears}
        adapters = {linear: name for linear, name in active.items() if name is not None}

        def can_fuse(linears: Sequence[nn.Module]) -> bool:
            return all(_untouched(x) if x in adapters else _is_plain_linear(x) for x in linears)

        mlps = {
            mlp
            for mlp in self._mlps
            if llama.is_gated_mlp(mlp)
            and can_fuse(llama.mlp_linears(mlp))
            and _untouched(mlp.act_fn)
            and _unpatched(mlp)
        }
        layers = [
            layer
            for layer in self._layers
            if layer.mlp in mlps
            and llama.is_llama_layer(layer)
            and can_fuse(llama.attention_linears(layer))
            and all(map(_untouched, (layer.self_attn, layer.mlp, *llama.layer_norms(layer))))
            and _unpatched(layer)
        ]
        last_layer = None if any(map(_has_hooks, self._see_last_layer)) else self._last_layer
        weight_bytes = dtype.itemsize * sum(x.in_features * x.out_features for x in active)
        cache_fits = weight_cache_bytes is not None and weight_bytes <= weight_cache_bytes
        experts = {x: found for x in self._lora_experts if (found := _expert_adapters(x, dtype))}
        nets = [net for net in self._delta_nets if _unpatched(net) and _untouched(net.norm)]
        weight_cache = dict[nn.Module, LoRALinear]() if cache_fits else None
        return FusedLayers(dtype, adapters, experts, nets, mlps, layers, last_layer, weight_cache)


@dataclass(frozen=True)
class FusedLayers(LayerPatches):
    dtype: torch.dtype
    adapters: Mapping[Any, str]
    """Each plain LoRA linear, with the name of its active adapter."""
    experts: Mapping[Any, Mapping[str, tuple[Any, str]]]
    """Each outermost wrapper of fused experts, with the adapters of their weights."""
    delta_nets: Sequence[Any]
    mlps: set[Any]
    layers: Sequence[Any]
    last_layer: Any
    """None unless it may skip the tokens whose output is not needed."""
    weight_cache: dict[nn.Module, LoRALinear] | None
    """While sampling: each LoRA linear's weights, cast and if possible merged."""

    def mlp_fraction(self, layers: Sequence[nn.Module]) -> float:
        mlps: list[Any] = [getattr(layer, "mlp", None) for layer in layers]
        if not mlps or not self.mlps.issuperset(mlps):
            return 0
        hidden, intermediate = mlps[0].gate_proj.in_features, mlps[0].gate_proj.out_features
        num_hidden_sized = 5 if self.layers else 8  # Such tensors that a layer saves for backward.
        return float(2 * intermediate / (2 * intermediate + num_hidden_sized * hidden))

    def forwards(self, needed: Tensor | None, recompute_mlp: Sequence[nn.Module]) -> Forwards:
        recomputed = {getattr(layer, "mlp", None) for layer in recompute_mlp}
        forwards: dict[nn.Module, Callable[..., Any]] = {}
        for linear in self.adapters:
            forwards[linear] = partial(self._lora_forward, linear)
        for wrapper, adapters in self.experts.items():
            base = wrapper.get_base_layer()
            forwards[wrapper] = partial(lora_experts.forward, base, adapters, self.dtype)
        for net in self.delta_nets:
            forwards[net] = partial(delta_net.forward, net)
        for mlp in self.mlps:
            forwards[mlp] = partial(self._mlp_forward, mlp, mlp in recomputed)
        for layer in self.layers:
            fused_mlp = partial(self._swiglu, layer.mlp, layer.mlp in recomputed)
            subset = needed if layer is self.last_layer else None
            forwards[layer] = partial(self._layer_forward, layer, fused_mlp, subset)
        last_mlp = getattr(self.last_layer, "mlp", None)
        if needed is not None and isinstance(last_mlp, nn.Module):
            forwards[last_mlp] = partial(_only_at, forwards.get(last_mlp, last_mlp.forward), needed)
        return forwards

    def _layer_forward(
        self, layer: Any, mlp: Any, needed: Tensor | None, *args: Any, **kwargs: Any
    ) -> Any:
        cos_sin = kwargs.get("position_embeddings")
        if (
            "attention_backend" in kwargs  # Only on a packed row.
            and len(args) == 1
            and args[0].dtype == torch.float32
            and matmul_dtype(args[0]) == self.dtype
            and cos_sin is not None
            and not any(x.requires_grad for x in cos_sin)
        ):
            return llama.forward(layer, self._as_linear, mlp, needed, args[0], **kwargs)
        return type(layer).forward(layer, *args, **kwargs)

    def _mlp_forward(self, mlp: Any, recompute: bool, hidden: Tensor) -> Any:
        if matmul_dtype(hidden) != self.dtype:
            return type(mlp).forward(mlp, hidden)
        output = self._swiglu(mlp, recompute, hidden.flatten(0, -2).to(self.dtype), RMSNorm())
        return output.contiguous().unflatten(0, hidden.shape[:-1])

    def _swiglu(self, mlp: Any, recompute: bool, hidden: Tensor, norm: RMSNorm) -> Tensor:
        linears = [self._as_linear(linear) for linear in llama.mlp_linears(mlp)]
        return swiglu(hidden, norm, linears, mlp.act_fn, recompute)

    def _lora_forward(self, linear: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Add the adapter's matmul into the base's output, sparing peft's casts and temporaries."""
        if args or kwargs or matmul_dtype(x) != self.dtype:
            return type(linear).forward(linear, x, *args, **kwargs)
        (output,) = project(x.reshape(-1, x.shape[-1]), RMSNorm(), [self._as_linear(linear)])
        return output.contiguous().view(*x.shape[:-1], output.shape[1])

    def _as_linear(self, linear: Any) -> LoRALinear:
        cache = self.weight_cache
        if linear not in self.adapters:
            kind = LoRALinear if cache is None else DecodeLinear
            return kind(self.dtype, _operand(linear.weight), *_cast(self.dtype, linear.bias))
        if cache is not None and linear in cache:
            return cache[linear]
        name, base = self.adapters[linear], linear.base_layer
        small = _cast(self.dtype, base.bias, linear.lora_A[name].weight, linear.lora_B[name].weight)
        fused = LoRALinear(self.dtype, _operand(base.weight), *small)
        fused = fused._replace(scale=linear.scaling[name])
        return (
            fused if cache is None else cache.setdefault(linear, DecodeLinear(*fused.merge_lora()))
        )


def _cast(dtype: torch.dtype, *tensors: Tensor | None) -> list[Any]:
    return [None if tensor is None else stored(tensor).to(dtype) for tensor in tensors]


def _operand(weight: Any) -> Any:
    """Unwrap a compact weight, unless that would gather it and so keep it whole until backward."""
    return stored(weight) if getattr(weight, "shard", None) is None else weight.detach()


def _is_lora_linear(module: nn.Module) -> bool:
    name = type(module).__module__, type(module).__name__
    return type(module) is lora.Linear or name == ("peft.tuners.lora.bnb", "Linear4bit")


def _only_at(forward: Callable[..., Tensor], needed: Tensor, hidden: Tensor) -> Tensor:
    """Run the last MLP on the needed tokens alone, as no other token attends to its output."""
    output = forward(hidden.index_select(1, needed))
    return output.new_zeros(*hidden.shape[:2], output.shape[2]).index_copy(1, needed, output)


def _active_adapter(layer: Any) -> str | None:
    """Return the name of a LoRA layer's adapter, if just one applies and it is not merged."""
    names = [name for name in layer.active_adapters if name in layer.lora_A]
    return names[0] if len(names) == 1 and not (layer.disable_adapters or layer.merged) else None


def _plain_adapter(linear: Any) -> str | None:
    """Return the active adapter's name if the layer computes just `Wx + b + scale * BAx`."""
    if (name := _active_adapter(linear)) is None or linear.lora_variant:
        return None
    dropout, lora_A, lora_B = linear.lora_dropout[name], linear.lora_A[name], linear.lora_B[name]
    if (dropout.training and not isinstance(dropout, nn.Identity)) or not _unpatched(linear):
        return None
    plain = _untouched(dropout) and all(map(_is_plain_linear, (linear.base_layer, lora_A, lora_B)))
    return str(name) if plain and lora_A.bias is None and lora_B.bias is None else None


def _expert_adapters(module: Any, dtype: torch.dtype) -> dict[str, tuple[Any, str]] | None:
    """Return each weight's wrapper and active adapter, if all the nested wrappers are plain."""
    adapters = {}
    while isinstance(module, lora.ParamWrapper):
        if (name := _active_adapter(module)) is None or not _untouched(module):
            return None
        adapters[module.parameter_name], module = (module, name), module.base_layer
    supported = _untouched(module) and lora_experts.is_supported(module, dtype)
    return (
        adapters if supported and adapters.keys() <= {*lora_experts.weight_names(module)} else None
    )


def _is_plain_linear(module: Any) -> bool:
    if type(module) is nn.Linear:  # torchao's quantised weights have a type of their own.
        return (is_dense(module.weight) or is_sharded(module.weight)) and _untouched(module)
    return is_4bit_linear(module) and _untouched(module)


def _has_hooks(module: Any) -> bool:
    hooks = (hook for kind in _HOOK_KINDS for hook in getattr(module, f"_{kind}_hooks").values())
    return any(hook not in DTYPE_HOOKS and not is_output_recorder(hook) for hook in hooks)


def _unpatched(module: Any) -> bool:
    return "forward" not in vars(module)


def _untouched(module: Any) -> bool:
    return not _has_hooks(module) and _unpatched(module)
