"""Plan a training run before any weights load: its data, its length, and where it resumes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from objectives_core.checkpoint import resume
from objectives_core.checkpoint.manager import Checkpoint, CheckpointManager
from objectives_core.checkpoint.record import RunRecord
from objectives_core.config.settings import TrainSettings
from objectives_core.contract.objective import POLICY, asks_for_more_rows, steps_per_batch
from objectives_core.contract.services import MoreRows
from objectives_core.data import summary
from objectives_core.data.dataset import TokenDataset
from objectives_core.data.loader import Loader, Split
from objectives_core.data.part import stream_window
from objectives_core.errors import UsageError
from objectives_core.hf_utils import is_peft_model
from objectives_core.training.engine import Engine
from objectives_core.training.export import check_saveable
from objectives_core.training.optimizer import (
    Optimizer,
    ScheduleConfig,
    check_covers,
    check_optimizer_settings,
)
from objectives_core.training.record import record_choices, record_inputs
from objectives_core.training.rehearsal import rehearse_saving
from objectives_core.training.run_spec import RunSpec


@dataclass(frozen=True)
class RunPlan:
    spec: RunSpec[TrainSettings]
    loader: Loader
    eval_loader: Loader | None
    steps: int
    record: RunRecord
    previous: RunRecord | None
    """The record of the run that is being resumed."""
    checkpoint: Checkpoint | None = None
    already_finished: bool = False

    def data_lines(self) -> list[str]:
        held_out = self.eval_loader and summary.describe(self.eval_loader.split, "Evaluating on")
        return summary.describe(self.loader.split, "Training on") + (held_out or [])

    def build_optimizer(self, engine: Engine) -> Optimizer:
        settings, policy = self.spec.settings, engine.policy.runner.module
        config = ScheduleConfig.of(settings, self.steps, is_peft_model(policy))
        optimizer = Optimizer(engine.trainable_parameters(), settings, config, engine.dist)
        check_covers(optimizer.inner, optimizer.parameters, engine.console.warn)
        rehearse_saving(engine, self.spec)
        return optimizer

    def final_record(self, engine: Engine, optimizer: Optimizer) -> RunRecord:
        """Complete the record, and on a resume check that the models are the run's own."""
        record = record_choices(self.record, engine, optimizer, self.spec.settings.layout)
        if self.previous is not None:
            resume.check_same_run(self.previous, record, engine.console.warn)
        return record


def plan_run(
    spec: RunSpec[TrainSettings],
    previous: RunRecord | None,
    manager: CheckpointManager,
    row_indices: Sequence[int] | None,
) -> RunPlan:
    """`row_indices`, if given, are the only rows of the data to use."""
    settings, device, warn = spec.settings, spec.process.device, spec.process.console.warn
    passes = steps_per_batch(spec.objective)
    check_saveable(spec.models[POLICY], settings.lora and not settings.merge, warn)
    rows, held_out = _read_splits(spec, _read_data(spec, previous), row_indices)
    ahead = MoreRows.LIMIT * asks_for_more_rows(spec.objective) + settings.max_staleness
    rows.dataset.hold_open((1 + ahead) * settings.batch_size)
    loader = Loader(rows, settings.batch_size, device, settings.order_seed)
    eval_loader = None if held_out is None else Loader(held_out, settings.batch_size, device)
    steps = _count_steps(settings, len(loader), passes)
    check_optimizer_settings(settings, steps)

    lengthened = previous is not None and (previous.lengthened or previous.chosen.steps != steps)
    narrowed = row_indices is not None and len(row_indices) < len(rows.dataset)
    record = record_inputs(spec, rows)
    record = record.model_copy(
        update={"lengthened": lengthened, "narrowed": narrowed, "sources": summary.by_source(rows)}
    )
    plan = RunPlan(spec, loader, eval_loader, steps, record, previous)

    if previous is not None:
        if previous.data is not None:  # The oldest records cannot be compared.
            resume.check_same_run(previous, record, warn)
            if previous.finished and previous.chosen.steps == steps:
                return replace(plan, already_finished=True)
        find = partial(resume.find_checkpoint, manager, previous, steps)
        checkpoint = spec.process.dist.on_main(find)
        kept = resume.keep_recorded_choices(settings, previous, checkpoint)
        record = record.model_copy(update={"settings": record.settings | {"kernels": kept.kernels}})
        plan = replace(
            plan, spec=replace(spec, settings=kept), record=record, checkpoint=checkpoint
        )
    if plan.checkpoint is not None:
        warn(f"Resuming from {plan.checkpoint.path}.")
    elif settings.resume:
        warn("Resuming at step 1: there is no checkpoint.")
    return plan


def _read_data(spec: RunSpec[TrainSettings], previous: RunRecord | None) -> TokenDataset:
    settings = spec.settings
    if not settings.steps:
        return spec.read(settings.data)
    needed = math.ceil(settings.steps / steps_per_batch(spec.objective)) * settings.batch_size
    rows, held = stream_window(needed, settings.batch_size), settings.eval_split or 0
    window = rows / (1 - held) if held < 1 else rows + held
    # The window decides the order of a stream's rows, so a resumed run keeps its own.
    recorded = previous.chosen.streamed_rows if previous else None
    return spec.read(settings.data, rows_needed=needed, window=recorded or math.ceil(window))


def _read_splits(
    spec: RunSpec[TrainSettings], dataset: TokenDataset, row_indices: Sequence[int] | None
) -> tuple[Split, Split | None]:
    """Return the training rows and the held-out rows."""
    settings, rows = spec.settings, Split.whole(dataset)
    if row_indices is not None:
        rows = Split(dataset, dataset.positions_of(row_indices))
    if settings.eval_split is not None:
        return rows.hold_out(settings.eval_split, settings.seed)
    if settings.eval_data is None:
        return rows, None
    eval_dataset = spec.read(settings.eval_data, held_out=True)
    for name in summary.in_both(dataset, eval_dataset):
        spec.process.console.warn(f"--eval-data is {name} too, so no row is held out.")
    return rows, Split.whole(eval_dataset)


def _count_steps(settings: TrainSettings, batches_per_epoch: int, passes: int) -> int:
    batches = round((settings.epochs or 1) * batches_per_epoch, 6)  # 0.1 * 30 is a little over 3.
    steps = settings.steps or max(1, math.ceil(batches)) * passes
    if (settings.warmup_steps or 0) >= steps and not settings.resume:
        raise UsageError(
            f"--warmup-steps {settings.warmup_steps} leaves none of the run's {steps} steps at the "
            "full rate. Lower it."
        )
    return steps
