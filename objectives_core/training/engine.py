"""One batch through an objective: prepare, split, loss and backward."""

import copy
import gc
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from objectives_core.contract.loss import Loss, checked, parts_of, weighted
from objectives_core.contract.objective import (
    PARAMETERS,
    POLICY,
    REWARDS,
    STATE,
    Objective,
    call,
    steps_per_batch,
)
from objectives_core.contract.randomness import streams_from
from objectives_core.contract.schema import Schema
from objectives_core.data.table import TokenTable
from objectives_core.errors import NotFiniteError, TrainingError, UsageError, name_rows
from objectives_core.models.handle import Handle
from objectives_core.models.layout import split_among
from objectives_core.models.ranks import Ranks
from objectives_core.models.remembering import key_of
from objectives_core.models.sharding import Sharding
from objectives_core.models.shared import Shared
from objectives_core.training.batches import Split, micro_batch, sequences_by_row, sequences_in
from objectives_core.training.reward_lookup import Reward
from objectives_core.training.rewarding import Judge
from objectives_core.training.seeding import others_seeded, seeded
from objectives_core.training.tally import Tally

T = TypeVar("T")
_SMALLEST_BUDGET = 16
_TRAINING, _EVALUATION = 0, 1


@dataclass(frozen=True)
class Engine:
    objective: Objective
    models: dict[str, Handle]
    shared: Shared
    seed: int
    rewards: tuple[Reward, ...] = ()
    parameters: nn.Module | None = None
    """The objective's own."""
    fingerprints: dict[str, str] = field(default_factory=dict)
    """Of each model's weights at the start."""
    state: dict[str, Any] = field(default_factory=dict)
    seeds_all: bool = True
    """The conformance checks turn this off, to find draws that do not belong to a row."""

    @property
    def policy(self) -> Handle:
        return self.models[POLICY]

    @property
    def device(self) -> torch.device:
        return self.policy.runner.device

    @property
    def ranks(self) -> Ranks:
        return self.shared.ranks

    def trained(self) -> dict[str, nn.Parameter]:
        owners = nn.ModuleDict({POLICY: self.policy.runner.module})
        owners.update({} if self.parameters is None else {"objective": self.parameters})
        return {name: p for name, p in owners.named_parameters() if p.requires_grad}

    def whole_policy(self) -> Any:
        pace = self.ranks.pace
        return pace.whole_policy() if isinstance(pace, Sharding) else self.policy.runner.module

    def judge(self, table: TokenTable | None) -> Judge | None:
        if not self.rewards or table is None:
            return None
        return Judge(self.rewards, table, self.policy, self.shared)

    def accumulate(
        self,
        batch: Schema,
        step: int,
        table: TokenTable | None = None,
        *,
        prepared: bool = False,
        judge: Judge | None = None,
    ) -> dict[str, float]:
        """Add this rank's part of the gradient to the policy's, and return loss and metrics.

        `table` has the rows' weights, and their columns for the rewards.
        """
        tally, judge = Tally(), judge or self.judge(table)
        given = self._given(judge, self.state)

        def backward(batch: Schema) -> bool:
            differentiable = False
            for share in self._shares(batch, given, table, tally):
                if share.requires_grad:
                    self.ranks.pace.backward(share)
                    differentiable = True
                del share  # Its spent graph would keep a CPU's free memory in fragments.
            return differentiable

        with torch.enable_grad(), self._batch(_TRAINING, step, table):
            batch = batch if prepared else self._prepare(batch, given)
            if not any(self.ranks.each(partial(backward, batch))):
                raise UsageError(
                    f"The loss of {self.objective.name} has no gradient. Compute it from `policy` "
                    "inside `loss`: values from `prepare` and from other models are constants."
                )
        return tally.means(self.ranks) | (judge.means() if judge else {})

    def prepared(
        self,
        batch: Schema,
        step: int,
        table: TokenTable,
        *,
        judge: Judge | None = None,
        reused: bool = True,
    ) -> Schema:
        """The first half of `accumulate`; by default for a batch that is used more than once."""
        with self.training(step, table):
            self.shared.updates = max(self.shared.updates, 1 + reused)
            return self.prepare(batch, judge or self.judge(table))

    # These three are `accumulate` in parts, for a loop that calls backward itself.

    def training(self, step: int, table: TokenTable) -> AbstractContextManager[None]:
        return self._batch(_TRAINING, step, table)

    def prepare(self, batch: Schema, judge: Judge | None = None) -> Schema:
        return self._prepare(batch, self._given(judge, self.state))

    def share(self, prepared: Schema, rows: list[int], table: TokenTable, tally: Tally) -> Tensor:
        return self._share(prepared, rows, self._given(None, self.state), table, tally)

    def evaluate(
        self, split: Split, batch_size: int, on_batch: Callable[[], None] = lambda: None
    ) -> dict[str, float]:
        tally, table, judge = Tally(), split.table, self.judge(split.table)
        draws = islice(split.draws(batch_size, seed=None), split.batches_per_epoch(batch_size))
        for number, (_, places) in enumerate(draws):
            given = self._given(judge, copy.deepcopy(self.state))  # Held-out rows leave no trace.
            with torch.no_grad(), self._batch(_EVALUATION, number, table):
                batch = self._prepare(table.batch(places, self.device), given)
                self.ranks.each(partial(deque, self._shares(batch, given, table, tally), 0))
            on_batch()
        return tally.means(self.ranks) | (judge.means() if judge else {})

    def split(self, batch: Schema) -> list[list[int]]:
        """The rows of each of this rank's micro-batches."""
        return self.split_among_ranks(batch)[self.ranks.index]

    def split_among_ranks(self, batch: Schema) -> list[list[list[int]]]:
        runner, rows = self.policy.runner, sequences_by_row(batch)
        return split_among(self.ranks.count, rows, runner.plan.layout, runner.limits.token_budget)

    def within_memory(self, work: Callable[[], T], undo: Callable[[], None] = lambda: None) -> T:
        """The split changes no result, so work that runs out of memory is done with a finer one."""
        while True:
            try:
                return work()
            except torch.OutOfMemoryError:
                if self.ranks.count > 1:
                    raise
            # Outside the handler, whose traceback holds the activations.
            undo()
            self._halve_budget()

    def _halve_budget(self) -> None:
        budget = self.policy.runner.limits.token_budget // 2
        if budget < _SMALLEST_BUDGET:
            raise TrainingError(
                "Memory runs out at any token budget. Lower --max-length, or use --lora or "
                "--parallel fsdp."
            )
        for model in self.models.values():
            model.forget()
            model.runner.limits = replace(model.runner.limits, token_budget=budget)
        gc.collect()
        torch.cuda.empty_cache()
        self.shared.warn(
            f"Out of memory, so the step is made again with a token budget of {budget}."
        )

    def _given(self, judge: Judge | None, state: dict[str, Any]) -> dict[str, Any]:
        """All that a hook can ask for by name."""
        return {STATE: state, REWARDS: judge, PARAMETERS: self.parameters} | self.models

    def _prepare(self, batch: Schema, given: dict[str, Any]) -> Schema:
        self.shared.drawn = frozenset(key_of([each]) for each in sequences_in(batch))
        self.shared.whole_batch = True
        try:
            with torch.no_grad():
                prepared = self._call("prepare", given, batch)
        finally:
            self.shared.whole_batch = False
        if not isinstance(prepared, Schema) or not len(prepared):
            raise UsageError("`prepare` must return a batch with rows, as `batch.replace(...)` is.")
        return prepared

    def _shares(
        self, prepared: Schema, given: dict[str, Any], table: TokenTable | None, tally: Tally
    ) -> Iterator[Tensor]:
        """Each micro-batch's share of the batch's loss. Those of all ranks add up to it."""
        tally.start_batch(len(prepared))
        for rows in self.split(prepared):
            yield self._share(prepared, rows, given, table, tally)

    def _share(
        self,
        prepared: Schema,
        rows: list[int],
        given: dict[str, Any],
        table: TokenTable | None,
        tally: Tally,
    ) -> Tensor:
        part = micro_batch(prepared, rows, self.device)
        with self.policy.runner.collecting_router_losses() as router_losses:
            loss = checked(self._call("loss", given, part), len(rows))
        if table is not None and table.weights is not None:
            loss = weighted(loss, table.weights[part.index.cpu()].to(self.device))
        share = tally.add(loss)
        if router_losses:
            balance = torch.stack(router_losses).mean()
            share = share + tally.add_part("router_loss", balance, len(rows))
        if not share.isfinite():
            raise NotFiniteError(_not_finite(loss, part))
        return share

    def _call(self, hook: str, given: dict[str, Any], batch: Schema) -> Any:
        with ExitStack() as stack:
            for model in self.models.values():
                stack.callback(model.forget, whole_batch=False)
            stack.enter_context(self.policy.precision_of_module())
            return call(self.objective, hook, given, batch)

    @contextmanager
    def _batch(self, purpose: int, number: int, table: TokenTable | None = None) -> Iterator[None]:
        def seed(number: int) -> int:
            return int(np.random.SeedSequence([self.seed, purpose, number]).generate_state(1)[0])

        # A held-out row keeps its noise whichever batch it falls in.
        streams = streams_from(seed(number if purpose == _TRAINING else 0))
        for model in self.models.values():
            model.forget()
        self.shared.updates = steps_per_batch(self.objective) if purpose == _TRAINING else 0
        self.shared.encode_prompts = table.prompts_for if table and table.keeps_rows else None
        others = others_seeded(seed(number)) if self.seeds_all else nullcontext()
        with seeded(seed(number), self.device), others, streams:
            yield


def _not_finite(loss: Loss, batch: Schema) -> str:
    bad = ~torch.stack([term.per_row for term in parts_of(loss)[0]]).isfinite().all(0)
    rows = batch.index[bad] if bad.any() else batch.index
    return f"The loss is not finite on {name_rows(sorted(set(rows.tolist())))}."
