"""A weighted sum of objectives, which is itself an objective."""

import math
import operator
from collections.abc import Mapping, Sequence
from functools import cache, reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from objectives_core.contract import objective as base
from objectives_core.contract.loss import OF_TERM, Loss, check_loss, label_loss, weight_rows
from objectives_core.contract.merged_schema import merge_schemas
from objectives_core.contract.model import Model
from objectives_core.contract.objective import PARAMETERS, STATE, Objective
from objectives_core.contract.schema import SCORED_KINDS, Schema, data_fields, weight_field
from objectives_core.contract.services import (
    LOG,
    MORE_ROWS,
    PROGRESS,
    MoreRows,
    SkipBatch,
    with_prefix,
)
from objectives_core.contract.tokens import Tokens
from objectives_core.errors import UsageError

Numbers = tuple[int, ...]  # Of some of the terms.


class Combination(Objective):
    """Each term has its own `prepare`, `loss` and denominators.

    Terms on the same rows share their micro-batches, and so their forward passes.
    """

    terms: tuple[tuple[float, Objective], ...]

    @classmethod
    def of(cls, *terms: tuple[float, Objective]) -> "Combination":
        flat = [(outer * inner, term) for outer, part in terms for inner, term in terms_of(part)]
        if not all(math.isfinite(weight) for weight, _ in flat):
            raise UsageError("The weights of a sum of objectives must be finite.")
        if len({base.steps_per_batch(term) for _, term in flat} - {1}) > 1:
            raise UsageError("The terms of a sum must agree on how many passes a batch gets.")
        # Loading a checkpointed batch needs this class to exist already.
        _terms_schema(len(flat))
        return cls(terms=tuple(flat))

    @property
    def name(self) -> str:  # type: ignore[override]
        return " + ".join(t.name if w == 1 else f"{w:g}*{t.name}" for w, t in self.terms)

    @property
    def labels(self) -> list[str]:
        return term_labels([term.name for _, term in self.terms])

    @property
    def schema(self) -> type[Schema]:  # type: ignore[override]
        return self.schema_of(tuple(range(len(self.terms))))

    def schema_of(self, numbers: Numbers) -> type[Schema]:
        """Return the schema of rows that these terms read together."""
        return self._merged(numbers)[0]

    def join(self, batches: Mapping[Numbers, Schema]) -> Schema:
        """Nest one batch for each term, given the rows of each group of terms."""
        fields: dict[str, Any] = {f"term{number}": None for number in range(len(self.terms))}
        weights = []
        for numbers, batch in batches.items():
            schema, sources = self._merged(numbers)
            weights.append(getattr(batch, weight_field(schema) or "", None))
            for number, source in zip(numbers, sources, strict=True):
                values = {name: getattr(batch, column) for name, column in source.items()}
                own_schema = base.row_schema(self.terms[number][1])
                fields[f"term{number}"] = own_schema(index=batch.index, **values)
        indices, weight = [batch.index for batch in batches.values()], None
        if any(isinstance(x, Tensor) for x in weights):
            pairs = zip(weights, indices, strict=True)
            weight = torch.cat([x if isinstance(x, Tensor) else i * 0 + 1.0 for x, i in pairs])
        nested: type[Schema] = _terms_schema(len(self.terms))
        return nested(index=torch.cat(indices), **fields | {"weight": weight})

    def _roles(self, hook: str) -> list[str]:
        return list(dict.fromkeys(r for _, term in self.terms for r in base.roles_of(term, hook)))

    def _service_keys(self, hook: str) -> dict[str, str]:
        keys = (key for _, term in self.terms for key in term._service_keys(hook).values())
        return {key: key for key in (PROGRESS, LOG, *keys)}

    def _needs_rewards(self) -> bool:
        return any(base.needs_rewards(term) for _, term in self.terms)

    def steps_per_batch(self) -> int:
        return max(base.steps_per_batch(term) for _, term in self.terms)

    def build_parameters(self, policy: Model) -> nn.Module | None:
        built = (base.method(term, "build_parameters")(policy) for _, term in self.terms)
        modules = {str(number): module for number, module in enumerate(built) if module is not None}
        return nn.ModuleDict(modules) if modules else None

    def setup(self, **models: Any) -> None:
        for _, term in self.terms:
            base.bind_hook(term, "setup", models)()

    def prepare(self, batch: Schema, **models: Any) -> Schema:
        batch = self._nested(batch)
        prepared: dict[str, Schema | None] = {}
        skips = []
        for number, term, rows in self._present(batch):
            own = self._for_term(number, models)
            try:
                result = base.bind_hook(term, "prepare", own)(rows)
                prepared[f"term{number}"] = base.check_prepared(result)
            except SkipBatch as skip:
                prepared[f"term{number}"] = None
                skips.append((self.labels[number], skip))
        if len(skips) == len(prepared):
            raise skips[0][1]
        for label, _ in skips:
            models[LOG](**{f"{label}/skipped": 1})
        return batch.replace(**prepared)

    def loss(self, batch: Any, **models: Any) -> Loss:
        losses = {}
        for number, term, rows in self._present(batch):
            loss = base.bind_hook(term, "loss", self._for_term(number, models))(rows)
            loss = check_loss(loss, len(rows), base.couples_rows(term))
            # The engine leaves this column alone once any term reads it.
            if isinstance(batch.weight, Tensor) and not weight_field(base.row_schema(term)):
                loss = weight_rows(loss, batch.weight)
            losses[number] = self.terms[number][0] * label_loss(loss, self.labels[number])
        first, *rest = (losses[number] for number in sorted(losses))
        return sum(rest, first)

    def may_have_zero_gradient(self, batch: Any) -> Tensor | bool:
        hints = [base.zero_gradient_hint(term, rows) for _, term, rows in self._present(batch)]
        return not any(hint is False for hint in hints) and reduce(operator.and_, hints)

    def generate(self, prompts: Tokens, policy: Model, **options: Any) -> Tokens:
        term = next((t for _, t in self.terms if has_sampler(t)), self.terms[0][1])
        return term.generate(prompts, policy, **options)

    def _nested(self, batch: Schema) -> Schema:
        return batch if _is_nested(batch) else self.join({tuple(range(len(self.terms))): batch})

    def _merged(self, numbers: Numbers) -> tuple[type[Schema], list[dict[str, str]]]:
        terms = (self.terms[number][1] for number in numbers)
        named: Any = tuple((term.name, base.row_schema(term)) for term in terms)
        return merge_schemas(named)

    def _for_term(self, number: int, models: dict[str, Any]) -> dict[str, Any]:
        """Narrow `state`, `parameters` and the log to one term's own."""
        own, label = dict(models), self.labels[number]
        if isinstance(parameters := models.get(PARAMETERS), nn.ModuleDict):
            own[PARAMETERS] = dict(parameters.items()).get(str(number))
        if isinstance(models.get(STATE), dict):
            own[STATE] = models[STATE].setdefault(label, {})
        if models.get(LOG) is not None:
            own[LOG] = with_prefix(models[LOG], label + OF_TERM)
        if (more := models.get(MORE_ROWS)) is not None:
            own[MORE_ROWS] = MoreRows(
                lambda: (batch := more()) and getattr(self._nested(batch), f"term{number}")
            )
        return own

    def _present(self, batch: Schema) -> list[tuple[int, Objective, Schema]]:
        """List the terms that have rows, most completions first, so that the rest reuse a pass."""

        def replies(term: Objective) -> int:
            return sum(field.kind in SCORED_KINDS for field in data_fields(base.row_schema(term)))

        terms = [(n, term, getattr(batch, f"term{n}")) for n, (_, term) in enumerate(self.terms)]
        return sorted((x for x in terms if x[2] is not None), key=lambda x: -replies(x[1]))


