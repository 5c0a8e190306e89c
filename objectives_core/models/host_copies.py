"""Collect a step's copies to the host into one transfer, as each makes the host wait for a GPU."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Receiver = Callable[[list[NDArray[np.float32]]], None]


class HostCopies:
    def __init__(self) -> None:
        self._waiting: list[tuple[Sequence[Tensor], Receiver]] = []

    def request(self, vectors: Sequence[Tensor], receiver: Receiver) -> None:
        self._waiting.append((vectors, receiver))

    def deliver(self) -> None:
        waiting, self._waiting = self._waiting, []
        if vectors := [vector for group, _ in waiting for vector in group]:
            parts = iter(torch.cat(vectors).cpu().split_with_sizes([len(x) for x in vectors]))
            for group, receiver in waiting:
                receiver([next(parts).numpy().copy() for _ in group])
