"""Run a hybrid model's recurrent and convolutional layers along the paths of a packed row.

Such a mixer reads its input in order and takes no mask, so it is called on *runs*: stretches of one
path. A run that ends at a fork hands its state to the branches, so a shared prefix is mixed once.
If the self-check finds that inexact, every run starts at the root instead.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from objectives_core.contract.tokens import Ints
from objectives_core.models.activation_checkpoint import ContextFactory, recomputed
from objectives_core.models.attention import HARMLESS_TENSORS, NotSupported
from objectives_core.models.hardware import to_device
from objectives_core.models.packing import Segment

# Fewer shared tokens than this are mixed again by each branch, which saves a call.
_MIN_SHARED = 4
# Scans work in chunks of about this many tokens, so a shorter run takes as much memory.
CHUNK = 64
# Runs are padded into one batch if each fills this much of its width.
_MIN_FILL = 0.8

States = dict[tuple[str, int], Tensor]


def find_mixers(layers: Sequence[nn.Module]) -> list[nn.Module]:
    """Find the parts of decoder layers that convolve over tokens, and keep a cache to decode.

    State-space layers and linear attention do. The self-check catches any mixer that this misses.
    """
    return [
        part
        for layer in layers
        for part in layer.children()
        if any(isinstance(inner, nn.Conv1d) for inner in part.modules())
        and any(map(_is_cache, inspect.signature(part.forward).parameters))
    ]


def _is_cache(keyword: str) -> bool:
    return keyword in ("cache", "cache_params", "past_key_values")


@dataclass
class ForkCache:
    """Stands in for transformers' cache, which writes in place and so passes no gradient on."""

    states: States = field(default_factory=dict)

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self.states.get(("conv", state_idx))

    def update_conv_state(
        self, inputs: Tensor, layer_idx: int, state_idx: int = 0, *, conv_kernel_size: int
    ) -> Tensor:
        """Return the convolution's inputs, `[runs, channels, tokens]`, after the earlier ones."""
        if (earlier := self.get_conv_state(layer_idx, state_idx)) is not None:
            inputs = torch.cat([earlier, inputs], -1)
        last = inputs[..., -conv_kernel_size:]
        self.states["conv", state_idx] = pad(last, (conv_kernel_size - last.shape[-1], 0))
        return inputs

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self.states.get(("recurrent", state_idx))

    def update_recurrent_state(self, state: Tensor, layer_idx: int, state_idx: int = 0) -> Tensor:
        self.states["recurrent", state_idx] = state
        return state

    def get_recurrent_states_to_keep(self, layer_idx: int) -> int:
        return 0


class _Run(NamedTuple):
    """Forks are named by the index in the row of the last token before them."""

    tokens: Ints
    new: int
    """How many of its last tokens no other run gives the output of."""
    starts_at: int | None
    ends_at: int | None


class _Batch(NamedTuple):
    runs: list[_Run]
    tokens: Tensor  # [runs, width], padded on the right.
    new: Tensor  # Indexes the flattened `tokens`.


class MixerPaths:
    """The calls that each mixer makes for one packed row."""

    def __init__(
        self, segments: Sequence[Segment] | None, carries_state: bool, device: torch.device
    ) -> None:
        self._segments, self._carries_state, self._device = segments, carries_state, device

    def forward(
        self,
        mixer: nn.Module,
        own_forward: Callable[..., Any],
        patches: ContextFactory,
        /,
        hidden_states: Tensor,
        **kwargs: Any,
    ) -> Tensor:
        """Replace a mixer's forward. `patches` is entered again if backward recomputes a call."""
        batches, order, outgrows_row = self._plan
        mix = partial(_mix, own_forward, _options(kwargs), self._carries_state)
        if outgrows_row and torch.is_grad_enabled():
            mix = partial(recomputed, mixer, mix, patches)
        outputs, at_fork = [], dict[int | None, States]()
        for batch in batches:
            before = [at_fork[run.starts_at] for run in batch.runs if run.starts_at is not None]
            output, after = mix(hidden_states, batch=batch, before=before)
            outputs.append(output)
            at_fork[batch.runs[0].ends_at] = after
        return torch.cat(outputs).index_select(0, order)[None]

    @cached_property
    def _plan(self) -> tuple[list[_Batch], Tensor, bool]:
        """Return the batches, how to sort their outputs, and if they take too much to keep."""
        if self._segments is None or any(s.mask is not None for s in self._segments):
            raise NotSupported("more than its attention mask decides what a token sees")
        tokens = sum(segment.length for segment in self._segments)
        groups = list(_group(list(_cut(self._segments, self._carries_state)), tokens))
        batches = [self._batch(group) for group in groups]
        order = np.concatenate([run.tokens[-run.new :] for group in groups for run in group])
        size = sum(len(group) * _size(group[0]) for group in groups)
        return batches, to_device(order.argsort(), self._device), size > 1.5 * tokens + 4 * CHUNK

    def _batch(self, runs: list[_Run]) -> _Batch:
        # A single token would take a mixer's decoding step, which has no backward.
        width = max(2, len(runs[0].tokens))
        tokens = np.stack([np.pad(r.tokens, (0, width - len(r.tokens)), "edge") for r in runs])
        new = [n * width + np.arange(len(r.tokens))[-r.new :] for n, r in enumerate(runs)]
        return _Batch(runs, *(to_device(x, self._device) for x in (tokens, np.concatenate(new))))


