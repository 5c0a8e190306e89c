"""Rows from a file, a hub name, a `datasets` object or a list.

Tables come through `datasets`. JSON and CSV are parsed by the standard library, because Arrow's
type inference turns text such as "007" or "2020-01-01" into other things, and names no line.
"""

import csv
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import datasets
import pyarrow.parquet

from objectives_core.errors import UsageError, one_line, suggest
from objectives_core.hub import could_be_hub_name


@dataclass(frozen=True)
class Rows:
    """`items` gives each row with the line of the file that it starts on, if it has one."""

    name: str
    items: Iterable[tuple[Any, int | None]]


def open_rows(data: Any, *, held_out: bool = False) -> Rows:
    """`held_out` prefers a dataset's test split to its train split."""
    if isinstance(data, str):
        return _open_named(data, held_out)
    if isinstance(data, datasets.DatasetDict):
        return _from_dataset(data, "the dataset", held_out)
    if isinstance(data, datasets.Dataset):
        return _from_dataset(data, "the held-out data" if held_out else "the dataset", held_out)
    if isinstance(data, list | tuple):
        return Rows("the held-out data" if held_out else "the data", ((r, None) for r in data))
    raise UsageError(
        f"Cannot read rows from a {type(data).__name__}. "
        "Pass a file, a hub name, a datasets.Dataset or a list of dicts."
    )


def _open_named(name: str, held_out: bool) -> Rows:
    path = Path(os.path.expanduser(name))
    readers = {".json": _json, ".jsonl": _json, ".csv": _csv, ".parquet": _parquet}
    reader = readers.get(path.suffix.lower())
    if os.path.isfile(path):
        if reader is None:
            raise UsageError(f"{name}: cannot tell the format. Use one of {', '.join(readers)}.")
        return Rows(name, _guarded(reader(path), name))
    repository, _, split = name.partition(":")
    folder = Path(os.path.expanduser(repository))
    is_folder = os.path.isdir(folder)
    if not is_folder and (reader or not could_be_hub_name(repository)):
        raise UsageError(f"{name}: no such file.")
    try:
        dataset = _load_dataset(str(folder) if is_folder else repository)
    except Exception as error:
        raise UsageError(
            f"{name} is not a file, and did not load as a dataset: {one_line(error)}."
        ) from error
    return _from_dataset(dataset, repository, held_out, split)


def _load_dataset(name: str) -> Any:
    if any(os.path.isfile(Path(name, mark)) for mark in ("state.json", "dataset_dict.json")):
        return datasets.load_from_disk(name)
    splits = datasets.load_dataset(name)
    if any(split.info.builder_name == "csv" for split in splits.values()):
        return datasets.load_dataset(name, na_filter=False)  # Or "NA" and "None" become nulls.
    return splits


def _from_dataset(dataset: Any, name: str, held_out: bool, split: str = "") -> Rows:
    if isinstance(dataset, datasets.DatasetDict):
        usual = ("test", "validation", "train") if held_out else ("train",)
        if not split and len(dataset) == 1:
            (split,) = dataset
        split = split or next((choice for choice in usual if choice in dataset), usual[0])
        if split not in dataset:
            raise UsageError(
                f"{name} has no split '{split}'. {suggest(split, dataset)} Write NAME:SPLIT."
            )
        dataset, name = dataset[split], f"{name}:{split}"
    elif split:
        raise UsageError(f"{name} has no splits. Leave out ':{split}'.")
    return Rows(name, ((_without_nulls(row), None) for row in dataset.with_format(None)))


def _without_nulls(value: Any) -> Any:
    """A table gives every row the keys of all rows, as nulls."""
    if isinstance(value, Mapping):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _guarded(
    items: Iterator[tuple[Any, int | None]], name: str
) -> Iterator[tuple[Any, int | None]]:
    try:
        yield from items
    except UnicodeDecodeError as error:
        raise UsageError(f"{name} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from None
    except (OSError, pyarrow.ArrowException) as error:
        raise UsageError(f"{name} cannot be read: {one_line(error)}.") from error


def _json(path: Path) -> Iterator[tuple[Any, int | None]]:
    """One array of rows or one row per line, whichever the file holds."""
    with path.open(encoding="utf-8-sig") as file:
        is_array = file.read(4096).lstrip().startswith("[")
        file.seek(0)
        if is_array:
            yield from ((row, None) for row in _parse_json(file.read(), path, 1))
            return
        for line, text in enumerate(file, 1):
            if text.strip():
                yield _parse_json(text.rstrip(), path, line), line


def _parse_json(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise UsageError(
            f"{path}, line {first_line + error.lineno - 1}: not valid JSON ({error.msg}, at "
            f"character {error.colno}). The file must hold one array of rows, or a row per line."
        ) from None


def _csv(path: Path) -> Iterator[tuple[Any, int | None]]:
    csv.field_size_limit(max(csv.field_size_limit(), 2**31 - 1))
    with path.open(encoding="utf-8-sig", newline="") as file:
        reader = csv.reader(file, strict=True)
        header: list[str] = []
        line = 1
        try:
            for cells in reader:
                if not header:
                    header = [cell.strip() for cell in cells]
                    if twice := [name for name in header if name and header.count(name) > 1]:
                        raise csv.Error(f"the header names '{twice[0]}' twice")
                elif len(cells) == len(header):
                    yield dict(zip(header, cells, strict=True)), line
                elif cells:
                    raise csv.Error(f"{len(cells)} cells under a header of {len(header)}")
                line = reader.line_num + 1
        except csv.Error as error:
            raise UsageError(
                f"{path}, line {line}: {error}. A CSV file needs a header of distinct names, "
                'commas between cells, and "quotes" around a cell that holds a comma.'
            ) from None


def _parquet(path: Path) -> Iterator[tuple[Any, int | None]]:
    with pyarrow.parquet.ParquetFile(path) as file:
        for batch in file.iter_batches(batch_size=1000):
            yield from ((_without_nulls(row), None) for row in datasets.Dataset(_table(batch)))


def _table(batch: Any) -> Any:
    # With the file's metadata, `datasets` decodes the features that it wrote, such as Json.
    return pyarrow.Table.from_batches([batch])