class SubBatch(NamedTuple):
    """Rows that are split into micro-batches together, and so share their denominators."""

    rows: Schema
    couples_rows: bool


def sub_batches(objective: Objective, batch: Schema) -> list[SubBatch]:
    """Usually there is one. A sum has one for each set of rows, and a skipped batch has none."""
    if isinstance(batch, Skipped):
        return []
    if not (isinstance(objective, Combination) and _is_nested(batch)):
        return [SubBatch(batch, base.couples_rows(objective))]
    groups: dict[tuple[tuple[int, ...], bool], dict[str, Schema]] = {}
    for number, term, rows in objective._present(batch):
        key = tuple(rows.index.tolist()), base.couples_rows(term)
        groups.setdefault(key, {})[f"term{number}"] = rows
    absent, parts = {f"term{number}": None for number in range(len(objective.terms))}, []
    for (indices, coupled), terms in groups.items():
        index = next(iter(terms.values())).index
        rows = batch.replace(index=index, weight=_weights_of(batch, indices), **absent | terms)
        parts.append(SubBatch(rows, coupled))
    return parts


def rows_by_term(objective: Objective, batch: Schema) -> dict[str, int]:
    """Count each term's rows by its label, if the terms have their own."""
    if not (isinstance(objective, Combination) and _is_nested(batch)):
        return {}
    labels = enumerate(objective.labels)
    return {label: len(getattr(batch, f"term{number}") or ()) for number, label in labels}


class Skipped(Schema):
    """Stands for a batch whose `prepare` raised `SkipBatch`."""


def terms_of(objective: Objective) -> tuple[tuple[float, Objective], ...]:
    return objective.terms if isinstance(objective, Combination) else ((1.0, objective),)


def term_labels(names: list[str]) -> list[str]:
    """Return the terms' names, numbered where one comes twice."""
    return [
        name if names.count(name) == 1 else f"{name}#{names[: number + 1].count(name)}"
        for number, name in enumerate(names)
    ]


def has_sampler(objective: Objective) -> bool:
    return any(type(term).generate is not Objective.generate for _, term in terms_of(objective))


def _weights_of(batch: Any, indices: Sequence[int]) -> Tensor | None:
    if not isinstance(batch.weight, Tensor):
        return None
    positions = {index: position for position, index in enumerate(batch.index.tolist())}
    if not positions.keys() >= set(indices):
        raise UsageError("One term reads the column 'weight', so no other may replay old rows.")
    return batch.weight[[positions[index] for index in indices]]


@cache
def _terms_schema(terms: int) -> Any:
    """Build the schema of a sum's batch, which nests one batch per term, or None."""
    names = ["weight", *(f"term{number}" for number in range(terms))]
    return type("Terms", (Schema,), {"__annotations__": dict.fromkeys(names, Any)})


def _is_nested(batch: Schema) -> bool:
    return (type(batch).__module__, type(batch).__name__) == (__name__, "Terms")
