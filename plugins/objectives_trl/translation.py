"""TRL's keys as this project's settings. Where a key is left out, TRL's default applies."""

import os
from typing import Any

from objectives_core import UsageError
from objectives_trl.keys import Keys
from objectives_trl.trainers import LEARNING_RATES, objective_of, trainer_of

_SIGNS = {
    *("model_name_or_path", "dataset_name", "output_dir", "use_peft", "loss_type", "max_steps"),
    *("per_device_train_batch_size", "gradient_accumulation_steps", "num_train_epochs"),
}
_ONLY_OURS = {
    *("model", "data", "output", "set", "column", "steps", "epochs", "batch_size", "lora", "merge"),
    *("eval_data", "eval_split", "reward", "reference", "teacher", "callback", "precision"),
}
_CHANGE_THE_RESULT = {
    *(
        "model_revision",
        "load_in_4bit",
        "load_in_8bit",
        "optim",
        "neftune_noise_alpha",
        "loss_type",
    ),
    *("sync_ref_model", "top_p", "top_k", "min_p", "repetition_penalty", "entropy_coef"),
    *("top_entropy_quantile", "steps_per_generation", "generation_batch_size", "truncation_mode"),
    *("label_smoothing_factor", "eos_token", "lr_scheduler_kwargs", "resume_from_checkpoint"),
}
_RENAMED = {
    "model_name_or_path": "model",
    "output_dir": "output",
    "chat_template_path": "chat_template",
    "max_seq_length": "max_length",
    **{
        key: key for key in ("max_length", "weight_decay", "max_grad_norm", "learning_rate", "seed")
    },
}
_OPTIMIZERS = {
    "adamw_torch": "adamw",
    "adamw_torch_fused": "adamw",
    "sgd": "sgd",
    "adagrad": "adagrad",
    "rmsprop": "rmsprop",
}
_PEFT = {"lora_target_modules": "target_modules", "lora_modules_to_save": "modules_to_save"}


def trl(config: dict[str, Any], name: str | None) -> tuple[dict[str, Any], list[str]] | None:
    """Configs for TRL's sft, dpo, kto, reward and grpo."""
    if not config.keys() & _SIGNS:
        return None
    if ours := sorted(config.keys() & _ONLY_OURS):
        raise UsageError(
            f"it has TRL's key '{min(config.keys() & _SIGNS)}' beside this project's "
            f"{', '.join(ours)}. Keep to one kind; flags can add to either."
        )
    if "datasets" in config:
        raise UsageError("a mixture of 'datasets' is not read. Name one, or a glob of files.")
    keys = Keys(config)
    trainer = trainer_of(keys, name)
    settings: dict[str, Any] = {"learning_rate": LEARNING_RATES[trainer], "seed": 42}
    settings["output"] = "trainer_output"
    settings |= {ours: keys.take(key) for key, ours in _RENAMED.items() if key in keys.left}
    settings |= objective_of(keys, trainer, name)
    per_prompt = Keys(settings["set"]).number("num_generations", 8, int) if trainer == "grpo" else 1
    settings |= _length(keys, max(per_prompt, 1)) | _data(keys) | _optimizer(keys) | _adapter(keys)
    settings |= _hardware(keys) | _saving(keys)
    # Only for GRPO does this key decide the order; other trainers shuffle whatever it says.
    if trainer == "grpo" and (shuffle := keys.flag("shuffle_dataset")) is not None:
        settings["shuffle"] = shuffle
    for key in sorted(keys.nulls & {"max_length", "max_completion_length"}):
        keys.notes.append(f"'{key}' is null, but there is always a limit here: the default one.")
    if grave := sorted(keys.left.keys() & _CHANGE_THE_RESULT):
        keys.notes.append(
            f"In TRL these can change what is learnt, but not here: {', '.join(grave)}."
        )
    if idle := sorted(keys.left.keys() - _CHANGE_THE_RESULT):
        keys.notes.append(f"These keys have no effect here: {', '.join(idle)}.")
    return settings, keys.notes


