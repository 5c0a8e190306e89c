"""The decoding loop: batch requests by KV cache size, and draw tokens until each stops."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from objectives_core.contract.sampler import SampleRequest
from objectives_core.contract.tokens import TokenSequence
from objectives_core.generation.decoders import Decoder, Past
from objectives_core.models.tokenizer import Vocabulary

# Top-p sorts only this many logits, unless they hold less than its mass.
_LIKELY_NUCLEUS = 512


@dataclass(eq=False)
class Request:
    """A row that is being sampled. It can leave a batch, and go on in a later one."""

    prompt: TokenSequence
    max_new_tokens: int  # At least 1.
    seed: int
    past: Past | None = None
    """The KV cache of its first tokens."""
    keep: Callable[[Past | None], None] | None = None
    """Takes the row's KV cache when it finishes."""
    completion: list[int] = field(default_factory=list)
    generator: torch.Generator | None = None

    @property
    def so_far(self) -> TokenSequence:
        if not self.completion:
            return self.prompt
        return replace(self.prompt, ids=np.append(self.prompt.ids, self.completion))

    @property
    def shared(self) -> tuple[Hashable, int]:
        """Identify the first tokens that a static KV cache can store once, and count them."""
        if self.past is None:
            return self.prompt.key, len(self.prompt.ids)
        return (self.past.shared, self.past.shared.length) if self.past.shared else (self, 0)


@dataclass(frozen=True)
class SamplingOptions:
    temperature: float
    top_p: float
    top_k: int
    min_p: float
    stop: tuple[str, ...]
    stop_ids: frozenset[int]
    tokenizer: Any
    vocab_size: int
    """The vocabulary size. Higher ids are never sampled, as some model of the run lacks them."""
    media_ids: tuple[int, ...] = ()
    pause_at: int = 0
    """When only this many rows are left, return, so that waiting ones can join them."""

    @classmethod
    def of(cls, request: SampleRequest, vocabulary: Vocabulary) -> Self:
        cuts, stops = (
            (request.top_p, request.top_k, request.min_p),
            (request.stop, request.stop_ids),
        )
        return cls(
            request.temperature,
            *cuts,
            *stops,
            vocabulary.tokenizer,
            vocabulary.size,
            vocabulary.media_ids,
        )

    def stops(self, completion: list[int]) -> bool:
        """Whether the completion's last token is a stop token, or completes a stop string."""
        if completion[-1] in self.stop_ids or not self.stop:
            return completion[-1] in self.stop_ids
        # A token has at least one byte. One more keeps a leading space, which decoding may drop.
        tail = completion[-1 - max(len(text.encode()) for text in self.stop) :]
        decoded = self.tokenizer.decode(tail, clean_up_tokenization_spaces=False)
        return any(text in decoded for text in self.stop)


def group_by_prompt(prompts: Iterable[TokenSequence]) -> list[list[int]]:
    """Group the indices of equal prompts, in order of first appearance."""
    groups: dict[object, list[int]] = {}
    for index, prompt in enumerate(prompts):
        groups.setdefault(prompt.key, []).append(index)
    return list(groups.values())


def max_padded_length(requests: Sequence[Request]) -> int:
    """Return the length that a batch can reach once every row is padded to the longest."""
    longest = max(len(request.prompt.ids) + len(request.completion) for request in requests)
    return longest + max(request.max_new_tokens - len(request.completion) for request in requests)


def cache_tokens(requests: Sequence[Request], shares_prompts: bool) -> int:
    """Count the tokens of a batch's padded KV cache."""
    if not shares_prompts:
        return len(requests) * max_padded_length(requests)
    shared = dict(request.shared for request in requests)
    room = max(request.max_new_tokens - len(request.completion) for request in requests)
    own = max(
        len(r.prompt.ids) - r.shared[1] + (r.max_new_tokens if r.completion else room)
        for r in requests
    )
    return len(shared) * max(shared.values()) + len(requests) * own


