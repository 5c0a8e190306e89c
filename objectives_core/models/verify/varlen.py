"""Check a varlen attention kernel against per-segment SDPA, on the head sizes of one model."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from transformers.masking_utils import causal_mask_function, sliding_window_causal_mask_function

from objectives_core.contract.tokens import TokenSequence
from objectives_core.errors import one_line
from objectives_core.models.attention import AttentionInputs, MaskRule, SegmentAttention
from objectives_core.models.packing import Segment, pack
from objectives_core.models.runner import Runner

# Relative error in norm, against float32. A mask that is off by one key gives over 0.1.
_TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 2e-2}
# Each sequence's length and shared prefix. Unlike the self-check's, they cross a kernel's tiles.
_LENGTHS = [(300, 0), (201, 200), (330, 130), (70, 3), (2, 0), (9, 0)]
# These stand in for a model's sliding window. One shows a wrong edge, the other skips whole tiles.
_WINDOWS = (5, 140)
# The (heads, head_dim) of query, key and value, the scaling, and any window.
_Call = tuple[tuple[tuple[int, int], ...], float | None, int | None]


class _CallRecorder(SegmentAttention):
    def __init__(self, segments: Sequence[Segment], device: torch.device) -> None:
        super().__init__(segments, device)
        self.recorded: set[_Call] = set()
        self.has_softcap = self.has_sinks = False

    def attend(self, inputs: AttentionInputs) -> Tensor:
        shapes = tuple((x.shape[1], x.shape[3]) for x in (inputs.query, inputs.key, inputs.value))
        windows = (None, *_WINDOWS) if inputs.rule.window else (None,)
        self.recorded.update((shapes, inputs.scaling, window) for window in windows)
        self.has_softcap |= inputs.softcap is not None
        self.has_sinks |= inputs.sinks is not None
        return super().attend(inputs)


def probe_failure(error: Exception) -> str:
    if isinstance(error, torch.OutOfMemoryError):  # It says nothing about exactness.
        raise error
    return f"raised {type(error).__name__}: {one_line(error)[:80]}"


def varlen_problem(runner: Runner, dtype: torch.dtype) -> str | None:
    """Say why this device's varlen kernel for `dtype` cannot serve this model, if it cannot."""
    row = pack([TokenSequence.of([1, 1, 1], [2])], False)
    recorder = _CallRecorder(row.segments, runner.device)
    with torch.no_grad():
        runner.forward_packed(row.ids, row.positions, recorder)
    if recorder.has_softcap:
        return "the kernel has no soft cap"
    if recorder.has_sinks:
        return "the kernel has no attention sinks"
    try:
        gap = torch.stack([_max_error(runner, c, dtype) for c in recorder.recorded]).max().item()
    except (RuntimeError, TypeError) as error:
        return f"the kernel {probe_failure(error)}"
    return None if gap <= _TOLERANCES[dtype] else f"the kernel's results differ by {gap:.2g}"


def _max_error(runner: Runner, call: _Call, dtype: torch.dtype) -> Tensor:
    """Return the largest relative error among the output and the three input gradients."""
    sequences = [
        TokenSequence.of(np.where(np.arange(length + 1) < shared, 0, number), [length])
        for number, (length, shared) in enumerate(_LENGTHS)
    ]
    row, device, generator = pack(sequences, True), runner.device, torch.Generator().manual_seed(0)

    def noise(heads: int, head_dim: int) -> Tensor:
        return torch.randn(1, len(row.ids), heads, head_dim, generator=generator).to(device, dtype)

    shapes, scaling, window = call
    (heads, _), _, (_, value_dim) = shapes
    tensors, grad_output = [noise(*shape) for shape in shapes], noise(heads, value_dim)
    plain = SegmentAttention(row.segments, device)
    fused = runner.fused.attention(row.segments, {dtype}, blockwise=False)
    mask_function = sliding_window_causal_mask_function(window) if window else causal_mask_function
    results = []
    for backend, precision in ((plain, torch.float32), (fused, dtype)):
        rule = MaskRule(mask_function, window)  # It keeps its masks, in one dtype.
        query, key, value = (x.to(precision).transpose(1, 2).requires_grad_() for x in tensors)
        with torch.enable_grad():
            output = backend.attend(AttentionInputs(query, key, value, rule, scaling, None))
        grads = torch.autograd.grad(output, (query, key, value), grad_output.to(precision))
        results.append([output.detach(), *grads])
    return torch.stack([(b - a).norm() / a.norm() for a, b in zip(*results, strict=True)]).max()
