"""Train several objectives on the same rows, and compare them on held-out metrics."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import torch

from objectives_core import registry
from objectives_core.api import run_training
from objectives_core.checkpoint.record import RunRecord
from objectives_core.checkpoint.run_dir import RunDir
from objectives_core.checkpoint.run_log import COMPARISON, RunLog
from objectives_core.config.files import apply_config_file
from objectives_core.config.settings import (
    DEFAULT_MAX_LENGTH,
    EvalSettings,
    ModelSettings,
    TrainSettings,
    flag,
)
from objectives_core.contract.loss import Loss
from objectives_core.contract.model import Model
from objectives_core.contract.objective import POLICY, REWARDS, SERVICES, Objective, roles
from objectives_core.contract.schema import data_fields
from objectives_core.contract.standard import Demonstrations, Pairs
from objectives_core.contract.sums import term_labels
from objectives_core.data.dataset import TokenDataset
from objectives_core.data.loader import Loader, Split
from objectives_core.errors import UsageError, as_usage_error
from objectives_core.models.logprob_cache import MemoryLogprobCache
from objectives_core.tools.report import check_replaceable, write_page
from objectives_core.training.build import build_engine
from objectives_core.training.console import Console
from objectives_core.training.eval_metrics import EvalMetrics
from objectives_core.training.out_of_memory import Phase, during, explained
from objectives_core.training.run_spec import Process, RunSpec
from objectives_core.training.state import TrainState
from objectives_core.training.trainer import evaluate


class PairMetrics(Objective):
    name = "held-out-pairs"
    schema = Pairs

    def loss(self, batch: Pairs, policy: Model, reference: Model) -> Loss:
        fields = batch.chosen, batch.rejected
        before, after = reference.logprobs(*fields), policy.logprobs(*fields)
        chosen, rejected = ((new - old).sum(-1) for new, old in zip(after, before, strict=True))
        # A tie, up to rounding, counts half, so that a model which has not moved gets 0.5.
        accuracy = ((chosen - rejected).round(decimals=3).sign() + 1) / 2
        metrics = {"accuracy": accuracy, "drift_chosen": chosen, "drift_rejected": rejected}
        return Loss.per_row(torch.zeros_like(chosen), **metrics)


class TextMetrics(Objective):
    name = "held-out-text"
    schema = Demonstrations

    def loss(self, batch: Demonstrations, policy: Model, reference: Model) -> Loss:
        before, after = reference.logprobs(batch.completion), policy.logprobs(batch.completion)
        metrics = {"nll_per_token": -after, "drift": (after - before).sum(-1)}
        return Loss.per_token(torch.zeros_like(after), batch.completion, **metrics)


def _choose_metrics(options: dict[str, Any]) -> tuple[Objective | None, TokenDataset | None]:
    """Return the first of the two that can read the data. Prompts alone have no such metrics."""
    for objective in (PairMetrics(), TextMetrics()):
        settings = _eval_settings(options, objective)
        try:
            spec = RunSpec.resolve(objective, settings, Process(Console(silent=True)))
            return objective, spec.read(settings.data)
        except UsageError:
            continue
    return None, None


def _columns_for(objective: Objective, columns: dict[str, str]) -> dict[str, str]:
    """Drop the --column entries for fields that only the other objectives have."""
    fields = data_fields(objective.row_schema())
    own = {name for field in fields for name in (field.name, *field.aliases)}
    replies = {"chosen", "rejected", "completion", "text", "label"}
    return {name: column for name, column in columns.items() if name in own or name not in replies}


def _measure_run(
    metrics: Objective,
    folder: Path,
    options: dict[str, Any],
    row_indices: list[int],
    sweep_cache: MemoryLogprobCache,
) -> dict[str, float]:
    """Evaluate the model in `folder` against the one it started from, on the held-out rows."""
    trained, chosen = TrainSettings.of(**options), RunRecord.read(folder).chosen
    same = chosen.model_dump(include={"precision", "token_budget"})
    # Spelt out, the default would shorten rollouts, and give every row the most room for images.
    if (chosen.max_length or 0) < DEFAULT_MAX_LENGTH:
        same["max_length"] = chosen.max_length
    same |= {"revision": None, "revision_of": chosen.revision_of}
    # With no name, the reference is the run's recorded start, at its commit and precision.
    start = trained.reference or trained.role.get("reference")
    if start is None and not isinstance(trained.model, str):
        start = trained.model
    settings = _eval_settings(options | same | {"model": folder, "reference": start}, metrics)
    spec = RunSpec.resolve(metrics, settings, Process.start(settings, silent=True))
    if trained.eval_split is None:
        rows = Split.whole(spec.read(trained.eval_data, held_out=True))
    else:
        dataset = spec.read(trained.data)
        usable = Split(dataset, dataset.positions_of(row_indices))
        _, rows = usable.hold_out(trained.eval_split, trained.seed)
    with explained(spec):
        with during(Phase.LOADING):
            engine = build_engine(spec, sweep_cache)
        loader = Loader(rows, settings.batch_size, engine.device)
        return EvalMetrics.merge({}, evaluate(engine, TrainState(engine.token_budget), loader))


def _eval_settings(options: dict[str, Any], objective: Objective) -> EvalSettings:
    per_run = {"set", "reward", "teacher", "role", "eval_metric"}
    per_run |= {"base_precision", "frozen_precision"}
    names = (options.keys() & EvalSettings.model_fields.keys()) - per_run
    settings = EvalSettings.of(**{name: options[name] for name in names})
    return settings.model_copy(update={"column": _columns_for(objective, settings.column)})


_DEFAULT_SPLIT = 0.1
_SAMPLING = ("temperature", "max_new_tokens")


@dataclass(frozen=True)
class _Trial:
    label: str
    objective: Objective
    settings: TrainSettings
    dataset: TokenDataset


def run_comparison(names: Sequence[str], **options: Any) -> list[dict[str, Any]]:
    """Return one row of metrics for each run. The runs and the report go to `output`."""
    names, options = _common_options(names, options)
    rates = _sweep_values(options.get("learning_rate"))
    options["learning_rate"] = rates[0]
    if not options.keys() & {"eval_data", "eval_split"}:
        options["eval_split"] = _DEFAULT_SPLIT
    settings = TrainSettings.of(**options)
    if settings.dry_run or settings.stream or settings.backend != "native":
        raise UsageError("compare takes no --dry-run, --stream or --backend.")
    if settings.push_to_hub:
        raise UsageError("compare makes several models, and so takes no --push-to-hub.")
    process, output = Process.start(settings), Path(settings.output).expanduser()
    console = process.console
    if (output / COMPARISON).exists() and not settings.resume:
        raise UsageError(f"--output {output} already holds a comparison. Choose another folder.")
    check_replaceable(output / "report.html")
    metrics, metrics_dataset = _choose_metrics(options)
    trials = list(_trials(names, options, settings, rates, isinstance(metrics, PairMetrics)))
    for trial in trials:
        RunDir(trial.settings.output, process.dist).open(resume=settings.resume).close()

    datasets = [t.dataset for t in trials] + ([metrics_dataset] if metrics_dataset else [])
    rows = sorted(set.intersection(*(set(dataset.indices.tolist()) for dataset in datasets)))
    if dropped := max(map(len, datasets)) - len(rows):
        console.warn(f"{dropped} rows are left out, as not all of these objectives can use them.")
    samplings = {tuple(getattr(t.objective, key, None) for key in _SAMPLING) for t in trials}
    if len(samplings) > 1 and settings.reward:
        console.warn(f"The table has no reward, as the runs differ in {' or '.join(_SAMPLING)}.")

    cache, results, logs = MemoryLogprobCache(), [], []
    for trial in trials:
        console.say(f"\n{trial.label}")
        folder = run_training(trial.objective, trial.settings, rows, cache).output
        logs.append(log := RunLog.read(folder, trial.label))
        scores = _measure_run(metrics, folder, options, rows, cache) if metrics else {}
        if len(samplings) == 1 and "reward" in log.held_out():
            scores["reward"] = log.held_out()["reward"]
        cost = {"steps": len(log.metrics), "seconds": sum(line["seconds"] for line in log.metrics)}
        results.append({"run": trial.label, **scores, **cost})

    def write() -> None:
        with as_usage_error(f"{output / COMPARISON} cannot be written", OSError):
            (output / COMPARISON).write_text(json.dumps(results, indent=2) + "\n")
        write_page(output / "report.html", logs, results)
        console.say(f"\nWrote {output / 'report.html'}.")

    process.dist.on_main(write)
    return results


def _common_options(
    names: Sequence[str], options: dict[str, Any]
) -> tuple[list[str], dict[str, Any]]:
    """Apply --config for each objective: another trainer's config may translate differently."""
    resolved = [apply_config_file(name, options, TrainSettings, Console().warn) for name in names]
    # Trainers differ in these by default, and the runs of a comparison read the same rows.
    for key in ("train_on", "long_rows", "shuffle"):
        if len({str(values.get(key)) for _, values in resolved}) > 1:
            Console().warn(
                f"The config gives these objectives different {flag(key)}: all get its default."
            )
            for _, values in resolved:
                values.pop(key, None)
    first, hyperparameters = resolved[0][1], dict[str, Any]()
    for _, other in resolved:
        hyperparameters |= ModelSettings.of(model=None, set=other.get("set", {})).set
        for key in sorted({*first, *other} - {"set"}):
            if first.get(key) != other.get(key):
                raise UsageError(
                    f"The config gives these objectives different {flag(key)}. Pass it."
                )
    return [name for name, _ in resolved], first | {"set": hyperparameters}


