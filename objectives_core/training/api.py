"""`train` and `evaluate`."""

from dataclasses import dataclass
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from objectives_core.contract.callback import Step
from objectives_core.contract.objective import POLICY, Objective, steps_per_batch
from objectives_core.models import loading, sources
from objectives_core.models.hardware import choose_device, reusing_freed_memory
from objectives_core.models.ranks import Ranks
from objectives_core.settings import EvalSettings, TrainSettings
from objectives_core.training.assembly import assemble, how_it_runs, start_line
from objectives_core.training.batches import Split, hold_out
from objectives_core.training.callbacks import Callbacks, find_callbacks
from objectives_core.training.checkpoints import Checkpoints
from objectives_core.training.display import Display
from objectives_core.training.folder import RunFolder
from objectives_core.training.inputs import Inputs
from objectives_core.training.loop import Loop, planned_steps
from objectives_core.training.optimizer import Optimizer
from objectives_core.training.record import record_of
from objectives_core.training.result import check_saveable, load_objectives_own, save_result
from objectives_core.training.resuming import (
    check_same_run,
    rows_to_stream,
    to_go_on_from,
    with_recorded_choices,
)
from objectives_core.training.supervisor import Supervisor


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


def train(
    objective: str | Objective | type[Objective],
    *,
    model: Any,
    data: Any,
    output: str | PathLike[str],
    **options: Any,
) -> Run:
    """Train `model` on `data` and save it in `output`.

    `model` is a hub name, a folder or a loaded model. `data` is a file, a hub name, a `datasets`
    object or a list of dicts. The options are the flags of `objectives train`, with underscores.
    """
    settings = TrainSettings.of(model=model, data=data, output=output, **options)
    device, ranks, display = _surroundings(settings)
    with RunFolder(settings.output, ranks, resume=settings.resume) as folder:
        return _train(objective, settings, device, ranks, folder, display)


def _train(
    objective: Any,
    settings: TrainSettings,
    device: torch.device,
    ranks: Ranks,
    folder: RunFolder,
    display: Display,
) -> Run:
    inputs = Inputs.find(objective, settings, display)
    chosen_callbacks = find_callbacks(settings.callback)
    check_saveable(inputs.models[POLICY], settings.lora, display)
    rows, held_out = _read_splits(inputs, settings, folder.record, display)
    ranks.require_same([each and each.table.fingerprint for each in (rows, held_out)], "data")
    steps = planned_steps(inputs.objective, settings, rows)
    record = record_of(inputs, settings, rows)

    checkpoints = Checkpoints(folder.path, settings.keep_checkpoints, ranks, display.warn)
    checkpoint = None
    if earlier := folder.record:
        if "data" in earlier:
            check_same_run(earlier, record, display.warn)
            if earlier["finished"] and earlier["chosen"]["steps"] == steps:
                return _finished(inputs, folder, device, display)
        checkpoint = ranks.on_main(partial(to_go_on_from, checkpoints, earlier, steps))
        budget = checkpoint.facts["token_budget"] if checkpoint else None
        settings = with_recorded_choices(settings, earlier, budget)
    if settings.resume:
        where = f"from {checkpoint.path}" if checkpoint else "at step 1: there is no checkpoint"
        display.warn(f"Resuming {where}.")

    engine = assemble(inputs, settings, device, display, ranks)
    policy = engine.policy.runner.module
    record |= {"models": engine.fingerprints, "rewards": [each.identity for each in inputs.rewards]}
    record["chosen"]["fastest_layout"] = settings.layout
    record["chosen"] |= how_it_runs(engine) | _schedule(settings, steps, policy)
    if earlier:
        check_same_run(earlier, record, display.warn)
    optimizer = Optimizer(engine.trained(), settings, record["chosen"], ranks)
    order = settings.seed if settings.shuffle else None
    display.say(start_line(engine, rows, settings.batch_size, order, steps))

    def finish() -> None:
        nonlocal policy
        policy = engine.whole_policy()
        ranks.on_main(folder.writing()(partial(save_result, engine, policy, folder.path)))
        folder.finish()

    step = partial(Step, model=policy, tokenizer=inputs.tokenizer, output=folder.path)
    with Callbacks(chosen_callbacks, step) as callbacks:
        loop = Loop(engine, optimizer, rows, settings)
        supervisor = Supervisor(loop, held_out, folder, checkpoints, callbacks, display)
        if checkpoint:
            supervisor.resume(checkpoint)
        folder.start(record, checkpoint.facts["log_bytes"] if checkpoint else {})
        ranks.on_main(partial(checkpoints.set_aside_after, loop.step))
        try:
            with reusing_freed_memory(device):
                supervisor.run(steps, finish)
        except BaseException:
            if not folder.history:
                folder.abandon()
            raise
    display.say(f"Saved the model and its metrics in {folder.path}.")
    if inputs.models[POLICY].needs.score_head:
        display.say("Give it what it trained on, EOS included, as `objectives preview` shows.")
    return Run(folder.path, policy, inputs.tokenizer, folder.history)


