"""What may differ between a run and the command that resumes it."""

from collections.abc import Callable, Iterator
from typing import Any

from objectives_core.errors import UsageError
from objectives_core.settings import TrainSettings, flag

# The run's own choices stand, unless the command names another.
_KEPT = ("precision", "layout", "token_budget")
# These make it another run.
_FIXED = (
    *("batch_size", "seed", "shuffle", "eval_split", "lora", "lora_r", "lora_alpha"),
    *("optimizer", "schedule", "weight_decay", "max_grad_norm"),
)
_FIXED_CHOICES = ("learning_rate", "warmup_steps", "max_length")


def with_recorded_choices(
    settings: TrainSettings, record: dict[str, Any], budget: int | None
) -> TrainSettings:
    """`budget` is the checkpoint's, which is lower than the record's if memory ran out."""
    chosen = record["chosen"] | ({"token_budget": budget} if budget else {})
    chosen["layout"] = {"own": "auto"}.get(chosen["layout"], chosen["layout"].partition(",")[0])
    repeated = {name for name in _KEPT if getattr(settings, name) == record["settings"][name]}
    left_open = {
        name for name in (*_KEPT, "warmup_steps") if getattr(settings, name) in (None, "auto")
    }
    return settings.model_copy(update={name: chosen[name] for name in left_open | repeated})


def check_same_run(then: dict[str, Any], now: dict[str, Any], warn: Callable[[str], None]) -> None:
    """Both are records as in run.json, less what `now` cannot know before the models load."""
    if changes := list(_conflicts(then, now)):
        raise UsageError(
            f"--resume: this is not the run in {now['settings']['output']}. {' '.join(changes)} "
            "Undo that, or start a new run in another folder."
        )
    for name in (*_KEPT, "steps"):
        if name in now["chosen"] and now["chosen"][name] != then["chosen"][name]:
            effect = " The schedule follows it." if name == "steps" else ""
            warn(_change(flag(name), then["chosen"][name], now["chosen"][name]) + effect)
    if "models" in now and then["rewards"] != now["rewards"]:
        warn(_change("--reward", then["rewards"], now["rewards"]))


def _conflicts(then: dict[str, Any], now: dict[str, Any]) -> Iterator[str]:
    yield from _objective_changes(then["objective"], now["objective"])
    for part, names in (("settings", _FIXED), ("chosen", _FIXED_CHOICES)):
        for name in names:
            if name in now[part] and then[part][name] != now[part][name]:
                yield _change(flag(name), then[part][name], now[part][name])
    if then["data"] != now["data"]:
        yield (
            f"The data gives other rows or tokens than before ({now['rows']['kept']} rows, where "
            f"the run had {then['rows']['kept']}): --data, --column, the tokenizer or the chat "
            "template has changed."
        )
    for role, digest in now.get("models", {}).items():
        if then["models"].get(role) != digest:
            yield f"The {role} has other weights than the run started with."


def _objective_changes(then: dict[str, Any], now: dict[str, Any]) -> Iterator[str]:
    if then["name"] != now["name"]:
        yield _change("The objective", then["name"], now["name"])
        return
    for before, after in zip(then.get("terms", [then]), now.get("terms", [now]), strict=False):
        if before.get("sha256") != after.get("sha256") and "file" in before and "file" in after:
            yield f"The file {after['file']} has changed."
        for name, value in before["hyperparameters"].items():
            if value != after["hyperparameters"].get(name):
                yield _change(
                    f"The hyperparameter {name}", value, after["hyperparameters"].get(name)
                )


def _change(what: str, before: Any, after: Any) -> str:
    return f"{what} was {before}, and is now {after}."
