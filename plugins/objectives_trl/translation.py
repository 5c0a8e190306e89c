"""Translate a TRL config into this project's settings. A missing key gets TRL's default.

Each key is applied, or refused, or reported: see `unread.py` for those that nothing here takes.
"""

from typing import Any

from objectives_core import UsageError, get
from objectives_trl.keys import Keys
from objectives_trl.model import model_of, upload_of
from objectives_trl.optimization import batches_of, optimizer_of, schedule_of
from objectives_trl.rewards import is_for_open_r1, rewards_of
from objectives_trl.sampling import sampling_of
from objectives_trl.sources import sources_of, step_interval
from objectives_trl.trainers import LEARNING_RATES, ONLINE, objective_of, trainer_of
from objectives_trl.unread import report_unread

_TRL_ONLY_KEYS = {
    *("model_name_or_path", "dataset_name", "output_dir", "use_peft", "loss_type", "max_steps"),
    *("per_device_train_batch_size", "gradient_accumulation_steps", "num_train_epochs"),
    *("dataset_mixture", "dataset_mixer"),
}
_NATIVE_ONLY_KEYS = {
    *("model", "data", "output", "set", "column", "steps", "epochs", "batch_size", "lora", "merge"),
    *("eval_data", "eval_split", "reward", "reference", "teacher", "callback", "precision"),
}
_SAME_NAME = ("max_length", "weight_decay", "max_grad_norm", "learning_rate", "seed")
# open-r1 pins TRL 0.18, whose GRPO had other defaults.
_OPEN_R1_DEFAULTS = {
    "beta": 0.04,
    "loss_type": "bnpo",
    "max_completion_length": 256,
    "use_bias_correction_kl": False,
}


def trl(config: dict[str, Any], name: str | None) -> tuple[dict[str, Any], list[str]] | None:
    """Translate a config for one of TRL's trainers. None if it is not TRL's."""
    if not config.keys() & _TRL_ONLY_KEYS:
        return None
    if native_keys := sorted(config.keys() & _NATIVE_ONLY_KEYS):
        raise UsageError(
            f"it has TRL's key '{min(config.keys() & _TRL_ONLY_KEYS)}' beside this project's "
            f"{', '.join(native_keys)}. Keep to one kind; flags can add to either."
        )
    keys = Keys(config)
    trainer = trainer_of(keys, name)
    keys.rename("max_seq_length", "max_length")
    settings: dict[str, Any] = {"learning_rate": LEARNING_RATES[trainer], "seed": 42}
    settings |= {key: keys.take(key) for key in _SAME_NAME if key in keys.left}
    settings["output"] = keys.text("output_dir", "trainer_output")
    if trainer in ONLINE:
        settings |= sampling_of(keys, trainer, name) | _rollouts(keys, trainer)
    else:
        settings |= _rows(keys, trainer)
    objective = objective_of(keys, trainer, name)
    settings |= objective | batches_of(keys, trainer, objective)
    settings |= sources_of(keys) | schedule_of(keys) | optimizer_of(keys)
    settings |= model_of(keys, trainer) | upload_of(keys, settings["output"])
    settings |= _reference(keys, objective) | _hardware(keys) | _logging(keys)
    report_unread(keys)
    return settings, keys.notes


def _rows(keys: Keys, trainer: str) -> dict[str, Any]:
    """Translate which tokens of a row are scored, and what becomes of a long row."""
    if keys.nulls & {"max_length", "max_seq_length"} and trainer not in ONLINE:
        keys.differs("max_length", "null is not unlimited. Pass --max-length for your longest row.")
    if trainer != "sft":
        return {"long_rows": "drop"} if trainer == "reward" else {}
    keys.leave("dataset_kwargs", keys.mapping("dataset_kwargs"))
    completion_only = keys.flag("completion_only_loss", True)
    if keys.flag("assistant_only_loss"):
        settings: dict[str, Any] = {"train_on": "replies"}
        if not completion_only:
            keys.differs("completion_only_loss", "assistant turns in a `prompt` are not scored.")
    else:
        settings = {"train_on": "completions" if completion_only else "all"}
    if (column := keys.text("dataset_text_field", "text")) != "text":
        settings["column"] = {"text": column}
    splitting = ("bfd_split", "bfd-requeue", "wrapped")
    if keys.peek().flag("packing") and keys.text("packing_strategy") in splitting:
        settings["long_rows"] = "split"
    return settings


