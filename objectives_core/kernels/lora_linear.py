"""Fused RMSNorm and linear layers with LoRA, with a hand-written backward.

Autograd would save the norm's output, and allocate a tensor for every term of a gradient.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from objectives_core.kernels.cpu_allocator import empty
from objectives_core.kernels.cpu_matmul import add_matmul_, matmul
from objectives_core.models.autograd import first_order_only
from objectives_core.models.compact import stored
from objectives_core.models.quantized import dequantize_4bit, dequantize_rows, linear_4bit

# Up to this many tokens, a CPU matmul is a fifth faster with the weight on the left.
_MAX_DECODE_TOKENS = 128
# On a CPU, a 4-bit matrix is dequantised in tiles of this size. A whole one, up to 235 MB in an 8B
# model, would miss the cache and fragment the heap.
_TILE_ELEMENTS = 2**22


class LoRALinear(NamedTuple):
    """The operands of `weight·x + bias + scale·lora_B·lora_A·x`."""

    dtype: torch.dtype
    weight: Any  # [out, in], as it is stored. It is cast or dequantised for each matmul.
    bias: Tensor | None = None
    lora_A: Tensor | None = None  # [rank, in]
    lora_B: Tensor | None = None  # [out, rank]
    scale: float = 0.0

    def dense_weight(self) -> Tensor:
        is_4bit = hasattr(self.weight, "quant_state")
        return (dequantize_4bit if is_4bit else stored)(self.weight).to(self.dtype)

    @property
    def is_tiled(self) -> bool:
        return hasattr(self.weight, "quant_state") and self.weight.is_cpu

    def add_grad_input(self, grad_output: Tensor, total: Tensor | None) -> Tensor:
        """Add `grad_output @ weight` to `total`, in place if there is one."""
        if not self.is_tiled:
            weight = self.dense_weight()
            if total is None:
                return matmul(grad_output, weight)
            return add_matmul_(total, grad_output, weight)
        shape = len(grad_output), self.weight.quant_state.shape[1]
        tiles = grad_output.new_zeros(shape, dtype=torch.float32)  # bf16 would round each sum.
        for rows, tile in dequantize_rows(self.weight, _TILE_ELEMENTS):
            tiles += matmul(grad_output[:, rows], tile.to(self.dtype))
        return tiles.to(self.dtype) if total is None else total.add_(tiles)

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the output `[tokens, out]` and `lora_A·x` `[tokens, rank]`. Needs `no_grad`."""
        if self.is_tiled:
            output = empty(x, len(x), self.weight.quant_state.shape[0])
            for rows, tile in dequantize_rows(self.weight, _TILE_ELEMENTS):
                bias = None if self.bias is None else self.bias[rows]
                output[:, rows] = _linear(x, tile.to(self.dtype), bias)
        elif hasattr(self.weight, "quant_state"):
            output = linear_4bit(x, self.weight, self.bias)
        else:
            output = _linear(x, self.dense_weight(), self.bias, empty(x, len(x), len(self.weight)))
        if self.lora_A is None or self.lora_B is None:
            return output, None
        lora_hidden = matmul(x, self.lora_A.T)
        return output.addmm_(lora_hidden, self.lora_B.T, alpha=self.scale), lora_hidden

    def merge_lora(self) -> "LoRALinear":
        """Merge LoRA into a copy, as unmerging drifts. Only float32 keeps the whole update."""
        if {self.dtype, self.weight.dtype} != {torch.float32}:
            return self
        if self.lora_A is None or self.lora_B is None:
            return self
        weight = torch.addmm(self.weight, self.lora_B, self.lora_A, alpha=self.scale)
        # FSDP frees the original bias after each forward pass.
        return LoRALinear(self.dtype, weight, None if self.bias is None else self.bias.clone())


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor | None = None) -> Tensor:
    return matmul(x, weight.T, out) if bias is None else torch.addmm(bias, x, weight.T, out=out)


class DecodeLinear(LoRALinear):
    """A `LoRALinear` for the few tokens of a decoding step. The output may be non-contiguous."""

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        is_small = x.is_cpu and len(x) <= _MAX_DECODE_TOKENS and x.dtype == torch.float32
        if not is_small or self.bias is not None or hasattr(self.weight, "quant_state"):
            return super().__call__(x)
        output = matmul(self.dense_weight(), x.T)
        if self.lora_A is not None and self.lora_B is not None:
            output.addmm_(self.lora_B, self.lora_A @ x.T, alpha=self.scale)
        return output.T, None


