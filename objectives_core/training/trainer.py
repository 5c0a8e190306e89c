"""The training loop, for every objective. Read it from top to bottom.

A step is: `prepare` on the whole batch, then `loss` and backward on each micro-batch (gradient
accumulation), then one optimizer update. After it come evaluation, logging and a checkpoint.
"""

import copy
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from objectives_core.config.settings import TrainSettings
from objectives_core.contract.loss import check_loss, weight_rows
from objectives_core.contract.objective import POLICY, check_prepared, steps_per_batch
from objectives_core.contract.schema import Schema
from objectives_core.contract.services import MoreRows, SkipBatch
from objectives_core.contract.sums import Skipped, rows_by_term, sub_batches
from objectives_core.data.loader import Loader
from objectives_core.distributed.grad_reducer import GradReducer
from objectives_core.errors import NotFiniteError, TrainingError, UsageError
from objectives_core.models.context import StepContext
from objectives_core.models.hardware import without_cudnn_attention
from objectives_core.rewards.functions import TrainerState
from objectives_core.rewards.runner import RewardRunner
from objectives_core.training import coupled
from objectives_core.training.batch_queue import BatchQueue
from objectives_core.training.checkpointer import Checkpointer
from objectives_core.training.engine import Engine
from objectives_core.training.failures import naming_step, retry_on_oom
from objectives_core.training.logger import StepLogger
from objectives_core.training.metrics import MetricAccumulator, Metrics
from objectives_core.training.microbatch import micro_batch
from objectives_core.training.optimizer import Optimizer
from objectives_core.training.out_of_memory import Phase, during
from objectives_core.training.plan import RunPlan
from objectives_core.training.run_spec import RunSpec
from objectives_core.training.state import PendingStep, TrainState
from objectives_core.training.zero_gradient import skip_backward, skippable_rows

Completions = list[dict[str, Any]]  # Rewarded samples, for completions.jsonl.


