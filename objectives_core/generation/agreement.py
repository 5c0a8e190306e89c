"""Check that a sampler's log-probs are the policy's: at the start, and once that has moved."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from objectives_core.contract.sampler import Sample, SampleRequest
from objectives_core.contract.tokens import TokenSequence, tokens_from_rows
from objectives_core.models.language_model import ModelView
from objectives_core.models.quantized import is_quantized

_SAMPLES, _TOKENS = 4, 16
# Not 1, to show log-probs that ignore it; above 1, to draw unlikely tokens too.
_TEMPERATURE = 1.3
# The mean gap, over the spread of the log-probs. A quantised policy is served unquantised.
_TOLERANCE, _QUANTIZED_TOLERANCE = 0.08, 0.3
# A sampler's log-probs must change at all, once the policy's have changed by this much.
_MOVED, _UNCHANGED = 1e-3, 2e-5


@dataclass(frozen=True)
class _Probe:
    """Each is `[samples, tokens]`."""

    ids: Tensor
    mask: Tensor
    theirs: Tensor
    ours: Tensor


class AgreementCheck:
    def __init__(self) -> None:
        self._prompt: TokenSequence | None = None
        self._first: _Probe | None = None
        self._is_done = False

    @torch.no_grad()
    def problem(
        self,
        policy: ModelView,
        prompt: TokenSequence,
        generate: Callable[[Sequence[SampleRequest]], Sequence[Sample]],
    ) -> str | None:
        """Draw the same few seeded samples each time, and say what is wrong with them."""
        if self._is_done:
            return None
        prompt = self._prompt = self._prompt or prompt
        length = min(_TOKENS, policy.model.vocabulary.sampling_limit - len(prompt.ids))
        samples = generate([_request(prompt, length, seed) for seed in range(_SAMPLES)])
        self._is_done = any(sample.logprobs is None for sample in samples)
        if self._is_done:
            return None
        prompts = tokens_from_rows(
            ((prompt,),) * _SAMPLES, grouped=False, device=policy.runner.device
        )
        field = prompts.followed_by([sample.ids for sample in samples])
        ours = policy.logprobs(field, temperature=_TEMPERATURE)
        flat = ours.new_tensor([x for sample in samples for x in sample.logprobs or ()])
        probe = _Probe(field.ids, field.mask, ours.masked_scatter(field.mask, flat), ours)

        def gap(logprobs: Tensor) -> float:
            return float((logprobs - probe.theirs)[probe.mask].abs().mean())

        tolerance = _QUANTIZED_TOLERANCE if is_quantized(policy.runner.module) else _TOLERANCE
        allowed = tolerance * float(ours[probe.mask].std(correction=0)) + 1e-4
        if gap(ours) > allowed:
            cause = "it has another model or tokenizer"
            if gap(policy.logprobs(field)) < gap(ours) / 2:
                cause = "it reports them from before the temperature is applied"
            elif self._first is not None:
                cause = "it has not taken the new weights"
            return (
                f"its log-probs differ by {gap(ours):.2g} on average, where rounding explains "
                f"{allowed:.2g}, so {cause}"
            )
        first, self._first = self._first, self._first or probe
        return None if first is None else self._staleness(first, probe)

    def _staleness(self, first: _Probe, now: _Probe) -> str | None:
        """An update is often smaller than the gap that rounding makes, so compare the changes."""
        if first.ids.shape != now.ids.shape or not first.ids.equal(now.ids):
            self._is_done = True  # With the same seeds, only other weights give other tokens.
        elif (moved := float((now.ours - first.ours).abs().max())) > _MOVED:
            self._is_done = True
            if (now.theirs - first.theirs).abs().max() < _UNCHANGED:
                return (
                    f"training has moved the policy's log-probs by up to {moved:.2g}, but its own "
                    "are as before, so it has not taken the new weights"
                )
        return None


def _request(prompt: TokenSequence, length: int, seed: int) -> SampleRequest:
    return SampleRequest(
        prompt=prompt.ids.tolist(),
        max_new_tokens=length,
        seed=seed,
        temperature=_TEMPERATURE,
        images=prompt.images,
    )