def _length(keys: Keys, per_prompt: int) -> dict[str, Any]:
    rows = keys.number("per_device_train_batch_size", 8, int) * int(
        os.environ.get("WORLD_SIZE", "1")
    )
    rows *= keys.number("gradient_accumulation_steps", 1, int)
    if rows % per_prompt:
        raise UsageError(f"A step's {rows} completions do not divide into groups of {per_prompt}.")
    steps = keys.number("max_steps", -1, int)
    length = {"steps": steps} if steps > 0 else {"epochs": keys.number("num_train_epochs", 3)}
    warmup = keys.number("warmup_steps", 0) or keys.number("warmup_ratio", 0)
    if keys.left.get("lr_scheduler_type") == "constant":
        warmup = 0  # As in transformers, where only `constant_with_warmup` has one.
    rise = {"warmup_share": warmup} if 0 < warmup < 1 else {"warmup_steps": int(warmup)}
    return {"batch_size": rows // per_prompt, **length, **rise}


def _data(keys: Keys) -> dict[str, Any]:
    found: dict[str, Any] = {}
    if column := keys.take("dataset_text_field"):
        found["column"] = {} if column == "text" else {"text": column}
    if keys.flag("dataset_streaming"):
        found["stream"] = True
    if not (name := keys.text("dataset_name")):
        return found
    strategy = str(keys.take("eval_strategy", "no")).lower()
    if os.path.isfile(name):
        if strategy != "no":
            keys.notes.append("A file has no test split. Pass --eval-data and --eval-every.")
        return found | {"data": name}
    prefix = ":".join(filter(None, [name, keys.text("dataset_config")]))
    found["data"] = f"{prefix}:{keys.take('dataset_train_split', 'train')}"
    if strategy != "no":
        found["eval_data"] = f"{prefix}:{keys.take('dataset_test_split', 'test')}"
    interval = "eval_steps" if "eval_steps" in keys.left else "logging_steps"
    return found | (_every(keys, interval, "eval_every") if strategy == "steps" else {})


def _optimizer(keys: Keys) -> dict[str, Any]:
    found: dict[str, Any] = {}
    if str(keys.left.get("optim")) in _OPTIMIZERS:
        found["optimizer"] = _OPTIMIZERS[keys.take("optim")]
    if found.get("optimizer", "adamw") == "adamw":
        betas = keys.number("adam_beta1", 0.9), keys.number("adam_beta2", 0.999)
        options = {"betas": betas, "eps": keys.number("adam_epsilon", 1e-8)}
        if options != {"betas": (0.9, 0.999), "eps": 1e-8}:
            found["optimizer_option"] = options
    if schedule := keys.text("lr_scheduler_type"):
        found["schedule"] = "constant" if schedule == "constant_with_warmup" else schedule
    takes_options = found.get("schedule") not in (None, "linear", "cosine", "constant")
    if takes_options and isinstance(keys.left.get("lr_scheduler_kwargs"), dict):
        found["schedule_option"] = keys.take("lr_scheduler_kwargs")
    return found


def _adapter(keys: Keys) -> dict[str, Any]:
    if not keys.flag("use_peft"):
        return {}
    # With no targets named, TRL leaves them to peft.
    config: dict[str, Any] = {"target_modules": None}
    config |= {ours: names for key, ours in _PEFT.items() if (names := keys.several(key))}
    if config["target_modules"] == ["all-linear"]:
        del config["target_modules"]
    config |= {key: True for key in ("use_rslora", "use_dora") if keys.flag(key)}
    sizes: dict[str, Any] = {
        key: keys.take(key) for key in ("lora_r", "lora_alpha") if key in keys.left
    }
    return {"lora": True, **sizes, **({"peft_config": config} if config else {})}


def _hardware(keys: Keys) -> dict[str, Any]:
    found: dict[str, Any] = {"device": "cpu"} if keys.flag("use_cpu") else {}
    if (low := keys.flag("bf16")) is not None:
        found["precision"] = "bf16" if low else "fp32"
    if (recompute := keys.flag("gradient_checkpointing")) is not None:
        found["gradient_checkpointing"] = recompute
    return found


def _saving(keys: Keys) -> dict[str, Any]:
    found: dict[str, Any] = {}
    if "all" not in str(keys.left.get("report_to")):
        found["tracker"] = [name for name in keys.several("report_to") if name != "none"]
    if (most := keys.number("save_total_limit", None, int)) is not None:
        found["keep_checkpoints"] = most if most > 0 else 10**6
    if keys.left.get("save_strategy", "steps") == "steps":
        keys.take("save_strategy")
        found |= _every(keys, "save_steps", "save_every")
    return found


def _every(keys: Keys, key: str, ours: str) -> dict[str, int]:
    """A share of the run has no counterpart, and stays among the keys with no effect."""
    whole = str(keys.left.get(key, "")).removesuffix(".0").isdecimal()
    return {ours: int(keys.number(key, 0))} if whole else {}