@dataclass(frozen=True)
class Trainer:
    engine: Engine
    optimizer: Optimizer
    state: TrainState
    plan: RunPlan
    logger: StepLogger
    checkpointer: Checkpointer

    @staticmethod
    def check_supported(spec: RunSpec[TrainSettings]) -> None:
        """A subclass refuses here, before any weights load, what it cannot run."""

    @property
    def passes(self) -> int:
        """Optimizer steps on each batch. Above 1, rollouts are reused, as in PPO."""
        return steps_per_batch(self.engine.objective)

    @property
    def progress(self) -> TrainerState:
        """What reward functions get as `trainer_state`."""
        step, steps_per_epoch = self.state.step, len(self.plan.loader) * self.passes
        history = list(self.logger.run_dir.history)
        return TrainerState(step, self.plan.steps, step / steps_per_epoch, history)

    @cached_property
    def batches(self) -> BatchQueue:
        return BatchQueue(self.plan.loader, self.batch_number)

    @property
    def batch_number(self) -> int:
        """The number of the last batch that this step has from the loader."""
        return self.state.step // self.passes + self.state.extra_batches + self.state.drawn

    def train(self) -> None:
        """Take steps until the last one, or until a callback stops the run."""
        if self.finish_pending_step():
            return
        while self.state.step < self.plan.steps:
            self.batches.forget_before(self.batch_number)
            batch, start = self.batches[self.batch_number][1], time.perf_counter()
            with naming_step(self.state.step + 1, batch):
                metrics, completions = self.train_step(batch)
            metrics = self.count_step() | metrics | {"seconds": time.perf_counter() - start}
            if self.end_step(metrics, completions):
                return

    def train_step(self, batch: Schema) -> tuple[Metrics, Completions]:
        """Compute the whole batch's gradient, and update the weights."""
        engine, state, optimizer = self.engine, self.state, self.optimizer
        dataset, step = self.plan.loader.split.dataset, state.step + 1

        # The token budget changes no result, so a step that runs out of memory retries at half.
        for attempt in retry_on_oom(engine, state, undo=self.discard_step):
            with attempt, engine.seed_step(step) as reseed:
                rewards = engine.reward_runner(dataset, self.progress)
                new_batch = batch if state.prepared is None else None
                context = engine.step_context(
                    state, dataset, new_batch, rewards, self.passes, self.more_rows
                )

                # Sampling, rewards and advantages happen here, once for all passes over a batch.
                if state.prepared is None:
                    prepared = prepare_batch(engine, context, batch)
                    state.prepared = prepared, rewards.means(), dict(context.logged)
                    if self.plan.spec.settings.max_staleness:
                        self.sample_ahead(rewards)
                prepared, reward_metrics, logged = state.prepared
                context.logged.update(logged)
                if self.passes > 1:
                    reseed()  # Each pass starts from its step's seed, whether or not it prepared.

                reducer = GradReducer(engine.dist, optimizer.parameters.values())
                metrics = forward_backward(engine, context, prepared, reducer, self.load_ahead)
                # `loss` may call the rewards too. With several passes, all log `prepare`'s means.
                metrics |= rewards.means(metrics) | (reward_metrics if self.passes > 1 else {})

        engine.frozen_weights.keep_writes()
        reducer.finish()
        grad_norm = optimizer.clip_grad_norm()
        learning_rate = optimizer.schedule_lr(step)
        state.can_checkpoint = False  # Until `end_step` has logged this step.
        with during(Phase.OPTIMIZER):
            optimizer.step()
        optimizer.zero_grad()
        engine.frozen_weights.follow_policy(step)

        metrics |= {"learning_rate": learning_rate, "grad_norm": grad_norm}
        return metrics, rewards.completions[: self.plan.spec.settings.log_completions]

    def more_rows(self) -> Schema | None:
        """Give `prepare` the loader's next batch, as for dynamic sampling."""
        if self.state.drawn == MoreRows.LIMIT:
            return None
        self.state.drawn += 1
        return self.batches[self.batch_number][1]

    def load_ahead(self) -> None:
        """Load the next step's batch while a GPU works through this step's queued kernels."""
        if self.plan.loader.split.dataset.streams:
            return  # Reading on is a collective, and may delete rows that this step still needs.
        if (step := self.state.step + 1) % self.passes == 0 and step < self.plan.steps:
            self.batches.prefetch(self.batch_number + 1)

    def sample_ahead(self, rewards: RewardRunner) -> None:
        """Have the server sample for the next batch while this one trains."""
        engine, state, dataset = self.engine, self.state, self.plan.loader.split.dataset
        if (next_step := state.step + self.passes + 1) <= self.plan.steps:
            batch = self.batches[self.batch_number + 1][1]
            context = engine.step_context(state, dataset, batch, rewards, self.passes)
            with (
                engine.seed_step(next_step),
                engine.bind_models(replace(context, phase="prepare")) as views,
            ):
                engine.rollouts.prefetch(views[POLICY])

    def discard_step(self) -> None:
        """Undo a step that failed before its optimizer update."""
        self.optimizer.zero_grad()
        self.state.rollback(self.engine.device)
        if self.engine.frozen_weights.plugin_writes():
            self.engine.console.warn(
                "The objective writes to frozen weights, which cannot be undone. What it wrote in "
                "this step is written again when the step is repeated."
            )

    def count_step(self, epoch: float | None = None) -> Metrics:
        """Advance the state past a finished update, and return the counters to log."""
        state, pass_number = self.state, self.state.step % self.passes + 1
        epoch = self.batches[self.batch_number][0] if epoch is None else epoch
        state.step += 1
        if pass_number == self.passes:
            state.prepared = None
        state.commit(self.engine.dist, self.optimizer)
        counters = {"step": state.step, "epoch": epoch}
        return counters | {"pass": pass_number} if self.passes > 1 else counters

    def end_step(self, metrics: Metrics, completions: Completions) -> bool:
        """Evaluate, run callbacks, log, and maybe checkpoint. Returns whether to stop early."""
        state, run_dir, line = self.state, self.logger.run_dir, dict(metrics)
        eval_every = self.plan.spec.settings.eval_every or len(self.plan.loader) * self.passes
        eval_due = state.step % eval_every == 0 or state.step == self.plan.steps
        try:
            if self.plan.eval_loader is not None and eval_due:
                self.logger.bar.show_status("evaluating")
                line |= self.evaluate(self.plan.eval_loader)
            with during(Phase.CALLBACK):
                measured = self.logger.measure(line)
        except BaseException as error:
            # The update itself is sound, so keep it. A resumed run redoes this method first.
            if self.engine.dist.is_raised_on_all_ranks(error):
                sizes = run_dir.log_sizes()
                state.pending = PendingStep(metrics=metrics, samples=completions, log_bytes=sizes)
                state.can_checkpoint = True
                run_dir.log(line, completions)
            raise
        run_dir.log(dict(measured.metrics), completions)
        state.pending, state.can_checkpoint = None, True

        with during(Phase.CALLBACK):
            stop = self.logger.record(measured)
        if not stop:
            with during(Phase.SAVING):
                self.checkpointer.after_step(is_last=state.step == self.plan.steps)
        return stop

    def finish_pending_step(self) -> bool:
        """After a resume, redo an `end_step` that had failed. Returns whether to stop early."""
        if self.state.unrecorded:
            with during(Phase.CALLBACK):
                return self.logger.record_again()
        pending = self.state.pending
        return pending is not None and self.end_step(pending["metrics"], pending["samples"])

    def evaluate(self, loader: Loader) -> Metrics:
        try:
            metrics = evaluate(self.engine, self.state, loader, progress=self.progress)
        except NotFiniteError as error:
            self.engine.console.warn(f"Held-out data: {error}")  # The weights are still sound.
            metrics = {"loss": math.nan}
        except TrainingError as error:
            where = f"Stopped after step {self.state.step}. Held-out data"
            raise TrainingError(f"{where}: {error}") from error
        return {f"eval_{name}": value for name, value in metrics.items()}


