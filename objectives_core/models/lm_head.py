"""The chunked LM head: log-probs from hidden states, with no `[tokens, vocab]` tensor."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from objectives_core.models.autograd import first_order_only
from objectives_core.models.compact import CompactWeight

# Logits per chunk: enough rows for an efficient matmul, and small beside the activations.
CHUNK_LOGITS = {"cpu": 2**24, "cuda": 2**27}
# A trained head saves `grad_logits` of this many chunks for backward, and recomputes the rest.
_SAVED_CHUNKS = 2
# On a CPU the matmul is a third faster over this many vocabulary rows at a time.
_CPU_TILE = 1024


@dataclass(frozen=True)
class LogitTransform:
    """What a model does to its head's output `z`: `scale * z`, then `cap * tanh(z / cap)`."""

    scale: float = 1.0
    cap: float | None = None

    def apply_(self, logits: Tensor) -> Tensor:
        if self.cap is not None:
            return logits.mul_(self.scale / self.cap).tanh_().mul_(self.cap)
        return logits if self.scale == 1 else logits.mul_(self.scale)

    def apply(self, logits: Tensor) -> Tensor:
        if self.cap is not None:
            return (logits * (self.scale / self.cap)).tanh() * self.cap
        return logits if self.scale == 1 else logits * self.scale

    def with_temperature(self, temperature: float) -> "LogitTransform":
        return LogitTransform(self.scale / temperature, self.cap and self.cap / temperature)


def measure_logit_transform(module: nn.Module, head: Any) -> LogitTransform | None:
    """Find a model's logit scale and soft cap by passing known values through its own code.

    Returns None unless the head is a bare linear layer followed by at most those two.
    """
    if type(head) is not nn.Linear:
        return None
    small, large = 2.0**-12, 2.0**60
    ramp = torch.linspace(-100, 100, head.out_features, device=head.weight.device)
    known = torch.stack([torch.full_like(ramp, small), torch.full_like(ramp, large), ramp])[None]
    ids = torch.ones(1, 3, dtype=torch.long, device=ramp.device)
    with torch.no_grad(), head.register_forward_hook(lambda *_: known.clone()):
        logits = module(input_ids=ids, use_cache=False).logits.float()
    if logits.shape != known.shape:
        return None
    scale, limit = logits[0, 0, 0].item() / small, logits[0, 1, 0].item()
    transform = LogitTransform(scale, limit if 0 < limit < scale * large / 2 else None)
    matches = torch.allclose(transform.apply_(known), logits, rtol=1e-5, atol=1e-6)
    return transform if matches else None


@dataclass(frozen=True)
class LMHead:
    """Maps hidden states `[tokens, hidden]` to float32 logits `[tokens, vocab]`."""

    weight: Tensor | None
    """In its storage dtype. None if the model applied its own head: the input is logits."""
    bias: Tensor | None = None
    transform: LogitTransform = LogitTransform()
    new_empty: Callable[..., Tensor] = Tensor.new_empty
    matmul: Callable[..., Tensor] = torch.mm
    dtype: torch.dtype = torch.float32
    """Of the matmuls."""

    def to(self, dtype: torch.dtype) -> "LMHead":
        """Cast for matmuls in `dtype`. A weight is never widened whole, but a tile at a time."""
        if self.weight is None:
            return self
        weight = self.weight if dtype == torch.float32 else self.weight.to(dtype)
        bias = None if self.bias is None else self.bias.to(dtype)
        return replace(self, weight=weight, bias=bias, dtype=dtype)

    @property
    def trained(self) -> bool:
        return any(x is not None and x.requires_grad for x in (self.weight, self.bias))

    def __call__(self, hidden: Tensor) -> Tensor:
        return self.logits(
            (self.linear if torch.is_grad_enabled() else self.linear_no_grad)(hidden)
        )

    def width(self, hidden: Tensor) -> int:
        return hidden.shape[1] if self.weight is None else len(self.weight)

    def linear(self, hidden: Tensor) -> Tensor:
        if self.weight is None:
            return hidden.clone()
        is_narrow = self.weight.dtype != self.dtype and not self.weight.requires_grad
        weight = CompactWeight.of(self.weight) if is_narrow else self.weight.to(self.dtype)
        return nn.functional.linear(hidden.to(self.dtype), weight, self.bias)

    def linear_no_grad(self, hidden: Tensor) -> Tensor:
        """Compute `linear` without autograd, in tiles on a CPU."""
        if self.weight is None or not hidden.is_cpu:
            return self.linear(hidden)
        hidden = hidden.to(self.dtype)
        output = self.new_empty(hidden, (len(hidden), len(self.weight)))
        for start in range(0, len(self.weight), _CPU_TILE):
            tile = slice(start, start + _CPU_TILE)
            self.matmul(hidden, self.weight[tile].to(self.dtype).T, out=output[:, tile])
        return output if self.bias is None else output.add_(self.bias)

    def logits(self, output: Tensor) -> Tensor:
        return self.transform.apply(output.float())

    def grad_input(self, grad_output: Tensor) -> Tensor:
        if self.weight is None:
            return grad_output
        grad_output = grad_output.to(self.dtype)
        in_tiles = grad_output.is_cpu and self.dtype == torch.float32  # bf16 would round each sum.
        if self.weight.dtype == self.dtype and not in_tiles:
            return grad_output @ self.weight
        size = _CPU_TILE if grad_output.is_cpu else CHUNK_LOGITS["cuda"] // self.weight.shape[1]
        grad_input = grad_output.new_zeros(len(grad_output), self.weight.shape[1])
        for grad, tile in zip(grad_output.split(size, 1), self.weight.split(size), strict=True):
            grad_input += self.matmul(grad, tile.to(self.dtype))
        return grad_input

    def logprobs(self, hidden: Tensor, targets: Tensor, dtype: torch.dtype) -> Tensor:
        """Return float32 `[tokens]`. Matmuls run in `dtype`, and the softmax in float32."""
        if self.weight is None:
            logits = self(hidden)
            return logits.gather(1, targets[:, None])[:, 0] - logits.logsumexp(-1)
        args = (hidden, self.weight, self.bias, targets, self, dtype, torch.is_grad_enabled())
        logprobs: Tensor = _ChunkedLogprobs.apply(*args)  # type: ignore[no-untyped-call]
        return logprobs


