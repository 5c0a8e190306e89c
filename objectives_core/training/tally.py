"""Sums over micro-batches and batches, divided once by their whole count."""

from collections import defaultdict

from torch import Tensor

from objectives_core.contract.loss import Loss, Sum, parts_of
from objectives_core.errors import UsageError

# The engine's own keys in metrics.jsonl.
_RESERVED = {"loss", "step", "epoch", "learning_rate", "grad_norm", "seconds"}
_ROWS = ""


class Tally:
    """Means over all that was added, so neither batch size nor split changes them."""

    def __init__(self) -> None:
        # By metric (or "loss") and by what is counted: the rows, or a field's tokens.
        self._sums: defaultdict[tuple[str, str], float | Tensor] = defaultdict(float)
        self._batch_counts: list[dict[tuple[str, str], int]] = []
        self._rows = 0
        self._metric_names: set[str] | None = None

    def start_batch(self, rows: int) -> None:
        self._batch_counts.append({})
        self._rows, self._metric_names = rows, None

    def add(self, loss: Loss) -> Tensor:
        """Record a micro-batch, and return its share of the batch's loss."""
        terms, metrics = parts_of(loss)
        if taken := sorted(n for n in metrics if n in _RESERVED or n.startswith("eval_")):
            raise UsageError(f"The metric name '{taken[0]}' is the engine's own. Choose another.")
        if self._metric_names not in (None, metrics.keys()):
            raise UsageError("`loss` must report the same metrics for every micro-batch.")
        self._metric_names = set(metrics)
        for name, parts in metrics.items():
            for part in parts:
                self._add(name, part)
        first, *rest = (self._add("loss", term) for term in terms)
        return sum(rest, first)

    def _add(self, name: str, part: Sum) -> Tensor:
        tokens = part.tokens
        counted, count = (_ROWS, self._rows) if tokens is None else (tokens.field, tokens.total)
        self._batch_counts[-1][name, counted] = count
        self._sums[name, counted] += part.per_row.detach().double().sum()
        return part.per_row.sum() / max(count, 1)

    def means(self) -> dict[str, float]:
        means: defaultdict[str, float] = defaultdict(float, loss=0.0)
        for key, total in self._sums.items():
            count = sum(counts.get(key, 0) for counts in self._batch_counts)
            means[key[0]] += float(total) / max(count, 1)
        return dict(means)
