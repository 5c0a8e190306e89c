"""All rows as tokens in a memory-mapped Arrow file, and batches drawn from it."""

import json
import shutil
import tempfile
import weakref
from array import array
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from datasets import Dataset, Features, List, Value
from datasets.arrow_writer import ArrowWriter

from objectives_core.contract.schema import (
    TOKEN_KINDS,
    WEIGHT,
    DataField,
    Kind,
    Schema,
    SkipRow,
    data_fields,
    transformed,
    weight_field,
)
from objectives_core.contract.tokens import TokenSequence, collect
from objectives_core.data.columns import ColumnMap
from objectives_core.data.encoder import Encoder
from objectives_core.data.messages import text_or_conversation
from objectives_core.data.pretokenised import Ids, unpack
from objectives_core.data.records import make_record, number
from objectives_core.data.report import Report
from objectives_core.data.sources import Rows
from objectives_core.errors import UsageError

_SEQUENCES = List({"ids": List(Value("int32")), "scored": List(Value("int32"))})
_SCALAR_TYPES = {Kind.NUMBER: "float32", Kind.FLAG: "bool", Kind.TEXT: "string"}
_AS_GIVEN = "as given"  # No field can have this name.
_WEIGHT = DataField(WEIGHT, Kind.NUMBER, (), 1.0)


