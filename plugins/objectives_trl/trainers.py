"""Which of TRL's trainers a config is for, and the objective that stands for it."""

from typing import Any

import objectives_core as oc
from objectives_trl.keys import Keys

LEARNING_RATES = {"sft": 2e-5, "dpo": 1e-6, "kto": 1e-6, "reward": 1e-4, "grpo": 1e-6}
_OWN_KEYS = {
    "grpo": {
        "num_generations",
        "max_completion_length",
        "reward_funcs",
        "reward_model_name_or_path",
    },
    "kto": {"desirable_weight", "undesirable_weight"},
    "reward": {"center_rewards_coefficient"},
    "sft": {"packing", "dataset_text_field", "assistant_only_loss", "completion_only_loss"},
}
_ONLY_LOSSES = {"sft": ("nll", "chunked_nll"), "kto": ("kto",)}
_SCALES = {"true": "group", "false": "none"}
_HYPERPARAMETERS = {"max_completion_length": "max_new_tokens", "num_iterations": "passes"}
# TRL's own reward functions, by what does their job here.
_REWARDS = {"think_format_reward": "regex:^<think>(?!.*<think>).*?</think>"}


def trainer_of(keys: Keys, name: str | None) -> str:
    if name is not None:
        return _kind_of(name)
    variants = [_variant(each) for each in Keys(keys.left).several("loss_type")]
    found = [trainer for trainer, own in _OWN_KEYS.items() if own & keys.left.keys()]
    found += ["dpo"] if variants and set(variants) <= set(oc.names()) else []
    if len(found) != 1:
        raise oc.UsageError(
            "it is a config for TRL, but does not show for which trainer. Name that, as in "
            f"`objectives train sft --config ...`: {', '.join(LEARNING_RATES)}."
        )
    return found[0]


def _kind_of(name: str) -> str:
    """The trainer whose defaults and batch size suit this objective."""
    if name in LEARNING_RATES:
        return name
    if name in ("gmpo", "grpo-replay"):
        return "grpo"
    if "+" not in name and issubclass(oc.get(name).schema, oc.Pairs):
        return "dpo"
    raise oc.UsageError(
        f"it is a config for TRL, which is read for {', '.join(LEARNING_RATES)} and objectives on "
        f"pairs, but not for {name}."
    )


def objective_of(keys: Keys, trainer: str, name: str | None) -> dict[str, Any]:
    """The settings `objective`, `set` and `reward`."""
    terms = [(1.0, name or trainer)]
    if name in (None, "dpo") and trainer == "dpo":
        variants = [_variant(each) for each in keys.several("loss_type") or ["sigmoid"]]
        weights = keys.numbers("loss_weights") or [1.0] * len(variants)
        if len(weights) != len(variants):
            raise oc.UsageError("'loss_weights' must have a weight for each 'loss_type'.")
        terms = list(zip(weights, variants, strict=True))
    elif trainer == "dpo" and name == _variant(keys.left.get("loss_type")):
        keys.take("loss_type")
    elif name in (None, trainer) and trainer in _ONLY_LOSSES:
        loss = keys.text("loss_type", _ONLY_LOSSES[trainer][0])
        if loss not in _ONLY_LOSSES[trainer]:
            raise oc.UsageError(
                f"{trainer} has no 'loss_type' {loss} here. A plugin could bring it."
            )
    if (scale := _SCALES.get(str(keys.left.get("scale_rewards")).lower())) is not None:
        keys.left["scale_rewards"] = scale
    known = {field for _, term in terms for field in type(oc.get(term)).model_fields}
    given = {key: _HYPERPARAMETERS.get(key, key) for key in keys.left}
    hyperparameters = {ours: keys.take(key) for key, ours in given.items() if ours in known}
    objective = " + ".join(term if weight == 1 else f"{weight}*{term}" for weight, term in terms)
    rewards = {"reward": _rewards(keys)} if trainer == "grpo" else {}
    return {"objective": objective, "set": hyperparameters, **rewards}


def _variant(loss_type: object) -> str:
    return f"dpo-{loss_type}".replace("_", "-")


def _rewards(keys: Keys) -> list[str]:
    model = keys.take("reward_model_name_or_path")
    names = ([model] if model else []) + [_function(each) for each in keys.several("reward_funcs")]
    if not names or not (weights := keys.numbers("reward_weights")):
        return names
    if len(weights) != len(names):
        raise oc.UsageError("'reward_weights' must have a weight for each reward.")
    return [f"{weight}*{name}" for weight, name in zip(weights, names, strict=True)]


def _function(name: str) -> str:
    """TRL imports `module.function` from the working directory."""
    if name.endswith("accuracy_reward") and "." not in name:
        raise oc.UsageError(
            f"TRL's {name} is not here. For numbers, name `final_answer` in its place, and pass "
            "--column answer=solution."
        )
    module, dot, function = name.rpartition(".")
    if dot and not name.endswith(".py") and ":" not in name:
        return f"{module.replace('.', '/')}.py:{function}"
    return _REWARDS.get(name, name)
