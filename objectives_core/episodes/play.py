"""Play episodes side by side, a turn at a time: sample for all, then answer all.

Each episode is one growing token sequence. The policy's ids are appended as they were drawn, and
observations after them, unscored. Which requests are batched never depends on timing.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import wait
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from objectives_core.contract.rollout import Episode, Rollout
from objectives_core.contract.sampler import Sample, SampleRequest
from objectives_core.contract.tokens import TokenSequence
from objectives_core.data.encoder import Encoder
from objectives_core.data.images import slots, stored
from objectives_core.data.messages import Conversation
from objectives_core.data.replies import chat_options, encode_row
from objectives_core.episodes.chat import EpisodeChat
from objectives_core.episodes.session import Limits, Session
from objectives_core.episodes.spec import EpisodeSpec
from objectives_core.errors import TrainingError, name_rows
from objectives_core.threads import in_thread, side_by_side

Generate = Callable[[Sequence[SampleRequest]], Sequence[Sample]]
_SECONDS_TO_CLOSE_ON_CTRL_C = 1


@dataclass(frozen=True)
class Row:
    """The dataset row that an episode starts from."""

    index: int
    prompt: Any
    columns: dict[str, Any]


@dataclass(frozen=True)
class Job:
    """A prompt to complete, or with a `row` to play an episode from."""

    prompt: TokenSequence
    request: SampleRequest
    row: Row | None = None


@dataclass(frozen=True)
class EpisodePlayer:
    spec: EpisodeSpec
    limits: Limits
    chat: EpisodeChat
    encoder: Encoder
    warn_once: Callable[[str, str], None]

    def play(self, jobs: Sequence[Job], generate: Generate, max_length: int) -> list[TokenSequence]:
        episodes = [_Playing(self, job, max_length) for job in jobs]
        patience = None
        try:
            texts = side_by_side(episode.reset for episode in episodes)
            for episode, text in zip(episodes, texts, strict=True):
                episode.begin(text)
            active = episodes
            while active:
                samples = generate([episode.request() for episode in active])
                asks = [e.add_turn(sample) for e, sample in zip(active, samples, strict=True)]
                for episode, answer in zip(active, side_by_side(asks), strict=True):
                    episode.observe(answer)
                side_by_side(episode.session.finish for episode in active if episode.is_over)
                active = [episode for episode in active if not episode.is_over]
        except KeyboardInterrupt:  # `close` may be queued behind a call that hangs.
            patience = _SECONDS_TO_CLOSE_ON_CTRL_C
            raise
        finally:  # An error in `close` would hide the one that ended the episodes.
            wait([in_thread(episode.session.close) for episode in episodes], patience)
        return [episode.sequence() for episode in episodes]


class _Identity:
    """`SampleRequest.episode`. A sampler's KV cache for an episode is freed with this object."""