def chunk_slices(tokens: int, width: int, device: torch.device) -> Iterator[slice]:
    max_size = max(1, CHUNK_LOGITS[device.type] // width)
    size = -(-tokens // -(-tokens // max_size))  # Evenly, so that no chunk is a sliver.
    return (slice(start, start + size) for start in range(0, tokens, size))


def _chunk(head: LMHead, hidden: Tensor, targets: Tensor, need_grad: bool) -> tuple[Tensor, Tensor]:
    """Return a chunk's log-probs and, if `need_grad`, `grad_logits` = softmax - one-hot.

    `grad_logits` includes the soft cap's derivative. The caller multiplies it by -scale.
    """
    logits, cap = head.transform.apply_(head.linear_no_grad(hidden).float()), head.transform.cap
    cap_grad = 1 - (logits / cap).square_() if need_grad and cap is not None else None
    # Not `log_softmax`: on a CPU its running sum drops small terms, 1e-5 nats in every token.
    logprobs = logits.sub_(logits.amax(-1, keepdim=True)).gather(1, targets[:, None])
    total = logits.exp_().sum(-1, keepdim=True)
    logprobs -= total.log()
    if need_grad:
        logits.div_(total).scatter_(1, targets[:, None], logprobs.expm1())
    return logprobs[:, 0], logits if cap_grad is None else logits.mul_(cap_grad)


class _ChunkedLogprobs(torch.autograd.Function):
    """A frozen head saves only `grad_logits @ W`. A trained one needs `grad_logits` in backward."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        head: LMHead,
        dtype: torch.dtype,
        grad_enabled: bool,
    ) -> Tensor:
        ctx.trained = grad_enabled and any(ctx.needs_input_grad[1:3])
        ctx.head, ctx.dtype = head, dtype
        ctx.chunks = list(chunk_slices(len(hidden), len(weight), hidden.device))
        head, saved_chunks = head.to(dtype), list[Tensor]()
        logprobs = hidden.new_empty(len(hidden), dtype=torch.float32)
        frozen = grad_enabled and ctx.needs_input_grad[0] and not ctx.trained
        grad_hidden = torch.empty_like(hidden) if frozen else None
        for rows in ctx.chunks:
            save = ctx.trained and len(saved_chunks) < _SAVED_CHUNKS
            logprobs[rows], grad_logits = _chunk(head, hidden[rows], targets[rows], save or frozen)
            if save:
                saved_chunks.append(grad_logits.to(dtype))
            if grad_hidden is not None:
                grad_hidden[rows] = head.grad_input(grad_logits)
            del grad_logits
        saved = (hidden, weight, bias, targets, *saved_chunks) if ctx.trained else (grad_hidden,)
        ctx.save_for_backward(*saved)
        return logprobs

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        grad_output = grad_output[:, None] * -ctx.head.transform.scale
        if not ctx.trained:
            return (ctx.saved_tensors[0] * grad_output, *[None] * 6)
        hidden, weight, bias, targets, *saved = ctx.saved_tensors
        head, dtype = ctx.head.to(ctx.dtype), ctx.dtype
        grad_hidden = torch.empty_like(hidden)
        grad_weight = (
            torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        )
        grad_bias = torch.zeros_like(bias) if ctx.needs_input_grad[2] else None
        for rows in ctx.chunks:
            if saved:
                grad_logits = saved.pop(0)
            else:
                grad_logits = _chunk(head, hidden[rows], targets[rows], need_grad=True)[1].to(dtype)
            scaled_hidden = (hidden[rows] * grad_output[rows]).to(dtype)
            grad_hidden[rows] = head.grad_input(grad_logits) * grad_output[rows]
            if grad_bias is not None:
                grad_bias += grad_output[rows, 0].to(dtype) @ grad_logits
            if grad_weight is not None and grad_weight.dtype == dtype:
                grad_weight.addmm_(grad_logits.T, scaled_hidden)
            elif grad_weight is not None:
                grad_weight += grad_logits.T @ scaled_hidden
            del grad_logits
        return (grad_hidden, grad_weight, grad_bias, *[None] * 4)
