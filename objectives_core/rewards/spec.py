"""Parse the values of `--reward` into weighted reward functions and reward models."""

import ast
import inspect
import math
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from objectives_core import registry
from objectives_core.contract.rewards import RewardFunction, function_name
from objectives_core.contract.sums import term_labels
from objectives_core.errors import UsageError, describe_error
from objectives_core.hf_utils import could_be_hub_name, is_tokenizer
from objectives_core.models.hub import Hub
from objectives_core.registry.build import NUMBER
from objectives_core.registry.files import (
    DOTTED,
    DRIVE,
    FILE,
    import_member,
    load_member,
    partition_at_colon,
)
from objectives_core.rewards.reward_model import RewardModel

_WEIGHTED = re.compile(rf"\s*(?:(?P<weight>{NUMBER})\s*\*\s*)?(?P<rest>.*)", re.DOTALL)
_ANOTHER_TERM = re.compile(rf"\s[+-]\s+(?:{NUMBER}\s*\*\s*)?(?P<name>(?:{DRIVE})?[^\s:]+)")
_ADVICE = "Give each reward a --reward of its own, with any weight before it."
# What a reward function can ask for, besides the dataset's columns.
RUN_ARGUMENTS = (
    *("prompts", "completions", "completion_ids"),
    *("trainer_state", "log_metric", "log_extra"),
)


@dataclass(frozen=True)
class Reward:
    label: str
    weight: float
    source: RewardFunction | RewardModel
    details: str = ""
    """The argument and origin, which distinguish rewards with the same label."""
    folder: str | None = None
    """For a reward model, its folder or hub name; empty if it was passed in loaded."""

    @property
    def parameters(self) -> list[inspect.Parameter]:
        if isinstance(self.source, RewardModel):
            return []
        return list(inspect.signature(self.source).parameters.values())

    @property
    def required(self) -> list[str]:
        named = (p for p in self.parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL))
        return [p.name for p in named if p.default is p.empty]

    @property
    def is_blind(self) -> bool:
        """Whether it names none of the run's arguments, and so may be a factory."""
        return not any(p.name in RUN_ARGUMENTS for p in self.parameters)

    def takes(self, name: str) -> bool:
        return any(p.name == name or p.kind is p.VAR_KEYWORD for p in self.parameters)

    @property
    def identity(self) -> str:
        """A string that identifies the reward across runs. A reward model must be loaded first."""
        model = self.source if isinstance(self.source, RewardModel) else None
        details = f" (weights {model.fingerprint[:12]})" if model else self.details
        return f"{self.weight:g}*{self.label}{details}"


def from_environment() -> list[float]:
    """Stands as the source of an environment's reward, which each episode brings with it."""
    raise NotImplementedError


def find_rewards(specs: Sequence[Any], hub: Hub) -> tuple[Reward, ...]:
    rewards = [reward for spec in specs for reward in _resolve_spec(spec, hub)]
    if not all(math.isfinite(reward.weight) for reward in rewards):
        raise UsageError("The weight of a reward must be finite.")
    labels = term_labels([reward.label for reward in rewards])
    return tuple(replace(term, label=label) for label, term in zip(labels, rewards, strict=True))


def _resolve_spec(spec: Any, hub: Hub) -> Iterator[Reward]:
    if isinstance(spec, Reward):
        yield spec
    elif isinstance(spec, tuple) and len(spec) == 2 and isinstance(spec[0], int | float):
        for term in _resolve_spec(spec[1], hub):
            yield replace(term, weight=spec[0] * term.weight)
    elif isinstance(spec, tuple):
        if len(spec) not in (2, 3) or not is_tokenizer(spec[1]):
            raise UsageError("A reward's tuple is (weight, reward) or (model, tokenizer[, label]).")
        yield _from_model(spec[:2], str(spec[2]) if len(spec) > 2 else None, hub)
    elif isinstance(spec, nn.Module) and hasattr(spec, "config"):
        yield _from_model(spec, None, hub)
    elif not isinstance(spec, str):
        yield _from_function(spec)
    else:
        for weight, name in _parse_terms(spec):
            yield replace(_from_name(name, hub), weight=weight)


def _parse_terms(text: str) -> list[tuple[float, str]]:
    match = _WEIGHTED.fullmatch(text)
    assert match is not None
    # An argument, a label or a folder's name may contain + or -, and must not parse as a sum.
    head, colon, argument = partition_at_colon(match["rest"])
    if os.path.isdir(os.path.expanduser(head)) or (colon and _takes_argument(head)):
        others = (term["name"] for term in _ANOTHER_TERM.finditer(argument))
        if any(_lookup(n) or FILE.fullmatch(n) or os.path.isdir(n) or "/" in n for n in others):
            raise UsageError(f"--reward {text}: all after the colon belongs to {head}. {_ADVICE}")
        return [(float(match["weight"] or 1), match["rest"])]
    try:
        return registry.parse(text)
    except UsageError:
        has_arguments = DOTTED.fullmatch(head) or (FILE.fullmatch(head) and ":" in argument)
        if has_arguments and not _ANOTHER_TERM.search(argument):
            return [(float(match["weight"] or 1), match["rest"])]
        raise UsageError(f"--reward {text} cannot be read. {_ADVICE}") from None


