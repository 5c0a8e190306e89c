"""Replay a decode step as a CUDA graph, so that a token costs one launch and not hundreds."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cache, partial

import torch
from torch import Tensor

from objectives_core.contract.tokens import Ints
from objectives_core.models.hardware import to_device
from objectives_core.models.language_model import ModelView

Forward = Callable[..., Tensor]
# The second has other inputs than the capture, so it shows a value that was baked in.
_CHECKED_REPLAYS = 2
_TOLERANCE = 1e-2  # Of the largest value. The kernels are the same, but some add atomically.


def can_capture(view: ModelView) -> bool:
    """A replay runs no Python, so it would miss a plugin's hooks and FSDP's gathers."""
    runs_python = view.model.watch.may_change or view.context.dist.strategy.name == "fsdp"
    return view.runner.fused.has_cuda_graphs and not runs_python


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all captures, as cuBLAS keeps a workspace for each stream that it has run on."""
    return torch.cuda.Stream(device)


def capture(forward: Forward, inputs: Sequence[Tensor]) -> Callable[[], Tensor]:
    """Return a function that repeats `forward` on whatever `inputs` then hold."""
    graph, stream = torch.cuda.CUDAGraph(), _side_stream(inputs[0].device)
    mode = torch.cuda.get_sync_debug_mode()
    stream.wait_stream(torch.cuda.current_stream())
    # The warm-up finds a forward that waits for the GPU, as a failed capture is hard to undo.
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.cuda.stream(stream):
            forward(*inputs)
    finally:
        torch.cuda.set_sync_debug_mode(mode)
        torch.cuda.current_stream().wait_stream(stream)
    with (
        torch.cuda.stream(stream),  # After a failed capture, `graph` would stay on this stream.
        torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"),
    ):
        output = forward(*inputs)

    def replay() -> Tensor:
        graph.replay()
        return output

    return replay


@dataclass
class GraphRecord:
    """What a run has learnt about one model's graphs."""

    warn: Callable[[str], None]
    checked: bool = False
    failed: bool = False


class GraphedStep:
    """Holds the graph for one shape at a time. `forward` may be run twice on the same inputs."""

    def __init__(self, record: GraphRecord, device: torch.device) -> None:
        self.record, self._device = record, device
        self._shape: Hashable = None
        self._inputs: list[Tensor] = []
        self._replay: Callable[[], Tensor] | None = None
        self._replays = 0

    def __call__(self, forward: Forward, arrays: Sequence[Ints], shape: Hashable) -> Tensor:
        if shape != self._shape:  # The first step runs eagerly, and fills the weight caches.
            self._shape, self._replay, self._replays = shape, None, 0
            self._inputs = [to_device(array, self._device).clone() for array in arrays]
            return forward(*self._inputs)
        for buffer, array in zip(self._inputs, arrays, strict=True):
            buffer.copy_(torch.from_numpy(array), non_blocking=True)
        eager = partial(forward, *self._inputs)
        try:
            self._replay = self._replay or capture(forward, self._inputs)
        except RuntimeError as error:
            return self._give_up(f"capturing it failed: {str(error).splitlines()[0]}", eager)
        output, self._replays = self._replay(), self._replays + 1
        if not self.record.checked:
            expected = eager()
            if not (output - expected).abs().max() <= _TOLERANCE * expected.abs().max():
                return self._give_up("a replay gives other results", eager)
            self.record.checked = self._replays == _CHECKED_REPLAYS
        return output

    def _give_up(self, problem: str, eager: Callable[[], Tensor]) -> Tensor:
        self.record.failed, self._replay = True, None
        self.record.warn(problem)
        return eager()
