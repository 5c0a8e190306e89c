"""Translate a run's settings into verl's config. What does not translate is refused by name."""

import math
import os
from pathlib import Path
from typing import Any

import objectives_core as oc
from objectives_verl.algorithms import PLAIN_RATIOS, PREFIX
from objectives_verl.bridge import Bridge

# These act on the rows and the learning rates, which the core computes.
_PLANNED = """
    model set data eval_data eval_split column chat chat_template chat_template_option system_prompt
    tokenizer eos_token max_length train_on stream long_rows skip_bad_rows max_row_chars shuffle
    steps epochs learning_rate schedule schedule_option warmup_steps warmup_share
"""
_TRANSLATED = """
    output backend dry_run quiet resume seed reward batch_size token_budget trust_remote_code top_p
    top_k min_p optimizer_option weight_decay max_grad_norm lora lora_r lora_alpha tracker
    gradient_checkpointing eval_every save_every keep_checkpoints
"""
# What verl does anyway.
_IMPLIED = {"precision": "bf16", "device": "cuda", "parallel": "fsdp"}
_TRACKERS = ("mlflow", "tensorboard", "trackio", "wandb")
_FILTERS = ("top_p", "top_k", "min_p")


def check_settings(settings: Any, bridge: Bridge) -> None:
    """Refuse each setting that is not at its default, unless it is known to translate."""
    refused = [
        "--" + name.replace("_", "-")
        for name, field in type(settings).model_fields.items()
        if name not in (_PLANNED + _TRANSLATED).split()
        and getattr(settings, name) not in (field.default, _IMPLIED.get(name, field.default))
    ]
    refused += [f"--tracker {name}" for name in settings.tracker if name not in _TRACKERS]
    options = bridge.sampling.keys() - {"max_new_tokens", "temperature", *_FILTERS}
    refused += [f"`{name}` in sampling" for name in sorted(options) if bridge.sampling[name]]
    if refused:
        raise oc.UsageError(
            f"--backend verl has no equivalent of {', '.join(refused)}. "
            "Leave that out, or use the native backend."
        )
    if not all(isinstance(reward, str) for reward in settings.reward):
        raise oc.UsageError(
            "--backend verl loads rewards in other processes, so give each --reward as text: "
            "NAME or FILE.py:FUNCTION, perhaps after a weight such as `0.5*`."
        )


def sampling_filters(settings: Any, bridge: Bridge) -> dict[str, Any]:
    """An objective's own `top_p`, `top_k` or `min_p` comes before the flag."""
    values = {name: bridge.sampling.get(name, getattr(settings, name)) for name in _FILTERS}
    return {name: value for name, value in values.items() if value}


def select_objective(given: Any, objective: oc.Objective) -> tuple[str, dict[str, Any]]:
    """Return the name under which verl finds the objective, and the keys that build it again."""
    name = os.fspath(given) if isinstance(given, str | os.PathLike) else objective.name
    values = objective.model_dump(mode="json", exclude_defaults=True, by_alias=True)
    is_installed = name in oc.names()
    if not isinstance(given, str | os.PathLike) and not (
        is_installed and type(oc.get(name, **values)) is type(objective)
    ):
        raise oc.UsageError(
            f"--backend verl builds {name} in other processes, so install it, or pass its file."
        )
    rebuilt = oc.get(name, **values)
    for key in (key for key, value in objective if getattr(rebuilt, key) != value):
        raise oc.UsageError(f"--backend verl passes hyperparameters as JSON, which changes {key}.")
    keys = {"hyperparameters": values, "sampler_ratios": True}
    if is_installed:
        return f"{PREFIX}/{name}", keys
    name = os.path.abspath(os.path.expanduser(name)) if ".py" in name else name
    return PREFIX, {"objective": name, **keys}


