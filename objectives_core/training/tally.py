"""Sums over micro-batches and batches, divided once by their whole count."""

from collections import defaultdict

from torch import Tensor

from objectives_core.contract.loss import WHY_UNREDUCED, Loss, Sum, parts_of
from objectives_core.errors import UsageError

# The engine's own keys in metrics.jsonl.
_RESERVED = {"loss", "step", "epoch", "learning_rate", "grad_norm", "seconds"}
_ROWS = ""


def checked(loss: object, rows: int) -> Loss:
    """Refuse anything but a `Loss` with one value for each row of the micro-batch."""
    if not isinstance(loss, Loss):
        raise UsageError(f"`loss` returned a {type(loss).__name__}, not a Loss. {WHY_UNREDUCED}")
    terms, metrics = parts_of(loss)
    for name, part in [*(("the loss", term) for term in terms), *metrics.items()]:
        if len(part.per_row) != rows:
            raise UsageError(
                f"`loss` was given {rows} rows, but returned {len(part.per_row)} values for "
                f"{name}. Return one for each row; use 0 for a row that should not count."
            )
    if taken := sorted(name for name in metrics if name in _RESERVED or name.startswith("eval_")):
        raise UsageError(f"The metric name '{taken[0]}' is the engine's own. Choose another.")
    return loss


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
        if self._metric_names not in (None, metrics.keys()):
            raise UsageError("`loss` must report the same metrics for every micro-batch.")
        self._metric_names = set(metrics)
        for name, metric in metrics.items():
            self._add(name, metric)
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
