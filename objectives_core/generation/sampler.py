"""The built-in sampler: batches requests by KV cache size, and picks each model's decoder."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch

from objectives_core.contract.sampler import Sample, Sampler, SampleRequest
from objectives_core.contract.tokens import TokenSequence
from objectives_core.generation import decoders, sampling
from objectives_core.generation.kv_cache import StaticKVCacheDecoder
from objectives_core.models.language_model import LanguageModel, ModelView
from objectives_core.models.memory import kv_cache_tokens, sampling_bytes
from objectives_core.models.packing import PACKED_LAYOUTS
from objectives_core.models.runner import Runner
from objectives_core.models.storage import cast_once
from objectives_core.models.verify.self_check import probe_ids, run_probe, values_differ

DecoderFactory = Callable[[Runner, int], decoders.Decoder]
"""Takes a model and the length that its sequences can reach."""


class NativeSampler(Sampler):
    """The requests of one call have the same models and options, as `RolloutRunner` makes them."""

    def __init__(self, warn_once: Callable[[str, str], None] = lambda *_: None) -> None:
        self._warn_once = warn_once
        self._decoders: dict[str, DecoderFactory | None] = {}  # By role.
        self._pasts = WeakKeyDictionary[object, decoders.Past]()  # By episode.

    def generate(self, requests: Sequence[SampleRequest]) -> list[Sample]:
        samples: dict[int, Sample] = {}
        for group in self.batches(requests):
            samples.update(zip(group, self._generate([requests[n] for n in group]), strict=True))
        return [samples[number] for number in range(len(requests))]

    def batches(self, requests: Sequence[SampleRequest]) -> list[list[int]]:
        """Group the requests' numbers so that each group's KV cache fits in memory."""
        if not requests:
            return []
        view = _mixture(requests[0])[0][0]
        rows = [sampling.Request(_prompt(r), r.max_new_tokens, r.seed) for r in requests]
        return sampling.batch_requests(rows, _budget(view), view.model.vocabulary.sampling_limit)

    def kv_cache_decoder(self, model: LanguageModel) -> DecoderFactory | None:
        """Return the fastest decoder with a KV cache that is exact for this model, if any is."""
        if model.role in self._decoders:
            return self._decoders[model.role]
        candidates: list[DecoderFactory] = [lambda runner, _: decoders.HFCacheDecoder(runner)]
        if model.runner.plan.layout in PACKED_LAYOUTS:
            candidates.insert(0, StaticKVCacheDecoder)
        for factory in candidates:
            if (problem := run_probe(model.runner, partial(_probe_decoder, factory))) is None:
                return self._decoders.setdefault(model.role, factory)
        message = f"The {model.role} samples slowly, with no cache, as {problem}."
        self._warn_once(message, message)
        return self._decoders.setdefault(model.role, None)

    def decoder(self, view: ModelView, max_length: int) -> decoders.Decoder:
        can_batch = max_length < (view.runner.plan.unbatched_from or math.inf)
        factory = self.kv_cache_decoder(view.model) if can_batch else None
        return factory(view.runner, max_length) if factory else decoders.NoCacheDecoder(view.runner)

    def _generate(self, requests: list[SampleRequest]) -> list[Sample]:
        mixture = [(view, weight) for view, weight in _mixture(requests[0]) if weight]
        view, batch = mixture[0][0], list(map(self._request, requests))
        options = sampling.SamplingOptions.of(requests[0], view.model.vocabulary)
        max_length = sampling.max_padded_length(batch)
        parts = [(self.decoder(v, max_length), weight) for v, weight in mixture]
        decoder = parts[0][0] if len(parts) == 1 else decoders.MixtureDecoder(parts)
        with torch.no_grad(), ExitStack() as casts:
            for runner in (v.runner for v, _ in mixture):
                room = sampling_bytes(runner, view.context.token_budget) // 2 // len(parts)
                casts.enter_context(cast_once(runner.module, runner.runtime.dtype, room))
            completions = sampling.sample(decoder, batch, options)
        return [
            Sample(ids, None, "stop" if options.stops(ids) else "length") for ids in completions
        ]

    def _request(self, request: SampleRequest) -> sampling.Request:
        """An episode's turn starts from the keys and values that its last turn left."""
        past = keep = None
        if request.episode is not None:
            past, keep = self._pasts.pop(request.episode, None), partial(self._keep, request)
        return sampling.Request(_prompt(request), request.max_new_tokens, request.seed, past, keep)

    def _keep(self, request: SampleRequest, past: decoders.Past | None) -> None:
        view = _mixture(request)[0][0]
        if past is None:
            reason = f"the {view.model.role} does not sample on a packed layout"
        elif past.length + sum(other.length for other in self._pasts.values()) > _budget(view):
            reason = "the KV caches of those that wait would outgrow --token-budget"
        else:
            self._pasts[request.episode] = past
            return
        self._warn_once(reason, f"Episodes read their earlier turns again, as {reason}.")


def _mixture(request: SampleRequest) -> Sequence[tuple[ModelView, float]]:
    models: Any = request.models
    return models  # type: ignore[no-any-return]


def _prompt(request: SampleRequest) -> TokenSequence:
    return TokenSequence(np.array(request.prompt), np.empty(0, np.int64), images=request.images)


def _budget(view: ModelView) -> int:
    return kv_cache_tokens(view.runner, view.context.token_budget)


def _probe_decoder(factory: DecoderFactory, runner: Runner) -> str | None:
    """Compare a few decode steps, with rows finishing on the way, against no KV cache."""
    ids = np.array(probe_ids(runner.module))
    long, short = (TokenSequence.of(part, ()) for part in (ids[:7], ids[7:9]))
    long = runner.vision.probe.with_one_image if runner.vision else long
    first, second = ids[-2:].tolist()

    def logprobs(decoder: decoders.Decoder) -> torch.Tensor:
        steps = [
            decoder.start([long, short, long]),
            decoder.extend([0, 1, 2], [first, second, second]),
            decoder.extend([1, 2], [first, first]),
            decoder.extend([1], [second]),
        ]
        return torch.cat(steps).log_softmax(-1)

    cached = logprobs(factory(runner, len(long.ids) + 3))
    differ = values_differ(cached, logprobs(decoders.NoCacheDecoder(runner)))
    return "a cache changes its results" if differ else None
