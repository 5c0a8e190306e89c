"""From what the user typed after `--reward` to functions and models."""

import inspect
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from objectives_core import registry
from objectives_core.contract.rewards import RewardFunction, reward_name
from objectives_core.contract.sums import term_labels
from objectives_core.errors import UsageError, described_error
from objectives_core.hub import could_be_hub_name
from objectives_core.registry.building import NUMBER
from objectives_core.registry.files import FILE
from objectives_core.training.reward_models import RewardModel

_WEIGHTED = re.compile(rf"\s*(?:(?P<weight>{NUMBER})\s*\*\s*)?(?P<rest>.*)", re.DOTALL)


@dataclass(frozen=True)
class Reward:
    label: str
    weight: float
    source: RewardFunction | RewardModel

    @property
    def parameters(self) -> list[inspect.Parameter]:
        if isinstance(self.source, RewardModel):
            return []
        return list(inspect.signature(self.source).parameters.values())


def find_rewards(given: Sequence[Any]) -> tuple[Reward, ...]:
    found = [reward for each in given for reward in _terms(each)]
    labels = term_labels([reward.label for reward in found])
    return tuple(Reward(label, r.weight, r.source) for label, r in zip(labels, found, strict=True))


def _terms(given: Any) -> Iterator[Reward]:
    if isinstance(given, tuple):  # A loaded model, its tokenizer, and perhaps a label.
        yield _model(1.0, given[:2], str(given[2]) if len(given) > 2 else None)
    elif isinstance(given, nn.Module) and hasattr(given, "config"):
        yield _model(1.0, given, None)
    elif not isinstance(given, str):
        yield _function(1.0, given, None)
    else:
        match = _WEIGHTED.fullmatch(given)
        assert match is not None
        # An argument, a label or a folder's name may hold what would be read as a sum.
        head, colon, _ = match["rest"].partition(":")
        whole = os.path.isdir(os.path.expanduser(head)) or (colon and _takes_text(head))
        terms = [(float(match["weight"] or 1), match["rest"])] if whole else registry.parse(given)
        yield from (_named(weight, name) for weight, name in terms)


def _installed(name: str) -> list[Any]:
    entries = registry.catalogue().entries
    return [entry.value for entry in entries if (entry.kind, entry.name) == ("reward", name)]


def _takes_text(name: str) -> bool:
    hub_model = "/" in name and could_be_hub_name(name) and not FILE.fullmatch(name)
    return hub_model or any(map(_is_factory, _installed(name)))


def _named(weight: float, name: str) -> Reward:
    head, colon, text = name.partition(":")
    if _installed(head) and (not colon or _takes_text(head) or not _installed(text)):
        return _function(weight, registry.find(head, "reward").value, text if colon else None)
    if os.path.isdir(os.path.expanduser(head)) and not _installed(text):
        return _model(weight, head, text or None)
    if FILE.fullmatch(name) or _installed(text):
        return _function(weight, registry.find(name, "reward").value, None)
    if "/" in head:
        return _model(weight, head, text or None)
    try:
        return _function(weight, registry.find(name, "reward").value, None)
    except UsageError as unknown:
        if not RewardModel.exists(head):
            raise UsageError(f"{unknown} It is not a model's folder or hub name either.") from None
    return _model(weight, head, text or None)


def _model(weight: float, source: Any, label: str | None) -> Reward:
    model = RewardModel(source, label)
    return Reward(model.name, weight, model)


def _is_factory(function: Any) -> bool:
    """Its one parameter is positional only, which that of a reward function cannot be."""
    parameters = list(inspect.signature(function).parameters.values())
    return len(parameters) == 1 and parameters[0].kind is inspect.Parameter.POSITIONAL_ONLY


def _function(weight: float, function: Any, text: str | None) -> Reward:
    name = reward_name(function)
    if not _is_factory(function):
        if text is not None:
            raise UsageError(f"The reward {name} takes no argument. Leave out ':{text}'.")
        return Reward(name, weight, function)
    (parameter,) = inspect.signature(function).parameters.values()
    if text is None and parameter.default is parameter.empty:
        raise UsageError(f"Write the reward {name} as {name}:{parameter.name.upper()}.")
    try:
        return Reward(name, weight, function() if text is None else function(text))
    except Exception as error:
        raise UsageError(
            f"The reward {name} refuses {text!r}: {described_error(error)}."
        ) from error
