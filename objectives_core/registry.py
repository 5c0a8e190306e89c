"""Find objectives through entry points, and build one by name."""

import logging
import re
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import entry_points
from typing import Any

import pluggy
from pydantic import ValidationError

from objectives_core.contract import hooks
from objectives_core.contract.objective import Objective, check_objective
from objectives_core.contract.sums import Combination, term_labels
from objectives_core.errors import UsageError, explain, one_line, suggest

logger = logging.getLogger(__name__)

_NUMBER = r"-?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?"
_TERM = re.compile(
    rf"\s*(?P<sign>[+-])\s*(?:(?P<before>{_NUMBER})\s*\*\s*)?"
    rf"(?P<name>[A-Za-z0-9][\w.-]*)(?:\s*\*\s*(?P<after>{_NUMBER}))?"
)


@dataclass(frozen=True)
class Entry:
    objective: type[Objective]
    distribution: str
    version: str


@dataclass
class Catalogue:
    entries: list[Entry] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)


@cache
def catalogue() -> Catalogue:
    """Everything installed. Each plugin loads alone, so a broken one takes no other with it."""
    found = Catalogue()
    for point in entry_points(group=hooks.ENTRY_POINT_GROUP):
        distribution, version = (point.dist.name, point.dist.version) if point.dist else ("", "")
        try:
            manager = pluggy.PluginManager(hooks.ENTRY_POINT_GROUP)
            manager.add_hookspecs(hooks)
            manager.register(point.load())
            manager.check_pending()
            offers = manager.hook.objectives()
            if not offers:
                raise UsageError("it has no `@hookimpl def objectives()` that returns a list")
            classes = [check_objective(offered) for offer in offers for offered in offer]
        except Exception as error:
            found.failures.append(
                f"The plugin '{point.name}' of {distribution} {version} did not load: "
                f"{one_line(error)}."
            )
            logger.warning(found.failures[-1])
        else:
            entries = dict.fromkeys(Entry(cls, distribution, version) for cls in classes)
            found.entries += [entry for entry in entries if entry not in found.entries]
    found.entries.sort(key=lambda entry: entry.objective.name)
    return found


def names() -> list[str]:
    """The name of every installed objective."""
    return sorted({entry.objective.name for entry in catalogue().entries})


def find(name: str) -> Entry:
    matches = [entry for entry in catalogue().entries if entry.objective.name == name]
    if not matches:
        unknown = f"Unknown objective '{name}'. {suggest(name, names())}"
        raise UsageError(" ".join([unknown, *catalogue().failures]))
    if len(matches) > 1:
        owners = " and ".join(
            f"{entry.distribution} ({entry.objective.__module__}.{entry.objective.__name__})"
            for entry in matches
        )
        raise UsageError(
            f"The name '{name}' is claimed by {owners}. "
            "Uninstall one, or pass an instance of the class you want to `train`."
        )
    return matches[0]


def origin(objective: Objective) -> Entry | None:
    """The installed entry of this objective's class, if it has one."""
    return next((e for e in catalogue().entries if e.objective is type(objective)), None)


def get(name: str, /, **hyperparameters: Any) -> Objective:
    """The installed objective of that name, or a sum such as "a + 0.2*b", validated."""
    terms = parse(name)
    if len(terms) == 1 and terms[0][0] == 1:
        return _build(find(terms[0][1]).objective, hyperparameters)
    return _build_sum([(w, find(term).objective, {}) for w, term in terms], hyperparameters)


def resolve(objective: str | Objective | type[Objective], changes: dict[str, Any]) -> Objective:
    """An objective from a name, a class or an instance, with `changes` to its hyperparameters."""
    if isinstance(objective, str):
        return get(objective, **changes)
    if isinstance(objective, Combination):
        terms = [(weight, type(term), dict(term)) for weight, term in objective.terms]
        return _build_sum(terms, changes) if changes else objective
    if not isinstance(objective, Objective):
        return _build(check_objective(objective), changes)
    cls = check_objective(type(objective))
    return _build(cls, dict(objective) | changes) if changes else objective


def parse(text: str) -> list[tuple[float, str]]:
    """The weights and names of a sum. A minus needs a space before it, as names have hyphens."""
    if not re.search(r"[+*\s]", text):
        return [(1.0, text)]
    terms, rest = [], "+" + text
    while rest.strip():
        match = _TERM.match(rest)
        if match is None:
            raise UsageError(
                f"Cannot read the objective {text!r}. Write a name, or a sum such as "
                '"first + 0.2*second".'
            )
        weight = float(match["before"] or 1) * float(match["after"] or 1)
        terms.append((-weight if match["sign"] == "-" else weight, match["name"]))
        rest = rest[match.end() :]
    return terms


def _build_sum(
    terms: list[tuple[float, type[Objective], dict[str, Any]]], changes: dict[str, Any]
) -> Objective:
    """A change reaches every term that has the hyperparameter, or as `term.name` just one."""
    labels = term_labels([cls.name for _, cls, _ in terms])
    known: set[str] = set()
    built = []
    for label, (weight, cls, values) in zip(labels, terms, strict=True):
        keys = {name: name for name in cls.model_fields}
        keys |= {f"{label}.{name}": name for name in cls.model_fields}
        known.update(keys)
        own = {name: changes[key] for key, name in keys.items() if key in changes}
        built.append((weight, _build(cls, values | own)))
    total = Combination.of(*built)
    for key in changes.keys() - known:
        raise UsageError(f"{total.name}: Unknown hyperparameter '{key}'. {suggest(key, known)}")
    return total


def _build(cls: type[Objective], hyperparameters: dict[str, Any]) -> Objective:
    try:
        return cls(**hyperparameters)
    except ValidationError as error:
        raise UsageError(f"{cls.name}: {explain(error, cls, 'hyperparameter')}") from None
