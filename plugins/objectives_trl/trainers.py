"""Detect which TRL trainer a config is for, and map that trainer to an objective."""

from typing import Any

import objectives_core as oc
from objectives_trl.keys import SWITCHES, Keys

LEARNING_RATES = {"sft": 2e-5, "dpo": 1e-6, "kto": 1e-6, "reward": 1e-4, "grpo": 1e-6, "rloo": 1e-6}
LEARNING_RATES["tpo"] = 5e-7  # As in TRL 1.10. It is gone from 1.20.
ONLINE = ("grpo", "rloo")
_TRAINER_SPECIFIC_KEYS = {
    "grpo": {
        "num_generations",
        "max_completion_length",
        "reward_funcs",
        "reward_model_name_or_path",
    },
    "kto": {"desirable_weight", "undesirable_weight"},
    "reward": {"center_rewards_coefficient"},
    "sft": {
        *("packing", "dataset_text_field", "assistant_only_loss", "completion_only_loss"),
        *("max_seq_length", "dataset_kwargs"),
    },
}
# The objective for each `loss_type`. GRPO's other loss types are a hyperparameter of `grpo`.
_LOSS_TYPES = {
    "sft": {"nll": "sft", "chunked_nll": "sft", "dft": "dft"},
    "kto": {"kto": "kto"},
    "grpo": {"sapo": "sapo", "vespo": "vespo"},
}
_HYPERPARAMETERS = {"max_completion_length": "max_new_tokens", "num_iterations": "passes"}
# Options that TRL ignores unless the loss type is the one that they name.
_OPTIONS_BY_LOSS_TYPE = ("sapo_", "vespo_")
_UNCLIPPED: dict[str, tuple[str, ...]] = {"cispo": ("epsilon", "delta")}
_UNCLIPPED |= dict.fromkeys(["sapo", "vespo"], ("epsilon", "epsilon_high", "delta"))


def trainer_of(keys: Keys, name: str | None) -> str:
    """Return the TRL trainer for the objective `name`, or without one infer it from the keys."""
    if name is not None:
        return _trainer_for_objective(name)
    variants = [_dpo_variant(loss_type) for loss_type in keys.peek().several("loss_type")]
    candidates = [
        trainer
        for trainer, specific in _TRAINER_SPECIFIC_KEYS.items()
        if specific & keys.left.keys()
    ]
    candidates += ["dpo"] if variants and set(variants) <= set(oc.names()) else []
    if len(candidates) != 1:
        raise oc.UsageError(
            "it is a config for TRL, but does not show for which trainer. Name that, as in "
            f"`objectives train TRAINER --config ...`: {', '.join(LEARNING_RATES)}."
        )
    is_rloo = keys.left.keys() & {"normalize_advantages", "reward_clip_range"}
    return "rloo" if candidates == ["grpo"] and is_rloo else candidates[0]


def _trainer_for_objective(name: str) -> str:
    """Return the TRL trainer whose defaults and batch size apply to this objective."""
    if name in LEARNING_RATES:
        return name
    for trainer, objectives in _LOSS_TYPES.items():
        if name in objectives.values():
            return trainer
    if "+" not in name:
        cls = type(oc.get(name))
        if {"num_generations", "scale_rewards"} <= cls.model_fields.keys():
            return "grpo"
        if issubclass(cls.schema, oc.Pairs):
            return "dpo"
    raise oc.UsageError(
        f"it is a config for TRL, which is read for {', '.join(LEARNING_RATES)} and objectives on "
        f"pairs, but not for {name}."
    )


def objective_of(keys: Keys, trainer: str, name: str | None) -> dict[str, Any]:
    """Translate the settings `objective` and `set`, which holds the hyperparameters."""
    if trainer == "grpo":
        _adapt_grpo_keys(keys, keys.peek().text("loss_type", name or ""))
    terms = _terms(keys, trainer, name)
    if {"dpo-robust", "dpo-udpo"} & {term for _, term in terms}:
        keys.left.setdefault("label_smoothing", 0.0)  # The objectives default to their papers'.
    fields = {field for _, term in terms for field in type(oc.get(term)).model_fields}
    renamed = {key: _HYPERPARAMETERS.get(key, key) for key in keys.left}
    hyperparameters = {
        field_name: keys.take(key) for key, field_name in renamed.items() if field_name in fields
    }
    objective = " + ".join(term if weight == 1 else f"{weight}*{term}" for weight, term in terms)
    return {"objective": objective, "set": hyperparameters}


def _terms(keys: Keys, trainer: str, name: str | None) -> list[tuple[float, str]]:
    if name in (None, "dpo") and trainer == "dpo":
        variants = [
            _dpo_variant(loss_type) for loss_type in keys.several("loss_type") or ["sigmoid"]
        ]
        for variant in (variant for variant in variants if variant not in oc.names()):
            known = [n[4:].replace("-", "_") for n in oc.names() if n.startswith("dpo-")]
            raise oc.UsageError(f"dpo has no 'loss_type' {variant[4:]} here: {', '.join(known)}.")
        weights = keys.numbers("loss_weights") or [1.0] * len(variants)
        if len(weights) != len(variants):
            raise oc.UsageError("'loss_weights' must have a weight for each 'loss_type'.")
        return list(zip(weights, variants, strict=True))
    if trainer == "dpo" and [name] == list(map(_dpo_variant, keys.peek().several("loss_type"))):
        keys.take("loss_type")
    elif trainer in _LOSS_TYPES and (loss := keys.peek().text("loss_type")):
        objective = _LOSS_TYPES[trainer].get(loss)
        if objective and name in (None, trainer, objective):
            keys.take("loss_type")
            return [(1.0, objective)]
        if trainer != "grpo" and name in (None, trainer):
            raise oc.UsageError(
                f"{trainer} has no 'loss_type' {loss} here. A plugin could bring it."
            )
    return [(1.0, name or trainer)]


def _adapt_grpo_keys(keys: Keys, loss_type: str) -> None:
    if (scale := SWITCHES.get(str(keys.left.get("scale_rewards")).lower())) is not None:
        keys.left["scale_rewards"] = "group" if scale else "none"
    if keys.left.get("multi_objective_aggregation") == "normalize_then_sum":
        keys.set_aside("scale_rewards")
    keys.set_aside(*_UNCLIPPED.get(loss_type, ()))
    others = tuple(prefix for prefix in _OPTIONS_BY_LOSS_TYPE if prefix != f"{loss_type}_")
    keys.set_aside(*(key for key in list(keys.left) if key.startswith(others)))
    if not keys.peek().number("beta", 0):
        keys.set_aside("use_bias_correction_kl")


def _dpo_variant(loss_type: str) -> str:
    return f"dpo-{loss_type}".replace("_", "-")
