"""The check `hyperparameters`: does changing each one change what is trained?"""

import enum
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal, get_args, get_origin

import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from objectives_core import registry
from objectives_core.contract.objective import (
    POLICY,
    Objective,
    method,
    roles,
    row_schema,
    steps_per_batch,
)
from objectives_core.contract.sums import has_sampler, terms_of
from objectives_core.contract.tokens import Tokens
from objectives_core.errors import UsageError
from objectives_core.models.context import StepContext
from objectives_core.registry.precedence import is_inherited_option
from objectives_core.testing.harness import STEPS, Harness, changes_over_time
from objectives_core.training.run_spec import model_requirements

# Each value tried costs a run, which may sample.
_ROWS, _MAX_SWITCHES = 4, 8


def hyperparameters(harness: Harness) -> str | None:
    """Each hyperparameter has an effect."""
    terms = [term for _, term in terms_of(harness.objective)]
    idle = [
        name if len(terms) == 1 else f"{term.name}.{name}"
        for term in terms
        for name in _without_effect(term, harness)
    ]
    if not idle:
        return None
    return (
        f"Other values of {', '.join(f'`{name}`' for name in idle)} gave the same gradient. Look "
        "for a constant in its place, a result that is dropped, or a term with no gradient. It "
        "is fine if it acts only on metrics, on other rows or with other settings."
    )


def _without_effect(term: Objective, harness: Harness) -> list[str]:
    if not type(term).model_fields:
        return []
    harness.run()  # If the objective fails as it is, say so.
    probe = _Probe(harness)
    idle, switched = [], []
    for name, field in type(term).model_fields.items():
        if is_inherited_option(field):  # The base class answers for it.
            continue
        variants = list(_variants(term, name))
        if (changed := next((v for v in variants if probe.differ(term, v)), None)) is None:
            idle += [name] if variants else []
        elif isinstance(value := getattr(term, name), str | enum.Enum):
            switched += variants
        elif not value or isinstance(value, int):
            switched.insert(0, changed)

    def acts_after_a_switch(name: str) -> bool:
        # As a penalty's options act only once its weight is not 0.
        pairs = ((base, next(_variants(base, name), base)) for base in switched[:_MAX_SWITCHES])
        return any(probe.differ(*pair) for pair in pairs)

    return [name for name in idle if not acts_after_a_switch(name)]


def _variants(term: Objective, name: str) -> Iterator[Objective]:
    """Yield the objective with other values of one hyperparameter, if it accepts them."""
    value = getattr(term, name)
    others: list[Any] = list(_choices(type(term).model_fields[name].annotation))
    if isinstance(value, bool):
        others.append(not value)
    elif isinstance(value, int):  # A count that is much larger could take long.
        others += [value // 2, 1, 0, value + 1, 2 * value]
    elif isinstance(value, float):  # Far enough for a clip or a threshold to act.
        others += [value / 100, value * 100, value / 2, value * 2, 0.5, 0.0, 1.0]
    elif value is None:
        others += [0.01, 1.001, 2]
    for other in dict.fromkeys(other for other in others if other != value):
        with suppress(UsageError):
            yield registry.resolve(term, {name: other})


def _choices(annotation: Any) -> Iterator[Any]:
    if get_origin(annotation) is Literal:
        yield from get_args(annotation)
    elif isinstance(annotation, enum.EnumType):
        yield from annotation
    else:
        for part in get_args(annotation):
            yield from _choices(part)


class _Probe:
    """Measures all that a hyperparameter can act on: the set-up, gradients and generation."""

    def __init__(self, harness: Harness) -> None:
        self._data, self._layers = harness.data, harness.layers
        self._harnesses = [(_set_up(harness.objective), harness.perturb_policy())]
        self._results: dict[str, list[Tensor]] = {}

    def differ(self, first: Objective, second: Objective) -> bool:
        try:
            if (_set_up(first), steps_per_batch(first)) != (
                _set_up(second),
                steps_per_batch(second),
            ):
                return True
            old, new = self._result(first), self._result(second)
        except Exception:  # An extreme value may well break the loss, which is an effect too.
            return True
        return len(old) != len(new) or any(
            a.shape != b.shape or not (a - b).norm() <= 1e-6 * a.norm()
            for a, b in zip(old, new, strict=True)
        )

    def _result(self, objective: Objective) -> list[Tensor]:
        if (key := repr(objective)) not in self._results:
            needs = _set_up(objective)
            harness = next((h for built_for, h in self._harnesses if built_for == needs), None)
            if harness is None:
                harness = Harness(objective, self._data, layers=self._layers).perturb_policy()
                self._harnesses.append((needs, harness))
            self._results[key] = list(_observe(harness, objective))
        return self._results[key]


def _set_up(objective: Objective) -> tuple[Any, ...]:
    return roles(objective), model_requirements(objective, {}), row_schema(objective)


def _observe(harness: Harness, objective: Objective) -> Iterator[Tensor]:
    stepper, rows = harness.stepper(), range(min(len(harness.dataset), _ROWS))
    batch = harness.dataset.batch(rows, stepper.engine.device)
    stepper = replace(
        stepper, engine=replace(stepper.engine, objective=objective.model_copy(deep=True))
    )
    engine, start = stepper.engine, parameters_to_vector(harness.parameters).detach()
    try:
        for step in STEPS if changes_over_time(objective) else STEPS[:1]:
            prepared = stepper.prepare(batch, step)
            harness.perturb_policy()  # Off-policy, so that a clip can act.
            yield harness.run(stepper, prepared, step=step, prepared=True).gradient
    finally:
        vector_to_parameters(start, harness.parameters)

    context = StepContext(engine.token_budget, engine.dist)
    with torch.no_grad(), engine.seed_step(1), engine.bind_models(context) as models:
        if (module := method(objective, "build_parameters")(models[POLICY])) is not None:
            yield from (weight.float() for weight in module.state_dict().values())
        if has_sampler(objective):
            prompts = Tokens([[0, 2, 3]], [[True] * 3])
            options = {"max_new_tokens": 8, "temperature": 1.0}
            yield method(objective, "generate")(prompts, models[POLICY], **options).ids.float()
