"""Translate `reward_funcs`: the names that TRL's and open-r1's scripts know, and dotted paths."""

from importlib.util import find_spec
from typing import Any

from objectives_core import UsageError
from objectives_online.scoring import final_answer
from objectives_trl.keys import Keys

_THINK_FORMAT = "regex:^<think>(?!.*<think>).*?</think>"
# Pattern rewards are written out, so that they run without the other package.
_TRL = {
    "think_format_reward": _THINK_FORMAT,
    "trl.rewards.think_format_reward": _THINK_FORMAT,
    "accuracy_reward": "trl.rewards.accuracy_reward",
    "reasoning_accuracy_reward": "trl.rewards.reasoning_accuracy_reward",
    "get_soft_overlong_punishment": "soft_overlong_punishment:1280,256",
}
_OPEN_R1 = {
    "format": r"regex:\A<think>\n.*?\n</think>\n<answer>\n.*?\n</answer>(\n|\Z)",
    "tag_count": f"{__name__}.tag_count",
    "length": "open_r1.rewards.len_reward",
    **{
        name: f"open_r1.rewards.{name}_reward"
        for name in ("accuracy", "reasoning_steps", "code", "binary_code", "ioi_code", "cf_code")
    },
}
# Each factory's function, and in order the keys of its arguments with their defaults.
_OPEN_R1_FACTORIES: dict[str, tuple[str, dict[str, Any]]] = {
    "code_format": ("open_r1.rewards.get_code_format_reward", {"code_language": "python"}),
    "cosine": (
        "open_r1.rewards.get_cosine_scaled_reward",
        {"cosine_min_value_wrong": 0.0, "cosine_max_value_wrong": -0.5}
        | {"cosine_min_value_correct": 0.5, "cosine_max_value_correct": 1.0}
        | {"cosine_max_len": 1000},
    ),
    "repetition_penalty": (
        "open_r1.rewards.get_repetition_penalty_reward",
        {"repetition_n_grams": 3, "repetition_max_penalty": -1.0},
    ),
    "soft_overlong_punishment": (
        "soft_overlong_punishment",
        {"max_completion_len": 16384, "soft_punish_cache": 4096},
    ),
}


def tag_count(completions: list[Any]) -> list[float]:
    """The share of the think and answer tags that occur exactly once, as open-r1 scores them."""
    tags = ("<think>\n", "\n</think>\n", "\n<answer>\n", "\n</answer>")
    texts = (turns if isinstance(turns, str) else turns[0]["content"] for turns in completions)
    return [sum(text.count(tag) == 1 for tag in tags) / len(tags) for text in texts]


def accuracy(completions: list[Any], solution: list[Any]) -> list[float | None]:
    """`final_answer`, on the column that open-r1's `accuracy` reads."""
    return final_answer(completions, solution)


def is_for_open_r1(keys: Keys) -> bool:
    """Its rewards' names alone would not show it: a plugin may offer a reward named `format`."""
    names = set(keys.peek().several("reward_funcs"))
    has_its_names = bool(names) and names <= _OPEN_R1.keys() | _OPEN_R1_FACTORIES.keys()
    return "dataset_prompt_column" in keys.left or (has_its_names and "system_prompt" in keys.left)


def rewards_of(keys: Keys, *, open_r1: bool) -> list[str]:
    """Translate the setting `reward`."""
    names = keys.several("reward_funcs")
    if open_r1:
        names = [_open_r1_spec(keys, name) for name in names or ["accuracy", "format", "tag_count"]]
        if (original := _OPEN_R1["accuracy"]) in names and find_spec("open_r1") is None:
            names = [f"{__name__}.accuracy" if name == original else name for name in names]
            keys.differs(
                "reward_funcs",
                "open_r1 is not installed, so `final_answer` on the column `solution` stands in "
                "for `accuracy`. It finds the answer in a text by its own rules.",
            )
    model = keys.text("reward_model_name_or_path")
    specs = [model] * bool(model) + [_TRL.get(name, name) for name in names]
    if specs and (weights := keys.numbers("reward_weights")):
        if len(weights) != len(specs):
            raise UsageError("'reward_weights' must have a weight for each reward.")
        specs = [f"{weight}*{spec}" for weight, spec in zip(weights, specs, strict=True)]
    return specs


def _open_r1_spec(keys: Keys, name: str) -> str:
    if name not in _OPEN_R1_FACTORIES:
        return _OPEN_R1.get(name, name)
    function, defaults = _OPEN_R1_FACTORIES[name]
    arguments = [
        keys.text(key, value) if isinstance(value, str) else keys.number(key, value, type(value))
        for key, value in defaults.items()
    ]
    return f"{function}:{','.join(map(repr, arguments))}"
