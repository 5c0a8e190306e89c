"""Read preference pairs for a schema of labelled completions: each pair gives two rows."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any, TypeVar

from objectives_core.contract.schema import (
    SCORED_KINDS,
    DataField,
    Kind,
    Schema,
    classes_with_from_row,
    data_fields,
)
from objectives_core.data.columns import ColumnMap, normalize_name
from objectives_core.data.readers.rows import UNDECODED, Rows

T = TypeVar("T")
NOTE = "each pair gives two rows: 'chosen' with a true label, and 'rejected' with a false one."
_LABELS = {"chosen": True, "rejected": False}
_BLOCK = 1000  # TRL puts the chosen rows of this many pairs before their rejected rows.


def pair_fields(
    schema: type[Schema], rows: Rows, renames: Mapping[str, str]
) -> tuple[DataField, ...] | None:
    """Return the fields to read if `schema` wants labelled completions, but `rows` has pairs."""
    fields = data_fields(schema)
    replies = [(field.name, field.kind) for field in fields if field.kind in SCORED_KINDS]
    has_label = any((f.name, f.kind, f.default) == ("label", Kind.FLAG, None) for f in fields)
    is_labelled = has_label and replies == [("completion", Kind.COMPLETION)]
    if not is_labelled or classes_with_from_row(schema):
        return None
    paired = (
        *(field for field in fields if field.name not in ("completion", "label")),
        *(DataField(side, Kind.COMPLETION, (), None) for side in _LABELS),
    )
    known = ColumnMap((*fields, *paired), {}).names
    first, _ = next(
        iter(rows.read([*known, UNDECODED], renames.values(), lambda _: None)), ({}, "")
    )
    given = first if isinstance(first, Mapping) else ()
    columns = {normalize_name(str(name)) for name in (*given, *renames)}
    # Every format of pairs has such a column, as in `rejected_ids` or `non_preferred_output`.
    has_rejected = any("rejected" in name or "nonpreferred" in name for name in columns)
    return paired if has_rejected and not columns & {"label", "completion"} else None


def sides(pairs: Iterable[T], streamed: bool) -> Iterator[tuple[T, str]]:
    """Yield each pair twice, with the name of a side, in TRL's order.

    A stream is shuffled only within a window, so there the labels alternate.
    """
    remaining = iter(pairs)
    while block := list(islice(remaining, 1 if streamed else _BLOCK)):
        yield from ((pair, side) for side in _LABELS for pair in block)


def one_side(record: dict[str, Any] | None, side: str) -> dict[str, Any] | None:
    """Return a labelled completion from a pair's record, or None if the pair was dropped."""
    if record is None:
        return None
    shared = {name: value for name, value in record.items() if name not in _LABELS}
    return shared | {"completion": record[side], "label": _LABELS[side]}
