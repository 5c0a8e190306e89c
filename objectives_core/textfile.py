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
_VALID_NOT_ASCII = re.compile("[^\x00-\x7f\udc80-\udcff]")
_INVALID = re.compile("[\udc80-\udcff]")
# Western text has few accented letters in a row; other scripts have little else.
_OTHER_SCRIPT = re.compile("[\udcc0-\udcff]{4}|[\udc81\udc8d\udc8f\udc90\udc9d]")


class TextFile:
    def __init__(self, path: Path, note: Callable[[str], None]) -> None:
        self.path = path
        with self._bytes() as file:
            self._encoding: str = json.detect_encoding(file.read(4))
        if self._encoding == "utf-8" and self._is_windows_1252():
            self._encoding = "cp1252"
            note(f"{path} is not UTF-8, so it is read as Windows-1252.")

    @contextmanager
    def open(self) -> Iterator[IO[str]]:
        """Every kind of line end reads as a newline."""
        with self._bytes() as file:
            try:
                yield io.TextIOWrapper(file, self._encoding)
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

    def _is_windows_1252(self) -> bool:
        """False for UTF-8. A file that is neither, or partly both, is refused."""
        decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
        lines, first_bad, doubtful = 1, 0, False
        with self._bytes() as file:
            while True:
                text = decoder.decode(block := file.read(_BLOCK), final=not block)
                if not text.isascii():
                    if not first_bad and (bad := _INVALID.search(text)):
                        first_bad = lines + text.count("\n", 0, bad.start())
                    doubtful |= bool(_VALID_NOT_ASCII.search(text) or _OTHER_SCRIPT.search(text))
                if first_bad and doubtful:
                    raise UsageError(
                        f"{self.path}, line {first_bad}: this is not UTF-8, and the file as a "
                        "whole is not Windows-1252 either. Save it as UTF-8."
                    )
                if not block:
                    return bool(first_bad)
                lines += text.count("\n")
