"""Read rows from Arrow tables: Parquet files, hub datasets and `datasets` objects."""

import glob
import warnings
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import pyarrow.parquet

from objectives_core.data.columns import IMAGE_COLUMNS, REJECTED_IMAGES, normalize_name
from objectives_core.data.messages import CONTENT_KEYS
from objectives_core.data.readers.rows import UNDECODED, Items, Rows, choose_split, files_identity
from objectives_core.errors import UsageError, as_usage_error
from objectives_core.textfile import Note

_STREAMS = (datasets.IterableDataset, datasets.IterableDatasetDict)
_BATCH_ROWS, _BATCH_BYTES = 1000, 16 << 20
DATASET_TYPES = (datasets.Dataset, datasets.DatasetDict, *_STREAMS)


def load_dataset(name: str, config: str, stream: bool, data_files: str = "") -> Any:
    options = {"name": config, "streaming": stream, "data_files": data_files}
    load = partial(datasets.load_dataset, name, **{k: v for k, v in options.items() if v})
    splits = load()
    if not any(split.info.builder_name == "csv" for split in splits.values()):
        return splits
    # Read as text, or "NA" would become a null, and "007" a number.
    columns: Any = next(iter(next(iter(splits.values()))), {})
    text = datasets.Features(dict.fromkeys(columns, datasets.Value("string")))
    with warnings.catch_warnings():
        # pandas would shift the columns of rows with a cell too many, or drop that cell.
        warnings.filterwarnings("error", "Length of header")
        return load(na_filter=False, features=text, index_col=False)


def from_dataset(dataset: Any, name: str, held_out: bool, split: str = "") -> Rows:
    if isinstance(dataset, datasets.DatasetDict | datasets.IterableDatasetDict):
        split, chosen = choose_split(name, list(map(str, dataset)), split, held_out)
        return replace(from_dataset(dataset[split], chosen["name"], held_out), **chosen)
    if split:
        raise UsageError(f"{name} has no splits. Leave out ':{split}'.")
    streamed = isinstance(dataset, _STREAMS)
    # `with_transform` is a format. The other formats only change the type of the values.
    transformed = not streamed and dataset.format["type"] == "custom"

    def read(names: Collection[str], renamed: Collection[str], note: Note) -> Items:
        nulls = _Nulls(name, note)
        with as_usage_error(f"{name} cannot be read", OSError, ValueError, pyarrow.ArrowException):
            rows = dataset if transformed else _undecoded(dataset, image_columns(names, renamed))
            yield from ((nulls.drop(row), "") for row in rows)

    def identity() -> str | None:
        """Identify the dataset by its files and the fingerprint of its `map` and `filter` calls."""
        if streamed or transformed or not datasets.is_caching_enabled():
            return None
        files = files_identity(name, [Path(file["filename"]) for file in dataset.cache_files])
        return files and files + dataset._fingerprint

    return Rows(name, read, identity, streamed, length=None if streamed else len(dataset))


def parquet_rows(
    path: Path, note: Note, images: Collection[str] = ()
) -> Iterator[tuple[Any, int | None]]:
    explain_errors = as_usage_error(f"{path} cannot be read", OSError, pyarrow.ArrowException)
    nulls = _Nulls(str(path), note)
    # With the defaults, pyarrow holds on to all of the file that it has read.
    options = {"pre_buffer": False, "buffer_size": 1 << 20}
    with explain_errors, pyarrow.parquet.ParquetFile(path, **options) as file:
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        row_bytes = max((g.total_byte_size // (g.num_rows or 1) for g in groups), default=0)
        for batch in file.iter_batches(min(_BATCH_ROWS, 1 + _BATCH_BYTES // (1 + row_bytes))):
            # Through `datasets`, which decodes the features that it wrote, such as Json.
            dataset = datasets.Dataset(pyarrow.Table.from_batches([batch]))
            yield from ((nulls.drop(row), None) for row in _undecoded(dataset, images))


def rows_by_datasets(
    path: Path, note: Note, images: Collection[str] = ()
) -> Iterator[tuple[Any, int | None]]:
    """Stream one file, as the library's cache would miss a change that keeps its mtime."""
    nulls, pattern = _Nulls(str(path), note), glob.escape(path.name)
    with as_usage_error(f"{path} cannot be read", Exception):
        rows = load_dataset(str(path.parent.absolute()), "", True, pattern)["train"]
        yield from ((nulls.drop(row), None) for row in _undecoded(rows, images))


def image_columns(names: Collection[str], renamed: Collection[str]) -> set[str]:
    """Return the columns that may hold a row's images, if those are to stay undecoded."""
    columns = (*IMAGE_COLUMNS, REJECTED_IMAGES, *renamed)
    return set(map(normalize_name, columns)) if UNDECODED in names else set()


def _undecoded(dataset: Any, images: Collection[str]) -> Any:
    """Leave the images in these columns, and in messages, as the bytes or paths that are stored.

    `datasets` would download those at URLs, and fail on a bad one without naming its row.
    """

    def switch_off(feature: Any, is_read: bool) -> None:
        if isinstance(feature, datasets.Image) and is_read:
            feature.decode = False
        elif isinstance(feature, Mapping):
            for key, inner in feature.items():
                switch_off(inner, is_read or key in CONTENT_KEYS)
        elif hasattr(feature, "feature"):
            switch_off(feature.feature, is_read)

    dataset = dataset.with_format(None)  # A copy, with features of its own.
    for name, feature in (dataset.info.features or {}).items() if images else ():
        switch_off(feature, normalize_name(name) in images)
    return dataset


class _WithoutNulls(dict[Any, Any]):
    all_keys: tuple[Any, ...] = ()


class _Nulls:
    """Drops the nulls with which a table fills in the keys that a row lacks."""

    def __init__(self, name: str, note: Note) -> None:
        self._name, self._note, self._noted = name, note, False

    def drop(self, value: Any, parent: Any = None) -> Any:
        if isinstance(value, list):
            return [self.drop(item, parent) for item in value]
        if not isinstance(value, Mapping):
            return value
        kept = {key: self.drop(item, key) for key, item in value.items() if item is not None}
        if len(kept) == len(value):
            return kept
        if parent == "arguments" and not self._noted:
            self._noted = True
            self._note(
                f"{self._name}: null arguments of tool calls are left out, as a table also writes "
                "null for a missing key. To keep them, store 'arguments' as JSON text."
            )
        marked = _WithoutNulls(kept)
        marked.all_keys = tuple(value)
        return marked


def with_nulls(value: Any) -> Any:
    """Put back the nulls that were dropped from a table's row, or from a value in it."""
    if type(value) is list:
        return [with_nulls(item) for item in value]
    if type(value) not in (dict, _WithoutNulls):
        return value
    nulls = dict.fromkeys(getattr(value, "all_keys", ()))
    return nulls | {key: with_nulls(item) for key, item in value.items()}
