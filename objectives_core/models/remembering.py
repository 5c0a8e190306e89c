"""A frozen model's log-probs on the data, kept so that its pass need not run again.

A value shifts a little with the sequences that run beside it, and no result may depend on what
a cache happens to hold. So between runs a whole pass is the key. Within a run each sequence keeps
its first value, which is part of the run's state and goes into its checkpoints.
"""

import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from objectives_core.contract.tokens import TokenSequence
from objectives_core.models.ranks import Ranks

Values = NDArray[np.float32]
_KEY_BYTES = 16
# Room for about 100,000 replies of 250 tokens. Later ones are computed in every epoch.
_MOST_BYTES, _BYTES_PER_ENTRY = 2**27, 250


class Remembered(Protocol):
    """Whole passes. A dict is one."""

    def get(self, key: bytes, /) -> Values | None: ...

    def __setitem__(self, key: bytes, values: Values, /) -> None: ...


def key_of(sequences: Iterable[TokenSequence], model: str = "") -> bytes:
    digest = hashlib.blake2b(model.encode(), digest_size=_KEY_BYTES)
    for sequence in sequences:
        digest.update(b"%d %d " % (len(sequence.ids), len(sequence.scored)))
        digest.update(sequence.ids.tobytes() + sequence.scored.tobytes())
    return digest.digest()


def recalled(
    memory: Remembered,
    model: str,
    sequences: list[TokenSequence],
    run: Callable[[list[TokenSequence]], Sequence[Tensor]],
    device: torch.device,
) -> Sequence[Tensor]:
    key, sizes = key_of(sequences, model), [len(sequence.scored) for sequence in sequences]
    if (values := memory.get(key)) is not None:
        return torch.tensor(values, device=device).split_with_sizes(sizes)
    found = run(sequences)
    if np.isfinite(values := torch.cat(list(found)).cpu().numpy()).all():
        memory[key] = values
    return found


class FirstValues:
    """What each sequence of the data got in the first step that asked for it, on any rank."""

    def __init__(self) -> None:
        self._kept: dict[bytes, Values] = {}
        self._new: dict[bytes, Tensor] = {}
        self._bytes = 0
        self.retired: set[str] = set()
        """The roles of models that may have changed."""

    def find(self, model: str, sequences: Iterable[TokenSequence]) -> dict[TokenSequence, Values]:
        found = ((each, self._kept.get(key_of([each], model))) for each in sequences)
        return {sequence: values for sequence, values in found if values is not None}

    def note(self, model: str, results: Mapping[TokenSequence, Tensor]) -> None:
        """They count once their step is made."""
        for sequence, values in results.items() if self._bytes < _MOST_BYTES else ():
            self._new.setdefault(key_of([sequence], model), values)

    def discard_step(self) -> None:
        self._new = {}

    def end_step(self, ranks: Ranks) -> None:
        own = {key: values.to("cpu", copy=True).numpy() for key, values in self._new.items()}
        for part, retired in ranks.gather((own, self.retired)):
            self._add(part.items())
            self.retired |= retired
        self._new = {}

    def saved(self) -> dict[str, Any]:
        return {
            "retired": sorted(self.retired),
            "keys": np.frombuffer(b"".join(self._kept), np.int8),
            "ends": np.cumsum([len(each) for each in self._kept.values()], dtype=np.int64),
            "values": np.concatenate([np.empty(0, np.float32), *self._kept.values()]),
        }

    def restore(self, saved: Mapping[str, Any]) -> None:
        self.retired |= set(saved["retired"])
        keys = (key.tobytes() for key in saved["keys"].reshape(-1, _KEY_BYTES))
        self._add(zip(keys, np.split(saved["values"], saved["ends"])[:-1], strict=True))

    def _add(self, entries: Iterable[tuple[bytes, Values]]) -> None:
        for key, values in entries:
            if key not in self._kept and self._bytes < _MOST_BYTES:
                self._kept[key] = values
                self._bytes += values.nbytes + _BYTES_PER_ENTRY
