"""Cache frozen models' log-probs (reference log-probs), so that their forward can be skipped.

A log-prob shifts by about 1e-5 with the sequences that it is batched with, and no result may
depend on what a cache happens to hold. Hence three levels:

- `BatchCache`: by sequence, from `prepare` to the batch's last micro-batch.
- `RunLogprobCache`: by sequence, for later epochs. The first value stands, and is checkpointed.
- `DiskLogprobCache`: by whole forward pass, for later runs and evaluations.

`LogprobCache` decides when one model may use the last two.
"""

import hashlib
import sqlite3
import zlib
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from objectives_core.cache import cache_root, code_digest
from objectives_core.contract.tokens import TokenSequence
from objectives_core.distributed.context import DistContext
from objectives_core.hf_utils import unwrap_peft
from objectives_core.models.fingerprint import WeightWatcher, fingerprint, weight_checksums
from objectives_core.models.host_copies import HostCopies
from objectives_core.models.runner import Runner

if TYPE_CHECKING:
    from objectives_core.models.context import StepContext

Logprobs = NDArray[np.float32]
Outputs = dict[TokenSequence, Tensor]
_KEY_BYTES = 16
# The run cache holds about 100,000 completions of 250 tokens. Any more are recomputed each epoch.
_MAX_BYTES, _BYTES_PER_ENTRY = 2**27, 250


def sequence_key(sequences: Iterable[TokenSequence], namespace: str = "") -> bytes:
    digest = hashlib.blake2b(namespace.encode(), digest_size=_KEY_BYTES)
    for sequence in sequences:
        digest.update(b"%d %d " % (len(sequence.ids), len(sequence.scored)))
        digest.update(sequence.content.tobytes() + sequence.scored.tobytes())
    return digest.digest()


def model_key(module: Any, device: torch.device) -> str:
    """Hash all that shapes a model's log-probs: class, config, weights, hardware and our code."""
    if device.type == "cuda":
        chip: object = torch.cuda.get_device_name(device)
    else:
        chip = dict(torch.cpu.get_capabilities()), torch.get_num_threads()
    configs = [module.config, *getattr(module, "peft_config", {}).values()]
    parts = [
        type(unwrap_peft(module)).__qualname__,
        [sorted(_stable_repr(*item) for item in config.to_dict().items()) for config in configs],
        fingerprint(module, include_adapter=True),
        hashlib.sha256(weight_checksums(module).cpu().numpy().tobytes()).hexdigest(),
        chip,
        code_digest(),
    ]
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:40]


def _stable_repr(name: str, value: Any) -> str:
    return repr((name, sorted(value) if isinstance(value, set) else value))


@dataclass
class BatchCache:
    outputs: dict[float, Outputs] = field(default_factory=dict)
    """A frozen model's log-probs or scores, by temperature."""
    version: Hashable = None
    """The model's `ModuleWatch.version` when they were computed."""
    weights_checked: bool = False


