"""One run from its settings to its result: checks, resuming, the loop and saving."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from objectives_core.contract.callback import Callback
from objectives_core.contract.objective import POLICY, steps_per_batch
from objectives_core.models import loading, sources, weights
from objectives_core.models.allocator import reusing_freed_memory
from objectives_core.models.hardware import choose_device
from objectives_core.models.ranks import Ranks
from objectives_core.models.remembering import Remembered
from objectives_core.reports.summary import summary
from objectives_core.settings import EvalSettings, TrainSettings
from objectives_core.training import dry_run, resuming
from objectives_core.training.assembly import assemble
from objectives_core.training.batches import Split, hold_out
from objectives_core.training.callbacks import Callbacks, find_callbacks
from objectives_core.training.checkpoints import Checkpoint, Checkpoints
from objectives_core.training.display import Display
from objectives_core.training.folder import RunFolder
from objectives_core.training.inputs import Inputs
from objectives_core.training.loop import Loop, planned_steps
from objectives_core.training.measures import Measuring
from objectives_core.training.optimizer import Optimizer
from objectives_core.training.optimizer_choice import check_covers
from objectives_core.training.record import how_it_runs, record_of, schedule_of
from objectives_core.training.result import check_saveable
from objectives_core.training.start_line import start_line
from objectives_core.training.supervisor import Supervisor
from objectives_core.training.trackers import Trackers


@dataclass(frozen=True)
class Run:
    """A finished run."""

    output: Path
    model: Any
    """The trained transformers model, or the peft model that wraps it."""
    tokenizer: Any
    metrics: list[dict[str, float]]
    """One dict per step, as in metrics.jsonl."""

    def __repr__(self) -> str:
        return f"Run(output={str(self.output)!r}, steps={len(self.metrics)})"


def surroundings(settings: EvalSettings) -> tuple[torch.device, Ranks, Display]:
    device = choose_device(settings.device)
    ranks = Ranks.join(device)
    return device, ranks, Display(settings.quiet, silent=not ranks.is_main)


@dataclass(frozen=True)
class Among:
    """What the runs of a comparison have in common."""

    indices: Sequence[int]
    """The rows that all of them can use."""
    remembered: Remembered


class Job:
    def __init__(self, objective: Any, settings: TrainSettings, among: Among | None = None) -> None:
        self.settings, self._objective, self._among = settings, objective, among
        self.device, self.ranks, self.display = surroundings(settings)

    def run(self, loop_class: type[Loop] = Loop) -> Run:
        settings = self.settings
        if settings.dry_run:
            return self._run(RunFolder(settings.output, self.ranks), loop_class)
        with RunFolder(settings.output, self.ranks).opened(resume=settings.resume) as folder:
            return self._run(folder, loop_class)

    def _run(self, folder: RunFolder, loop_class: type[Loop]) -> Run:
        settings, ranks, display = self.settings, self.ranks, self.display
        inputs = Inputs.find(self._objective, settings, display)
        loop_class.check(inputs, settings)
        callbacks = self._callbacks(folder)
        measuring = Measuring.find(settings.eval_metric, inputs.roles)
        check_saveable(inputs.models[POLICY], settings.lora and not settings.merge, display)
        rows, held_out = self._read_splits(inputs, folder.record)
        steps = planned_steps(inputs.objective, settings, rows)
        record, earlier = record_of(inputs, settings, rows), folder.record
        # A bad optimizer or schedule shows on any weight.
        Optimizer(
            {"": torch.nn.Parameter(torch.ones(2, 2))},
            settings,
            schedule_of(settings, steps, None),
            Ranks(),
        )

        checkpoints = Checkpoints(folder.path, settings.keep_checkpoints, ranks, display.warn)
        if "data" in earlier:
            resuming.check_same_run(earlier, record, display.warn)
            if earlier["finished"] and earlier["chosen"]["steps"] == steps:
                return self._finished(inputs, folder)
        checkpoint, settings = self._resumed(earlier, checkpoints, steps)

        remembered = self._among.remembered if self._among else None
        engine = assemble(inputs, settings, self.device, display, ranks, remembered)
        policy = engine.policy.runner.module
        record |= {"models": engine.fingerprints, "rewards": [r.identity for r in inputs.rewards]}
        record["chosen"] |= how_it_runs(engine) | schedule_of(settings, steps, policy)
        record["chosen"]["fastest_layout"] = settings.layout
        optimizer = Optimizer(engine.trained(), settings, record["chosen"], ranks)
        changed = earlier and earlier["chosen"]["steps"] != steps
        record["lengthened"] = bool(changed or earlier.get("lengthened"))
        record["narrowed"] = bool(self._among and len(self._among.indices) < len(rows.table))
        check_covers(optimizer.inner, engine.trained(), display.warn)
        record["chosen"] |= optimizer.as_built
        if settings.merge:
            weights.check_mergeable(policy, "Leave out --merge.")
        if earlier:
            resuming.check_same_run(earlier, record, display.warn)
        display.say(start_line(engine, rows, settings.batch_size, settings.order_seed, steps))
        loop = loop_class(engine, optimizer, rows, settings)
        if settings.dry_run:
            with reusing_freed_memory(self.device):
                display.result("\n".join(dry_run.estimate(loop, steps)))
            return Run(folder.path, policy, inputs.tokenizer, [])

        with Callbacks(callbacks) as opened:
            supervisor = Supervisor(loop, held_out, measuring, folder, checkpoints, opened, display)
            if checkpoint:
                supervisor.resume(checkpoint)
            folder.start(record, checkpoint.facts["log_bytes"] if checkpoint else {})
            ranks.on_main(partial(checkpoints.set_aside_after, loop.step))
            try:
                with reusing_freed_memory(self.device):
                    policy = supervisor.run(steps)
            except BaseException:
                if not folder.history:
                    folder.abandon()
                raise
        display.say("\n".join(summary(folder.logged())))
        display.say(f"Saved the model and its metrics in {folder.path}.")
        if inputs.models[POLICY].needs.score_head:
            display.say("Give it what it trained on, EOS included, as `objectives preview` shows.")
        return Run(folder.path, policy, inputs.tokenizer, folder.history)

    def _callbacks(self, folder: RunFolder) -> list[Callback]:
        names = self.settings.tracker
        trackers = [Trackers(names, folder, self.device)] if names else []
        return [*trackers, *find_callbacks(self.settings.callback)]

    def _resumed(
        self, earlier: dict[str, Any], checkpoints: Checkpoints, steps: int
    ) -> tuple[Checkpoint | None, TrainSettings]:
        checkpoint, settings = None, self.settings
        if earlier:
            checkpoint = self.ranks.on_main(
                partial(resuming.to_go_on_from, checkpoints, earlier, steps)
            )
            budget = checkpoint.facts["token_budget"] if checkpoint else None
            settings = resuming.with_recorded_choices(settings, earlier, budget)
        if settings.resume:
            where = f"from {checkpoint.path}" if checkpoint else "at step 1: there is no checkpoint"
            self.display.warn(f"Resuming {where}.")
        return checkpoint, settings

    def _finished(self, inputs: Inputs, folder: RunFolder) -> Run:
        start, warn = folder.record["settings"]["model"], self.display.warn
        warn(f"The run in {folder.path}, from --model {start}, has finished already.")
        source = sources.find_model(folder.path.absolute(), "--output", inputs.models[POLICY].needs)
        model = loading.load(source, inputs.tokenizer, self.device, warn, frozen=False)
        return Run(folder.path, model, inputs.tokenizer, folder.logged_metrics())

    def _read_splits(self, inputs: Inputs, record: dict[str, Any]) -> tuple[Split, Split | None]:
        settings, display = self.settings, self.display
        needed = resuming.rows_to_stream(settings, steps_per_batch(inputs.objective), record)
        table = inputs.read(settings.data, display, needed=needed)
        rows = (
            Split(table, table.places(self._among.indices)) if self._among else Split.whole(table)
        )
        held_out = None
        if settings.eval_split is not None:
            rows, held_out = hold_out(rows, settings.eval_split, settings.seed)
        elif settings.eval_data is not None:
            held_out = Split.whole(inputs.read(settings.eval_data, display, held_out=True))
            source = table.report.source
            if isinstance(settings.data, str) and held_out.table.report.source == source:
                display.warn(f"--eval-data is {source} too, so no row is held out.")
        self.ranks.require_same(
            [each and each.table.fingerprint for each in (rows, held_out)], "data"
        )
        return rows, held_out
