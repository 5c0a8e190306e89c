"""The interface through which optional kernels speed up a model. `kernels/` implements it.

The classes here fuse nothing, and are what `--kernels off` runs.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from objectives_core.models.attention import SegmentAttention
from objectives_core.models.packing import Segment

Forwards = Mapping[nn.Module, Callable[..., Any]]


class LayerPatches:
    """Faster forwards for some of a model's submodules."""

    def mlp_fraction(self, layers: Sequence[nn.Module]) -> float:
        """Estimate the fraction of the layers' activations that recomputing just the MLPs frees."""
        return 0

    def forwards(self, needed: Tensor | None, recompute_mlp: Sequence[nn.Module]) -> Forwards:
        """`needed` indexes the tokens whose final hidden state is used; None means all."""
        return {}


class FusedOps:
    """The kernels on offer for one model. The self-check decides which of them are used."""

    has_fused_layers = has_cuda_graphs = False
    varlen_dtypes: Sequence[torch.dtype] = ()

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def layer_patches(self, dtype: torch.dtype, weight_cache_bytes: int | None) -> LayerPatches:
        """While sampling, patches may keep merged LoRA weights of up to `weight_cache_bytes`."""
        return LayerPatches()

    def attention(
        self, segments: Sequence[Segment], varlen_dtypes: Collection[torch.dtype], blockwise: bool
    ) -> SegmentAttention:
        return SegmentAttention(segments, self.device)

    def new_empty(self, like: Tensor, shape: tuple[int, ...]) -> Tensor:
        return like.new_empty(shape)

    def matmul(self, left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
        return torch.mm(left, right, out=out)

    def tuned_allocator(self) -> AbstractContextManager[None]:
        return nullcontext()


@contextmanager
def patch_forwards(forwards: Forwards) -> Iterator[None]:
    """Replace these submodules' `forward` for the length of the block."""
    originals = [vars(module).get("forward") for module in forwards]
    for module, forward in forwards.items():
        vars(module)["forward"] = forward
    try:
        yield
    finally:
        for module, original in zip(forwards, originals, strict=True):
            del vars(module)["forward"]
            if original is not None:
                vars(module)["forward"] = original
