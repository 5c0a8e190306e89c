"""The decoding loop: batch requests by KV cache size, and draw tokens until each stops."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from objectives_core.contract.sampler import SampleRequest
from objectives_core.contract.tokens import TokenSequence
from objectives_core.generation.decoders import Decoder, Past
from objectives_core.models.tokenizer import Vocabulary

# Top-p sorts only this many logits, unless they hold less than its mass.
_LIKELY_NUCLEUS = 512


@dataclass(frozen=True)
class Request:
    prompt: TokenSequence
    max_new_tokens: int  # At least 1.
    seed: int
    past: Past | None = None
    """The KV cache of the prompt's first tokens."""
    keep: Callable[[Past | None], None] | None = None
    """Takes the row's KV cache when it finishes."""

    @property
    def tokens(self) -> int:
        return len(self.prompt.ids) + self.max_new_tokens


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
    """Return the length that a batch can reach once every prompt is padded to the longest."""
    max_prompt_length = max(len(request.prompt.ids) for request in requests)
    return max_prompt_length + max(request.max_new_tokens for request in requests)


def batch_requests(requests: Sequence[Request], budget: int, max_length: int) -> list[list[int]]:
    """Group request indices so that each padded KV cache fits `budget` tokens and `max_length`.

    Requests with the same prompt stay together, unless they alone exceed the budget.
    """
    by_prompt = group_by_prompt(request.prompt for request in requests)
    groups: list[list[int]] = []
    for indices in sorted(by_prompt, key=lambda same: -len(requests[same[0]].prompt.ids)):
        size = max(1, budget // requests[indices[0]].tokens)
        for part in (indices[start : start + size] for start in range(0, len(indices), size)):
            group = [*groups[-1], *part] if groups else part
            length = max_padded_length([requests[index] for index in group])
            if groups and length <= max_length and len(group) * length <= budget:
                groups[-1] = group
            else:
                groups.append(part)
    return groups


def sample(
    decoder: Decoder, requests: Sequence[Request], options: SamplingOptions
) -> list[list[int]]:
    completions: list[list[int]] = [[] for _ in requests]
    active = list(range(len(requests)))
    logits = decoder.start([r.prompt for r in requests], [r.past for r in requests])
    generators = [torch.Generator(logits.device).manual_seed(r.seed) for r in requests]
    while True:
        for token in options.media_ids:
            logits[:, token] = -math.inf
        logits = _cut_tail(logits[:, : options.vocab_size], options)
        tokens = _gumbel_max(logits, [generators[i] for i in active], options.temperature)
        unfinished = []
        for row, (index, token) in enumerate(zip(active, tokens, strict=True)):
            request, completion = requests[index], completions[index]
            completion.append(token)
            if len(completion) < request.max_new_tokens and not options.stops(completion):
                unfinished.append(row)
            elif request.keep is not None:
                request.keep(decoder.past(row))
        if not unfinished:
            return completions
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


def _gumbel_max(logits: Tensor, generators: list[torch.Generator], temperature: float) -> list[int]:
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
