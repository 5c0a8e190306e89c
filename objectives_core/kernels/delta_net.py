"""Qwen3.5's gated delta net on a CPU, where transformers has only its reference code.

That code indexes each chunk out of the whole sequence, so backward fills a whole sequence of zeros
for every chunk, and it transposes its inputs several times. Here nothing leaves token-major order.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import conv2d, silu, softplus

from objectives_core.kernels.llama import is_class
from objectives_core.models.mixers import CHUNK, ForkCache


def is_delta_net(module: Any) -> bool:
    known = is_class(module, "GatedDeltaNet", ("Qwen3_5", "Qwen3_5Moe"))
    return known and module.activation == "silu"


def forward(net: Any, *args: Any, **kwargs: Any) -> Any:
    """Replace the forward only where state is carried, as the self-check tests both together."""
    if isinstance(cache := kwargs.get("cache"), ForkCache) and args[0].is_cpu:
        return _mix(net, args[0], cache)
    return type(net).forward(net, *args, **kwargs)


def _mix(net: Any, hidden: Tensor, cache: ForkCache) -> Tensor:
    """`hidden` is `[runs, tokens, hidden]`. As in transformers, the recurrence is in float32."""
    if (state := cache.get_recurrent_state(net.layer_idx)) is None:
        shape = len(hidden), net.num_v_heads, net.head_k_dim, net.head_v_dim
        state = hidden.new_zeros(shape, dtype=torch.float32)
    qkv = _convolve(net, net.in_proj_qkv(hidden), cache)
    log_decay = -net.A_log.float().exp() * softplus(net.in_proj_a(hidden).float() + net.dt_bias)
    by_token = qkv, log_decay, net.in_proj_b(hidden).float().sigmoid(), net.in_proj_z(hidden)
    outputs = []
    for qkv, log_decay, beta, gate in zip(*(x.split(CHUNK, 1) for x in by_token), strict=True):
        output, state = _delta_rule(*_heads(net, silu(qkv).float()), log_decay.mT, beta.mT, state)
        output = net.norm(output.transpose(1, 2), gate.unflatten(2, (net.num_v_heads, -1)))
        outputs.append(output.flatten(2))
    cache.update_recurrent_state(state, net.layer_idx)
    return net.out_proj(torch.cat(outputs, 1))  # type: ignore[no-any-return]


def _convolve(net: Any, x: Tensor, cache: ForkCache) -> Tensor:
    """Convolve `[runs, tokens, channels]` causally, as a channels-last image of one row."""
    (size,), earlier = net.conv1d.kernel_size, cache.get_conv_state(net.layer_idx)
    earlier = x.new_zeros(len(x), x.shape[2], size) if earlier is None else earlier
    cache.update_conv_state(x[:, -size:].mT, net.layer_idx, conv_kernel_size=size)
    image = torch.cat([earlier[..., 1:].mT, x], 1)[:, None].permute(0, 3, 1, 2)
    output = conv2d(image, net.conv1d.weight.unsqueeze(2), net.conv1d.bias, groups=x.shape[2])
    return output.permute(0, 2, 3, 1).squeeze(1)


def _heads(net: Any, qkv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return query, key and value, each `[runs, value heads, tokens, dim]`."""
    query, key, value = qkv.split([net.key_dim, net.key_dim, net.value_dim], 2)
    query, key = (x.unflatten(2, (net.num_k_heads, -1)).transpose(1, 2) for x in (query, key))
    if (group := net.num_v_heads // net.num_k_heads) > 1:
        query, key = query.repeat_interleave(group, 1), key.repeat_interleave(group, 1)
    return query, key, value.unflatten(2, (net.num_v_heads, -1)).transpose(1, 2)


def _delta_rule(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """Return one chunk's output, and the state after it.

    With unit q and k, each token sets `S = decay * S`, then `S += k (beta * (v - k S))`, and gives
    `q S / sqrt(dim)`. A triangular solve finds what all the chunk's tokens write at once.
    """
    query, key = _unit(query, query.shape[3] ** -0.5), _unit(key, 1)
    total = log_decay.cumsum(2)[..., None]  # [runs, heads, tokens, 1]
    since_start, until_end = total.exp(), (total[:, :, -1:] - total).exp()
    between = (total - total.mT).tril().exp().tril()  # Masked first, or `exp` could overflow.
    overlaps = key @ key.mT * between * beta[..., None]
    solved = torch.linalg.solve_triangular(
        overlaps, beta.diag_embed(), upper=False, unitriangular=True
    )
    written = solved @ torch.addcmul(value, -since_start, key @ state)
    output = torch.addcmul((query @ key.mT * between) @ written, since_start, query @ state)
    return output, torch.addcmul(key.mT @ (until_end * written), since_start[:, :, -1:], state)


def _unit(x: Tensor, length: float) -> Tensor:
    return x * (length * torch.rsqrt((x * x).sum(3, keepdim=True) + 1e-6))