class RMSNorm(NamedTuple):
    """RMSNorm of `[tokens, hidden]` that rounds as Llama's does. With no weight, the identity."""

    weight: Tensor | None = None
    epsilon: float = 0.0

    def inverse_rms(self, x: Tensor) -> Tensor | None:
        if self.weight is None:
            return None
        squares = torch.mul(x, x, out=empty(x))
        return squares.mean(1, keepdim=True).add_(self.epsilon).rsqrt_()

    def __call__(self, x: Tensor, inv_rms: Tensor | None) -> Tensor:
        if self.weight is None or inv_rms is None:
            return x
        return torch.mul(x, inv_rms, out=empty(x)).mul_(self.weight)

    def backward(
        self, grad_output: Tensor, x: Tensor, inv_rms: Tensor | None, needs_grad_weight: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Return `grad_input` and `grad_weight`. Overwrites `grad_output`."""
        if self.weight is None or inv_rms is None:
            return grad_output, None
        scaled = grad_output.to(x.dtype).mul_(inv_rms)
        products = scaled * x
        along_x = (products @ self.weight)[:, None].mul_(inv_rms).mul_(inv_rms)
        grad_input = scaled.mul_(self.weight).addcmul_(x, along_x, value=-1 / x.shape[1])
        return grad_input, products.sum(0) if needs_grad_weight else None


def flatten_args(norm: RMSNorm, layers: Sequence[LoRALinear]) -> list[Any]:
    """Flatten the operands for `Function.apply`, which does not see tensors inside tuples."""
    return [*norm, *(operand for layer in layers for operand in layer)]


def unflatten_args(args: Sequence[Any]) -> tuple[RMSNorm, list[LoRALinear]]:
    first, size = len(RMSNorm._fields), len(LoRALinear._fields)
    starts = range(first, len(args), size)
    return RMSNorm(*args[:first]), [LoRALinear(*args[start : start + size]) for start in starts]


def save_values(ctx: Any, *values: Any) -> None:
    """Like `ctx.save_for_backward`, for a mix of tensors and other values."""
    is_plain = [type(value) in (Tensor, torch.nn.Parameter) for value in values]
    pairs = list(zip(values, is_plain, strict=True))
    ctx.save_for_backward(*(value if plain else None for value, plain in pairs))
    ctx.non_tensors = [None if plain else value for value, plain in pairs]


def saved_values(ctx: Any) -> list[Any]:
    pairs = zip(ctx.saved_tensors, ctx.non_tensors, strict=True)
    return [other if tensor is None else tensor for tensor, other in pairs]


def linear_backward(
    layers: Sequence[LoRALinear],
    needs_grads: Sequence[Any],
    grad_outputs: Sequence[Tensor],
    x: Tensor,
    lora_hiddens: Sequence[Any],
) -> tuple[Tensor, list[Tensor | None]]:
    """Return the gradient of the layers' common input `x`, and one for each field of each layer."""
    grad_input: Any = None
    grad_fields: list[Tensor | None] = []
    per_layer = zip(layers, needs_grads, grad_outputs, lora_hiddens, strict=True)
    for layer, needs_grad, grad_output, lora_hidden in per_layer:
        grad_input = layer.add_grad_input(grad_output, grad_input)
        grad_A = grad_B = None
        if layer.lora_A is not None and layer.lora_B is not None:
            grad_lora_hidden = matmul(grad_output, layer.lora_B).mul_(layer.scale)
            grad_input.addmm_(grad_lora_hidden, layer.lora_A)
            grad_A = matmul(grad_lora_hidden.T, x) if needs_grad.lora_A else None
            grad_B = matmul(grad_output.T, lora_hidden * layer.scale) if needs_grad.lora_B else None
        grad_weight = matmul(grad_output.T, x) if needs_grad.weight else None
        grad_bias = grad_output.sum(0) if needs_grad.bias else None
        grad_fields += [None, grad_weight, grad_bias, grad_A, grad_B, None]
    return grad_input, grad_fields


def project(x: Tensor, norm: RMSNorm, layers: Sequence[LoRALinear]) -> Sequence[Tensor]:
    """Apply each layer to `norm(x)`: `[tokens, in]` to one `[tokens, out]` per layer."""
    if torch.is_grad_enabled():
        outputs: Sequence[Tensor] = FusedLoRALinear.apply(x, *flatten_args(norm, layers))  # type: ignore[no-untyped-call]
        return outputs
    normed = norm(x, norm.inverse_rms(x)).to(layers[0].dtype)
    return [layer(normed)[0] for layer in layers]


class FusedLoRALinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *operands: Any) -> tuple[Tensor, ...]:
        norm, layers = unflatten_args(operands)
        inv_rms = norm.inverse_rms(x)
        normed = norm(x, inv_rms).to(layers[0].dtype)
        outputs, lora_hiddens = zip(*(layer(normed) for layer in layers), strict=True)
        save_values(ctx, x, inv_rms, *lora_hiddens, *operands)
        return outputs

    @staticmethod
    @first_order_only
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        x, inv_rms, *rest = saved_values(ctx)
        lora_hiddens = rest[: len(grad_outputs)]
        norm, layers = unflatten_args(rest[len(grad_outputs) :])
        norm_needs, needs = unflatten_args(ctx.needs_input_grad[1:])
        with torch.autocast(x.device.type, enabled=False):
            normed = norm(x, inv_rms).to(grad_outputs[0].dtype)
            grad_normed, grads = linear_backward(layers, needs, grad_outputs, normed, lora_hiddens)
            grad_x, grad_weight = norm.backward(grad_normed, x, inv_rms, bool(norm_needs.weight))
        return grad_x, grad_weight, None, *grads
