"""`train` and `evaluate`."""

import math
from dataclasses import dataclass
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

from objectives_core.contract.callback import Step
from objectives_core.contract.objective import POLICY, Objective
from objectives_core.errors import TrainingError
from objectives_core.models.hardware import choose_device, reusing_freed_memory
from objectives_core.settings import EvalSettings, TrainSettings
from objectives_core.training.assembly import assemble, how_it_runs, start_line
from objectives_core.training.batches import Split, hold_out
from objectives_core.training.callbacks import Callbacks, find_callbacks
from objectives_core.training.display import Bar, Display
from objectives_core.training.engine import Engine
from objectives_core.training.folder import RunFolder, check_saveable, recorded
from objectives_core.training.inputs import Inputs
from objectives_core.training.loop import planned_steps, run_steps
from objectives_core.training.optimizer import Optimizer
from objectives_core.training.record import record_of
from objectives_core.training.state import load_state, save_state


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
    display, folder = Display(settings.quiet), RunFolder(settings.output)
    device = choose_device(settings.device)
    inputs = Inputs.find(objective, settings, display)
    chosen_callbacks = find_callbacks(settings.callback)
    check_saveable(inputs.models[POLICY], settings.lora, display)
    rows, held_out = _read_splits(inputs, settings, display)
    steps = planned_steps(settings, rows)

    engine = assemble(inputs, settings, device, display)
    policy = engine.policy.module
    optimizer = Optimizer(policy, settings, steps)
    order = settings.seed if settings.shuffle else None
    display.say(start_line(engine, rows, settings.batch_size, order, steps))
    chosen = how_it_runs(engine) | {
        "steps": steps,
        "learning_rate": optimizer.peak_rate,
        "warmup_steps": optimizer.warmup_steps,
        "max_length": inputs.max_length,
        "chat": rows.table.has_conversations,
    }
    folder.start(record_of(inputs, settings, chosen, rows))

    history = []
    step = partial(Step, model=policy, tokenizer=inputs.tokenizer, output=folder.path)
    callbacks = Callbacks(chosen_callbacks, step)
    with callbacks:
        try:
            with reusing_freed_memory(device), display.progress("step", steps) as bar:
                judge = partial(_judge, engine, held_out, settings.batch_size, display, bar)
                for metrics in run_steps(engine, optimizer, rows, steps, settings, judge):
                    metrics = callbacks.measure(metrics)
                    folder.log(metrics)
                    history.append(metrics)
                    callbacks.record(metrics)
                    _show(metrics, bar, display)
        except BaseException:
            if history:
                display.warn(
                    f"No model was saved; {folder.path} has the metrics of the steps so far."
                )
            else:
                folder.abandon()
            raise
        folder.save(policy, inputs.tokenizer)
        save_state(engine.state, folder.path)
    display.say(f"Saved the model and its metrics in {folder.path}.")
    if inputs.models[POLICY].needs.score_head:
        display.say("Give it what it trained on, EOS included, as `objectives preview` shows.")
    return Run(folder.path, policy, inputs.tokenizer, history)


def evaluate(
    objective: str | Objective | type[Objective], *, model: Any, data: Any, **options: Any
) -> dict[str, float]:
    """The objective's `loss` and metrics over all of `data`, with no update.

    The options are the flags of `objectives eval`, with underscores.
    """
    settings = EvalSettings.of(model=model, data=data, **options)
    display, device = Display(settings.quiet), choose_device(settings.device)
    inputs = Inputs.find(objective, settings, display)
    rows = Split.whole(inputs.read(settings.data, display, held_out=True))

    engine = assemble(inputs, settings, device, display)
    source = inputs.models[POLICY]
    trained_with = recorded(source.name).get("objective", {}) if source.loaded is None else {}
    if trained_with.get("name") == inputs.objective.name:
        engine.state.update(load_state(Path(source.name), device))
    batches = rows.batches_per_epoch(settings.batch_size)
    display.say(start_line(engine, rows, settings.batch_size, None, batches))
    with reusing_freed_memory(device), display.progress("batch", batches) as bar:
        return engine.evaluate(rows, settings.batch_size, bar.advance)


def _show(metrics: dict[str, float], bar: Bar, display: Display) -> None:
    bar.advance(f"loss {metrics['loss']:.4f}")
    if results := [f"{k} {v:.4f}" for k, v in metrics.items() if k.startswith("eval_")]:
        display.say(f"After step {metrics['step']}: {', '.join(results)}")


def _read_splits(
    inputs: Inputs, settings: TrainSettings, display: Display
) -> tuple[Split, Split | None]:
    table = inputs.read(settings.data, display)
    if settings.eval_split is not None:
        return hold_out(table, settings.eval_split, settings.seed)
    if settings.eval_data is None:
        return Split.whole(table), None
    held_out = inputs.read(settings.eval_data, display, held_out=True)
    if isinstance(settings.data, str) and held_out.report.source == table.report.source:
        display.warn(f"--eval-data is {table.report.source} too, so no row is held out.")
    return Split.whole(table), Split.whole(held_out)


def _judge(
    engine: Engine, held_out: Split | None, batch_size: int, display: Display, bar: Bar
) -> dict[str, float]:
    if held_out is None:
        return {}
    bar.note("evaluating")
    try:
        return engine.evaluate(held_out, batch_size)
    except TrainingError as error:
        # The weights are sound, so this must not cost the run.
        display.warn(f"Held-out data: {error}")
        return {"loss": math.nan}
