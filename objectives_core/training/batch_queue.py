"""The loader's batches by number, so that a step can look ahead and be repeated."""

from collections.abc import Iterator

from objectives_core.contract.schema import Schema
from objectives_core.data.loader import Loader


class BatchQueue:
    def __init__(self, loader: Loader, first: int) -> None:
        self._source: Iterator[tuple[float, Schema]] = loader.from_step(first)
        self._first, self._held = first, list[tuple[float, Schema]]()

    def __getitem__(self, number: int) -> tuple[float, Schema]:
        """Return the epoch at the end of this batch, and the batch."""
        while number >= self._first + len(self._held):
            self._held.append(next(self._source))
        return self._held[number - self._first]

    def forget_before(self, number: int) -> None:
        self[number]
        self._first, self._held = number, self._held[number - self._first :]
