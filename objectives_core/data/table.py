"""All rows as tokens in a memory-mapped Arrow file, and batches drawn from it."""

import hashlib
import json
import shutil
import tempfile
import weakref
from array import array
from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from datasets import Dataset, Features, List, Value
from datasets.arrow_writer import ArrowWriter

from objectives_core.contract.schema import TOKEN_KINDS, Kind, Schema, data_fields
from objectives_core.contract.tokens import TokenSequence, collect
from objectives_core.data.encoder import Encoder
from objectives_core.data.messages import as_plain_text
from objectives_core.data.reading import AS_GIVEN, RowReader
from objectives_core.data.replies import encode_row
from objectives_core.data.report import Report
from objectives_core.data.sources import Rows
from objectives_core.errors import UsageError, name_rows

_SEQUENCES = List({"ids": List(Value("int32")), "scored": List(Value("int32"))})
_SCALAR_TYPES = {Kind.NUMBER: "float32", Kind.FLAG: "bool", Kind.TEXT: "string"}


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
        other_fields: Iterable[str] = (),
    ) -> None:
        self.report = Report(rows.name, max_length)
        self.longest = 0
        self.highest_id = 0
        self._schema, self._tokenizer, self.keeps_rows = schema, tokenizer, keep_rows
        self._indices = array("q")
        self._fields = data_fields(schema)
        reader = RowReader(schema, tokenizer, self.report, keep_rows)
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
            features[AS_GIVEN] = Value("string")
        with ArrowWriter(features=Features(index=Value("int64"), **features), path=path) as writer:
            for record in reader.records(rows, encoder, renames, other_fields):
                self._indices.append(record["index"])
                writer.write(self._storable(record))
            kept, _ = writer.finalize()
        self.has_conversations = encoder.saw_conversation
        self.report.weighted = any(weight != 1 for weight in reader.weights)
        self.weights = torch.tensor(reader.weights) if self.report.weighted else None
        """By `index`. None if all are 1."""
        if not kept:
            reasons = " ".join(self.report.lines())
            raise UsageError(f"{rows.name} has no rows to use. {reasons}".strip())
        self._dataset = Dataset.from_file(path)
        self.columns = list(reader.kept_columns)
        with open(path, "rb") as file:
            digest = hashlib.file_digest(file, "sha256")
        digest.update(reader.weights.tobytes())
        self.fingerprint = digest.hexdigest()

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
        return [tuple(json.loads(cell)) for cell in self._dataset[places][AS_GIVEN]]

    def prompts_for(self, tokenizer: Any, indices: Sequence[int]) -> list[list[int]]:
        """By `index`: each row's prompt as another tokenizer and its template write it."""
        encoder, found = Encoder(tokenizer), []
        for index, (prompt, columns) in zip(indices, self.as_given(indices), strict=True):
            if prompt is None:
                prompt = self._tokenizer.decode(self._prompt_ids(index), skip_special_tokens=True)
            if not (isinstance(prompt, str) or tokenizer.chat_template):
                prompt = as_plain_text(prompt)
            try:
                ids = encode_row(encoder, prompt, [], columns, lambda _: None)[0].ids.tolist()
                found.append(ids or [encoder.start_token()])
            except ValueError as error:
                raise UsageError(f"{self.report.source}, {name_rows([index])}: {error}.") from error
        return found

    def _prompt_ids(self, index: int) -> list[int]:
        row = self._dataset[bisect_left(self._indices, index)]
        prompts = (row[field.name][0]["ids"] for field in self._fields if field.kind is Kind.PROMPT)
        return next(prompts, [])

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