# The parts of a step. Evaluation, the conformance checks and other backends run them too.


@during(Phase.SAMPLING)
def prepare_batch(engine: Engine, context: StepContext, batch: Schema) -> Schema:
    """Call the objective's `prepare` on the whole batch, without gradients."""
    try:
        with torch.no_grad(), engine.hook("prepare", context) as (prepare, _):
            return check_prepared(prepare(batch))
    except SkipBatch as skip:
        message = f"{engine.objective.name} skipped a batch: {skip}. See the metric 'skipped'."
        engine.console.warn_once("skipped batch", message)
        context.logged["skipped"] = 1
        return Skipped(index=batch.index)


@during(Phase.STEP)
@without_cudnn_attention()
@torch.enable_grad()
def forward_backward(
    engine: Engine,
    context: StepContext,
    batch: Schema,
    reducer: GradReducer | None = None,
    after_backward: Callable[[], None] = lambda: None,
) -> Metrics:
    """Add this rank's part of the batch's gradient to `.grad`, and return loss and metrics.

    Each micro-batch's loss is divided by the whole batch's row or token count. So the gradients
    add up to the whole batch's, however it is split over micro-batches and ranks.
    """
    dist, metrics, has_grad = engine.dist, MetricAccumulator(), False
    metrics.log(context.logged, len(batch))
    parts = sub_batches(engine.objective, batch)  # One, unless a sum's terms have their own rows.
    for number, (part, couples_rows) in enumerate(parts, 1):
        metrics.start_batch(len(part))
        flat = frozenset[int]() if couples_rows else skippable_rows(engine, part)
        micro_batches = engine.split_batch(part, context.token_budget, flat)
        if couples_rows:
            whole_loss = partial(whole_batch_loss, engine, batch=part, metrics=metrics)
            fits = [len(groups) for groups in micro_batches] == [1]
            has_grad |= coupled.backward(engine, context, whole_loss, fits)
            continue
        own = micro_batches[dist.rank]
        overlap = reducer if reducer and number == len(parts) else GradReducer(dist, ())
        with dist.sync_errors():
            with overlap.last_micro_batches():
                for rows in own:
                    if rows is own[-1]:
                        overlap.expect_last_backward()
                    outputs = list[Tensor]() if rows[0] in flat else None
                    noting = replace(context, model_outputs=outputs)
                    loss = micro_batch_loss(engine, noting, part, rows, metrics)
                    has_grad |= loss.requires_grad
                    if loss.requires_grad and not (outputs and skip_backward(loss, outputs)):
                        loss = dist.strategy.before_backward(loss)  # FSDP waits for other ranks.
                        loss.backward()  # Gradient accumulation.
                    del loss, outputs, noting  # On a CPU, a spent graph fragments freed memory.
            after_backward()
    context.host_copies.deliver()
    if parts and not any(dist.all_gather(has_grad)):
        raise UsageError(
            f"The loss of {engine.objective.name} has no gradient. Compute it from `policy` "
            "inside `loss`: values from `prepare` and from other models are constants."
        )
    return metrics.reduce(dist)


