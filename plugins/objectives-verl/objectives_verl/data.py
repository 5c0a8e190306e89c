"""Write a run's rows as the parquet files that verl's dataset class reads."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

import objectives_core as oc

_TEXT = pa.large_string()
# Values are JSON, because Arrow would give all of a column's cells one type.
_SCHEMA = pa.schema(
    {
        "data_source": _TEXT,
        "prompt": pa.list_(pa.struct({"role": _TEXT, "content": _TEXT})),
        "reward_model": pa.struct({"ground_truth": _TEXT}),
        "extra_info": pa.struct({"index": pa.int64(), "row": _TEXT, "sampling": _TEXT}),
    }
)
_ROWS_PER_WRITE = 1024


@dataclass(frozen=True)
class RowWriter:
    plan: "oc.interop.Plan"
    scorer: "oc.interop.Scorer"
    max_new_tokens: int
    sampling: dict[str, Any]
    """Options for vLLM that verl's config has no key for."""

    def write(self, rows: Iterable["oc.interop.PromptRow"], path: Path) -> int:
        """Return the length of the longest prompt, or 0 if there are no rows."""
        rows, longest = iter(rows), 0
        with pq.ParquetWriter(path, _SCHEMA) as writer:
            while chunk := list(islice(rows, _ROWS_PER_WRITE)):
                writer.write_table(pa.Table.from_pylist(list(map(self._record, chunk)), _SCHEMA))
                longest = max(longest, *(len(row.ids) for row in chunk))
        return longest

    def _record(self, row: "oc.interop.PromptRow") -> dict[str, Any]:
        row = replace(row, columns={k: v for k, v in row.columns.items() if self.scorer.takes(k)})
        for name, value in row.columns.items():
            if repr(json.loads(json.dumps(value, default=repr, skipkeys=True))) != repr(value):
                raise oc.UsageError(
                    f"--backend verl stores the rewards' columns as JSON, which would change "
                    f"'{name}' in row {row.index + 1}. Make it text, numbers, lists or dicts."
                )
        room = min(self.max_new_tokens, self.plan.max_length - len(row.ids))
        if room < 1:
            raise oc.UsageError(
                f"The prompt of row {row.index + 1} leaves no room to sample. Raise --max-length."
            )
        sampling = json.dumps(self.sampling | {"max_tokens": room})
        turns = row.prompt
        if not isinstance(turns, list):
            turns = [{"role": "user", "content": self.plan.tokenizer.decode(row.ids)}]
        return {
            "data_source": "objectives",
            # For verl's logs. The model gets the ids.
            "prompt": [{"role": x["role"], "content": str(x.get("content", ""))} for x in turns],
            "reward_model": {"ground_truth": ""},
            "extra_info": {"index": row.index, "row": json.dumps(vars(row)), "sampling": sampling},
        }
