"""A fused forward for Llama's decoder layer, and the classes that it and fused SwiGLU replace."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from objectives_core.kernels.cpu_allocator import empty
from objectives_core.kernels.lora_linear import LoRALinear, RMSNorm, project
from objectives_core.models.attention import attention_forward
from objectives_core.models.autograd import first_order_only

# These compute Llama's layer, but for Qwen3's QK norm and a sliding window, which the mask has.
LAYER_FAMILIES = ("Llama", "Ministral", "Mistral", "Qwen2", "Qwen3")
# Their MLP is `down_proj(act_fn(gate_proj(x)) * up_proj(x))`.
MLP_FAMILIES = (
    *LAYER_FAMILIES,
    *("Cohere", "Cohere2", "DeepseekV3", "Ernie4_5", "Exaone4", "Gemma", "Gemma2", "Gemma3"),
    *("Gemma4Text", "Glm4Moe", "Granite", "Helium", "Ministral3", "Olmo", "Olmo2", "Olmo3"),
    *("Qwen2Moe", "Qwen3Moe", "Qwen3Next", "Qwen3_5", "Qwen3_5Moe", "SmolLM3", "StableLm"),
)


@cache
def _defining_class(forward: Any) -> str | None:
    """Name the transformers class that defines `forward`. None if other code patched it."""
    package = getattr(forward, "__globals__", {}).get("__name__", "").partition(".")[0]
    if package not in ("transformers", "kernels"):  # transformers decorates with `kernels`.
        return None
    if hasattr(forward, "__wrapped__"):
        return _defining_class(forward.__wrapped__)
    return str(forward.__qualname__.removesuffix(".forward"))


def is_class(module: Any, kind: str, families: tuple[str, ...] = LAYER_FAMILIES) -> bool:
    """Go by the class that defines `forward`, as FSDP turns each layer into a subclass."""
    name = _defining_class(type(module).forward) or ""
    return name.endswith(kind) and name.removesuffix(kind) in families


def is_gated_mlp(module: Any) -> bool:
    if not is_class(module, "MLP", MLP_FAMILIES):
        return False
    activation = getattr(module, "act_fn", None)
    in_place = getattr(activation, "inplace", False)
    return isinstance(activation, nn.Module) and not activation.state_dict() and not in_place


def is_llama_layer(layer: Any) -> bool:
    """Check the layer, its norms and its attention. `is_gated_mlp` checks its MLP."""
    return (
        is_class(layer, "DecoderLayer")
        and all(is_class(norm, "RMSNorm") for norm in layer_norms(layer))
        and is_class(layer.self_attn, "Attention")
    )


def layer_norms(layer: Any) -> tuple[Any, Any]:
    return layer.input_layernorm, layer.post_attention_layernorm


def attention_linears(layer: Any) -> list[nn.Module]:
    return [getattr(layer.self_attn, f"{name}_proj") for name in "qkvo"]


def mlp_linears(mlp: Any) -> list[nn.Module]:
    return [mlp.gate_proj, mlp.up_proj, mlp.down_proj]


def forward(
    layer: Any,
    as_linear: Callable[[nn.Module], LoRALinear],
    mlp: Callable[[Tensor, RMSNorm], Tensor],
    needed: Tensor | None,
    hidden_states: Tensor,  # [1, tokens, hidden]
    *,
    attention_mask: Any,
    position_embeddings: tuple[Tensor, Tensor],
    **kwargs: Any,
) -> Tensor:
    """Run the layer on a packed row. Tokens that are not in `needed` pass through unchanged."""
    attn, hidden = layer.self_attn, hidden_states.squeeze(0)
    attn_norm, mlp_norm = (RMSNorm(n.weight, n.variance_epsilon) for n in layer_norms(layer))
    *qkv_proj, o_proj = map(as_linear, attention_linears(layer))
    qkv = project(hidden, attn_norm, qkv_proj)
    query, key, value = (x.unflatten(1, (-1, attn.head_dim)) for x in qkv)
    if is_class(attn, "Attention", ("Qwen3",)):
        query, key = attn.q_norm(query[None]).squeeze(0), attn.k_norm(key[None]).squeeze(0)
    cos, sin = (x[0, :, None] for x in position_embeddings)
    query, key = (_apply_rope(x, cos, sin) for x in (query, key))
    query, key, value = (x.transpose(0, 1)[None] for x in (query, key, value))
    attn_output, _ = attention_forward(
        attn, query, key, value, attention_mask, scaling=attn.scaling, **kwargs
    )
    attn_output = attn_output.squeeze(0).flatten(1)
    if needed is not None:
        hidden, attn_output = hidden.index_select(0, needed), attn_output.index_select(0, needed)
    hidden = hidden + project(attn_output, RMSNorm(), [o_proj])[0]
    output = hidden[None] + mlp(hidden, mlp_norm)  # Not a view, which FSDP's hooks cannot follow.
    return output if needed is None else hidden_states.index_copy(1, needed, output)


def _apply_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    if not x.requires_grad:
        return _rotate(x, cos, sin, 1)
    rotated: Tensor = _RoPE.apply(x, cos, sin)  # type: ignore[no-untyped-call]
    return rotated


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, sign: int) -> Tensor:
    """Compute `x * cos + rotate_half(x) * sin`, rounding alike. `sign` -1 is the transpose."""
    output, swapped = (empty(cos, *x.shape) for _ in range(2))
    (low, high), sines, halves = x.chunk(2, -1), sin.chunk(2, -1)[::sign], swapped.chunk(2, -1)
    torch.mul(high, sines[0] * -sign, out=halves[0])
    torch.mul(low, sines[1] * sign, out=halves[1])
    return torch.mul(x, cos, out=output).add_(swapped)


class _RoPE(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotate(x, cos, sin, 1)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _rotate(grad_output, cos, sin, -1), None, None
