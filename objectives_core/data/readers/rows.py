"""An opened source of rows, and parts of one."""

import json
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from objectives_core.cache import digest_of
from objectives_core.config.settings import DEFAULT_MAX_ROW_CHARS
from objectives_core.errors import UsageError, suggest
from objectives_core.textfile import Note

Items = Iterable[tuple[Any, str]]  # Each row, and its file or line if its number does not tell.
_PEEKED_ROWS = 1000
UNDECODED = "undecoded images"
"""Among the names given to `Rows.read`, this asks for a table's images as they are stored."""


@dataclass(frozen=True)
class Rows:
    name: str
    # Takes the known column names, the columns that --column names, and a callback for notes.
    read: Callable[[Collection[str], Collection[str], Note], Items]
    identity: Callable[[], str | None] = field(default=lambda: None)  # For the cache key.
    streamed: bool = False
    max_chars: int = DEFAULT_MAX_ROW_CHARS
    length: int | None = None  # If it is known without reading.
    files: tuple[Path, ...] = ()
    other_splits: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()  # About which files and split the name led to.
    is_subset: bool = False

    @property
    def whole_files(self) -> tuple[Path, ...]:
        return () if self.is_subset else self.files

    def folder_of(self, location: str) -> Path:
        """Return the folder of the file that holds a row, given the location that `read` gave."""
        if len(self.files) > 1:
            return Path(location.rpartition(", ")[0]).parent
        return self.files[0].parent if self.files else Path()

    def first_columns(self, names: Collection[str], renamed: Collection[str]) -> set[str]:
        """Return the columns that the first rows have."""
        rows = islice(self.read([*names, UNDECODED], renamed, lambda _: None), _PEEKED_ROWS)
        return {str(key) for row, _ in rows if isinstance(row, Mapping) for key in row}

    def with_columns(self, columns: list[str]) -> "Rows":
        found = self.first_columns(columns, ())
        if missing := [column for column in columns if column not in found]:
            hint = suggest(missing[0], found)
            raise UsageError(f"{self.name} has no column '{missing[0]}'. {hint}")

        def read(names: Collection[str], renamed: Collection[str], note: Note) -> Items:
            for row, location in self.read([*names, *columns], renamed, note):
                is_row = isinstance(row, Mapping)
                yield {key: row[key] for key in row if key in columns} if is_row else row, location

        return replace(self, read=read, identity=self._identity_with(columns))

    def sliced(self, start: str, stop: str) -> "Rows":
        """Keep `[start:stop]`. A bound is a count or a percentage, as in `datasets`' splits."""

        def choose(count: Callable[[], int]) -> range:
            def bound(text: str) -> int:
                rows = round(float(text[:-1]) * count() / 100) if "%" in text else int(text)
                return max(0, count() + rows) if text.startswith("-") else rows

            return range(bound(start or "0"), bound(stop) if stop else 2**62)

        return self._subset(f"[{start}:{stop}]", choose)

    def sampled(self, fraction: float, seed: int) -> "Rows":
        """Keep the rows that `Dataset.shuffle(seed)` puts first, in their own order."""

        def choose(count: Callable[[], int]) -> Any:
            order = np.random.default_rng(seed).permutation(count())
            return np.sort(order[: int(fraction * len(order))])

        return self._subset(f" (a random {fraction * 100:.10g}%, seed {seed})", choose)

    def _subset(self, label: str, choose: Callable[[Callable[[], int]], Iterable[int]]) -> "Rows":
        """`choose` returns ascending row indices, given a function that counts the rows."""

        def read(names: Collection[str], renamed: Collection[str], note: Note) -> Items:
            def count() -> int:
                if self.length is None and self.streamed:
                    raise UsageError(
                        f"{self.name}{label}: the length of a stream is unknown. "
                        "Count rows from its start, as in [:1000], or do not stream it."
                    )
                return self.length or sum(
                    1 for _ in self.read([*names, UNDECODED], renamed, lambda _: None)
                )

            rows = enumerate(self.read(names, renamed, note))
            for wanted in choose(count):
                if (found := next((item for n, item in rows if n == wanted), None)) is None:
                    return
                yield found[0], found[1] or f"row {wanted + 1} of the whole"

        identity = self._identity_with(label)
        name = self.name + label
        return replace(self, name=name, read=read, identity=identity, length=None, is_subset=True)

    def _identity_with(self, choice: Any) -> Callable[[], str | None]:
        return lambda: (whole := self.identity()) and json.dumps([whole, choice])


def files_identity(name: str, paths: Collection[Path]) -> str | None:
    try:
        return json.dumps([name, list(map(str, paths)), digest_of(*paths)]) if paths else None
    except OSError:
        return None  # Reading the file will raise a better error.


def name_files(paths: Collection[Any], limit: int = 6) -> str:
    rest = f" and {len(paths) - limit:,} more" if len(paths) > limit else ""
    return ", ".join(map(str, islice(paths, limit))) + rest


def choose_split(
    name: str, splits: Collection[str], asked: str, held_out: bool
) -> tuple[str, dict[str, Any]]:
    """Return the split to read, and the fields of `Rows` that tell of that choice."""
    preferred = ("test", "validation", "train") if held_out else ("train",)
    fallback = next(iter(splits)) if len(splits) == 1 else preferred[0]
    split = asked or next((choice for choice in preferred if choice in splits), fallback)
    if split not in splits:
        raise UsageError(
            f"{name} has no split '{split}'. {suggest(split, splits)} Write NAME:SPLIT."
        )
    warnings = []
    if not (asked or held_out or split == "train"):
        warnings.append(f"{name} has no train split, so its split '{split}' is trained on.")
    return split, {
        "name": f"{name}:{split}",
        "other_splits": tuple(other for other in splits if other != split),
        "warnings": tuple(warnings),
    }