class _Playing:
    def __init__(self, player: EpisodePlayer, job: Job, max_length: int) -> None:
        assert job.row is not None
        self._player, self._job, self._row, self._max_length = player, job, job.row, max_length
        self.session = Session(player.spec, player.limits, job.row.index, player.warn_once)
        self._identity: _Identity | None = _Identity()
        self._start, messages = job.prompt, list(job.row.prompt or ())
        self._prompt = slots.in_raw_prompt(messages, job.row.columns, job.prompt.images)
        self._ids: list[int] = []
        self._scored: list[int] = []
        self._samples: list[Sample] = []
        self._messages: Conversation = []
        self._texts: list[str] = []
        self._finished, self._out_of_turns = True, False

    @property
    def is_over(self) -> bool:
        return self._identity is None

    def reset(self) -> str:
        return self.session.reset(deepcopy({"prompt": self._row.prompt} | self._row.columns))

    def begin(self, text: str) -> None:
        """Add the text from `reset` to the prompt's last user turn."""
        if not isinstance(self._row.prompt, list):
            raise self._error("it is token ids, but an episode needs the prompt's text")
        if not (text or any(message["content"] for message in self._prompt[-1:])):
            raise self._error("it has no 'prompt', and `reset` gave no text in its place")
        if text:
            users = [n for n, message in enumerate(self._prompt) if message["role"] == "user"]
            if users:
                last = self._prompt[users[-1]]
                self._prompt[users[-1]] = last | {"content": last["content"] + text}
            else:
                self._prompt.append({"role": "user", "content": text})
            try:
                encoder, columns = self._player.encoder, self._row.columns
                self._start = encode_row(encoder, self._prompt, [], columns, lambda _: None)[0]
            except ValueError as error:
                raise self._error(str(error)) from error
        self._ids = self._start.ids.tolist()
        if len(self._ids) >= self._max_length:
            raise self._error(
                f"with the text from `reset` it has {len(self._ids)} tokens, and needs fewer than "
                f"--max-length {self._max_length}"
            )

    def request(self) -> SampleRequest:
        first, per_turn = self._job.request, self._player.limits.turn_tokens
        return replace(
            first,
            prompt=list(self._ids),
            max_new_tokens=min(self._room, per_turn or self._room),
            seed=first.seed + len(self._samples),
            images=self._start.images,
            episode=self._identity,
        )

    def add_turn(self, sample: Sample) -> Callable[[], Conversation]:
        """Append the policy's turn, and return the call that answers it."""
        turn = self._player.chat.parse(self._ids, list(sample.ids), self._job.request.stop_ids)
        self._scored += range(len(self._ids), len(self._ids) + len(sample.ids))
        self._ids += sample.ids
        self._samples.append(sample)
        self._messages.append(turn.message)
        self._texts.append(turn.text)
        self._finished = sample.finish_reason == "stop"
        is_whole = self._finished or self._room > 0
        return partial(self.session.respond, deepcopy(turn.message), turn.malformed, is_whole)

    def observe(self, answer: Conversation) -> None:
        """Append the answer, unless the policy will have no turn in which to read it."""
        self._out_of_turns = bool(answer) and len(self._samples) == self._player.limits.turns
        if answer and not self._out_of_turns:
            ids = self._render(answer)
            if self._room > 0 and len(self._ids) + len(ids) < self._max_length:
                self._ids += ids
                self._messages += answer
                return
            self._finished = False
        elif len(self._samples[-1].ids) == self._player.limits.turn_tokens:
            # Earlier turns of this length count as whole, and it was not the tokens that ran out.
            self._finished |= self.session.is_done or self._out_of_turns
        self._identity = None

    def sequence(self) -> TokenSequence:
        session, by_turn = self.session, [sample.logprobs for sample in self._samples]
        counts = {"turns": len(by_turn), "out_of_turns": int(self._out_of_turns)} | session.counts
        conversation = stored.without_sources(self._prompt), self._messages, self._texts
        episode = Episode(*conversation, session.reward, counts, session.environment)
        known = [np.asarray(values, np.float32) for values in by_turn if values is not None]
        logprobs = np.concatenate(known) if len(known) == len(by_turn) else None
        rollout = Rollout(self._job.prompt.ids, self._finished, logprobs, episode)
        sequence = TokenSequence.of(self._ids, self._scored)
        return replace(sequence, images=self._start.images, rollout=rollout)

    @property
    def _room(self) -> int:
        """How many more tokens the policy may draw."""
        budget = self._job.request.max_new_tokens - len(self._scored)
        return min(budget, self._max_length - len(self._ids))

    def _render(self, answer: Conversation) -> list[int]:
        player, reply = self._player, list(self._samples[-1].ids)
        try:
            options = chat_options(self._row.columns, player.encoder.settings)
            return player.chat.observation(self._prompt + self._messages, answer, reply, options)
        except ValueError as error:
            raise self._error(f"an observation cannot be rendered, as {error}") from error

    def _error(self, reason: str) -> TrainingError:
        return TrainingError(f"The episode on {name_rows([self._row.index])} failed: {reason}.")
