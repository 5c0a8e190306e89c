"""Attention over a packed row, segment by segment, so that cost follows the segments' lengths.

The model builds its attention masks as usual, but the mask builder registered here returns the
mask function itself. Applied to each token's position in its own sequence, that function gives the
model's sliding window or chunking, with no table of model names.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from math import inf
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import causal_mask_function, sliding_window_causal_mask_function

from objectives_core.hf_utils import use_attention
from objectives_core.models.hardware import to_device
from objectives_core.models.packing import Segment

_IMPLEMENTATION = "objectives_segments"
# Any other tensor passed to an attention function changes its result, as a bias does.
HARMLESS_TENSORS = {"position_ids", "cache_position"}
# A pair has fewer, so only groups on a long prompt are recomputed.
_MOST_KEYS_PER_TOKEN = 3
# Fused kernels need a head size that is a multiple of this.
_HEAD_ALIGNMENT = 8


class NotSupported(Exception):
    """The model does something that a packed layout cannot reproduce."""


class MaskRule:
    """One layer type's attention mask function, and the masks built from it in this forward."""

    def __init__(self, mask_function: Callable[..., Tensor], local_size: int | None = None) -> None:
        """transformers gives `local_size` for windows, but also for chunks and other patterns."""
        self._mask_function = mask_function
        self._masks: dict[tuple[int, int, bool], Tensor] = {}
        is_window = _same_closure(mask_function, sliding_window_causal_mask_function(local_size))
        self.window = local_size if is_window else None
        """For a plain sliding window, the number of keys that a query sees, its own included."""

    def is_causal(self, length: int) -> bool:
        """Whether this is the plain causal mask on sequences of up to `length` tokens."""
        return self._mask_function is causal_mask_function or length <= (self.window or 0)

    def allows(self, query: Tensor, key: Tensor) -> Tensor:
        """Whether each query position may attend to each key position. Both are 4-D."""
        zero = key.new_zeros(1, 1, 1, 1)
        return self._mask_function(zero, zero, query, key)

    def additive_mask(
        self, query_length: int, key_length: int, like: Tensor, sink: bool = False
    ) -> Tensor:
        """Return `[query_length, key_length]`, with the queries aligned to the last keys.

        With `sink`, there is one more key at the start, which every query sees.
        """
        shape = query_length, key_length, sink
        if shape not in self._masks:
            key = torch.arange(key_length, device=like.device).view(1, 1, 1, -1)
            query = key[..., key_length - query_length :].transpose(2, 3)
            allowed = self.allows(query, key)[0, 0]
            allowed = pad(allowed, (1, 0), value=True) if sink else allowed
            self._masks[shape] = torch.where(allowed, 0.0, -inf).to(like.dtype)
        return self._masks[shape]


def _same_closure(actual: Any, expected: Any) -> bool:
    """Compare functions by code and captured values. Calling them would wait for the GPU."""
    if type(actual) is not type(expected):
        return False
    if isinstance(expected, tuple):
        return len(actual) == len(expected) and all(map(_same_closure, actual, expected))
    if isinstance(expected, FunctionType):
        cells = (tuple(c.cell_contents for c in f.__closure__ or ()) for f in (actual, expected))
        return actual.__code__ is expected.__code__ and _same_closure(*cells)
    return bool(actual == expected)


@dataclass(frozen=True)
class AttentionInputs:
    query: Tensor  # [1, heads, tokens, head_dim]
    key: Tensor  # [1, kv_heads, tokens, head_dim]
    value: Tensor
    rule: MaskRule
    scaling: float | None
    softcap: float | None
    sinks: Tensor | None = None
    """`[heads]`: a logit that joins each query's softmax, and has no value."""


class AttentionBackend(ABC):
    """Computes attention for one forward pass. It reaches the layers as a forward keyword."""

    calls = 0
    segments: Sequence[Segment] | None = None
    """The row's prefix tree, if it holds whole sequences. Recurrent layers need it."""

    @abstractmethod
    def attend(self, inputs: AttentionInputs) -> Tensor:
        """Return `[1, tokens, heads, head_dim]`, with the soft cap or sinks of `inputs`."""


class SegmentAttention(AttentionBackend):
    """One SDPA call per segment: its queries attend to the keys on its path in the prefix tree."""

    def __init__(self, segments: Sequence[Segment], device: torch.device) -> None:
        self.segments = segments
        self.query_lengths = [segment.length for segment in segments]
        self.key_lengths = [len(segment.path) for segment in segments]
        paths = np.concatenate([segment.path for segment in segments])
        in_order = np.array_equal(paths, np.arange(sum(self.query_lengths)))
        self.key_index = None if in_order else to_device(paths, device)
        self.custom_masks = [
            None if s.mask is None else torch.where(to_device(s.mask, device), 0, -inf)
            for s in segments
        ]
        self.sees_ahead = [
            None if s.sees_ahead is None else to_device(s.sees_ahead, device) for s in segments
        ]

    def attend(self, inputs: AttentionInputs) -> Tensor:
        return self.within_budget(self._attend_by_segment, inputs)

    def within_budget(
        self, attend: Callable[[AttentionInputs], Tensor], inputs: AttentionInputs
    ) -> Tensor:
        """Run `attend` again in backward if what it saves would outgrow the row's token count.

        Each branch has its own copy of the prefix's keys, and a soft cap keeps all the scores.
        """
        many_copies = sum(self.key_lengths) > _MOST_KEYS_PER_TOKEN * sum(self.query_lengths)
        if not (torch.is_grad_enabled() and (many_copies or inputs.softcap is not None)):
            return attend(inputs)
        rest = inputs.rule, inputs.scaling, inputs.softcap, inputs.sinks
        output: Tensor = checkpoint(
            lambda query, key, value: attend(AttentionInputs(query, key, value, *rest)),
            *(inputs.query, inputs.key, inputs.value),
            use_reentrant=False,
            preserve_rng_state=False,
        )
        return output

    def _attend_by_segment(self, inputs: AttentionInputs) -> Tensor:
        segments = zip(
            inputs.query.split(self.query_lengths, dim=2),
            self._split_by_path(inputs.key),
            self._split_by_path(inputs.value),
            map(
                partial(_segment_mask, inputs), self.custom_masks, self.sees_ahead, self.key_lengths
            ),
            strict=True,
        )
        outputs = (attend_segment(*segment, inputs) for segment in segments)
        return torch.cat([output.transpose(1, 2) for output in outputs], dim=1)

    def _split_by_path(self, states: Tensor) -> tuple[Tensor, ...]:
        # One gather and one split: slicing per segment would zero-fill a whole gradient each time.
        along_paths = states if self.key_index is None else states.index_select(2, self.key_index)
        return along_paths.split_with_sizes(self.key_lengths, dim=2)


