"""A KV cache for samplers that run one `Pattern` after another, as block diffusion's does.

The first tokens of a pattern need not run again if the last pattern had them too, with the same
positions and mask, and if in both they attend only to each other.
"""

import logging
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from objectives_core.contract.pattern import CustomAttentionMask
from objectives_core.contract.tokens import TokenSequence
from objectives_core.models.attention import AttentionBackend, AttentionInputs, attend_segment
from objectives_core.models.packing import PACKED_LAYOUTS
from objectives_core.models.runner import HiddenStates, Runner
from objectives_core.models.verify.self_check import probe_ids, run_probe, values_differ


@dataclass
class _Continuation(AttentionBackend):
    """Attends for the tokens after `kept`, and replaces the cache's keys and values from there."""

    cache: dict[int, list[Tensor]]
    kept: int
    mask: Tensor

    def attend(self, inputs: AttentionInputs) -> Tensor:
        states = [inputs.key, inputs.value]
        if self.kept:
            pairs = zip(self.cache[self.calls], states, strict=True)
            states = [torch.cat([old[:, :, : self.kept], new], dim=2) for old, new in pairs]
        self.cache[self.calls] = states
        output = attend_segment(inputs.query, states[0], states[1], self.mask, inputs)
        return output.transpose(1, 2).contiguous()


class PatternCache:
    """For one model whose weights stay as they are, without gradients."""

    def __init__(self, runner: Runner) -> None:
        self._runner, self._cache = runner, dict[int, list[Tensor]]()
        self._last: tuple[TokenSequence, Tensor] | None = None

    @cached_property
    def is_exact(self) -> bool:
        plan = self._runner.plan
        if plan.layout not in PACKED_LAYOUTS or plan.unbatched_from is not None:
            problem: str | None = "the model has no packed layout for every length"
        else:
            problem = run_probe(self._runner, _probe)
        if problem:
            logging.getLogger(__name__).warning(f"Patterns run with no KV cache, as {problem}.")
        return problem is None

    def forward_backbone(self, sequence: TokenSequence) -> HiddenStates:
        runner, pattern, last = self._runner, sequence.custom_mask, self._last
        assert pattern is not None
        self._last = None  # A forward that fails leaves the cache half rewritten.
        kept = reusable_tokens(last[0], sequence) if last else 0
        mask = torch.where(runner.tensor(pattern.sees[kept:]), 0, -torch.inf)
        attention = _Continuation(self._cache, kept, mask)
        states = runner.forward_packed(sequence.ids[kept:], pattern.positions[kept:], attention)
        states = torch.cat([last[1][:kept], states]) if last else states
        self._last = sequence, states
        return HiddenStates(states, np.arange(len(states)), valid_from=0)


def reusable_tokens(old: TokenSequence, new: TokenSequence) -> int:
    """Count the first tokens whose states are the same in both. One of `new` is left to run."""
    before, after, most = old.custom_mask, new.custom_mask, min(len(old.ids), len(new.ids) - 1)
    assert before is not None
    assert after is not None
    same = (old.ids[:most] == new.ids[:most]) & (before.positions[:most] == after.positions[:most])
    same &= (before.sees[:most, :most] == after.sees[:most, :most]).all(1)
    same &= ~(before.sees[:most, most:].any(1) | after.sees[:most, most:].any(1))
    reach = len(new.ids) - after.sees[:most, ::-1].argmax(1)  # Past the last token that each sees.
    counts = np.arange(1, most + 1)
    closed = np.logical_and.accumulate(same) & (np.maximum.accumulate(reach) <= counts)
    return int(counts[closed].max(initial=0))


def _probe(runner: Runner) -> str | None:
    ids, cache = np.array(probe_ids(runner.module)), PatternCache(runner)
    for length in (8, 12):
        index = np.arange(length)
        mask = CustomAttentionMask(index, index[:, None] // 4 >= index // 4, ids[:length])
        sequence = TokenSequence(ids[:length], index, mask)
        actual = runner.logprobs({sequence: cache.forward_backbone(sequence)}, 1.0)[sequence]
    return "one changes the results" if values_differ(actual, runner([sequence])[0]) else None
