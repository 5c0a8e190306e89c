"""`Model.sample`: turn prompts into requests, get them sampled, and return token sequences.

Requests go to the built-in sampler, split over the ranks, or to the user's `--sampler`. With an
environment or tools, a prompt of the dataset starts an episode instead.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from objectives_core.contract.objective import POLICY
from objectives_core.contract.randomness import stream_seed
from objectives_core.contract.rollout import Rollout
from objectives_core.contract.sampler import Sample, SampleRequest
from objectives_core.contract.tokens import Tokens, TokenSequence, sequences_of, tokens_from_rows
from objectives_core.episodes.play import EpisodePlayer, Generate, Job, Row
from objectives_core.errors import UsageError, name_rows
from objectives_core.generation.prefetch import Prefetcher
from objectives_core.generation.sampler import NativeSampler
from objectives_core.generation.served import NO_MIXTURES, ServedPolicy
from objectives_core.models.context import StepContext
from objectives_core.models.language_model import ModelView
from objectives_core.models.packing import balance_load
from objectives_core.models.sample_options import SampleOptions

Mixture = Sequence[tuple[ModelView, float]]


@dataclass(frozen=True)
class RolloutRunner:
    native: NativeSampler
    warn_once: Callable[[str, str], None]
    defaults: SampleOptions
    player: EpisodePlayer | None = None
    served: ServedPolicy | None = None
    prefetcher: Prefetcher = field(default_factory=Prefetcher)

    def sample(self, mixture: Mixture, prompts: Tokens, options: SampleOptions) -> Tokens:
        view, options = mixture[0][0], options.with_defaults(self.defaults)
        jobs = [self._job(view, prompt, options) for prompt in sequences_of(prompts)]
        if jobs and self._is_served(mixture):
            sequences = self._on_server(view, jobs, options)
        else:
            sequences = self._on_ranks(mixture, jobs)
        if view.context.phase == "prepare":
            _log_episodes(view.context, sequences)
        rows = tuple((sequence,) for sequence in sequences)
        return tokens_from_rows(rows, grouped=False, device=prompts.lengths.device)

    def prefetch(self, policy: ModelView) -> None:
        """Start on the server what the last batch asked of it, for the prompts of the next one."""
        assert self.served is not None
        planned = self.prefetcher.plan(policy.context.prompts)
        if jobs := [self._job(policy, prompt, options) for prompt, options in planned]:
            self.served.update(policy, jobs[0].prompt)
            work = partial(self._complete, policy, self.served.generate, jobs)
            self.prefetcher.start(planned, self.served.in_background(work))

    def close(self) -> None:
        if self.served is not None:
            self.served.close()

    def _job(self, view: ModelView, prompt: TokenSequence, options: SampleOptions) -> Job:
        vocabulary, row = view.model.vocabulary, self._row_of(prompt, view.context)
        limit = vocabulary.sampling_limit
        if not 0 < len(prompt.ids) < limit:
            raise UsageError(
                f"A prompt to sample from has {len(prompt.ids)} tokens; it needs at least 1, and "
                f"fewer than --max-length {limit}."
            )
        if (room := limit - len(prompt.ids)) < options.max_new_tokens:
            self.warn_once(
                "no room",
                f"max_new_tokens is {options.max_new_tokens}, but a prompt leaves room for only "
                f"{room}: --max-length, or else the model's own limit, is {limit}. "
                "This is said once.",
            )
        owner = view.model.role.encode() + prompt.content.tobytes()
        request = SampleRequest(
            prompt=prompt.ids.tolist(),
            max_new_tokens=min(options.max_new_tokens, room),
            seed=stream_seed(owner if row is None else b"%d %b" % (row.index, owner)),
            temperature=options.temperature,
            top_p=options.top_p or 1.0,
            top_k=options.top_k or 0,
            min_p=options.min_p or 0.0,
            stop=options.stop or (),
            stop_ids=vocabulary.stop_ids,
            images=prompt.images,
        )
        return Job(prompt, request, row)

    def _row_of(self, prompt: TokenSequence, context: StepContext) -> Row | None:
        """Find the row whose episode this prompt starts. A plugin may have rebuilt it from ids."""
        if self.player is None or context.raw_rows is None:
            return None
        same = [prompt] if prompt.row is not None else context.prompts
        rows = sorted({s.row for s in same if s.row is not None and s.key == prompt.key})
        if len(rows) > 1:
            raise UsageError(
                f"`sample` got a prompt that was rebuilt from ids, and that {name_rows(rows)} "
                "share, so its episode has no row. Select prompts as in `batch.prompt[rows]`."
            )
        if not rows:
            self.warn_once(
                "no episode",
                "`sample` got a prompt that is not one of the batch's. It gets a single "
                "completion, with no environment or tools. This is said once.",
            )
            return None
        return Row(rows[0], *context.raw_rows(rows)[0])

    def _is_served(self, mixture: Mixture) -> bool:
        view = mixture[0][0]
        if self.served is None or all(v.model.role != POLICY for v, _ in mixture):
            return False
        if any(weight for _, weight in mixture[1:]):
            raise UsageError(NO_MIXTURES)
        if view.context.dist.world_size > 1 and not view.context.is_collective:
            raise UsageError("With --sampler and several processes, sample in `prepare`.")
        if view.model.role == POLICY and view.model.watch.exposed:
            self.warn_once(
                "not served",
                "The objective holds `policy.module`, and what it does to it may not reach "
                "--sampler. So the built-in sampler is used from here on.",
            )
        return view.model.role == POLICY and not view.model.watch.exposed

    def _on_server(
        self, view: ModelView, jobs: list[Job], options: SampleOptions
    ) -> list[TokenSequence]:
        assert self.served is not None
        dist, is_training = view.context.dist, view.context.num_updates > 0
        prompts, done = [job.prompt for job in jobs], dict[int, TokenSequence]()
        if is_training:
            if self.prefetcher.has_started:
                self.served.write(view)  # For the next batch, while this one's samples still come.
            dist.on_main(partial(self.prefetcher.take, prompts, options, done))
            self.prefetcher.note(prompts, options)
        if dist.on_main(lambda: len(done) < len(jobs)):
            self.served.update(view, prompts[0])

        def complete() -> dict[int, TokenSequence]:
            assert self.served is not None
            if rest := [number for number in range(len(jobs)) if number not in done]:
                sequences = self._complete(view, self.served.generate, [jobs[n] for n in rest])
                done.update(zip(rest, sequences, strict=True))
            return done

        merged = dist.on_main(complete) | done  # The main rank's own hold the environments.
        return [merged[number] for number in range(len(jobs))]

    def _on_ranks(self, mixture: Mixture, jobs: list[Job]) -> list[TokenSequence]:
        view, dist = mixture[0][0], mixture[0][0].context.dist
        jobs = [replace(job, request=replace(job.request, models=tuple(mixture))) for job in jobs]
        done: dict[int, TokenSequence] = {}

        def complete(numbers: Sequence[int]) -> dict[int, TokenSequence]:
            # Episodes keep their KV caches between turns, so only a batch of them plays at a time.
            waves: Sequence[Sequence[int]] = [range(len(numbers))]
            if any(job.row for job in jobs):
                waves = self.native.batches([jobs[n].request for n in numbers])
            for wave in ([numbers[n] for n in wave] for wave in waves):
                sequences = self._complete(view, self.native.generate, [jobs[n] for n in wave])
                done.update(zip(wave, sequences, strict=True))
            return done

        if view.context.is_collective:
            own = _split_across_ranks(jobs, dist.world_size)[dist.rank]
            parts = dist.run_and_gather(partial(complete, own))
            done = {number: s for part in parts for number, s in part.items()} | done
        else:
            complete(range(len(jobs)))
        return [done[number] for number in range(len(jobs))]

    def _complete(
        self, view: ModelView, generate: Generate, jobs: list[Job]
    ) -> list[TokenSequence]:
        """Uses neither a model nor a collective itself, so it can run in the background."""
        single, episodes = ([j for j in jobs if (j.row is None) is flag] for flag in (True, False))
        samples = generate([job.request for job in single]) if single else []
        completed, played = map(_completed, single, samples), iter(list[TokenSequence]())
        if self.player is not None and episodes:
            limit = view.model.vocabulary.sampling_limit
            played = iter(self.player.play(episodes, generate, limit))
        return [next(completed if job.row is None else played) for job in jobs]


def _completed(job: Job, sample: Sample) -> TokenSequence:
    prompt, finished = job.prompt, sample.finish_reason == "stop"
    ids = np.concatenate([prompt.ids, np.asarray(sample.ids, np.int64)])
    sequence = TokenSequence(ids, np.arange(len(prompt.ids), len(ids)), images=prompt.images)
    if sample.logprobs is None and finished != job.request.stop_ids.isdisjoint(sample.ids):
        return sequence  # Its tokens say it all.
    logprobs = None if sample.logprobs is None else np.asarray(sample.logprobs, np.float32)
    return replace(sequence, rollout=Rollout(prompt.ids, finished, logprobs))


def _split_across_ranks(jobs: Sequence[Job], world_size: int) -> list[list[int]]:
    """Jobs with the same prompt go to one rank, which prefills it once."""
    groups: dict[object, list[int]] = {}
    for number, job in enumerate(jobs):
        groups.setdefault((job.prompt.key, job.row and job.row.index), []).append(number)
    members, first = list(groups.values()), [jobs[group[0]].request for group in groups.values()]
    costs = [
        len(g) * (len(r.prompt) + r.max_new_tokens) for g, r in zip(members, first, strict=True)
    ]
    return [sorted(n for i in ids for n in members[i]) for ids in balance_load(costs, world_size)]


def _log_episodes(context: StepContext, sequences: Sequence[TokenSequence]) -> None:
    """Log the mean of each count, over all the episodes of the step so far."""
    episodes = (s.rollout.episode for s in sequences if s.rollout and s.rollout.episode)
    counts = context.episode_counts
    counts += [episode.counts for episode in episodes]
    for name in counts[0] if counts else ():
        context.logged[name] = sum(row[name] for row in counts) / len(counts)
