"""Read rows from files, each in the format that its suffix names.

JSON and CSV are parsed by the standard library, because Arrow's type inference turns text such as
"007" or "2020-01-01" into other things, and names no line.
"""

import re
from collections.abc import Collection
from functools import partial
from pathlib import Path

from objectives_core.data.readers.delimited import Delimited
from objectives_core.data.readers.json_rows import json_rows
from objectives_core.data.readers.rows import Items, Rows, files_identity
from objectives_core.data.readers.tables import image_columns, parquet_rows, rows_by_datasets
from objectives_core.errors import UsageError
from objectives_core.textfile import Note, TextFile

_READ_BY_DATASETS = (".arrow", ".zst")
SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".txt", ".parquet", *_READ_BY_DATASETS)


def suffix_of(path: Path) -> str:
    return Path(re.sub(r"\.(gz|bz2|xz)$", "", path.name.lower())).suffix


def from_files(name: str, paths: list[Path], stream: bool, max_chars: int) -> Rows:
    for path in paths:
        if suffix_of(path) not in SUFFIXES:
            raise UsageError(f"{path}: cannot tell the format. Use one of {', '.join(SUFFIXES)}.")

    def read(names: Collection[str], renamed: Collection[str], note: Note) -> Items:
        open_text = partial(TextFile, note=note, scan_all=not stream)
        for path in paths:
            suffix = suffix_of(path)
            if suffix == ".parquet":
                rows = parquet_rows(path, note, image_columns(names, renamed))
            elif suffix in _READ_BY_DATASETS:
                rows = rows_by_datasets(path, note, image_columns(names, renamed))
            elif "json" in suffix:
                rows = json_rows(open_text(path), max_chars)
            else:
                rows = Delimited(open_text(path), suffix, names, renamed, max_chars).rows()
            number = 0
            for number, (row, line) in enumerate(rows, 1):
                if len(paths) > 1:
                    yield row, f"{path}, " + (f"line {line}" if line else f"row {number}")
                else:
                    yield row, "" if line in (None, number) else f"line {line}"
            if not number and len(paths) > 1:
                note(f"{path} has no rows.")

    return Rows(name, read, partial(files_identity, name, paths), files=tuple(paths))
