"""The built-in sampler: batches requests by KV cache size, and picks each model's decoder."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from weakref import WeakKeyDictionary

import numpy as np
import torch

from objectives_core.contract.sampler import Sample, Sampler, SampleRequest
from objectives_core.contract.tokens import TokenSequence
from objectives_core.generation import cuda_graph, decoders, sampling
from objectives_core.generation.kv_cache import StaticKVCacheDecoder
from objectives_core.models.language_model import LanguageModel, ModelView
from objectives_core.models.memory import kv_cache_tokens, sampling_bytes
from objectives_core.models.packing import PACKED_LAYOUTS
from objectives_core.models.runner import Runner
from objectives_core.models.storage import cast_once
from objectives_core.models.verify.self_check import probe_ids, run_probe, values_differ

DecoderFactory = Callable[[Runner, int], decoders.Decoder]
"""Takes a model and the length that its sequences can reach."""
Mixture = Sequence[tuple[ModelView, float]]


class NativeSampler(Sampler):
    """The requests of one call have the same models and options, as `RolloutRunner` makes them."""

    def __init__(self, warn_once: Callable[[str, str], None] = lambda *_: None) -> None:
        self._warn_once = warn_once
        self._decoders: dict[str, DecoderFactory | None] = {}  # By role.
        self._graphs: dict[str, cuda_graph.GraphRecord] = {}  # By role.
        self._pasts = WeakKeyDictionary[object, decoders.Past]()  # By episode.

    def generate(self, requests: Sequence[SampleRequest]) -> list[Sample]:
        if not requests:
            return []
        mixture, rows = _mixture(requests[0]), list(map(self._request, requests))
        options = sampling.SamplingOptions.of(requests[0], mixture[0][0].model.vocabulary)
        waiting, done = rows, dict[sampling.Request, list[int]]()
        while waiting:
            batch = self._next_batch(mixture, waiting)
            # Once half of a batch has finished, the rest go on beside rows that were waiting.
            refills = len(batch) < len(waiting) and self._is_static(mixture, waiting)
            pausing = replace(options, pause_at=len(batch) // 2 if refills else 0)
            for row, ids in zip(batch, self._sample(mixture, batch, pausing), strict=True):
                if row.past is None:  # Or else it was paused.
                    done[row] = ids
            waiting = [row for row in waiting if row not in done]
        return [Sample(done[r], None, "stop" if options.stops(done[r]) else "length") for r in rows]

    def batches(self, requests: Sequence[SampleRequest]) -> list[list[int]]:
        """Group the requests' numbers so that each group's KV cache fits in memory."""
        rows = (sampling.Request(_prompt(r), r.max_new_tokens, r.seed) for r in requests)
        waiting, groups = {row: number for number, row in enumerate(rows)}, []
        while waiting:
            batch = self._next_batch(_mixture(requests[0]), list(waiting))
            groups.append([waiting.pop(row) for row in batch])
        return groups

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
        if factory is StaticKVCacheDecoder and cuda_graph.can_capture(view):
            return StaticKVCacheDecoder(
                view.runner, max_length, self._graph_record(view.model.role)
            )
        return factory(view.runner, max_length) if factory else decoders.NoCacheDecoder(view.runner)

    def _graph_record(self, role: str) -> cuda_graph.GraphRecord:
        def warn(problem: str) -> None:
            self._warn_once(problem, f"The {role} samples with no CUDA graph, as {problem}.")

        return self._graphs.setdefault(role, cuda_graph.GraphRecord(warn))

    def _is_static(self, mixture: Mixture, rows: list[sampling.Request]) -> bool:
        """Whether these rows get a static KV cache, which can share prompts and resume a row."""
        return all(
            self.kv_cache_decoder(view.model) is StaticKVCacheDecoder
            and sampling.max_padded_length(rows) < (view.runner.plan.unbatched_from or math.inf)
            for view, _ in mixture
        )

    def _next_batch(
        self, mixture: Mixture, waiting: list[sampling.Request]
    ) -> list[sampling.Request]:
        view, is_static = mixture[0][0], self._is_static(mixture, waiting)
        limit = view.model.vocabulary.sampling_limit
        return sampling.next_batch(waiting, _budget(view), limit, is_static)

    def _sample(
        self, mixture: Mixture, batch: list[sampling.Request], options: sampling.SamplingOptions
    ) -> list[list[int]]:
        max_length = sampling.max_padded_length(batch)
        parts = [(self.decoder(view, max_length), weight) for view, weight in mixture]
        decoder = parts[0][0] if len(parts) == 1 else decoders.MixtureDecoder(parts)
        with torch.no_grad(), ExitStack() as casts:
            for view, _ in mixture:
                runner, budget = view.runner, view.context.token_budget
                room = sampling_bytes(runner, budget) // 2 // len(parts)
                casts.enter_context(cast_once(runner.module, runner.runtime.dtype, room))
            return sampling.sample(decoder, batch, options)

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
        elif past.size + sum(other.size for other in self._pasts.values()) > _budget(view):
            reason = "the KV caches of those that wait would outgrow --token-budget"
        else:
            self._pasts[request.episode] = past
            return
        self._warn_once(reason, f"Episodes read their earlier turns again, as {reason}.")


def _mixture(request: SampleRequest) -> Mixture:
    return [(view, w) for view, w in request.models if w and isinstance(view, ModelView)]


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

    def logprobs(make: DecoderFactory) -> torch.Tensor:
        shared, apart, resumed = (make(runner, len(long.ids) + 6) for _ in range(3))
        steps = [
            shared.start([long, short, long]),
            shared.extend([0, 1, 2], [first, second, second]),
            shared.extend([1, 2], [first, first]),
            apart.start([short, long]),
            apart.extend([1], [second]),
        ]
        longer = replace(long, ids=np.append(long.ids, [second, first, first, second]))
        steps += [resumed.start([longer], [shared.past(1)]), resumed.extend([0], [first])]
        return torch.cat(steps).log_softmax(-1)

    differ = values_differ(logprobs(factory), logprobs(lambda *_: decoders.NoCacheDecoder(runner)))
    return "a cache changes its results" if differ else None
