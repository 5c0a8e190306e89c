"""The `Model` that plugins are handed: it splits requests by the budget, and remembers passes."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from objectives_core.contract.model import Model
from objectives_core.contract.randomness import new_stream
from objectives_core.contract.tokens import (
    Tokens,
    TokenSequence,
    rows_of,
    sequences_of,
    spread,
    to_run,
)
from objectives_core.errors import UsageError
from objectives_core.models import sampling
from objectives_core.models.abilities import cache_problem
from objectives_core.models.gate import Gate
from objectives_core.models.layout import split_by_budget
from objectives_core.models.mapping import Argument, map_chunks
from objectives_core.models.runner import Located, Runner, Unverified

# A key-value cache is this many times smaller than what a pass keeps for backward.
_SAMPLING_BUDGETS = 16


@dataclass(frozen=True)
class Shared:
    """What the models of a run have in common."""

    tokenizer: Any
    max_length: int
    stop_ids: frozenset[int]
    vocabulary: int
    warn: Callable[[str], None]


class Handle(Model):
    def __init__(self, runner: Runner, role: str, shared: Shared, *, trained: bool) -> None:
        self.runner, self.tokenizer = runner, shared.tokenizer
        self.max_length, self.stop_ids = shared.max_length, shared.stop_ids
        self._role, self._shared, self._trained = role, shared, trained
        # Both by whether there is a graph; results also by temperature.
        self._results: dict[tuple[float, bool], dict[TokenSequence, Tensor]] = {}
        self._passes: dict[bool, dict[Hashable, Located]] = {False: {}, True: {}}
        self._gate, self._handed_out = Gate(runner, role), False

    @property
    def module(self) -> Any:  # type: ignore[override]
        """Whoever holds it may switch an adapter or move weights, so passes are then not reused."""
        self._handed_out = True
        return self.runner.module

    def forget(self, *, whole_batch: bool = True) -> None:
        """After a micro-batch a graph is spent. A frozen model's results hold for the batch."""
        self._passes = {False: {}, True: {}}
        if self._trained or self._handed_out or whole_batch:
            self._results.clear()
        if whole_batch:
            self._handed_out = False

    def precision_of_module(self) -> AbstractContextManager[Any]:
        """The verbs apply the run's precision. A model that has none gets it around each hook."""
        return self.runner.autocast() if isinstance(self.runner, Unverified) else nullcontext()

    def _logprobs(self, fields: tuple[Tokens, ...], temperature: float) -> tuple[Tensor, ...]:
        self._gate.check("logprobs", fields, temperature)
        known = self._results.setdefault((temperature, self._with_grad), {})
        with torch.set_grad_enabled(self._with_grad):
            for sequences in self._groups(fields, but=known):
                known.update(self.runner.logprobs(self._locate(sequences), temperature))
        return tuple(spread(field, self._in_order(field, known)) for field in fields)

    def _scores(self, fields: tuple[Tokens, ...]) -> tuple[Tensor, ...]:
        self._gate.check("scores", fields)
        known = self._results.setdefault((1.0, self._with_grad), {})
        with torch.set_grad_enabled(self._with_grad):
            for sequences in self._groups(fields, but=known):
                known.update(zip(sequences, self.runner(sequences), strict=True))
        found = [(field.lengths > 0, self._in_order(field, known)) for field in fields]
        return tuple(v.new_zeros(has.shape).index_put((has.to(v.device),), v) for has, v in found)

    def map_logits(
        self,
        function: Callable[..., Tensor],
        field: Tokens,
        /,
        *others: Model | Tensor,
        temperature: float = 1.0,
    ) -> Tensor:
        sources = [self._source(other, field, temperature) for other in (self, *others)]
        if not field.lengths.any():
            # The function alone knows the result's trailing axes.
            nothing = map_chunks(function, [source([]) for source in sources])
            return spread(field, nothing)
        found: dict[TokenSequence, Tensor] = {}
        for sequences in self._groups((field,), but={}):
            # This model last: frozen ones should not run beside a trained one's activations.
            arguments = [source(sequences) for source in reversed(sources)][::-1]
            values = map_chunks(function, arguments).split([len(s.scored) for s in sequences])
            found.update(zip(sequences, values, strict=True))
        return spread(field, self._in_order(field, found))

    def sample(
        self, prompts: Tokens, /, *, max_new_tokens: int, temperature: float = 1.0
    ) -> Tokens:
        self._gate.check_verb("sample", (prompts,))
        if max_new_tokens < 1 or not 0 <= temperature < math.inf:
            raise UsageError("sample needs max_new_tokens from 1 and a temperature from 0.")
        prompts.followed_by([[]] * len(prompts))  # It refuses lists and patterns.
        requests = [self._request(each.ids, max_new_tokens) for each in sequences_of(prompts)]
        longest = max(len(r.prompt) for r in requests) + max(r.most for r in requests)
        cached = longest < (self.runner.plan.alone_from or math.inf) and self._cache_works
        decoder = partial(sampling.Cached if cached else sampling.Rereading, self.runner)
        rules = sampling.Rules(temperature, self.stop_ids, self._shared.vocabulary)
        budget = _SAMPLING_BUDGETS * self.runner.limits.token_budget
        completions: dict[int, list[int]] = {}
        with torch.no_grad():
            for group in sampling.decoded_together(requests, budget, self.max_length):
                drawn = sampling.sample(decoder, [requests[row] for row in group], rules)
                completions.update(zip(group, drawn, strict=True))
        return prompts.followed_by([completions[row] for row in range(len(prompts))])

    @property
    def _with_grad(self) -> bool:
        return self._trained and torch.is_grad_enabled()

    def _groups(
        self, fields: Sequence[Tokens], but: dict[TokenSequence, Tensor]
    ) -> Iterator[list[TokenSequence]]:
        """A micro-batch already fits the budget; the whole batch in `prepare` does not."""
        rows: list[list[TokenSequence]] = [[] for _ in range(max(map(len, fields)))]
        for field in fields:
            for row, sequences in zip(rows, rows_of(field), strict=False):
                row += [s for s in sequences if len(s.scored) and s not in but]
        rows = [row for row in rows if row]
        budget, layout = self.runner.limits.token_budget, self.runner.plan.layout
        for group in split_by_budget([to_run(row) for row in rows], layout, budget):
            yield list(dict.fromkeys(sequence for row in group for sequence in rows[row]))

    def _locate(self, sequences: list[TokenSequence]) -> dict[TokenSequence, Located]:
        """Each sequence's states, from a remembered pass where one covers it."""
        with_grad, found = self._with_grad, {}
        if self._handed_out:
            self._passes = {False: {}, True: {}}
        for each in to_run(sequences):
            for passes in [self._passes[True], *([] if with_grad else [self._passes[False]])]:
                if each.key in passes and len(passes[each.key].path) >= len(each.inputs):
                    found[each.key] = passes[each.key]
        if missing := [each for each in to_run(sequences) if each.key not in found]:
            if not with_grad:
                self._passes[False] = {}  # Only the latest, or `prepare` would keep them all.
            fresh = {each.key: at for each, at in self.runner.locate(missing).items()}
            if with_grad or self.runner.plan.squash is not None:
                self._passes[with_grad].update(fresh)
            found.update(fresh)
        return {sequence: found[sequence.key] for sequence in sequences}

    def _source(
        self, other: object, field: Tokens, temperature: float
    ) -> Callable[[list[TokenSequence]], Argument]:
        """How to get one argument of a mapped function for some of the field's sequences."""
        if isinstance(other, Handle):
            other._gate.check("map_logits", (field,), temperature)
            return partial(other._logits_of, temperature=temperature)
        if not isinstance(other, Tensor) or other.shape[: field.mask.ndim] != field.mask.shape:
            raise UsageError(
                "After the field, map_logits takes models, and tensors whose shape starts with "
                f"the field's, {list(field.mask.shape)}."
            )
        every = sequences_of(field)
        if len(set(every)) < len(every):
            raise UsageError("map_logits takes no tensors for a field that repeats a row.")
        flat = other.to(self.runner.device)[field.mask.to(self.runner.device)]
        parts = dict(zip(every, flat.split([len(s.scored) for s in every]), strict=True))
        return lambda sequences: Argument(torch.cat([flat[:0], *(parts[s] for s in sequences)]))

    def _logits_of(self, sequences: list[TokenSequence], temperature: float) -> Argument:
        if not sequences:
            width = self.runner.module.config.get_text_config().vocab_size
            none = torch.zeros(0, width, device=self.runner.device, requires_grad=self._with_grad)
            return Argument(none, lambda logits: logits)
        with torch.set_grad_enabled(self._with_grad):
            states = [
                at.states.index_select(0, self.runner.tensor(at.path[sequence.sources]))
                for sequence, at in self._locate(sequences).items()
            ]
            return Argument(torch.cat(states), self.runner.head(temperature))

    def _in_order(self, field: Tokens, known: dict[TokenSequence, Tensor]) -> Tensor:
        parts = [known[sequence] for sequence in sequences_of(field) if len(sequence.scored)]
        # This keeps a field with nothing scored differentiable, like any other.
        nothing = torch.zeros(0, device=self.runner.device, requires_grad=self._with_grad)
        return torch.cat(parts or [nothing])

    def _request(self, prompt: Any, max_new_tokens: int) -> sampling.Request:
        if not 0 < len(prompt) < self.max_length:
            raise UsageError(
                f"A prompt to sample from has {len(prompt)} tokens; it needs at least 1, and "
                f"fewer than --max-length {self.max_length}."
            )
        generator = new_stream(self._role.encode() + prompt.tobytes(), self.runner.device)
        most = min(max_new_tokens, self.max_length - len(prompt))
        return sampling.Request(prompt, most, generator)

    @cached_property
    def _cache_works(self) -> bool:
        if problem := cache_problem(self.runner):
            self._shared.warn(f"The {self._role} samples slowly, with no cache, as {problem}.")
        return problem is None
