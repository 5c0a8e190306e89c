"""Check that a command with --resume describes the run that it resumes."""

from collections.abc import Callable, Iterator
from typing import Any

from objectives_core.checkpoint.manager import Checkpoint, CheckpointManager
from objectives_core.checkpoint.record import ObjectiveRecord, RunRecord
from objectives_core.checkpoint.redaction import HIDDEN
from objectives_core.config.settings import TrainSettings, flag
from objectives_core.errors import UsageError

# A change to any of these makes it another run.
_FIXED_SETTINGS = (
    *("batch_size", "seed", "shuffle", "eval_split", "lora", "lora_r", "lora_alpha"),
    *("optimizer", "optimizer_option", "schedule", "schedule_option", "weight_decay"),
    *("max_grad_norm", "peft_config", "merge"),
)
_LATER_FIXED_SETTINGS = ("reference_sync", "reference_mix", "processor_option", "vision_tower")
_SAMPLING_SETTINGS = (
    *("top_p", "top_k", "min_p", "stop", "environment"),
    *("max_turns", "max_turn_tokens", "max_observation_chars", "max_staleness"),
)
_FIXED_CHOICES = ("optimizer", "learning_rate", "warmup_steps", "max_length")


def keep_recorded_choices(
    settings: TrainSettings, record: RunRecord, checkpoint: Checkpoint | None
) -> TrainSettings:
    """Keep what the run chose for itself, unless the command names something else."""
    chosen = record.chosen
    recorded = {
        "precision": chosen.precision,
        "layout": chosen.fastest_layout,  # Each model falls back from it by itself.
        "kernels": record.settings.get("kernels", "auto"),
        # A checkpoint's budget is lower than the record's if memory ran out.
        "token_budget": checkpoint.metadata["token_budget"] if checkpoint else chosen.token_budget,
        "warmup_steps": chosen.warmup_steps,
    }
    kept = {
        name: value
        for name, value in recorded.items()
        if getattr(settings, name) in (None, "auto", record.settings.get(name))
    }
    return settings.model_copy(update=kept)


def keep_recorded_commits(settings: TrainSettings, record: RunRecord | None) -> TrainSettings:
    """Name the run's commits in place of branches, which may have moved since."""
    if record is None:
        return settings
    chosen, asked_then = record.chosen, record.settings.get("revision_of", {})
    changed = {name: r for name, r in settings.revision_of.items() if r != asked_then.get(name)}
    kept: dict[str, Any] = {"revision_of": settings.revision_of | chosen.revision_of | changed}
    same_model = settings.model == record.settings.get("model")
    if same_model and settings.revision in (None, record.settings.get("revision")):
        kept["revision"] = chosen.revision or settings.revision
    return settings.model_copy(update=kept)


def find_checkpoint(manager: CheckpointManager, record: RunRecord, steps: int) -> Checkpoint | None:
    """Returns None for a run that stopped before its first checkpoint, and so starts again."""
    if record.finished and steps < (record.chosen.steps or 0):
        raise UsageError(
            f"--resume: the run has finished, with more than the {steps} steps asked for."
        )
    checkpoint = manager.newest()
    if checkpoint is None and (record.finished or manager.paths()):
        raise UsageError(
            "--resume: the run has no whole checkpoint to go on from. Start a new one in another "
            "folder; with --save-every, it can be lengthened later."
        )
    if checkpoint and checkpoint.metadata["step"] > steps:
        raise UsageError(
            f"--resume: {checkpoint.path} is already past the {steps} steps asked for."
        )
    return checkpoint


def check_same_run(then: RunRecord, now: RunRecord, warn: Callable[[str], None]) -> None:
    """Before the models load, `now` lacks some fields, which are then not compared."""
    if conflicts := list(dict.fromkeys(_conflicts(then, now))):
        raise UsageError(
            f"--resume: this is not the run in {now.settings['output']}. {' '.join(conflicts)} "
            "Undo that, or start a new run in another folder."
        )
    if not now.models:
        return
    for name in ("precision", "layout", "token_budget", "steps"):
        before, after = getattr(then.chosen, name), getattr(now.chosen, name)
        if before != after:
            effect = " The schedule follows it." if name == "steps" else ""
            warn(_change(flag(name), before, after) + effect)
    for name in _SAMPLING_SETTINGS:  # Older records have none of them.
        before = then.settings.get(name, TrainSettings.model_fields[name].default)
        if before != now.settings[name]:
            warn(_change(flag(name), before, now.settings[name]))
    if then.rewards != now.rewards:
        warn(_change("--reward", " + ".join(then.rewards), " + ".join(now.rewards)))
    if then.objective.version != now.objective.version:
        warn(_change("The objective's version", then.objective.version, now.objective.version))


def _conflicts(then: RunRecord, now: RunRecord) -> Iterator[str]:
    yield from _objective_changes(then.objective, now.objective)
    for name in _FIXED_SETTINGS:
        if then.settings[name] != now.settings[name]:
            yield _change(flag(name), then.settings[name], now.settings[name])
    for name in _LATER_FIXED_SETTINGS:  # Older records have none of them.
        before = then.settings.get(name, TrainSettings.model_fields[name].default)
        if before != now.settings[name]:
            yield _change(flag(name), before, now.settings[name])
    for name in ("base_precision", "frozen_precision"):
        before, after = then.settings.get(name, "auto"), now.settings[name]
        if before != after and {before, after} != {"auto", "fp32"}:  # These two compute alike.
            yield _change(flag(name), before, after)
    for name in _FIXED_CHOICES:
        before, after = getattr(then.chosen, name), getattr(now.chosen, name)
        if after is not None and before != after:
            yield _change(flag(name), before, after)
    commits = then.chosen.revision, now.chosen.revision
    if then.settings["model"] == now.settings["model"] and all(commits) and len(set(commits)) > 1:
        yield _change("The commit of --revision", *commits)
    if then.data != now.data:
        yield (
            f"The data gives other rows or tokens than before ({now.rows['kept']} rows, where "
            f"the run had {then.rows['kept']}): --data, its shares, --column, an image, the "
            "tokenizer or the chat template has changed."
        )
    for role, parts in now.digests.items():
        # The files that a loaded model is named after may change: the run does not read them.
        if role not in now.names:
            parts = {part: parts[part] for part in parts.keys() - {"weights", "config"}}
        before = then.digests.get(role, {})
        if changed := [part for part in parts if before.get(part, parts[part]) != parts[part]]:
            what = "other weights" if "weights" in " ".join(changed) else f"another {changed[0]}"
            yield f"The {role} has {what} than the run started with."
    for role, fingerprint in now.models.items():
        if then.models.get(role) != fingerprint:
            yield f"The {role} has other weights than the run started with."


def _objective_changes(then: ObjectiveRecord, now: ObjectiveRecord) -> Iterator[str]:
    if then.name != now.name:
        yield _change("The objective", then.name, now.name)
        return
    for before, after in zip(then.all_terms, now.all_terms, strict=False):
        if before.file and after.file and before.sha256 != after.sha256:
            yield f"The file {after.file} has changed."
        for name, value in before.hyperparameters.items():
            is_secret = HIDDEN in (value, after.hyperparameters.get(name))
            if value != after.hyperparameters.get(name) and not is_secret:
                yield _change(f"The hyperparameter {name}", value, after.hyperparameters.get(name))


def _change(what: str, before: Any, after: Any) -> str:
    return f"{what} was {before}, and is now {after}."
