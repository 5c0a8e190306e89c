"""Seeding: per-row random streams, and context managers that seed the global generators."""

import hashlib
import random
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np
import torch

_current: ContextVar[tuple[int, Counter[bytes]] | None] = ContextVar("streams", default=None)


@contextmanager
def seed_streams(seed: int) -> Iterator[None]:
    token = _current.set((seed, Counter()))
    try:
        yield
    finally:
        _current.reset(token)


def stream_seed(owner: bytes) -> int:
    """Derive a seed from the current one, `owner`, and its number of earlier streams."""
    seed, counts = _current.get() or (int(torch.randint(2**62, ())), Counter())
    counts[owner] += 1
    digest = hashlib.blake2b(b"%d %d %b" % (seed, counts[owner], owner), digest_size=7).digest()
    return int.from_bytes(digest)


def new_stream(owner: bytes) -> torch.Generator:
    return torch.Generator().manual_seed(stream_seed(owner))


@contextmanager
def seed_torch(seed: int, device: torch.device) -> Iterator[None]:
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.manual_seed(seed)
        yield


@contextmanager
def seed_python_and_numpy(seed: int) -> Iterator[None]:
    """Seed `random` and numpy, so that code that uses them agrees across ranks and on resume."""
    states = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
