"""Reuse hidden states within one hook call, so that verbs and a sum's terms share a forward."""

from collections.abc import Hashable, Sequence

import numpy as np

from objectives_core.contract.tokens import TokenSequence
from objectives_core.models.pattern_cache import PatternCache
from objectives_core.models.runner import HiddenStates, Runner


class ActivationCache:
    """Hidden states by input ids. Those with a graph also serve calls that need none."""

    def __init__(self, runner: Runner, is_sampling: bool = False) -> None:
        self._runner = runner
        self._with_grad: dict[Hashable, HiddenStates] = {}
        # Only the latest forward pass, or `prepare` would keep the whole batch's.
        self._no_grad: dict[Hashable, HiddenStates] = {}
        self._deferred: Sequence[TokenSequence] = ()
        self._patterns = PatternCache(runner) if is_sampling else None

    def defer(self, sequences: Sequence[TokenSequence]) -> None:
        """Note a forward pass that the log-prob cache may answer in the model's place.

        If its hidden states are wanted later, all of it runs then, and so rounds as on a miss.
        """
        self._no_grad = {}
        self._deferred = sequences if self._runner.plan.logit_transform else ()

    def has_any(self, sequences: Sequence[TokenSequence]) -> bool:
        keys = {*self._no_grad, *(sequence.key for sequence in self._deferred)}
        return any(sequence.key in keys for sequence in sequences)

    def get(
        self, sequences: Sequence[TokenSequence], with_grad: bool, all_layers: bool = False
    ) -> dict[TokenSequence, HiddenStates]:
        """Return each sequence's hidden states. One forward pass computes all that are missing."""
        deferred, self._deferred = self._deferred, ()
        if {s.key for s in deferred} & {s.key for s in sequences}:
            self.get(deferred, with_grad)
        wanted, hidden = _merge_same_inputs(sequences), {}
        for sequence in wanted:
            for cache in [self._with_grad] if with_grad else [self._with_grad, self._no_grad]:
                known = cache.get(sequence.key)
                if known and known.covers(sequence) and (known.layers or not all_layers):
                    hidden[sequence.key] = known
        if missing := [sequence for sequence in wanted if sequence.key not in hidden]:
            if not with_grad:
                self._no_grad = {}  # Freed before the next forward pass allocates.
            outputs = self._forward(missing, with_grad, all_layers)
            computed = {sequence.key: states for sequence, states in outputs.items()}
            if with_grad:
                self._with_grad |= computed
            elif self._runner.plan.logit_transform is not None:  # Full logits are too large.
                self._no_grad = computed
            hidden |= computed
        return {sequence: hidden[sequence.key] for sequence in sequences}

    def _forward(
        self, sequences: list[TokenSequence], with_grad: bool, all_layers: bool
    ) -> dict[TokenSequence, HiddenStates]:
        patterns, (first, *others) = self._patterns, sequences
        is_one_pattern = first.custom_mask and not (others or with_grad or all_layers)
        if patterns and is_one_pattern and patterns.is_exact:
            return {first: patterns.forward_backbone(first)}
        return self._runner.forward_backbone(sequences, all_layers)


def _merge_same_inputs(sequences: Sequence[TokenSequence]) -> list[TokenSequence]:
    """Replace sequences with equal input ids by one that scores the union of their tokens."""
    merged: dict[Hashable, TokenSequence] = {}
    for sequence in sequences:
        earlier = merged.setdefault(sequence.key, sequence)
        if earlier is not sequence and sequence.custom_mask is None:
            scored = np.union1d(earlier.scored, sequence.scored)
            merged[sequence.key] = TokenSequence(sequence.ids, scored, images=sequence.images)
    return list(merged.values())