def evaluate(
    objective: str | Objective | type[Objective], *, model: Any, data: Any, **options: Any
) -> dict[str, float]:
    """The objective's `loss` and metrics over all of `data`, with no update.

    The options are the flags of `objectives eval`, with underscores.
    """
    settings = EvalSettings.of(model=model, data=data, **options)
    device, ranks, display = _surroundings(settings)
    inputs = Inputs.find(objective, settings, display)
    rows = Split.whole(inputs.read(settings.data, display, held_out=True))
    ranks.require_same(rows.table.fingerprint, "data")

    engine = assemble(inputs, settings, device, display, ranks)
    if inputs.trained_with_it:
        load_objectives_own(engine, Path(inputs.models[POLICY].name))
    batches = rows.batches_per_epoch(settings.batch_size)
    display.say(start_line(engine, rows, settings.batch_size, None, batches))
    with reusing_freed_memory(device), display.progress("batch", batches) as bar:
        return engine.within_memory(
            partial(engine.evaluate, rows, settings.batch_size, bar.advance)
        )


def _surroundings(settings: EvalSettings) -> tuple[torch.device, Ranks, Display]:
    device = choose_device(settings.device)
    ranks = Ranks.join(device)
    return device, ranks, Display(settings.quiet, silent=not ranks.is_main)


def _schedule(settings: TrainSettings, steps: int, policy: Any) -> dict[str, Any]:
    rate, warmup = settings.learning_rate, settings.warmup_steps
    default_rate = 1e-4 if sources.is_peft_model(policy) else 1e-5
    return {
        "steps": steps,
        "learning_rate": default_rate if rate is None else rate,
        "warmup_steps": steps // 10 if warmup is None else warmup,
    }


def _finished(inputs: Inputs, folder: RunFolder, device: torch.device, display: Display) -> Run:
    start = folder.record["settings"]["model"]
    display.warn(f"The run in {folder.path}, from --model {start}, has finished already.")
    source = sources.find_model(folder.path.absolute(), "--output", inputs.models[POLICY].needs)
    model = loading.load(source, inputs.tokenizer, device, display.warn, frozen=False)
    return Run(folder.path, model, inputs.tokenizer, folder.logged_metrics())


def _read_splits(
    inputs: Inputs, settings: TrainSettings, record: dict[str, Any], display: Display
) -> tuple[Split, Split | None]:
    needed = rows_to_stream(settings, steps_per_batch(inputs.objective), record)
    table = inputs.read(settings.data, display, needed=needed)
    if settings.eval_split is not None:
        return hold_out(table, settings.eval_split, settings.seed)
    if settings.eval_data is None:
        return Split.whole(table), None
    held_out = inputs.read(settings.eval_data, display, held_out=True)
    if isinstance(settings.data, str) and held_out.report.source == table.report.source:
        display.warn(f"--eval-data is {table.report.source} too, so no row is held out.")
    return Split.whole(table), Split.whole(held_out)
