"""Rows from CSV, TSV and plain text, as spreadsheets and people save them. Every cell is text."""

import csv
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

from objectives_core.data.columns import folded
from objectives_core.data.report import too_large
from objectives_core.errors import UsageError
from objectives_core.textfile import TextFile

_DELIMITERS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars"}
_FIRST_RECORDS = 30
Record = tuple[list[str], int]


@dataclass(frozen=True)
class Delimited:
    source: TextFile
    suffix: str
    names: Collection[str]
    """Columns that may be asked for, by which a header is known."""
    renamed: Collection[str]
    """The columns that --column names. A number among them means that there is no header."""
    most_chars: int
    note: Callable[[str], None]

    def rows(self) -> Iterator[tuple[dict[str, str], int]]:
        if (delimiter := self._delimiter()) is None:
            name = "1" if "1" in self.renamed else "text"
            lines = enumerate(self._lines(), 1)
            yield from (({name: line.removesuffix("\n")}, n) for n, line in lines if line.strip())
            return
        quoted = delimiter != "\t" or self._has_quoting()
        first = self._first_records(delimiter, quoted)
        header, skipped = self._header(first)
        for cells, line in islice(self._records(delimiter, quoted), skipped, None):
            header = header or [str(number) for number in range(1, len(cells) + 1)]
            named = len(header) - next((n for n, name in enumerate(header[::-1]) if name), 0)
            if len(cells) < named or any(cell.strip() for cell in cells[len(header) :]):
                raise self._bad(line, f"{len(cells)} cells under a header of {named}", delimiter)
            if any(cell.strip() for cell in cells[named:]):
                raise self._bad(line, "a cell has no column name above it", delimiter)
            if [cell.strip() for cell in cells] == header and len(header) > 1:
                self.note(f"{self.source.path}, line {line} repeats the header, and is skipped.")
            else:
                yield {name: x for name, x in zip(header, cells, strict=False) if name}, line

    def _header(self, first: list[Record]) -> tuple[list[str], int]:
        """Its names, none if there is no header, and how many records come before the data."""
        if not first:
            return [], 0
        place = self._header_place(first)
        header = [cell.strip() for cell in first[place][0]]
        if numbers := [name for name in self.renamed if name.isdecimal()]:
            by_name = all(name in header for name in self.renamed) and (
                len(numbers) < len(self.renamed)
                or max(map(int, numbers)) > len(header)
                or [cell for cell in header if cell] in (_counting(0, header), _counting(1, header))
            )
            if not by_name:
                if self._known(header) and self._known(header) * 2 >= len(header):
                    self.note(
                        f"{self.source.path}: --column {numbers[0]} counts columns, so line "
                        f"{first[place][1]} is read as data, though it looks like a header."
                    )
                return [], 0
        if twice := [name for name in header if name and header.count(name) > 1]:
            raise UsageError(
                f"{self.source.path}, line {first[place][1]}: the header names '{twice[0]}' twice. "
                "If the file has no header, count its columns, as in --column text=1."
            )
        if len(header) > 1 and all(cell.startswith(" ") for cell in first[place][0][1:]):
            self.note(f"{self.source.path}: a space after a delimiter is kept as part of the text.")
        if place:
            self.note(
                f"{self.source.path}: what is above line {first[place][1]} is taken as a title."
            )
        return header, place + 1

    def _header_place(self, first: list[Record]) -> int:
        """A title is narrower than the header, and names fewer of the columns."""
        known = [self._known(cells) for cells, _ in first]
        filled = [sum(bool(cell.strip()) for cell in cells) for cells, _ in first]
        place = known.index(max(known))
        above = zip(first[:place], filled, strict=False)
        is_title = (
            n < max(2, filled[place]) or cells[0].startswith("#") for (cells, _), n in above
        )
        return place if all(is_title) else 0

    def _known(self, cells: list[str]) -> int:
        names = {folded(name) for name in (*self.names, *self.renamed) if not name.isdecimal()}
        return len(names & {folded(cell) for cell in cells})

    def _delimiter(self) -> str | None:
        """The one that shows the most known columns, then cuts most evenly. None: lines of text."""

        def fit(delimiter: str) -> tuple[int, float]:
            first = self._first_records(delimiter, quoted=delimiter != "\t")
            widths = [len(cells) for cells, _ in first]
            even = max((widths.count(width) for width in widths if width > 1), default=0)
            return max((self._known(cells) for cells, _ in first), default=0), even / (
                len(widths) or 1
            )

        usual = "," if self.suffix == ".csv" else "\t"
        fits = {delimiter: fit(delimiter) for delimiter in (usual, *_DELIMITERS)}
        best = max(fits, key=lambda delimiter: fits[delimiter])
        if self.suffix == ".txt" and fits[best][0] < 2:
            return "\t" if fits["\t"][1] > 0.9 else None
        # With one column, a semicolon in the text is no delimiter.
        return usual if fits[best][0] == fits[usual][0] and fits[best][1] < 1 else best

    def _has_quoting(self) -> bool:
        """Spreadsheets quote cells between tabs; in other such files a quote is just text."""
        widths, lines = set(), 0
        for cells, _ in self._records("\t", quoted=False):
            widths.add(len(cells))
            lines += 1
        with suppress(UsageError):
            return sum(1 for _ in self._records("\t", quoted=True)) == lines or len(widths) > 1
        return False

    def _first_records(self, delimiter: str, quoted: bool) -> list[Record]:
        first: list[Record] = []
        with suppress(UsageError):  # If this is the file's delimiter, the error comes again.
            first.extend(islice(self._records(delimiter, quoted), _FIRST_RECORDS))
        return first

    def _records(self, delimiter: str, quoted: bool) -> Iterator[Record]:
        """Those that are not blank, each with the line that it starts on."""
        csv.field_size_limit(max(csv.field_size_limit(), min(self.most_chars + 1, 2**31 - 1)))
        quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
        reader = csv.reader(self._lines(), delimiter=delimiter, quoting=quoting, strict=True)
        line = 1
        try:
            for cells in reader:
                if any(cell.strip() for cell in cells):
                    yield cells, line
                line = reader.line_num + 1
        except csv.Error as error:
            reason = too_large(self.most_chars) if "field limit" in str(error) else str(error)
            raise self._bad(line, reason, delimiter) from None

    def _lines(self) -> Iterator[str]:
        with self.source.open() as file:
            for number, line in enumerate(iter(lambda: file.readline(self.most_chars + 2), ""), 1):
                if len(line) > self.most_chars + 1:
                    raise UsageError(
                        f"{self.source.path}, line {number}: {too_large(self.most_chars)}."
                    )
                yield line

    def _bad(self, line: int, reason: str, delimiter: str) -> UsageError:
        return UsageError(
            f"{self.source.path}, line {line}: {reason}. The file is read with "
            f'{_DELIMITERS[delimiter]} between cells, and "quotes" around a cell that holds one.'
        )


def _counting(start: int, header: list[str]) -> list[str]:
    return [str(start + n) for n in range(sum(map(bool, header)))]
