"""One batch through an objective: prepare, split, loss and backward."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from objectives_core.contract.loss import Loss, checked, parts_of, weighted
from objectives_core.contract.objective import POLICY, REWARDS, STATE, Objective, call
from objectives_core.contract.randomness import streams_from
from objectives_core.contract.schema import Schema
from objectives_core.data.table import TokenTable
from objectives_core.errors import NotFiniteError, UsageError, name_rows
from objectives_core.models.handle import Handle
from objectives_core.models.layout import split_by_budget
from objectives_core.training.batches import Split, micro_batch, sequences_by_row
from objectives_core.training.rewarding import Judge, Reward
from objectives_core.training.tally import Tally

_TRAINING, _EVALUATION = 0, 1


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed torch for a while, and leave the caller's random state as it was."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.manual_seed(seed)
        yield


@dataclass(frozen=True)
class Engine:
    objective: Objective
    models: dict[str, Handle]
    seed: int
    rewards: tuple[Reward, ...] = ()
    state: dict[str, Any] = field(default_factory=dict)

    @property
    def policy(self) -> Handle:
        return self.models[POLICY]

    @property
    def device(self) -> torch.device:
        return self.policy.runner.device

    def accumulate(
        self, batch: Schema, step: int, table: TokenTable | None = None, *, prepared: bool = False
    ) -> dict[str, float]:
        """Add the gradient of the batch's loss to the policy's, and return loss and metrics.

        `table` has the rows' weights, and their columns for the rewards.
        """
        tally, given, differentiable = Tally(), self._given(table, self.state), False
        with torch.enable_grad(), self._batch(_TRAINING, step):
            batch = batch if prepared else self._prepare(batch, given)
            for share in self._shares(
                batch, given, None if table is None else table.weights, tally
            ):
                if share.requires_grad:
                    share.backward()
                    differentiable = True
        if not differentiable:
            raise UsageError(
                f"The loss of {self.objective.name} has no gradient. Compute it from `policy` "
                "inside `loss`: values from `prepare` and from other models are constants."
            )
        return tally.means() | _reward_means(given)

    def prepared(self, batch: Schema, step: int, table: TokenTable) -> Schema:
        """The first half of `accumulate`, for a batch that is to be used more than once."""
        with self._batch(_TRAINING, step):
            return self._prepare(batch, self._given(table, self.state))

    def evaluate(
        self, split: Split, batch_size: int, on_batch: Callable[[], None] = lambda: None
    ) -> dict[str, float]:
        tally, table = Tally(), split.table
        given = self._given(table, {})
        draws = islice(split.draws(batch_size, seed=None), split.batches_per_epoch(batch_size))
        for number, (_, places) in enumerate(draws):
            if STATE not in self.models:
                given[STATE] = copy.deepcopy(self.state)  # Held-out rows leave no trace in it.
            with torch.no_grad(), self._batch(_EVALUATION, number):
                batch = self._prepare(table.batch(places, self.device), given)
                for _ in self._shares(batch, given, table.weights, tally):
                    pass
            on_batch()
        return tally.means() | _reward_means(given)

    def split(self, batch: Schema) -> list[list[int]]:
        runner = self.policy.runner
        rows = sequences_by_row(batch)
        return split_by_budget(rows, runner.plan.layout, runner.limits.token_budget)

    def _given(self, table: TokenTable | None, state: dict[str, Any]) -> dict[str, Any]:
        """All that a hook can ask for by name."""
        given: dict[str, Any] = {STATE: state}
        if self.rewards and table is not None:
            given[REWARDS] = Judge(self.rewards, table, self.policy.tokenizer)
        return given | self.models

    def _prepare(self, batch: Schema, given: dict[str, Any]) -> Schema:
        with torch.no_grad():
            prepared = self._call("prepare", given, batch)
        if not isinstance(prepared, Schema) or not len(prepared):
            raise UsageError("`prepare` must return a batch with rows, as `batch.replace(...)` is.")
        return prepared

    def _shares(
        self, prepared: Schema, given: dict[str, Any], weights: Tensor | None, tally: Tally
    ) -> Iterator[Tensor]:
        """Each micro-batch's share of the batch's loss. The shares add up to it exactly."""
        tally.start_batch(len(prepared))
        for rows in self.split(prepared):
            part = micro_batch(prepared, rows, self.device)
            loss = checked(self._call("loss", given, part), len(rows))
            if weights is not None:
                loss = weighted(loss, weights[part.index.cpu()].to(self.device))
            share = tally.add(loss)
            if not share.isfinite():
                raise NotFiniteError(_not_finite(loss, part))
            yield share

    def _call(self, hook: str, given: dict[str, Any], batch: Schema) -> Any:
        with ExitStack() as stack:
            for model in self.models.values():
                stack.callback(model.forget, whole_batch=False)
            stack.enter_context(self.policy.precision_of_module())
            return call(self.objective, hook, given, batch)

    @contextmanager
    def _batch(self, purpose: int, number: int) -> Iterator[None]:
        def seed(number: int) -> int:
            return int(np.random.SeedSequence([self.seed, purpose, number]).generate_state(1)[0])

        # A held-out row keeps its noise whichever batch it falls in.
        streams = streams_from(seed(number if purpose == _TRAINING else 0))
        for model in self.models.values():
            model.forget()
        with seeded(seed(number), self.device), streams:
            yield


def _reward_means(given: dict[str, Any]) -> dict[str, float]:
    judge = given.get(REWARDS)
    return judge.means() if isinstance(judge, Judge) else {}


def _not_finite(loss: Loss, batch: Schema) -> str:
    bad = ~torch.stack([term.per_row for term in parts_of(loss)[0]]).isfinite().all(0)
    rows = batch.index[bad] if bad.any() else batch.index
    return f"The loss is not finite on {name_rows(sorted(set(rows.tolist())))}."