def _segment_mask(
    inputs: AttentionInputs, custom_mask: Tensor | None, sees_ahead: Tensor | None, key_length: int
) -> Tensor | None:
    if sees_ahead is None:
        return custom_mask
    mask = inputs.rule.additive_mask(len(sees_ahead), key_length, inputs.query)
    return mask.masked_fill(pad(sees_ahead, (key_length - len(sees_ahead), 0)), 0)


def attend_segment(
    query: Tensor, key: Tensor, value: Tensor, custom_mask: Tensor | None, inputs: AttentionInputs
) -> Tensor:
    query_length, key_length, softcap = query.shape[2], key.shape[2], inputs.softcap
    has_sink = inputs.sinks is not None
    if custom_mask is not None:
        mask = (pad(custom_mask, (1, 0)) if has_sink else custom_mask).to(query.dtype)
    elif softcap is None and inputs.rule.is_causal(key_length) and query_length == key_length:
        mask = None
    else:
        mask = inputs.rule.additive_mask(query_length, key_length, query, has_sink)
    # Not every fused CUDA kernel supports GQA, and the unfused one materialises all the scores.
    if (softcap is not None or query.is_cuda) and query.shape[1] != key.shape[1]:
        repeats = query.shape[1] // key.shape[1]
        key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
    if softcap is not None and mask is not None:
        return softcap_attention(query, key, value, mask, inputs.scaling, softcap)
    if inputs.sinks is not None:
        return _sink_attention(query, key, value, mask, inputs.scaling, inputs.sinks)
    gqa = query.shape[1] != key.shape[1]
    return scaled_dot_product_attention(
        query, key, value, mask, is_causal=mask is None, scale=inputs.scaling, enable_gqa=gqa
    )


def _sink_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scaling: float | None,
    sinks: Tensor,
) -> Tensor:
    """SDPA returns no log-sum-exp, so the sink becomes a first key, whose value is zero.

    Only that key is nonzero in an added dimension, in which each query holds its head's sink.
    """
    length, head_dim, value_dim = query.shape[2], query.shape[3], value.shape[3]
    scale = head_dim**-0.5 if scaling is None else scaling
    added = pad((sinks.float() / scale)[:, None, None], (0, _HEAD_ALIGNMENT - 1))
    query = torch.cat([query, added.to(query.dtype).expand(*query.shape[:3], -1)], 3)
    key, value = (pad(x, (0, _HEAD_ALIGNMENT, 1, 0)) for x in (key, value))
    key[:, :, 0, head_dim] = 1
    if mask is None:  # The causal mask must stay square.
        query = pad(query, (0, 0, 1, 0))
    gqa = query.shape[1] != key.shape[1]
    output = scaled_dot_product_attention(
        query, key, value, mask, is_causal=mask is None, scale=scale, enable_gqa=gqa
    )
    return output[:, :, -length:, :value_dim]


def softcap_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scaling: float | None, cap: float
) -> Tensor:
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scaling is None else scaling)
    scores = torch.tanh(scores / cap) * cap + mask
    return scores.softmax(-1, dtype=torch.float32).to(value.dtype) @ value


def attention_forward(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    *,
    attention_backend: AttentionBackend | None = None,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """The attention function that transformers calls. It defers to the forward's backend."""
    if attention_backend is None or not isinstance(attention_mask, MaskRule):
        raise NotSupported("its layers do not pass the layout and mask on to attention")
    for name, argument in kwargs.items():
        if isinstance(argument, Tensor) and name not in HARMLESS_TENSORS:
            raise NotSupported(f"its attention takes an extra input, `{name}`")
    if s_aux is not None and softcap is not None:
        raise NotSupported("its attention has sinks")
    inputs = AttentionInputs(query, key, value, attention_mask, scaling, softcap, s_aux)
    output = attention_backend.attend(inputs)
    attention_backend.calls += 1
    return output, None


def _build_mask(
    *,
    mask_function: Callable[..., Tensor],
    local_size: int | None = None,
    use_vmap: bool = False,
    **_: Any,
) -> Any:
    if use_vmap:
        raise NotSupported("it adds its own pattern to the attention mask")
    return MaskRule(mask_function, local_size)


AttentionInterface.register(_IMPLEMENTATION, attention_forward)
AttentionMaskInterface.register(_IMPLEMENTATION, _build_mask)


def use_packed_attention(configs: Sequence[Any]) -> AbstractContextManager[None]:
    return use_attention(configs, [_IMPLEMENTATION] * len(configs))