def _lookup(name: str) -> list[Any]:
    entries = registry.catalogue().entries
    return [entry.value for entry in entries if (entry.kind, entry.name) == ("reward", name)]


def _takes_argument(name: str) -> bool:
    hub_model = "/" in name and could_be_hub_name(name) and not FILE.fullmatch(name)
    return hub_model or any(map(_takes_text, _lookup(name)))


def _from_name(name: str, hub: Hub) -> Reward:
    head, colon, text = partition_at_colon(name)
    if _lookup(head) and (not colon or _takes_argument(head) or not _lookup(text)):
        return _from_registry(head, text if colon else None)
    member, second_colon, argument = text.partition(":")
    if file := FILE.fullmatch(f"{head}:{member}"):
        return _from_file(file, argument if second_colon else None)
    if file := FILE.fullmatch(name):
        return _from_file(file, None)
    if _lookup(member):
        return _from_registry(f"{head}:{member}", argument if second_colon else None)
    if "/" in head or re.match(DRIVE, head) or os.path.isdir(os.path.expanduser(head)):
        return _from_model(head, text or None, hub)
    if DOTTED.fullmatch(head):
        function, digest = import_member("reward", head)
        return _from_function(function, text if colon else None, head, f"file {digest[:12]}")
    try:
        return _from_registry(name, None)
    except UsageError as unknown:
        if not RewardModel.exists(head, hub):
            raise UsageError(f"{unknown} It is not a model's folder or hub name either.") from None
    return _from_model(head, text or None, hub)


def _from_model(source: Any, label: str | None, hub: Hub) -> Reward:
    model = RewardModel(source, label, hub)
    return Reward(model.name, 1.0, model, folder=source if isinstance(source, str) else "")


def _from_registry(name: str, text: str | None) -> Reward:
    entry = registry.find_installed(name, "reward")
    return _from_function(entry.value, text, name, entry.origin)


def _from_file(file: re.Match[str], text: str | None) -> Reward:
    function, source = load_member("reward", file["path"], file["member"])
    return _from_function(function, text, file[0], f"file {source['sha256'][:12]}")


def _from_function(
    function: Any, text: str | None = None, typed: str = "", origin: str = ""
) -> Reward:
    """`text` is what followed the colon after the name `typed`. A factory is called with it."""
    is_class = isinstance(function, type) and bool(typed)
    name = function.__name__ if is_class else function_name(function)
    details = ("" if text is None else f":{text}") + (origin and f" ({origin})")
    reward = Reward(name, 1.0, function, details)
    takes_text = _takes_text(function)
    # With nothing after a colon, a required parameter is a column.
    only_options = bool(reward.parameters) and not (reward.required or reward.takes("completions"))
    if not (is_class or takes_text or (reward.is_blind and (text is not None or only_options))):
        if text is not None:
            raise UsageError(f"The reward {name} takes no argument. Leave out ':{text}'.")
        return reward
    if text is None and reward.required:
        needed = ",".join(reward.required).upper()
        raise UsageError(f"Write the reward {name} as {typed or name}:{needed}.")
    try:
        args, kwargs = ([], {}) if text is None else ([text], {}) if takes_text else _literals(text)
        made = function(*args, **kwargs)
    except Exception as error:
        raise UsageError(f"The reward {name} refuses {text!r}: {describe_error(error)}.") from error
    if not callable(made):
        raise UsageError(f"{name} neither takes `completions` nor returns a reward function.")
    return replace(reward, source=made)


def _takes_text(function: Any) -> bool:
    """A factory with a single positional-only parameter gets the text after the colon as it is."""
    parameters = list(inspect.signature(function).parameters.values())
    return len(parameters) == 1 and parameters[0].kind is inspect.Parameter.POSITIONAL_ONLY


def _literals(text: str) -> tuple[list[Any], dict[str, Any]]:
    """Read a call's arguments, such as `3,unit=words`, without running any code."""

    def value(node: ast.expr) -> Any:
        if isinstance(node, ast.Name):
            return {"true": True, "false": False, "null": None}.get(node.id, node.id)
        return ast.literal_eval(node)

    with suppress(SyntaxError, ValueError):
        match ast.parse(f"f({text})", mode="eval").body:
            case ast.Call(ast.Name(), args, keywords):
                named = {k.arg: value(k.value) for k in keywords if k.arg}
                if len(named) == len(keywords):
                    return list(map(value, args)), named
    raise ValueError("write Python literals with commas between them, and put text in quotes")
