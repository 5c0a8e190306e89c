"""`train` and `evaluate`, and the life of a run around the loop in `training/trainer.py`."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from objectives_core import registry
from objectives_core.checkpoint.manager import CheckpointManager
from objectives_core.checkpoint.model_card import model_card, summary
from objectives_core.checkpoint.naming import fresh_folder
from objectives_core.checkpoint.record import RunRecord
from objectives_core.checkpoint.resume import keep_recorded_commits
from objectives_core.checkpoint.run_dir import RunDir
from objectives_core.checkpoint.upload import check_adapter_base, open_repository, upload_result
from objectives_core.config.files import apply_config_file
from objectives_core.config.settings import EvalSettings, TrainSettings
from objectives_core.contract.objective import POLICY, Objective
from objectives_core.data.loader import Loader, Split
from objectives_core.data.summary import describe
from objectives_core.errors import UsageError, plain_os_errors
from objectives_core.hf_utils import is_peft_model
from objectives_core.models import loading, weights
from objectives_core.models.hardware import without_cudnn_attention
from objectives_core.models.logprob_cache import MemoryLogprobCache
from objectives_core.models.source import find_model
from objectives_core.training import trainer
from objectives_core.training.build import build_engine
from objectives_core.training.callbacks import Callbacks, find_callbacks
from objectives_core.training.checkpointer import Checkpointer
from objectives_core.training.console import Bar, Console
from objectives_core.training.estimates import dry_run, start_line
from objectives_core.training.export import load_extras
from objectives_core.training.first_batch import with_first_batch_trial
from objectives_core.training.logger import StepLogger
from objectives_core.training.out_of_memory import Phase, during, explained
from objectives_core.training.plan import plan_run
from objectives_core.training.run_spec import Process, RunSpec
from objectives_core.training.sampling_setup import started_sampler
from objectives_core.training.state import TrainState

ObjectiveLike = str | Objective | type[Objective] | None


class _Deferred(partial[Any]):
    """A field of `Run` that is computed when it is first read."""


@dataclass(frozen=True)
class Run:
    """A finished run."""

    output: Path
    model: Any
    """The trained transformers model, or the peft model that wraps it. After FSDP, the main rank
    loads it from `output` when it is first read."""
    tokenizer: Any
    metrics: list[dict[str, float]]
    """One dict per step, as in metrics.jsonl."""

    def __getattribute__(self, name: str) -> Any:
        if isinstance(value := super().__getattribute__(name), _Deferred):
            value = vars(self)[name] = value()
        return value

    def __repr__(self) -> str:
        return f"Run(output={str(self.output)!r}, steps={len(self.metrics)})"


@plain_os_errors()
def train(
    objective: ObjectiveLike = None,
    *,
    model: Any = None,
    data: Any = None,
    output: str | PathLike[str] | None = None,
    **options: Any,
) -> Run:
    """Train `model` on `data` and save it in `output`, by default a new folder under `runs`.

    `model` is a hub name, a folder or a loaded model. `data` is a file, a folder, a hub name, a
    `datasets` object or a list of dicts, or a list of such sources, perhaps as `(share, source)`.
    The options are the flags of `objectives train`, with underscores. A `config` file may give any
    of them.
    """
    options = _without_none(model=model, data=data, output=output) | options
    objective, options = apply_config_file(objective, options, TrainSettings, Console().warn)
    if "output" not in options and not options.get("dry_run"):
        options["output"] = _name_output(objective, TrainSettings.of(**options, output="unnamed"))
    return _backend(options)(objective, **options)


@plain_os_errors()
def train_command(objective: str | None, options: dict[str, Any]) -> Run:
    """`train` for the command line, where the flags or the config file must name the output."""
    chosen, options = apply_config_file(objective, options, TrainSettings, Console().warn)
    return _backend(options)(chosen, **options)


def _name_output(objective: ObjectiveLike, settings: TrainSettings) -> str:
    if settings.resume:
        raise UsageError("resume=True needs `output`, the folder of the run to go on with.")
    process = Process.start(settings)
    folder = process.dist.on_main(partial(fresh_folder, objective))
    process.console.say(f"The run's folder is {folder}.")
    return folder


def _backend(options: dict[str, Any]) -> Callable[..., Run]:
    # The default backend, `native` in backends/__init__.py, calls `run_training` below.
    name = TrainSettings.of(**options).backend
    backend: Callable[..., Run] = registry.find(name, "backend").value
    return backend


@without_cudnn_attention()
def run_training(
    objective: Any,
    settings: TrainSettings,
    row_indices: Sequence[int] | None = None,
    sweep_cache: MemoryLogprobCache | None = None,
    trainer_class: type[trainer.Trainer] = trainer.Trainer,
) -> Run:
    """Check the inputs, load the models, train and save. A sweep passes its rows and its cache."""
    process = Process.start(settings)
    console, dist = process.console, process.dist
    with RunDir(settings.output, dist) as run_dir:
        # All that can fail without weights fails here.
        if not settings.dry_run:
            run_dir.open(resume=settings.resume)
        pinned = keep_recorded_commits(settings, run_dir.previous)
        spec = RunSpec.resolve(objective, pinned, process)
        as_given = {"revision": settings.revision, "revision_of": settings.revision_of}
        spec = replace(spec, settings=spec.settings.model_copy(update=as_given))
        run_dir.enter_context(explained(spec))
        trainer_class.check_supported(spec)
        spec = run_dir.enter_context(started_sampler(spec))
        callbacks = find_callbacks(settings, run_dir, process)
        manager = CheckpointManager(run_dir.path, settings.keep_checkpoints, dist, console.warn)
        with during(Phase.READING):
            plan = plan_run(spec, run_dir.previous, manager, row_indices)
        repo = settings.push_to_hub
        repo = repo and dist.on_main(partial(open_repository, repo, create=not settings.dry_run))
        if plan.already_finished:
            return _push(_load_finished_run(spec, run_dir), repo, process)

        console.say("\n".join(plan.data_lines()))
        with during(Phase.LOADING):
            engine = build_engine(plan.spec, sweep_cache)
            run_dir.callback(engine.rollouts.close)
            optimizer = plan.build_optimizer(engine)
        record = plan.final_record(engine, optimizer)
        if repo and not settings.merge:
            policy = engine.policy.runner.module
            check_adapter_base(repo, policy, weights.is_base_modified(policy), console.warn)
        console.say(start_line(engine, plan.loader, plan.steps))
        if settings.dry_run:
            with engine.policy.runner.fused.tuned_allocator():
                console.result(dry_run(engine, plan))
            return Run(run_dir.path, engine.policy.runner.module, spec.tokenizer, [])

        with Callbacks(callbacks) as open_callbacks:
            with during(Phase.LOADING):
                state = TrainState.start(
                    engine.token_budget, optimizer, plan.checkpoint, engine.device
                )
                if plan.checkpoint is not None:
                    engine.frozen_weights.load(plan.checkpoint.tensor_files)
            run_dir.start(record, plan.checkpoint.metadata["log_bytes"] if plan.checkpoint else {})
            run_dir.callback(run_dir.remove_if_unused)
            dist.on_main(partial(manager.quarantine_after, state.step))
            bar = Bar(console, "step", plan.steps, done=len(run_dir.history))
            logger = StepLogger(engine, state, plan, run_dir, open_callbacks, bar)
            checkpointer = Checkpointer(
                engine, optimizer, state, run_dir, manager, settings.save_every
            )
            with engine.policy.runner.fused.tuned_allocator(), checkpointer.guard():
                with bar:
                    watched = with_first_batch_trial(engine)
                    trainer_class(watched, optimizer, state, plan, logger, checkpointer).train()
                with during(Phase.SAVING):
                    logger.save_model(run_dir.path)
                model = engine.policy.runner.module
                is_adapter = is_peft_model(model) and not settings.merge
                run_dir.finish(model_card(run_dir.run_log(), adapter=is_adapter))

    console.say("\n".join(summary(run_dir.run_log())))
    console.say(f"Saved the model and its metrics in {run_dir.path}.")
    if spec.models[POLICY].needs.score_head:
        console.say("Give it what it trained on, EOS included, as `objectives preview` shows.")
    run = _push(Run(run_dir.path, model, spec.tokenizer, run_dir.history), repo, process)
    if engine.dist.strategy.name == "fsdp" and dist.is_main:
        whole = _Deferred(_load_result, spec, run_dir.path.absolute(), torch.device("cpu"))
        return replace(run, model=whole)
    return run


@plain_os_errors()
def evaluate(
    objective: ObjectiveLike = None, *, model: Any = None, data: Any = None, **options: Any
) -> dict[str, float]:
    """Compute the objective's `loss` and metrics over all of `data`, with no update.

    The options are the flags of `objectives eval`, with underscores.
    """
    options = _without_none(model=model, data=data) | options
    objective, options = apply_config_file(objective, options, EvalSettings, Console().warn)
    settings = EvalSettings.of(**options)
    spec = RunSpec.resolve(objective, settings, Process.start(settings))
    with explained(spec), started_sampler(spec) as spec, ExitStack() as cleanup:
        with during(Phase.READING):
            rows = Split.whole(spec.read(settings.data, held_out=True))
        spec.process.console.say("\n".join(describe(rows, "Evaluating on")))
        with during(Phase.LOADING):
            engine = build_engine(spec)
            cleanup.callback(engine.rollouts.close)
            state = TrainState(engine.token_budget)
            if spec.evaluates_own_run:
                load_extras(engine, state, folder := Path(spec.models[POLICY].name))
                record = RunRecord.read(folder)
                state.total_steps = record.chosen.steps or 1
                state.step = record.saved_at_step or state.total_steps
        loader = Loader(rows, settings.batch_size, engine.device)
        engine.console.say(start_line(engine, loader, len(loader)))
        bar = Bar(engine.console, "batch", len(loader))
        with engine.policy.runner.fused.tuned_allocator(), bar:
            return trainer.evaluate(engine, state, loader, bar.advance)


@during(Phase.LOADING)
def _load_finished_run(spec: RunSpec[TrainSettings], run_dir: RunDir) -> Run:
    assert run_dir.previous is not None
    start, warn = run_dir.previous.settings["model"], spec.process.console.warn
    warn(f"The run in {run_dir.path}, from --model {start}, has finished already.")
    model = _load_result(spec, run_dir.path.absolute(), spec.process.device)
    return Run(run_dir.path, model, spec.tokenizer, run_dir.read_metrics())


def _load_result(spec: RunSpec[TrainSettings], folder: Path, device: torch.device) -> Any:
    source = find_model(folder, "--output", spec.models[POLICY].needs, spec.hub)
    precision = spec.settings.base_precision if source.has_adapter else "auto"
    warn = spec.process.console.warn
    return loading.load(source, spec.tokenizer, device, warn, frozen=False, precision=precision)


def _push(run: Run, repo: str | None, process: Process) -> Run:
    if repo is not None:
        upload = partial(upload_result, repo, run.output, run.model, run.tokenizer)
        process.console.say(f"Uploaded it to {process.dist.on_main(upload)}.")
    return run


def _without_none(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}
