"""Frozen models' results, kept from one run of a comparison to the next."""

import hashlib
from collections.abc import Callable, Sequence

from torch import Tensor

from objectives_core.contract.tokens import TokenSequence

Remembered = dict[bytes, list[Tensor]]


def recalled(
    memory: Remembered,
    model: str,
    sequences: list[TokenSequence],
    run: Callable[[list[TokenSequence]], Sequence[Tensor]],
) -> Sequence[Tensor]:
    """A whole pass is the key, since a value shifts a little with the sequences beside it."""
    if any(sequence.wiring for sequence in sequences):
        return run(sequences)
    digest = hashlib.blake2b(model.encode())
    for sequence in sequences:
        digest.update(b"%d %d " % (len(sequence.ids), len(sequence.scored)))
        digest.update(sequence.ids.tobytes() + sequence.scored.tobytes())
    if (key := digest.digest()) not in memory:
        memory[key] = [value.to("cpu", copy=True) for value in run(sequences)]
    return memory[key]
