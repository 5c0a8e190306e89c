"""Normalise losses by the whole batch's counts, and average metrics over batches and ranks."""

import math
from collections import ChainMap, Counter, defaultdict
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from objectives_core.contract.loss import OF_TERM, Loss, LossTerm, loss_parts
from objectives_core.distributed.context import DistContext
from objectives_core.errors import NotFiniteError, UsageError, name_rows

Metrics = dict[str, float]
# The engine's own keys in metrics.jsonl.
_RESERVED = {"loss", "step", "epoch", "learning_rate", "grad_norm", "seconds"}
_ROWS = ""
# A metric's name, the term of a sum that reports it, and its denominator: `_ROWS`, or the field
# whose tokens are counted.
_Key = tuple[str, str, str]


class MetricAccumulator:
    """Keeps sums and counts apart, so that neither batch size nor micro-batching changes a mean."""

    def __init__(self) -> None:
        self._sums: dict[_Key, Tensor] = {}
        self._batch_counts: list[dict[_Key, int]] = []
        self._logged: list[tuple[Metrics, int, Mapping[str, int]]] = []
        self._finite: list[tuple[Tensor, list[Tensor], Tensor]] = []
        self._batch_size = 0
        self._metric_names: set[str] | None = None

    def start_batch(self, batch_size: int) -> None:
        self._batch_counts.append({})
        self._batch_size, self._metric_names = batch_size, None

    def log(
        self, metrics: Metrics, num_rows: int, rows_by_term: Mapping[str, int] | None = None
    ) -> None:
        """Record metrics of a whole batch, which every rank has alike, to average by rows."""
        _refuse_reserved(metrics)
        self._logged.append((metrics, num_rows, rows_by_term or {}))

    def add(self, loss: Loss) -> Tensor:
        """Record a micro-batch, and return its summed loss over the whole batch's count."""
        terms, metrics = loss_parts(loss)
        _refuse_reserved(metrics)
        if self._metric_names not in (None, metrics.keys()):
            raise UsageError("`loss` must report the same metrics for every micro-batch.")
        self._metric_names = set(metrics)
        for name, metric_terms in metrics.items():
            for term in metric_terms:
                self._add(name, term)
        first, *rest = (self._add("loss", term) for term in terms)
        return sum(rest, first)

    def add_auxiliary(self, name: str, value: Tensor, num_rows: int, beside: Loss) -> Tensor:
        """As `add`, for a scalar loss of the whole micro-batch. It counts once for each row."""
        term = LossTerm(value.expand(num_rows), None, owner=loss_parts(beside)[0][0].owner)
        self._add(name, term)
        return self._add("loss", term)

    def note_finite(self, total: Tensor, loss: Loss, index: Tensor) -> None:
        """Keep a micro-batch's loss and rows, for `reduce` to name those that are not finite."""
        terms = [term.per_row.detach() for term in loss_parts(loss)[0]]
        self._finite.append((total.detach(), terms, index))

    def check_finite(self, dist: DistContext) -> None:
        """Raise on every rank if any has a loss that is not finite. This waits for the GPU."""
        bad: list[int] = []
        for total, terms, index in self._finite:
            if not total.isfinite():
                rows = ~torch.stack([term.cpu() for term in terms]).isfinite().all(0)
                bad += (index[rows] if rows.any() else index).tolist()
        self._finite.clear()
        if bad := sorted({row for rows in dist.all_gather(bad) for row in rows}):
            raise NotFiniteError(f"The loss is not finite on {name_rows(bad)}.")

    def reduce(self, dist: DistContext) -> Metrics:
        """Return each mean over all batches and ranks. Every rank must call this."""
        local_sums = dict(zip(self._sums, _to_floats(list(self._sums.values())), strict=True))
        sums, counts = zip(*dist.all_gather((local_sums, self._batch_counts)), strict=True)
        # Each count is already the whole batch's, but a rank with no micro-batch has not seen it.
        batches = [ChainMap(*by_rank) for by_rank in zip(*counts, strict=True)]
        means: defaultdict[str, float] = defaultdict(float, loss=0.0 if batches else math.nan)
        for key in dict.fromkeys(key for rank_sums in sums for key in rank_sums):
            count = sum(batch.get(key, 0) for batch in batches)
            means[key[0]] += sum(rank_sums.get(key, 0.0) for rank_sums in sums) / max(count, 1)
        if not abs(means["loss"]) <= torch.finfo(torch.float32).max:
            self.check_finite(dist)
        for name in dict.fromkeys(name for logged, *_ in self._logged for name in logged):
            if name in means:
                name = name.replace(OF_TERM, "/")
                raise UsageError(f"`prepare` and `loss` both report '{name}'. Rename one of them.")
            means[name] = self._logged_mean(name)
        return _without_needless_labels(means)

    def _logged_mean(self, name: str) -> float:
        label = name.partition(OF_TERM)[0].removesuffix("/skipped")
        is_fraction = name.rpartition("/")[2] == "skipped"  # It is 0 where it was not logged.
        pairs = [
            (logged.get(name, 0.0), by_term.get(label, rows))
            for logged, rows, by_term in self._logged
            if name in logged or is_fraction
        ]
        return sum(x * rows for x, rows in pairs) / sum(rows for _, rows in pairs)

    def _add(self, name: str, term: LossTerm) -> Tensor:
        tokens = term.tokens
        unit, count = (_ROWS, self._batch_size) if tokens is None else (tokens.field, tokens.total)
        self._batch_counts[-1][key := (name, term.owner, unit)] = count
        total = term.per_row.detach().double().sum()
        self._sums[key] = self._sums.get(key, 0.0) + total
        return term.per_row.sum() / max(count, 1)


def _bare(name: str) -> str:
    return name.rpartition(OF_TERM)[2]


def _refuse_reserved(names: Iterable[str]) -> None:
    if taken := sorted(n for n in map(_bare, names) if n in _RESERVED or n.startswith("eval_")):
        raise UsageError(f"The metric name '{taken[0]}' is the engine's own. Choose another.")


def _without_needless_labels(means: Metrics) -> Metrics:
    uses = Counter(map(_bare, means))
    return {
        name.replace(OF_TERM, "/") if uses[_bare(name)] > 1 else _bare(name): value
        for name, value in means.items()
    }


def _to_floats(scalars: list[Tensor]) -> list[float]:
    """Read them in one transfer. A plugin may have left some on the CPU."""
    return torch.stack([x.to(scalars[-1].device) for x in scalars]).tolist() if scalars else []
