"""Random streams that belong to a row, so that neither order nor split changes them."""

import hashlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

_current: ContextVar[tuple[int, Counter[bytes]] | None] = ContextVar("streams", default=None)


@contextmanager
def streams_from(seed: int) -> Iterator[None]:
    token = _current.set((seed, Counter()))
    try:
        yield
    finally:
        _current.reset(token)


def new_stream(owner: bytes, device: torch.device | str = "cpu") -> torch.Generator:
    """The next of the streams that `owner` has under the current seed."""
    seed, given = _current.get() or (int(torch.randint(2**62, ())), Counter())
    given[owner] += 1
    digest = hashlib.blake2b(b"%d %d %b" % (seed, given[owner], owner), digest_size=7).digest()
    return torch.Generator(device).manual_seed(int.from_bytes(digest))
