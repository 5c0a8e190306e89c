"""Data for each term of a sum: `--data TERM=SOURCE`, or in Python a dict by term."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from objectives_core.contract.objective import Objective, row_schema
from objectives_core.contract.schema import WEIGHT, Schema, data_fields
from objectives_core.contract.sums import Combination, Numbers, term_labels, terms_of
from objectives_core.data.columns import IMAGE_COLUMNS, ColumnMap
from objectives_core.data.dataset import TokenDataset
from objectives_core.data.mixture import Source, is_spelt_out, open_sources
from objectives_core.errors import UsageError, suggest

_FOR_TERM = re.compile(r"([A-Za-z0-9][\w.#-]*)=(.+)", re.DOTALL)


def data_by_terms(objective: Objective, data: Any) -> dict[Numbers, Any]:
    """Map each group of terms to its data. Sources that name no term go to the terms left over."""
    labels = term_labels([term.name for _, term in terms_of(objective)])
    is_sum, named, unnamed = len(labels) > 1, dict[str, Any](), list[Any]()
    if type(data) is dict and not is_spelt_out(data) and (is_sum or data.keys() == {*labels}):
        named = data
    elif isinstance(data, str) or (isinstance(data, list) and data and isinstance(data[0], str)):
        for item in [data] if isinstance(data, str) else data:
            match = _FOR_TERM.fullmatch(item) if isinstance(item, str) else None
            # A partitioned folder is named like split=train.
            if match and (is_sum or match[1] in labels) and not os.path.exists(item.split("/")[0]):
                named.setdefault(match[1], []).append(match[2])
            else:
                unnamed.append(item)
        named = {label: _one_or_all(items) for label, items in named.items()}
    if not named:
        return {tuple(range(len(labels))): data}
    for label in (label for label in named if label not in labels):
        raise UsageError(
            f"There is data for '{label}', which is no term of {objective.name}. "
            + suggest(str(label), labels)
        )
    groups = {(number,): named[label] for number, label in enumerate(labels) if label in named}
    rest = tuple(number for number, label in enumerate(labels) if label not in named)
    if rest and not unnamed:
        raise UsageError(f"The term {labels[rest[0]]} has no data. Add {labels[rest[0]]}=SOURCE.")
    if unnamed and not rest:
        raise UsageError(f"Every term has its own data, so none would read {unnamed[0]}.")
    return groups | ({rest: _one_or_all(unnamed)} if rest else {})


def open_by_terms(
    objective: Objective,
    data: Any,
    renames: Mapping[str, str],
    other_fields: Sequence[str],
    **options: Any,
) -> list[Source]:
    """Open all sources. If terms have their own data, each --column applies where it fits."""

    def known_columns(schema: type[Schema]) -> list[str]:
        return ColumnMap(data_fields(schema), {}, other_fields).names

    groups, sources = data_by_terms(objective, data), list[Source]()
    if len(groups) == 1 or not isinstance(objective, Combination):
        [shared], known = groups.values(), known_columns(row_schema(objective))
        return open_sources(shared, renames, known_columns=known, **options)
    for numbers, own_data in sorted(groups.items()):
        known = known_columns(objective.schema_of(numbers))
        own = {
            field: column
            for field, column in renames.items()
            if field in (*known, WEIGHT, *IMAGE_COLUMNS)
        }
        opened = open_sources(
            own_data, own, known_columns=known, **options | {"spare_renames": True}
        )
        label = " + ".join(objective.labels[number] for number in numbers)
        for source in opened:
            rows = replace(source.rows, name=f"{source.rows.name} (for {label})")
            sources.append(replace(source, rows=rows, terms=numbers))
    for field in renames.keys() - {field for source in sources for field in source.renames}:
        if not options["spare_renames"]:
            raise UsageError(
                f"--column {field}={renames[field]} has no effect: no term both reads that field "
                "and has that column in its data."
            )
    return sources


class TermDataset(TokenDataset):
    """Each source is read by some of a sum's terms. Row indices count through all sources."""

    def __init__(
        self, sources: Sequence[Source], objective: Combination, *args: Any, **kwargs: Any
    ) -> None:
        self._objective = objective
        super().__init__(sources, Schema, *args, **kwargs)

    def schema_of(self, source: Source) -> type[Schema]:
        return self._objective.schema_of(source.terms)

    def collate(self, indices: Sequence[int], device: torch.device) -> Schema:
        groups: dict[Numbers, list[int]] = {}
        for index in indices:
            groups.setdefault(self.source_of(index).terms, []).append(index)
        collate = super().collate
        return self._objective.join({n: collate(rows, device) for n, rows in groups.items()})


def _one_or_all(items: list[Any]) -> Any:
    return items[0] if len(items) == 1 else items
