"""The `Model` that plugins are handed."""

import math
from typing import Any

import torch
from torch import Tensor

from objectives_core.contract.model import Model
from objectives_core.contract.tokens import Tokens, TokenSequence, rows_of, sequences_of, spread
from objectives_core.errors import UsageError
from objectives_core.models.layout import split_by_budget
from objectives_core.models.runner import Runner


class Handle(Model):
    def __init__(self, runner: Runner, tokenizer: Any, *, trained: bool) -> None:
        self.runner, self.module, self.tokenizer = runner, runner.module, tokenizer
        self._trained = trained
        self._remembered: dict[tuple[float, bool], dict[TokenSequence, Tensor]] = {}

    def forget(self) -> None:
        """Results hold for one micro-batch: after it their graph is spent and weights may move."""
        self._remembered.clear()

    def _logprobs(self, fields: tuple[Tokens, ...], temperature: float) -> tuple[Tensor, ...]:
        _check(fields, temperature)
        with_grad = self._trained and torch.is_grad_enabled()
        known = self._remembered.setdefault((temperature, with_grad), {})
        rows: list[list[TokenSequence]] = [[] for _ in range(max(map(len, fields)))]
        for field in fields:
            for row, sequences in zip(rows, rows_of(field), strict=False):
                row += [s for s in sequences if len(s.scored) and s not in known and s not in row]
        rows = [row for row in rows if row]
        # A micro-batch already fits the budget; the whole batch in `prepare` does not.
        budget, layout = self.runner.limits.token_budget, self.runner.plan.layout
        with torch.set_grad_enabled(with_grad):
            for group in split_by_budget(rows, layout, budget):
                sequences = tuple(sequence for row in group for sequence in rows[row])
                known.update(zip(sequences, self.runner(sequences, temperature), strict=True))
        # This keeps a field with nothing scored differentiable, like any other.
        nothing = torch.zeros(0, device=self.runner.device, requires_grad=with_grad)
        return tuple(
            spread(
                field, torch.cat([nothing, *(known.get(s, nothing) for s in sequences_of(field))])
            )
            for field in fields
        )


def _check(fields: tuple[Tokens, ...], temperature: float) -> None:
    if not fields or not all(isinstance(field, Tokens) for field in fields):
        raise UsageError("logprobs takes token fields, as in `policy.logprobs(batch.chosen)`.")
    if not (math.isfinite(temperature) and temperature > 0):
        raise UsageError(f"logprobs needs a temperature above 0, not {temperature}.")
    if any(len(s.scored) and s.scored[0] == 0 for field in fields for s in sequences_of(field)):
        raise UsageError(
            "logprobs got a field whose first token is scored, as a Prompt's is, but nothing "
            "comes before that token to predict it. In `prepare`, build Tokens that leave it out."
        )
