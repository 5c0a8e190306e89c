"""One batch through an objective: prepare, split, loss and backward."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from objectives_core.contract.loss import Loss, checked, parts_of, weighted
from objectives_core.contract.objective import POLICY, Objective, call
from objectives_core.contract.randomness import streams_from
from objectives_core.contract.schema import Schema
from objectives_core.errors import TrainingError, UsageError, name_rows
from objectives_core.models.handle import Handle
from objectives_core.models.layout import split_by_budget
from objectives_core.training.batches import Split, micro_batch, sequences_by_row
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

    @property
    def policy(self) -> Handle:
        return self.models[POLICY]

    @property
    def device(self) -> torch.device:
        return self.policy.runner.device

    def accumulate(
        self, batch: Schema, step: int, weights: Tensor | None = None
    ) -> dict[str, float]:
        """Add the gradient of the batch's loss to the policy's, and return loss and metrics.

        `weights` has one for each row of the data, by `index`.
        """
        tally, differentiable = Tally(), False
        with torch.enable_grad(), self._batch(_TRAINING, step):
            for share in self._shares(batch, weights, tally):
                if share.requires_grad:
                    share.backward()
                    differentiable = True
        if not differentiable:
            raise UsageError(
                f"The loss of {self.objective.name} has no gradient. Compute it from `policy` "
                "inside `loss`: values from `prepare` and from other models are constants."
            )
        return tally.means()

    def evaluate(
        self, split: Split, batch_size: int, on_batch: Callable[[], None] = lambda: None
    ) -> dict[str, float]:
        tally = Tally()
        draws = islice(split.draws(batch_size, seed=None), split.batches_per_epoch(batch_size))
        for number, (_, places) in enumerate(draws):
            with torch.no_grad(), self._batch(_EVALUATION, number):
                batch = split.table.batch(places, self.device)
                for _ in self._shares(batch, split.table.weights, tally):
                    pass
            on_batch()
        return tally.means()

    def split(self, batch: Schema) -> list[list[int]]:
        runner = self.policy.runner
        rows = sequences_by_row(batch)
        return split_by_budget(rows, runner.plan.layout, runner.limits.token_budget)

    def _shares(self, batch: Schema, weights: Tensor | None, tally: Tally) -> Iterator[Tensor]:
        """Each micro-batch's share of the batch's loss. The shares add up to it exactly."""
        with torch.no_grad():
            prepared = self._call("prepare", batch)
        if not isinstance(prepared, Schema) or not len(prepared):
            raise UsageError("`prepare` must return a batch with rows, as `batch.replace(...)` is.")
        tally.start_batch(len(prepared))
        for rows in self.split(prepared):
            part = micro_batch(prepared, rows, self.device)
            loss = checked(self._call("loss", part), len(rows))
            if weights is not None:
                loss = weighted(loss, weights[part.index.cpu()].to(self.device))
            share = tally.add(loss)
            if not share.isfinite():
                raise TrainingError(_not_finite(loss, part))
            yield share

    def _call(self, hook: str, batch: Schema) -> Any:
        with ExitStack() as stack:
            for model in self.models.values():
                stack.callback(model.forget, whole_batch=False)
            stack.enter_context(self.policy.precision_of_module())
            return call(self.objective, hook, self.models, batch)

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


def _not_finite(loss: Loss, batch: Schema) -> str:
    bad = ~torch.stack([term.per_row for term in parts_of(loss)[0]]).isfinite().all(0)
    rows = batch.index[bad] if bad.any() else batch.index
    return f"The loss is not finite on {name_rows(sorted(set(rows.tolist())))}."