class RunLogprobCache:
    """Each dataset sequence's log-probs, from the first step that computed them on any rank."""

    def __init__(self) -> None:
        self._entries: dict[bytes, Logprobs] = {}
        self._pending: dict[bytes, Logprobs] = {}
        self._bytes = 0
        self.disabled_roles: set[str] = set()

    def get(self, namespace: str, sequence: TokenSequence) -> Logprobs | None:
        return self._entries.get(sequence_key([sequence], namespace))

    def put(self, namespace: str, outputs: Outputs, copies: HostCopies) -> None:
        """Stage entries. They become visible at `commit`, once their step has been taken."""

        def stage(values: list[Logprobs]) -> None:
            for sequence, logprobs in zip(outputs, values, strict=True):
                self._pending.setdefault(sequence_key([sequence], namespace), logprobs)

        if self._bytes < _MAX_BYTES:
            copies.request(list(outputs.values()), stage)

    def commit(self, dist: DistContext) -> None:
        for entries, disabled_roles in dist.all_gather((self._pending, self.disabled_roles)):
            self._add(entries.items())
            self.disabled_roles |= disabled_roles
        self._pending = {}

    def rollback(self) -> None:
        self._pending = {}

    def state_dict(self) -> dict[str, Any]:
        return {
            "retired": sorted(self.disabled_roles),
            "keys": np.frombuffer(b"".join(self._entries), np.int8),
            "ends": np.cumsum([len(x) for x in self._entries.values()], dtype=np.int64),
            "values": np.concatenate([np.empty(0, np.float32), *self._entries.values()]),
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self.disabled_roles |= set(saved["retired"])
        keys = (key.tobytes() for key in saved["keys"].reshape(-1, _KEY_BYTES))
        self._add(zip(keys, np.split(saved["values"], saved["ends"])[:-1], strict=True))

    def _add(self, entries: Iterable[tuple[bytes, Logprobs]]) -> None:
        for key, logprobs in entries:
            if key not in self._entries and self._bytes < _MAX_BYTES:
                self._entries[key] = logprobs
                self._bytes += logprobs.nbytes + _BYTES_PER_ENTRY


class DiskLogprobCache:
    """One model's SQLite file. If it is damaged, locked, full or read-only, lookups just miss."""

    def __init__(self, model_key: str) -> None:
        self._path = cache_root() / "passes" / f"{model_key}.sqlite"

    def get(self, key: bytes, /) -> Logprobs | None:
        for data, crc in self._execute("SELECT data, crc FROM passes WHERE key = ?", key):
            if isinstance(data, bytes) and zlib.crc32(key + data) == crc:
                return np.frombuffer(data, np.float32)
        return None

    def __setitem__(self, key: bytes, logprobs: Logprobs, /) -> None:
        data = logprobs.tobytes()
        self._execute("REPLACE INTO passes VALUES (?, ?, ?)", key, data, zlib.crc32(key + data))

    def _execute(self, statement: str, *parameters: Any) -> list[Any]:
        with suppress(OSError, sqlite3.Error):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with closing(sqlite3.connect(self._path, timeout=0.2, isolation_level=None)) as db:
                db.execute("PRAGMA synchronous = OFF")
                db.execute("CREATE TABLE IF NOT EXISTS passes (key PRIMARY KEY, data, crc)")
                return db.execute(statement, parameters).fetchall()
        return []


MemoryLogprobCache = dict[bytes, Logprobs]
"""Stands in for the disk among the runs of one sweep. It also caches generated sequences."""


class LogprobCache:
    """One frozen model's use of the run and disk caches. It ends once the model may change."""

    def __init__(
        self,
        role: str,
        watcher: WeightWatcher,
        key: str,
        store: DiskLogprobCache | MemoryLogprobCache | None,
    ) -> None:
        self._role, self._key, self._store = role, key, store
        self._watcher: WeightWatcher | None = watcher

    def disable(self, context: "StepContext") -> None:
        self._watcher = None
        if context.run_cache is not None:
            context.run_cache.disabled_roles.add(self._role)

    def from_earlier_steps(
        self, sequences: Sequence[TokenSequence], temperature: float, context: "StepContext"
    ) -> dict[TokenSequence, Logprobs]:
        if context.run_cache is None or not context.num_updates:
            return {}
        namespace = self._run_namespace(temperature)
        lookups = {s: context.run_cache.get(namespace, s) for s in sequences if not s.custom_mask}
        hits = {sequence: values for sequence, values in lookups.items() if values is not None}
        if not hits:
            return {}
        valid = self._is_valid(context)
        if context.is_collective and not torch.is_grad_enabled():
            valid = all(context.dist.all_gather(valid))  # The ranks split the misses among them.
        return hits if valid else {}

    def keep_for_later_steps(
        self, outputs: Outputs, temperature: float, context: "StepContext"
    ) -> None:
        if context.run_cache is None or not context.num_updates:
            return
        from_dataset = {s: values for s, values in outputs.items() if _in_dataset(s, context)}
        if from_dataset and self._is_valid(context):
            context.run_cache.put(
                self._run_namespace(temperature), from_dataset, context.host_copies
            )

    def get_or_compute(
        self,
        compute: Callable[[], Sequence[Tensor]],
        runner: Runner,
        sequences: Sequence[TokenSequence],
        temperature: float,
        context: "StepContext",
    ) -> Sequence[Tensor]:
        """Return the log-probs of one whole forward pass, from the store if it has them."""
        in_memory = isinstance(self._store, dict)
        cacheable = (not s.custom_mask if in_memory else _in_dataset(s, context) for s in sequences)
        if self._store is None or not (all(cacheable) and self._is_valid(context)):
            return compute()
        key = sequence_key(sequences, self._store_namespace(runner, temperature))
        if (values := self._store.get(key)) is not None:
            lengths = [len(sequence.scored) for sequence in sequences]
            return runner.tensor(values.copy()).split_with_sizes(lengths)
        store, logprobs = self._store, compute()

        def write(parts: list[Logprobs]) -> None:
            if np.isfinite(values := np.concatenate(parts)).all():
                store[key] = values

        context.host_copies.request(logprobs, write)
        return logprobs

    def _run_namespace(self, temperature: float) -> str:
        return repr([self._role, float(temperature)])

    def _store_namespace(self, runner: Runner, temperature: float) -> str:
        backends: Any = torch.backends
        tf32 = [backends.cuda.matmul.fp32_precision, backends.mkldnn.matmul.fp32_precision]
        plan = vars(runner.plan) | {"varlen_dtypes": sorted(map(str, runner.plan.varlen_dtypes))}
        return repr([self._key, runner.runtime.dtype, float(temperature), plan, tf32])

    def _is_valid(self, context: "StepContext") -> bool:
        """Checksum the weights once per batch: a callback may move them, as an EMA does."""
        if context.run_cache is not None and self._role in context.run_cache.disabled_roles:
            return False
        batch_cache = context.batch_caches[self._role]
        if self._watcher is not None and not batch_cache.weights_checked:
            batch_cache.weights_checked = True
            if self._watcher.changed():
                self.disable(context)
        return self._watcher is not None


def _in_dataset(sequence: TokenSequence, context: "StepContext") -> bool:
    return not sequence.custom_mask and sequence_key([sequence]) in context.dataset_keys
