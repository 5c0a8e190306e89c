"""Open a text file in the encoding that it was saved in, gzipped or not."""

import codecs
import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from objectives_core.errors import UsageError, one_line

_BLOCK = 1 << 20
_INVALID = re.compile("[\udc80-\udcff]")
# Western text has few accented letters in a row; other scripts have little else.
_OTHER_SCRIPT = re.compile("[\udcc0-\udcff]{4}|[\udc81\udc8d\udc8f\udc90\udc9d]")


class TextFile:
    def __init__(self, path: Path, note: Callable[[str], None]) -> None:
        self.path = path
        with self._bytes() as file:
            self._encoding: str = json.detect_encoding(file.read(4))
        if self._encoding == "utf-8" and (sample := self._windows_1252()):
            self._encoding = "cp1252"
            note(f"{path} is not UTF-8, so it is read as Windows-1252: {sample!r}.")

    @contextmanager
    def open(self, newline: str | None = None) -> Iterator[IO[str]]:
        """By default, every kind of line end reads as a newline."""
        with self._bytes() as file:
            try:
                yield io.TextIOWrapper(file, self._encoding, newline=newline)
            except UnicodeError as error:
                raise UsageError(
                    f"{self.path} is only partly {self._encoding}. Save it as UTF-8."
                ) from error

    @contextmanager
    def _bytes(self) -> Iterator[Any]:
        try:
            with self.path.open("rb") as file:
                yield gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
        except (OSError, EOFError, zlib.error) as error:
            raise UsageError(f"{self.path} cannot be read: {one_line(error)}.") from error

    def _windows_1252(self) -> str:
        """A sample in that encoding; empty for UTF-8. A file that is neither is refused."""
        decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
        lines, first_bad, sample, not_ascii, invalid, foreign = 1, 0, "", 0, 0, False
        with self._bytes() as file:
            while True:
                text = decoder.decode(block := file.read(_BLOCK), final=not block)
                if bad := _INVALID.search(text):
                    around = text[max(0, bad.start() - 15) : bad.end() + 15]
                    sample = sample or around.encode(errors="surrogateescape").decode(
                        "cp1252", "replace"
                    )
                    first_bad = first_bad or lines + text.count("\n", 0, bad.start())
                    invalid += len(_INVALID.findall(text))
                    foreign |= bool(_OTHER_SCRIPT.search(text))
                not_ascii += len(text) - len(text.encode("ascii", "ignore"))
                lines += text.count("\n")
                if not block:
                    break
        # A few pairs of Windows-1252 bytes are valid UTF-8 by chance.
        if invalid and (foreign or not_ascii - invalid > invalid / 10):
            raise UsageError(
                f"{self.path}, line {first_bad}: this is not UTF-8, and the file as a whole is not "
                "Windows-1252 either. Save it as UTF-8."
            )
        return sample