def _rollouts(keys: Keys, trainer: str) -> dict[str, Any]:
    """Translate the prompts and the rewards."""
    open_r1 = trainer == "grpo" and is_for_open_r1(keys)
    settings: dict[str, Any] = {"reward": rewards_of(keys, open_r1=open_r1)}
    if open_r1:
        settings["chat"] = "on"
        if (column := keys.text("dataset_prompt_column", "prompt")) != "prompt":
            settings["column"] = {"prompt": column}
        missing = {key: v for key, v in _OPEN_R1_DEFAULTS.items() if key not in keys.left}
        if not keys.peek().number("beta", _OPEN_R1_DEFAULTS["beta"]):
            missing.pop("use_bias_correction_kl", None)
        keys.left |= missing
        if defaults := ", ".join(f"{key}={value}" for key, value in missing.items()):
            keys.notes.append(f"It is for open-r1, so TRL 0.18's defaults apply: {defaults}.")
    elif trainer == "grpo" and "max_prompt_length" in keys.left:
        for key in sorted({"beta", "loss_type"} - keys.left.keys()):
            keys.differs(
                key,
                "it has TRL 1.20's default, but 'max_prompt_length' shows an older TRL. "
                f"0.18 had {_OPEN_R1_DEFAULTS[key]}.",
            )
    return settings


def _reference(keys: Keys, objective: dict[str, Any]) -> dict[str, Any]:
    if not keys.peek().flag("sync_ref_model"):
        return {}
    # The objective may have no reference: SFT, or GRPO with beta at 0.
    name = objective["objective"].split(" + ")[0].rpartition("*")[2]
    beta = type(get(name)).model_fields.get("beta")
    if beta is None or not Keys(objective["set"]).number("beta", beta.default):
        keys.set_aside("sync_ref_model")
        return {}
    keys.take("sync_ref_model")
    return {
        "reference_sync": keys.number("ref_model_sync_steps", 512, int),
        "reference_mix": keys.number("ref_model_mixup_alpha", 0.6),
    }


def _hardware(keys: Keys) -> dict[str, Any]:
    settings: dict[str, Any] = {"device": "cpu"} if keys.flag("use_cpu") else {}
    if (bf16 := keys.flag("bf16")) is not None:
        settings["precision"] = "bf16" if bf16 else "fp32"
    checkpointing = keys.flag("activation_checkpointing", keys.flag("gradient_checkpointing"))
    if checkpointing is not None:
        settings["gradient_checkpointing"] = checkpointing
    if {word.lower() for word in keys.several("fsdp")} - {"false", "no_shard"}:
        settings["parallel"] = "fsdp"
    return settings


def _logging(keys: Keys) -> dict[str, Any]:
    from accelerate.tracking import get_available_trackers

    installed = set(map(str, get_available_trackers()))
    names = [name for name in keys.several("report_to") if name != "none"]
    settings: dict[str, Any] = {"tracker": [name for name in names if name in installed]}
    if others := [name for name in names if name not in installed]:
        keys.notes.append(
            f"'report_to' is not applied for {', '.join(others)}: name an installed tracker. "
            "The metrics are in the output folder."
        )
    if (limit := keys.number("save_total_limit", None, int)) is not None:
        settings["keep_checkpoints"] = limit if limit > 0 else 10**6
    if keys.left.get("save_strategy", "steps") == "steps":
        keys.take("save_strategy")
        settings |= step_interval(keys, "save_steps", "save_every")
    return settings