def verl_config(
    settings: Any,
    plan: "oc.interop.Plan",
    bridge: Bridge,
    selection: tuple[str, dict[str, Any]],
    folder: Path,
    longest_prompt: int,
) -> dict[str, Any]:
    """Return the keys that differ from verl's defaults. A step of verl is a whole batch."""
    (name, keys), passes = selection, bridge.objective.steps_per_batch()
    batches, evaluates = (
        plan.steps // passes,
        bool(settings.eval_data is not None or settings.eval_split),
    )
    max_new_tokens = min(bridge.sampling["max_new_tokens"], plan.max_length - 1)
    longest = min(longest_prompt + max_new_tokens, plan.max_length)
    filters = sampling_filters(settings, bridge)
    sampling = {
        "n": bridge.group_size,
        "temperature": bridge.sampling["temperature"],
        "top_p": filters.get("top_p", 1.0),
        "top_k": filters.get("top_k", -1),
    }
    tenth = math.ceil(batches / 10)
    config = {
        "algorithm": {"adv_estimator": name, "rollout_correction": PLAIN_RATIOS, **keys},
        "critic.enable": False,
        "data": {
            "train_files": str(folder / "train.parquet"),
            # verl needs this file even if it never evaluates.
            "val_files": str(folder / ("eval.parquet" if evaluates else "train.parquet")),
            "val_max_samples": -1 if evaluates else 1,
            "train_batch_size": settings.batch_size,
            "shuffle": False,  # The file has the rows of every batch, in order.
            "seed": settings.seed,
            "max_prompt_length": longest_prompt,
            "max_response_length": max_new_tokens,
        },
        "actor_rollout_ref.model": {
            "path": plan.model,
            "tokenizer_path": str(folder / "tokenizer"),
            "external_lib": "objectives_verl.plugin",  # Even if verl's plugins are switched off.
            "trust_remote_code": settings.trust_remote_code,
            "enable_gradient_checkpointing": settings.gradient_checkpointing != "off",
            "lora_rank": settings.lora_r if settings.lora else 0,
            "lora_alpha": settings.lora_alpha,
        },
        "actor_rollout_ref.actor": {
            "policy_loss": {
                "_target_": "objectives_verl.config.PolicyLossConfig",
                "loss_mode": name,
                **keys,
            },
            "strategy": "fsdp2",  # Parameters keep their shapes, which weight decay goes by.
            "fsdp_config.seed": settings.seed,
            "ppo_mini_batch_size": settings.batch_size,
            "ppo_epochs": passes,
            "use_dynamic_bsz": True,
            # verl refuses a sequence over the budget, where ours runs it alone.
            "ppo_max_token_len_per_gpu": max(settings.token_budget or 16384, longest),
            "checkpoint.save_contents": ["model", "optimizer", "extra"]
            + ["hf_model"] * (not settings.lora),
        },
        "actor_rollout_ref.actor.optim": {
            "optimizer_impl": "objectives_verl.optimizer",
            "optimizer": "ScheduledAdamW",
            "lr": max(plan.learning_rates),
            "weight_decay": settings.weight_decay,
            "clip_grad": settings.max_grad_norm or math.inf,
            "override_optimizer_config": {
                **settings.optimizer_option,
                "rates_file": str(folder / "learning_rates.json"),
            },
        },
        "actor_rollout_ref.rollout": {
            "name": "vllm",
            "calculate_log_probs": True,
            "seed": settings.seed,
            "tensor_model_parallel_size": 1,
            "max_model_len": longest,
            "load_format": "safetensors" if settings.lora else "dummy",
            "agent.default_agent_loop": PREFIX,
            "agent.agent_loop_config_path": str(folder / "agent_loop.yaml"),
            "val_kwargs": sampling | {"do_sample": True},
            **sampling,
        },
        "reward.custom_reward_function": {
            "path": "pkg://objectives_verl.reward",
            "reward_kwargs.rewards_file": str(folder / "rewards.json"),
        },
        "trainer": {
            "project_name": "objectives",
            "experiment_name": folder.name,
            "logger": ["console", *settings.tracker],
            "total_epochs": 1,
            "total_training_steps": batches,
            "default_local_dir": str(folder / "checkpoints"),
            "save_freq": in_batches("--save-every", settings.save_every, passes) or tenth,
            "max_actor_ckpt_to_keep": settings.keep_checkpoints,
            "val_before_train": evaluates,
            "test_freq": (in_batches("--eval-every", settings.eval_every, passes) or tenth)
            if evaluates
            else -1,
        },
    }
    return _nested(config)


def in_batches(flag: str, steps: int | None, passes: int) -> int:
    batches, rest = divmod(steps or 0, passes)
    if rest:
        raise oc.UsageError(f"--backend verl needs {flag} to be a multiple of passes={passes}.")
    return batches


def _nested(config: dict[str, Any]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for path, value in config.items():
        *parents, key = path.split(".")
        node = nested
        for parent in parents:
            node = node.setdefault(parent, {})
        is_section = isinstance(value, dict) and key != "hyperparameters"
        node[key] = _nested(value) if is_section else value
    return nested