def _cut(segments: Sequence[Segment], at_forks: bool) -> Iterator[_Run]:
    """Yield runs that cover the row, each after the one that it starts from."""
    forks = [s.path[-s.length - 1] for s in segments if at_forks and len(s.path) > s.length]
    with_state: list[int] = []
    for segment in segments:
        path, shared = segment.path, len(segment.path) - segment.length
        start = int(np.flatnonzero(np.isin(path, with_state)).max(initial=-1)) + 1
        fork_ends = shared + 1 + np.flatnonzero(np.isin(path[shared:], forks))
        for end in sorted({*fork_ends.tolist(), len(path)}):
            keeps_state = end in fork_ends and end - start >= _MIN_SHARED
            if keeps_state or end == len(path):
                starts_at = int(path[start - 1]) if start else None
                ends_at = int(path[end - 1]) if keeps_state else None
                yield _Run(path[start:end], end - max(start, shared), starts_at, ends_at)
                with_state += [] if ends_at is None else [ends_at]
                start = end


def _size(run: _Run) -> int:
    return -(-len(run.tokens) // CHUNK) * CHUNK


def _group(runs: list[_Run], max_size: int) -> Iterator[list[_Run]]:
    """Batch runs of about one length. Padding would enter the state of one that ends at a fork."""
    yield from ([run] for run in runs if run.ends_at is not None)
    leaves = sorted((run for run in runs if run.ends_at is None), key=lambda run: -len(run.tokens))
    for from_root in (True, False):
        group: list[_Run] = []
        for run in (run for run in leaves if (run.starts_at is None) is from_root):
            if group and (
                len(run.tokens) < _MIN_FILL * len(group[0].tokens)
                or (len(group) + 1) * _size(group[0]) > max_size
            ):
                yield group
                group = []
            group.append(run)
        if group:
            yield group


def _options(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Keep the keywords that do not describe the packed row."""
    dropped = {"attention_backend", *HARMLESS_TENSORS}
    options = {name: value for name, value in kwargs.items() if name not in dropped}
    for name, value in options.items():
        if isinstance(value, Tensor):
            raise NotSupported(f"its recurrent layers take an extra input, `{name}`")
    return options


def _mix(
    forward: Callable[..., Any],
    options: dict[str, Any],
    carries_state: bool,
    hidden_states: Tensor,
    *,
    batch: _Batch,
    before: list[States],
) -> tuple[Tensor, States]:
    """Return the output at the batch's new tokens, and the state if it ends at a fork."""
    keys, ends_at_fork = before[0] if before else (), batch.runs[0].ends_at is not None
    cache = ForkCache({key: torch.cat([states[key] for states in before]) for key in keys})
    inputs = hidden_states.squeeze(0).index_select(0, batch.tokens.flatten())
    options = options | {"cache": cache} if carries_state else options
    output = forward(torch.unflatten(inputs, 0, batch.tokens.shape), **options)
    if not isinstance(output, Tensor):
        raise NotSupported("its recurrent layers return more than their output")
    return output.flatten(0, 1).index_select(0, batch.new), cache.states if ends_at_fork else {}
