"""Token entropy, for the entropy bonus and the top-entropy mask."""

import math

import torch
from torch import Tensor

from objectives_core import Model, Tokens


def token_entropy(policy: Model, completion: Tokens, temperature: float) -> Tensor:
    """Return the entropy of the distribution at each scored token, `[rows, tokens]`, in nats."""
    return policy.map_logits(_entropy, completion, temperature=temperature)


def _entropy(logits: Tensor) -> Tensor:
    logprobs = logits.log_softmax(-1).clamp(min=torch.finfo(logits.dtype).min)  # 0·log 0 is 0.
    return -(logprobs.exp() * logprobs).sum(-1)


def top_share(values: Tensor, mask: Tensor, share: float) -> Tensor:
    """Flag the masked values that reach their quantile 1 - `share`. arXiv:2506.01939."""
    ordered = values[mask].sort().values  # `torch.quantile` stops at 16 million values.
    if not len(ordered):
        return mask
    return mask & (values >= ordered[math.ceil((1 - share) * (len(ordered) - 1) - 1e-9)])
