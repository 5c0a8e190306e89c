"""`train` and `evaluate`."""

import math
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from os import PathLike
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from objectives_core import registry
from objectives_core.contract.objective import POLICY, REFERENCE, Objective
from objectives_core.contract.sums import Combination, has_sampler
from objectives_core.errors import TrainingError
from objectives_core.models.hardware import choose_device, reusing_freed_memory
from objectives_core.settings import EvalSettings, TrainSettings
from objectives_core.training.assembly import assemble, how_it_runs, start_line
from objectives_core.training.batches import Split, hold_out
from objectives_core.training.display import Bar, Display
from objectives_core.training.engine import Engine
from objectives_core.training.folder import RunFolder, check_saveable
from objectives_core.training.inputs import Inputs
from objectives_core.training.loop import planned_steps, run_steps
from objectives_core.training.optimizer import Optimizer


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
    folder.start(_record(inputs, settings, chosen, rows))

    history = []
    try:
        with reusing_freed_memory(device), display.progress("step", steps) as bar:
            judge = partial(_judge, engine, held_out, settings.batch_size, display, bar)
            for metrics in run_steps(engine, optimizer, rows, steps, settings, judge):
                folder.log(metrics)
                history.append(metrics)
                bar.advance(f"loss {metrics['loss']:.4f}")
                if results := [f"{k} {v:.4f}" for k, v in metrics.items() if k.startswith("eval_")]:
                    display.say(f"After step {metrics['step']}: {', '.join(results)}")
    except BaseException:
        if history:
            display.warn(f"No model was saved; {folder.path} has the metrics of the steps so far.")
        else:
            folder.abandon()
        raise
    folder.save(policy, inputs.tokenizer)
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
    batches = rows.batches_per_epoch(settings.batch_size)
    display.say(start_line(engine, rows, settings.batch_size, None, batches))
    with reusing_freed_memory(device), display.progress("batch", batches) as bar:
        return engine.evaluate(rows, settings.batch_size, bar.advance)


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


def _record(
    inputs: Inputs, settings: TrainSettings, chosen: dict[str, Any], rows: Split
) -> dict[str, Any]:
    """The contents of run.json."""

    def plain(value: Any) -> Any:
        return to_jsonable_python(value, fallback=lambda other: f"<{type(other).__name__}>")

    def described(term: Objective) -> dict[str, Any]:
        entry = registry.origin(term)
        return {
            "name": term.name,
            "distribution": entry and entry.distribution,
            "version": entry and entry.version,
            "hyperparameters": {} if isinstance(term, Combination) else plain(dict(term)),
            "has_sampler": has_sampler(term),
        }

    objective = described(inputs.objective)
    if isinstance(inputs.objective, Combination):
        objective["terms"] = [{"weight": w, **described(t)} for w, t in inputs.objective.terms]
    reference = inputs.models.get(REFERENCE, inputs.models[POLICY])
    given = dict(settings)
    for name in ("data", "eval_data"):
        if not isinstance(given[name], str | None):
            given[name] = f"<{type(given[name]).__name__}>"
    return {
        "objectives_core": version("objectives-core"),
        "objective": objective,
        # A loaded model may differ from the one that its name leads to.
        "reference": reference.name if reference.loaded is None else None,
        "settings": plain(given),
        "chosen": chosen,
        "rows": rows.table.report.counts() | {"trained_on": len(rows)},
    }
