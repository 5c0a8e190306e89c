"""Log-probabilities from hidden states, chunk by chunk, with no `[tokens, vocabulary]` tensor."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

# Logits per chunk: enough rows for an efficient matrix product, and little beside the activations.
CHUNK_LOGITS = {"cpu": 2**24, "cuda": 2**27}


@dataclass(frozen=True)
class Squash:
    """What a model does to its head's output `z`: `scale * z`, then `cap * tanh(. / cap)`."""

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

    def tempered(self, temperature: float) -> "Squash":
        return Squash(self.scale / temperature, self.cap and self.cap / temperature)


def measure_squash(module: nn.Module, head: Any) -> Squash | None:
    """Pass known values through the model's own code after the head, and see what it does.

    None if the head is not a bare linear layer followed by at most a scale and a soft cap.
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
    squash = Squash(scale, limit if 0 < limit < scale * large / 2 else None)
    fits = torch.allclose(squash.apply_(known), logits, rtol=1e-5, atol=1e-6)
    return squash if fits else None


def head_logprobs(
    hidden: Tensor, targets: Tensor, head: nn.Linear, squash: Squash, dtype: torch.dtype
) -> Tensor:
    """`[tokens]`, float32. Matrix products run in `dtype` and the softmax in float32."""
    arguments = (hidden, head.weight, head.bias, targets, squash, dtype, torch.is_grad_enabled())
    logprobs: Tensor = _ChunkedLogprobs.apply(*arguments)  # type: ignore[no-untyped-call]
    return logprobs


def chunks_of(tokens: int, width: int, device: torch.device) -> Iterator[slice]:
    most = max(1, CHUNK_LOGITS[device.type] // width)
    size = -(-tokens // -(-tokens // most))  # Evenly, so that no chunk is a sliver.
    return (slice(start, start + size) for start in range(0, tokens, size))


class _Chunks:
    def __init__(
        self, weight: Tensor, bias: Tensor | None, squash: Squash, dtype: torch.dtype
    ) -> None:
        self.weight = weight.to(dtype)
        self._bias = None if bias is None else bias.to(dtype)
        self._squash = squash

    def over(self, tokens: int) -> Iterator[slice]:
        return chunks_of(tokens, len(self.weight), self.weight.device)

    def score(self, hidden: Tensor, targets: Tensor, slopes: bool) -> tuple[Tensor, Tensor]:
        """The log-probs; with `slopes` also their derivative by the head's output, over -scale."""
        logits = nn.functional.linear(hidden.to(self.weight.dtype), self.weight, self._bias).float()
        logits, cap = self._squash.apply_(logits), self._squash.cap
        bend = 1 - (logits / cap).square_() if slopes and cap is not None else None
        # Not `log_softmax`: on a CPU its running sum drops small terms, 1e-5 nats in every token.
        picked = logits.sub_(logits.amax(-1, keepdim=True)).gather(1, targets[:, None])
        total = logits.exp_().sum(-1, keepdim=True)
        picked -= total.log()
        if slopes:
            logits.div_(total).scatter_(1, targets[:, None], picked.expm1())  # softmax - one-hot
        return picked[:, 0], logits if bend is None else logits.mul_(bend)


class _ChunkedLogprobs(torch.autograd.Function):
    """A frozen head keeps `W[y] - softmax @ W` from forward; a trained one recomputes chunks."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        squash: Squash,
        dtype: torch.dtype,
        grad_enabled: bool,
    ) -> Tensor:
        ctx.trained = any(ctx.needs_input_grad[1:3])
        ctx.squash, ctx.dtype = squash, dtype
        keep = grad_enabled and ctx.needs_input_grad[0] and not ctx.trained
        chunks = _Chunks(weight, bias, squash, dtype)
        logprobs = hidden.new_empty(len(hidden), dtype=torch.float32)
        directions = torch.empty_like(hidden) if keep else None
        for rows in chunks.over(len(hidden)):
            logprobs[rows], slopes = chunks.score(hidden[rows], targets[rows], slopes=keep)
            if directions is not None:
                directions[rows] = slopes.to(dtype) @ chunks.weight
            del slopes
        ctx.save_for_backward(*((hidden, weight, bias, targets) if ctx.trained else (directions,)))
        return logprobs

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        upstream = upstream[:, None] * -ctx.squash.scale
        if not ctx.trained:
            return (ctx.saved_tensors[0] * upstream, *[None] * 6)
        hidden, weight, bias, targets = ctx.saved_tensors
        chunks = _Chunks(weight, bias, ctx.squash, ctx.dtype)
        by_hidden = torch.empty_like(hidden)
        by_weight = torch.zeros_like(weight) if ctx.needs_input_grad[1] else None
        by_bias = torch.zeros_like(bias) if ctx.needs_input_grad[2] else None
        for rows in chunks.over(len(hidden)):
            slopes = chunks.score(hidden[rows], targets[rows], slopes=True)[1].mul_(upstream[rows])
            if by_bias is not None:
                by_bias += slopes.sum(0)
            slopes = slopes.to(ctx.dtype)
            by_hidden[rows] = slopes @ chunks.weight
            if by_weight is not None and by_weight.dtype == ctx.dtype:
                by_weight.addmm_(slopes.T, hidden[rows].to(ctx.dtype))
            elif by_weight is not None:
                by_weight += slopes.T @ hidden[rows].to(ctx.dtype)
            del slopes
        return (by_hidden, by_weight, by_bias, *[None] * 4)