def next_batch(
    waiting: Sequence[Request], budget: int, max_length: int, shares_prompts: bool
) -> list[Request]:
    """Take requests, those with a past and then the longest first, while their KV cache fits.

    Requests with the same prompt stay together, unless they alone exceed the budget.
    """

    def fits(requests: list[Request]) -> bool:
        is_short = shares_prompts or max_padded_length(requests) <= max_length
        return is_short and cache_tokens(requests, shares_prompts) <= budget

    groups: dict[Hashable, list[Request]] = {}
    for request in sorted(waiting, key=lambda r: (r.past is None, -len(r.prompt.ids))):
        groups.setdefault(request.shared[0], []).append(request)
    first, *others = groups.values()
    batch = next((first[:n] for n in range(len(first), 1, -1) if fits(first[:n])), first[:1])
    for group in others if len(batch) == len(first) else ():
        if not fits(batch + group):
            break
        batch += group
    return batch


def sample(
    decoder: Decoder, requests: Sequence[Request], options: SamplingOptions
) -> list[list[int]]:
    """Return the completions. One that is paused is left with a `past` to go on from."""
    logits = decoder.start([r.so_far for r in requests], [r.past for r in requests])
    for request in requests:
        request.generator = request.generator or torch.Generator(logits.device).manual_seed(
            request.seed
        )
        request.past = None
    active = list(requests)
    while True:
        for token in options.media_ids:
            logits[:, token] = -math.inf
        logits = _cut_tail(logits[:, : options.vocab_size], options)
        tokens = _gumbel_max(logits, [r.generator for r in active], options.temperature)
        unfinished = []
        for row, (request, token) in enumerate(zip(active, tokens, strict=True)):
            (completion := request.completion).append(token)
            if len(completion) < request.max_new_tokens and not options.stops(completion):
                unfinished.append(row)
            elif request.keep is not None:
                request.keep(decoder.past(row))
        if len(unfinished) <= options.pause_at:
            for row in unfinished:
                request, past = active[row], decoder.past(row)
                room = request.max_new_tokens - len(request.completion)
                request.past = past and replace(past, room=room)
            return [request.completion for request in requests]
        active = [active[row] for row in unfinished]
        logits = decoder.extend(unfinished, [tokens[row] for row in unfinished])


def _cut_tail(logits: Tensor, options: SamplingOptions) -> Tensor:
    """Apply top-k, top-p and min-p, in transformers' order. Ties at a cut-off are all kept."""
    temperature, vocab_size = options.temperature, logits.shape[1]
    if temperature == 0:
        return logits
    if 0 < options.top_k < vocab_size:
        logits = logits.masked_fill(logits < logits.topk(options.top_k).values[:, -1:], -math.inf)
    if options.top_p < 1:
        total = (logits / temperature).logsumexp(-1, keepdim=True)
        for count in dict.fromkeys([min(_LIKELY_NUCLEUS, vocab_size), vocab_size]):
            top = logits.topk(count).values
            is_short = (top / temperature - total).exp().cumsum(-1) < options.top_p
            if not is_short[:, -1].any():
                break
        last = is_short.sum(-1, keepdim=True).clamp(max=count - 1)
        logits = logits.masked_fill(logits < top.gather(1, last), -math.inf)
    if options.min_p > 0:
        floor = logits.amax(-1, keepdim=True) + temperature * math.log(options.min_p)
        logits = logits.masked_fill(logits < floor, -math.inf)
    return logits


def _gumbel_max(
    logits: Tensor, generators: Sequence[torch.Generator | None], temperature: float
) -> list[int]:
    """Sample from `[rows, vocab]` by Gumbel-max, which rounding in the logits rarely affects.

    Sampling a block of ids and then an id in it takes only 2·sqrt(vocab) random numbers per row.
    """
    if temperature == 0:
        return logits.argmax(-1).tolist()
    rows, side = len(logits), math.isqrt(logits.shape[1] - 1) + 1
    blocks = pad(logits, (0, side * side - logits.shape[1]), value=-math.inf)
    blocks = blocks.sub_(logits.amax(-1, keepdim=True)).div_(temperature).view(rows, side, side)
    noise = logits.new_empty(rows, 2, side)
    for row, generator in zip(noise, generators, strict=True):
        row.exponential_(generator=generator)
    noise = noise.clamp_(min=1e-30).log_()
    block = (blocks.exp().sum(-1).log_() - noise[:, 0]).argmax(-1)
    chosen = blocks[torch.arange(rows, device=logits.device), block]
    return (block * side + (chosen - noise[:, 1]).argmax(-1)).tolist()