def _trials(
    names: Sequence[str],
    options: dict[str, Any],
    base: TrainSettings,
    rates: list[Any],
    data_has_pairs: bool,
) -> Iterator[_Trial]:
    """Yield one checked trial for each objective, hyperparameter value and learning rate."""
    variants = [variant for name in names for variant in _variants(name, base.set)]
    if unused := base.set.keys() - {key for _, _, changes in variants for key in changes}:
        raise UsageError(f"None of these objectives has the hyperparameter '{min(unused)}'.")
    grid = list(product(variants, rates))
    labels = term_labels([v[0] + (f" rate={rate}" if len(rates) > 1 else "") for v, rate in grid])
    for label, ((_, name, changes), rate) in zip(labels, grid, strict=True):
        if len(registry.parse(name)) == 1:
            changes = {key.rpartition(".")[2]: value for key, value in changes.items()}
        objective = registry.get(name, **changes)
        columns, asked = _columns_for(objective, base.column), set(roles(objective))
        for field in data_fields(objective.row_schema()):
            if data_has_pairs and field.in_sums:  # As in a sum: `completion` reads `chosen`.
                columns.setdefault(field.name, base.column.get(field.in_sums, field.in_sums))
        unwanted = {"reference", "teacher"} - asked
        unwanted |= set() if REWARDS in asked else {"reward"}
        unwanted |= set() if asked - {POLICY, *SERVICES} else {"frozen_precision"}
        own = {key: value for key, value in options.items() if key not in unwanted}
        own |= {"learning_rate": rate, "role": {k: v for k, v in base.role.items() if k in asked}}
        output = Path(base.output, re.sub(r"[^\w.=-]+", "_", label).strip("._"))
        settings = TrainSettings.of(**own | {"set": {}, "column": columns, "output": output})
        spec = RunSpec.resolve(objective, settings, Process(Console(silent=True)))
        if spec.models[POLICY].needs.score_head:
            raise UsageError(
                f"{name} trains a score head, which has no log-probability to compare."
            )
        yield _Trial(label, objective, settings, spec.read(base.data))


def _variants(name: str, changes: dict[str, Any]) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Yield `(label, name, hyperparameters)`, using only the hyperparameters that `name` has."""
    terms = [registry.find(term).value for _, term in registry.parse(name)]
    known = {key for cls in terms for f in cls.model_fields for key in (f, f"{cls.name}.{f}")}
    choices: dict[str, list[Any]] = {}
    for key in (key for key in changes if key in known):
        field = key.rpartition(".")[2]
        types = [cls.model_fields[field].annotation for cls in terms if field in cls.model_fields]
        takes_a_list = any(re.search(r"tuple|list", str(annotation)) for annotation in types)
        choices[key] = [changes[key]] if takes_a_list else _sweep_values(changes[key])
    for values in product(*choices.values()):
        chosen = dict(zip(choices, values, strict=True))
        varied = (f"{key}={value}" for key, value in chosen.items() if len(choices[key]) > 1)
        yield " ".join([name, *varied]), name, chosen


def _sweep_values(value: Any) -> list[Any]:
    values = value.split(",") if isinstance(value, str) else value
    return values if isinstance(values, list) and values else [value]
