"""Build an objective, or a sum of them, with its hyperparameters validated."""

import os
import re
from typing import Any

from pydantic import ValidationError

from objectives_core.contract.objective import Objective, check_objective
from objectives_core.contract.sums import Combination, term_labels
from objectives_core.errors import UsageError, explain, suggest
from objectives_core.registry.discovery import find
from objectives_core.registry.files import FILE
from objectives_core.registry.precedence import is_inherited_option

NUMBER = r"-?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?"
_TERM = re.compile(
    rf"\s*(?P<sign>[+-])\s*(?:(?P<before>{NUMBER})\s*\*\s*)?"
    rf"(?P<name>[^\s+*]+)(?:\s*\*\s*(?P<after>{NUMBER}))?"
)


def get(name: str, /, **hyperparameters: Any) -> Objective:
    """Build the objective of that name or file, or a sum such as "a + 0.2*b"."""
    terms = parse(name)
    if len(terms) == 1 and terms[0][0] == 1:
        return _build(find(terms[0][1]).value, hyperparameters)
    return _build_sum([(w, find(term).value, {}) for w, term in terms], hyperparameters)


def resolve(
    objective: str | os.PathLike[str] | Objective | type[Objective], overrides: dict[str, Any]
) -> Objective:
    """Build an objective from a name, a class or an instance, overriding hyperparameters."""
    if isinstance(objective, str | os.PathLike):
        return get(os.fspath(objective), **overrides)
    if isinstance(objective, Combination):
        terms = [(weight, type(term), dict(term)) for weight, term in objective.terms]
        return _build_sum(terms, overrides) if overrides else objective
    if not isinstance(objective, Objective):
        return _build(check_objective(objective), overrides)
    cls = check_objective(type(objective))
    return _build(cls, dict(objective) | overrides) if overrides else objective


def parse(text: str) -> list[tuple[float, str]]:
    """Split a sum into weights and names. A minus needs a space before it: names have hyphens."""
    file = FILE.fullmatch(text)
    if not re.search(r"[+*\s]", text) or (file and os.path.isfile(file["path"])):
        return [(1.0, text)]
    terms, rest = [], "+" + text
    while rest.strip():
        match = _TERM.match(rest)
        if match is None:
            raise UsageError(
                f"Cannot read {text!r}. Write a name, a file that exists, or a sum such as "
                '"first + 0.2*second".'
            )
        weight = float(match["before"] or 1) * float(match["after"] or 1)
        terms.append((-weight if match["sign"] == "-" else weight, match["name"]))
        rest = rest[match.end() :]
    return terms


def _build_sum(
    terms: list[tuple[float, type[Objective], dict[str, Any]]], overrides: dict[str, Any]
) -> Objective:
    """Apply each override to every term that has it, or as `term.name` to just one."""
    labels = term_labels([cls.name for _, cls, _ in terms])
    known: set[str] = set()
    built = []
    fields = [pair for _, cls, _ in terms for pair in cls.model_fields.items()]
    taken = {field.alias or name for name, field in fields if not is_inherited_option(field)}
    for label, (weight, cls, values) in zip(labels, terms, strict=True):
        keys = {key: n for n, field in cls.model_fields.items() for key in (n, field.alias or n)}
        keys |= {f"{label}.{key}": name for key, name in keys.items()}
        for name in taken & cls.model_fields.keys():
            if is_inherited_option(cls.model_fields[name]):
                del keys[name]  # The bare name means the other term's own.
        known.update(keys)
        term_overrides = {name: overrides[key] for key, name in keys.items() if key in overrides}
        built.append((weight, _build(cls, values | term_overrides)))
    total = Combination.of(*built)
    for key in overrides.keys() - known:
        raise UsageError(f"{total.name}: Unknown hyperparameter '{key}'. {suggest(key, known)}")
    return total


def _build(cls: type[Objective], hyperparameters: dict[str, Any]) -> Objective:
    # A field with an alias, such as `lambda`, is known by both names.
    aliases = {name: field.alias or name for name, field in cls.model_fields.items()}
    try:
        return cls(**{aliases.get(key, key): value for key, value in hyperparameters.items()})
    except ValidationError as error:
        raise UsageError(f"{cls.name}: {explain(error, cls, 'hyperparameter')}") from None
