"""Sampling from a model's own distribution. Its generation config has no say in it."""

import inspect
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from objectives_core.contract.tokens import Ints, TokenSequence
from objectives_core.models.layout import split_by_budget
from objectives_core.models.runner import Runner
from objectives_core.models.scorer import to_its_end
from objectives_core.models.sources import base_of


class Decoder(Protocol):
    """Some sequences as they grow. Both methods return the next logits, float32 `[rows, ids]`."""

    def start(self, prompts: Sequence[Ints]) -> Tensor: ...

    def extend(self, rows: list[int], tokens: list[int]) -> Tensor:
        """Keep only these rows, and add a token to each."""
        ...


class Cached:
    """The model's own key-value cache, over prompts that are padded on the left."""

    def __init__(self, runner: Runner) -> None:
        self._runner, self._cache = runner, None
        accepted = inspect.signature(base_of(runner.module).forward).parameters
        self._last_only = {"logits_to_keep": 1} if "logits_to_keep" in accepted else {}
        self._cache_name = "cache" if "cache" in accepted else "past_key_values"

    def start(self, prompts: Sequence[Ints]) -> Tensor:
        distinct = {prompt.tobytes(): prompt for prompt in prompts}
        lengths = np.array([len(prompt) for prompt in distinct.values()])
        width = int(lengths.max())
        ids = np.stack([np.pad(p, (width - len(p), 0), mode="edge") for p in distinct.values()])
        self._mask = self._runner.tensor(np.arange(width) >= width - lengths[:, None]).long()
        logits = self._run(self._runner.tensor(ids))
        rows = [list(distinct).index(prompt.tobytes()) for prompt in prompts]
        self._keep(rows)
        return logits[rows]

    def extend(self, rows: list[int], tokens: list[int]) -> Tensor:
        self._keep(rows)
        self._mask = pad(self._mask, (0, 1), value=1)
        return self._run(self._mask.new_tensor(tokens)[:, None])

    def _keep(self, rows: list[int]) -> None:
        if rows != list(range(len(self._mask))):
            cache: Any = self._cache
            cache.reorder_cache(self._mask.new_tensor(rows))
            self._mask = self._mask[rows]

    def _run(self, ids: Tensor) -> Tensor:
        positions = (self._mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        with self._runner.autocast():
            output = self._runner.module(
                input_ids=ids,
                attention_mask=self._mask,
                position_ids=positions,
                use_cache=True,
                **{self._cache_name: self._cache} | self._last_only,
            )
        self._cache = output[self._cache_name]
        logits: Tensor = output.logits[:, -1].float()
        return logits


class Rereading:
    """Runs each whole sequence again for every token: slow, and right for any model."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner

    def start(self, prompts: Sequence[Ints]) -> Tensor:
        self._sequences, runner = list(prompts), self._runner
        whole = [to_its_end(TokenSequence.of(ids, ())) for ids in prompts]
        last = {}
        rows, budget = [[each] for each in whole], runner.limits.token_budget
        for group in split_by_budget(rows, runner.plan.layout, budget):
            for each, found in runner.locate([whole[row] for row in group]).items():
                last[each] = found.states[found.path[each.sources]]
        return runner.head(1.0)(torch.cat([last[each] for each in whole]))

    def extend(self, rows: list[int], tokens: list[int]) -> Tensor:
        pairs = zip(rows, tokens, strict=True)
        return self.start([np.append(self._sequences[row], token) for row, token in pairs])


class Mixture:
    """A weighted mean of logits, which is the geometric mixture of the distributions."""

    def __init__(self, parts: Sequence[tuple[Decoder, float]]) -> None:
        self._decoders, self._weights = zip(*parts, strict=True)

    def start(self, prompts: Sequence[Ints]) -> Tensor:
        return self._mixed([decoder.start(prompts) for decoder in self._decoders])

    def extend(self, rows: list[int], tokens: list[int]) -> Tensor:
        return self._mixed([decoder.extend(rows, tokens) for decoder in self._decoders])

    def _mixed(self, logits: list[Tensor]) -> Tensor:
        width = min(each.shape[1] for each in logits)
        pairs = zip(self._weights, logits, strict=True)
        first, *rest = (weight * each[:, :width] for weight, each in pairs)
        mixed: Tensor = sum(rest, first)
        return mixed


@dataclass(frozen=True)
class Request:
    prompt: Ints
    most: int
    """New tokens, at least 1."""
    generator: torch.Generator

    @property
    def tokens(self) -> int:
        return len(self.prompt) + self.most


@dataclass(frozen=True)
class Rules:
    temperature: float
    stop_ids: frozenset[int]
    vocabulary: int
    """Ids from here on are never drawn, as some model of the run cannot read them."""


def by_prompt(prompts: Iterable[Ints]) -> list[list[int]]:
    """For each distinct prompt, in the order they first come: the places that hold it."""
    alike: dict[bytes, list[int]] = {}
    for place, prompt in enumerate(prompts):
        alike.setdefault(prompt.tobytes(), []).append(place)
    return list(alike.values())


def reach(requests: Sequence[Request]) -> int:
    """The length that they can grow to, if every prompt is padded to the longest."""
    return max(len(each.prompt) for each in requests) + max(each.most for each in requests)


def decoded_together(requests: Sequence[Request], budget: int, width: int) -> list[list[int]]:
    """Request numbers in groups whose padded cache stays within `budget` tokens and `width`.

    Those with one prompt stay together, unless they alone are over the budget.
    """
    alike = by_prompt(request.prompt for request in requests)
    groups: list[list[int]] = []
    for numbers in sorted(alike, key=lambda same: -len(requests[same[0]].prompt)):
        fit = max(1, budget // requests[numbers[0]].tokens)
        for part in (numbers[start : start + fit] for start in range(0, len(numbers), fit)):
            group = [*groups[-1], *part] if groups else part
            grows_to = reach([requests[number] for number in group])
            if groups and grows_to <= width and len(group) * grows_to <= budget:
                groups[-1] = group
            else:
                groups.append(part)
    return groups


def sample(decoder: Decoder, requests: Sequence[Request], rules: Rules) -> list[list[int]]:
    completions: list[list[int]] = [[] for _ in requests]
    active = list(range(len(requests)))
    logits = decoder.start([request.prompt for request in requests])
    while True:
        generators = [requests[number].generator for number in active]
        tokens = _draw(logits[:, : rules.vocabulary], generators, rules.temperature)
        rows = []
        for row, (number, token) in enumerate(zip(active, tokens, strict=True)):
            completions[number].append(token)
            if token not in rules.stop_ids and len(completions[number]) < requests[number].most:
                rows.append(row)
        if not rows:
            return completions
        active = [active[row] for row in rows]
        logits = decoder.extend(rows, [tokens[row] for row in rows])


def _draw(logits: Tensor, generators: list[torch.Generator], temperature: float) -> list[int]:
    """Gumbel-max draws, which rounding in the logits almost never changes.

    A block of ids is drawn first and then an id in it, which takes far fewer random numbers.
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
    return (block * side + (blocks[range(rows), block] - noise[:, 1]).argmax(-1)).tolist()