class TokenTable:
    """Reads every row once, so that a bad one is found before any weights load."""

    def __init__(
        self,
        rows: Rows,
        schema: type[Schema],
        tokenizer: Any,
        max_length: int,
        renames: Mapping[str, str],
        *,
        scoring: bool = False,
        keep_rows: bool = False,
    ) -> None:
        self.report = Report(rows.name, max_length)
        self.longest = 0
        self.highest_id = 0
        self._schema, self._tokenizer, self._keep_rows = schema, tokenizer, keep_rows
        self._indices = array("q")
        self._fields = data_fields(schema)
        self._weights = array("f")
        encoder = Encoder(tokenizer, scoring=scoring)

        folder = tempfile.mkdtemp(prefix="objectives-")
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        path = str(Path(folder, "tokens.arrow"))
        features = {
            field.name: _SEQUENCES
            if field.kind in TOKEN_KINDS
            else Value(_SCALAR_TYPES[field.kind])
            for field in self._fields
        }
        if keep_rows:
            features[_AS_GIVEN] = Value("string")
        with ArrowWriter(features=Features(index=Value("int64"), **features), path=path) as writer:
            for record in self._records(rows, encoder, renames):
                writer.write(self._storable(record))
            kept, _ = writer.finalize()
        self.has_conversations = encoder.saw_conversation
        self.report.weighted = any(weight != 1 for weight in self._weights)
        self.weights = torch.tensor(self._weights) if self.report.weighted else None
        """By `index`. None if all are 1."""
        if not kept:
            reasons = " ".join(self.report.lines())
            raise UsageError(f"{rows.name} has no rows to use. {reasons}".strip())
        self._dataset = Dataset.from_file(path)

    def __len__(self) -> int:
        return len(self._dataset)

    def batch(self, places: Sequence[int], device: torch.device) -> Schema:
        """The rows at these places in the table."""
        columns = self._dataset[list(places)]
        values: dict[str, Any] = {"index": torch.tensor(columns["index"], device=device)}
        for field in self._fields:
            cells = columns[field.name]
            if field.kind in TOKEN_KINDS:
                rows = tuple(tuple(TokenSequence.of(**each) for each in cell) for cell in cells)
                grouped = field.kind is Kind.COMPLETION_LIST
                values[field.name] = collect(rows, grouped=grouped, device=device)
            elif field.kind is Kind.TEXT:
                values[field.name] = cells
            else:
                dtype = torch.bool if field.kind is Kind.FLAG else torch.float32
                values[field.name] = torch.tensor(cells, dtype=dtype, device=device)
        return self._schema(**values)

    def as_given(self, indices: Sequence[int]) -> list[tuple[Any, dict[str, Any]]]:
        """By `index`: each row's prompt, if it has one as text or messages, and its columns."""
        places = [bisect_left(self._indices, index) for index in indices]
        if [self._indices[p] for p in places if p < len(self)] != list(indices):
            raise UsageError("`rewards` got an index that no row has. Pass on `batch.index`.")
        return [tuple(json.loads(cell)) for cell in self._dataset[places][_AS_GIVEN]]

    def _records(
        self, rows: Rows, encoder: Encoder, renames: Mapping[str, str]
    ) -> Iterator[dict[str, Any]]:
        # `--column weight=` switches the column off.
        weighs = weight_field(self._schema) is None and renames.get(WEIGHT) != ""
        fields = (*self._fields, _WEIGHT) if weighs else self._fields
        renames = {k: column for k, column in renames.items() if (k, column) != (WEIGHT, "")}
        columns, report = ColumnMap(fields, renames), self.report
        for place, (original, line) in enumerate(rows.items):
            try:
                if not isinstance(original, Mapping):
                    raise ValueError(f"a row must be an object of columns, not {original!r:.60}")
                unpacked = unpack(self._transformed(columns.rename(original)), fields, encoder)
                columns.mark_used(unpacked.columns_read)
                for row in unpacked.rows:
                    index, values = report.rows_read, columns.read(row, original)
                    report.rows_read += 1
                    remark = partial(report.add, index=index)
                    for each in unpacked.remarks:
                        remark(each)
                    self._weights.append(_weight(values[WEIGHT]) if weighs else 1)
                    record = make_record(
                        self._fields, values, row, encoder, report.max_length, remark
                    )
                    if record is not None:
                        self._indices.append(index)
                        yield record | {"index": index} | self._kept(row, values)
            except SkipRow as skip:
                report.skipped[str(skip).rstrip(".")].append(report.rows_read)
                report.rows_read += 1
                self._weights.append(1)
            except ValueError as error:
                on_line = f" (line {line})" if line not in (None, place + 1) else ""
                reason = str(error).rstrip(".")
                raise UsageError(f"{rows.name}, row {place + 1}{on_line}: {reason}.") from error
        if report.rows_read:
            columns.check_renames(rows.name)
        if not (self._has_transform() or self._keep_rows):
            report.unused_columns = columns.unused()

    def _kept(self, row: Mapping[str, Any], values: dict[str, Any]) -> dict[str, str]:
        if not self._keep_rows:
            return {}
        name = next((field.name for field in self._fields if field.kind is Kind.PROMPT), "")
        given = values.get(name)
        prompt = text_or_conversation(given, name) if isinstance(given, str | list) else None
        columns = {key: value for key, value in row.items() if not isinstance(value, Ids)}
        return {_AS_GIVEN: json.dumps([prompt, columns], default=str)}

    def _has_transform(self) -> bool:
        return any("from_row" in vars(cls) for cls in self._schema.__mro__ if cls is not Schema)

    def _transformed(self, row: dict[str, Any]) -> dict[str, Any]:
        where = f"{self._schema.__name__}.from_row"
        found = ", ".join(row)
        try:
            result = transformed(self._schema, row, self._tokenizer)
        except KeyError as error:
            raise ValueError(f"{where} needs the column {error}. Found: {found}") from error
        if not isinstance(result, Mapping):
            raise ValueError(f"{where} must return the row, not {result!r:.60}")
        return dict(result)

    def _storable(self, record: dict[str, Any]) -> dict[str, Any]:
        for field in self._fields:
            if field.kind in TOKEN_KINDS:
                sequences = record[field.name]
                self.longest = max(self.longest, *(len(s.ids) for s in sequences))
                self.highest_id = max(
                    self.highest_id, *(int(np.max(s.ids, initial=0)) for s in sequences)
                )
                record[field.name] = [
                    {"ids": s.ids.tolist(), "scored": s.scored.tolist()} for s in sequences
                ]
        return record


def _weight(value: Any) -> float:
    with suppress(ValueError):
        if (weight := number(value, WEIGHT)) >= 0:
            return weight
    raise ValueError(
        f"'{WEIGHT}' scales the row's loss, so it must be a number from 0, not {value!r:.60}. "
        f"If the column means something else, pass --column {WEIGHT}="
    )
