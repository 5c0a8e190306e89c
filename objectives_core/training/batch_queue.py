"""The loader's batches by number, so that a step can look ahead and be repeated."""

from collections.abc import Iterator

from objectives_core.contract.schema import Schema
from objectives_core.data.loader import Loader


class BatchQueue:
    def __init__(self, loader: Loader, first: int) -> None:
        self._source: Iterator[tuple[float, Schema]] = loader.from_step(first)
        self._first, self._held = first, list[tuple[float, Schema]]()
        self._error: Exception | None = None

    def __getitem__(self, number: int) -> tuple[float, Schema]:
        """Return the epoch at the end of this batch, and the batch."""
        while number >= self._first + len(self._held):
            if self._error is not None:
                raise self._error
            self._held.append(next(self._source))
        return self._held[number - self._first]

    def prefetch(self, number: int) -> None:
        """Load a batch early. An error waits for the batch's own step."""
        try:
            self[number]
        except Exception as error:
            self._error = error

    def forget_before(self, number: int) -> None:
        self[number]
        self._first, self._held = number, self._held[number - self._first :]