def micro_batch_loss(
    engine: Engine, context: StepContext, batch: Schema, rows: list[int], metrics: MetricAccumulator
) -> Tensor:
    """Call the objective's `loss` on some rows, and return their part of the batch's mean loss."""
    micro = micro_batch(batch, rows, engine.device)
    with engine.hook("loss", context) as (loss_fn, router_losses):
        unreduced = check_loss(loss_fn(micro), len(rows), context.couples_rows)
    if context.row_weights is not None:
        unreduced = weight_rows(unreduced, context.row_weights[micro.index.cpu()].to(engine.device))
    loss = metrics.add(unreduced)  # The sum over these rows, divided by the whole batch's count.
    if context.is_collective:
        router_losses = coupled.of_all_ranks(engine, router_losses or [])
    if router_losses:  # A mixture of experts adds its load-balancing loss.
        router_loss = torch.stack(router_losses).mean()
        loss = loss + metrics.add_auxiliary("router_loss", router_loss, len(rows), unreduced)
    metrics.note_finite(loss, unreduced, micro.index)  # Read once a step, not to stall a GPU.
    return loss


def whole_batch_loss(
    engine: Engine, context: StepContext, batch: Schema, metrics: MetricAccumulator
) -> Tensor:
    """Call a `loss` that couples rows. Every rank gets the same value, so only one records it."""
    if not engine.dist.is_main:
        (metrics := MetricAccumulator()).start_batch(len(batch))
    return micro_batch_loss(engine, context, batch, list(range(len(batch))), metrics)


@during(Phase.EVALUATION)
def evaluate(
    engine: Engine,
    state: TrainState,
    loader: Loader,
    on_batch: Callable[[], None] = lambda: None,
    progress: TrainerState | None = None,
) -> Metrics:
    """Average the loss and metrics over one epoch of `loader`, with no update."""
    dist, dataset = engine.dist, loader.split.dataset
    for attempt in retry_on_oom(engine, state):
        with attempt:
            metrics, rewards = MetricAccumulator(), engine.reward_runner(dataset, progress)
            for number, batch in enumerate(loader.once()):
                # On a copy of the objective's state, so that held-out rows leave no trace.
                scratch = replace(state, objective_state=copy.deepcopy(state.objective_state))
                context = engine.step_context(scratch, dataset, batch, rewards, num_updates=0)
                with torch.no_grad(), engine.seed_step(number, training=False):
                    prepared = prepare_batch(engine, context, batch)
                    metrics.log(context.logged, len(batch), rows_by_term(engine.objective, batch))
                    for part, couples_rows in sub_batches(engine.objective, prepared):
                        metrics.start_batch(len(part))
                        with dist.sync_errors():
                            if couples_rows:
                                whole = replace(context, couples_rows=True)
                                whole_batch_loss(engine, whole, part, metrics)
                                continue
                            for rows in engine.split_batch(part, context.token_budget)[dist.rank]:
                                micro_batch_loss(engine, context, part, rows, metrics)
                context.host_copies.deliver()
                on_batch()
            results = metrics.reduce(dist)
            results |= rewards.means(results)
    if engine.eval_metrics is None:
        return results
    # The user's --eval-metric functions run as an objective of their own.
    measuring = replace(engine, objective=engine.eval_metrics, eval_metrics=None, rewards=())
    return engine.eval_metrics.merge(results, evaluate(measuring, state, loader))
