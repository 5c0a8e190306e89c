"""Optional fused ops. `load_kernels` is the only way in, and nothing here is needed to train."""

from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from objectives_core.kernels import cpu_allocator, cpu_matmul
from objectives_core.kernels.cpu_attention import BlockwiseAttention
from objectives_core.kernels.patching import PatchableModules
from objectives_core.kernels.varlen_attention import KERNELS, WINDOW_KERNELS, Kernel, SeqLens
from objectives_core.models.attention import AttentionInputs, SegmentAttention
from objectives_core.models.fused_ops import FusedOps, LayerPatches
from objectives_core.models.hardware import matmul_dtype, supports_dtype
from objectives_core.models.packing import Segment

# Where each kernel has been run. By default it is used only there.
TESTED_ON = {"fused layers": {"cpu"}, "varlen attention": {"cuda"}, "CUDA graphs": set()}


def load_kernels(module: Any, device: torch.device, *, untested: bool) -> FusedOps:
    """Offer a model the kernels that have been run on its kind of device, or else all of them."""
    names = {name for name, devices in TESTED_ON.items() if untested or device.type in devices}
    return _Kernels(module, device, names)


class _Kernels(FusedOps):
    def __init__(self, module: Any, device: torch.device, names: set[str]) -> None:
        super().__init__(device)
        self._modules, self.has_fused_layers = PatchableModules(module), "fused layers" in names
        self.has_cuda_graphs = "CUDA graphs" in names and device.type == "cuda"
        if "varlen attention" in names:
            dtypes = (dtype for device_type, dtype in KERNELS if device_type == device.type)
            self.varlen_dtypes = [dtype for dtype in dtypes if supports_dtype(dtype, device)]

    def layer_patches(self, dtype: torch.dtype, weight_cache_bytes: int | None) -> LayerPatches:
        return self._modules.patches(dtype, weight_cache_bytes)

    def attention(
        self, segments: Sequence[Segment], varlen_dtypes: Collection[torch.dtype], blockwise: bool
    ) -> SegmentAttention:
        if any(s.mask is not None or s.sees_ahead is not None for s in segments):
            return SegmentAttention(segments, self.device)
        return FusedAttention(segments, self.device, varlen_dtypes, blockwise)

    def new_empty(self, like: Tensor, shape: tuple[int, ...]) -> Tensor:
        return cpu_allocator.empty(like, *shape)

    def matmul(self, left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
        return cpu_matmul.matmul(left, right, out)

    def tuned_allocator(self) -> AbstractContextManager[None]:
        return cpu_allocator.keep_freed_memory(self.device)


class FusedAttention(SegmentAttention):
    """Attention for all segments in one call. What no kernel covers goes per segment."""

    def __init__(
        self,
        segments: Sequence[Segment],
        device: torch.device,
        varlen_dtypes: Collection[torch.dtype],
        blockwise: bool,
    ) -> None:
        super().__init__(segments, device)
        lengths, self._varlen_dtypes = (self.query_lengths, self.key_lengths), varlen_dtypes
        self._seqlens = SeqLens.of(*lengths, device) if varlen_dtypes else None
        blockwise = blockwise and device.type == "cpu"
        self._blockwise = BlockwiseAttention(*lengths, self.key_index) if blockwise else None

    def attend(self, inputs: AttentionInputs) -> Tensor:
        if inputs.softcap is not None:
            return super().attend(inputs)
        dtype, causal = matmul_dtype(inputs.query), inputs.rule.is_causal(max(self.key_lengths))
        kernel = _varlen_kernel((inputs.query.device.type, dtype), causal, inputs.rule.window)
        can_varlen = dtype in self._varlen_dtypes and inputs.sinks is None
        if kernel is not None and self._seqlens is not None and can_varlen:
            return self.within_budget(partial(self._attend_varlen, kernel, self._seqlens), inputs)
        window = None if causal else inputs.rule.window
        if (causal or window) and self._blockwise and inputs.key.shape[3] == inputs.value.shape[3]:
            options = inputs.scaling, window, inputs.sinks
            return self._blockwise.attend(*_token_major(inputs), *options)[None]
        return super().attend(inputs)

    def _attend_varlen(self, kernel: Kernel, seqlens: SeqLens, inputs: AttentionInputs) -> Tensor:
        query, key, value = _token_major(inputs)
        if self.key_index is not None:
            key, value = (x.index_select(0, self.key_index) for x in (key, value))
        return kernel(query, key, value, seqlens, inputs.scaling)[None]


def _token_major(inputs: AttentionInputs) -> tuple[Tensor, Tensor, Tensor]:
    """Return query, key and value as `[tokens, heads, dim]`, in the matmuls' dtype."""
    dtype, tensors = matmul_dtype(inputs.query), (inputs.query, inputs.key, inputs.value)
    query, key, value = (x.squeeze(0).transpose(0, 1).to(dtype) for x in tensors)
    return query, key, value


def _varlen_kernel(key: tuple[str, torch.dtype], causal: bool, window: int | None) -> Kernel | None:
    if causal:
        return KERNELS.get(key)
    return partial(WINDOW_KERNELS[key], window=window) if window and key in WINDOW_KERNELS else None
