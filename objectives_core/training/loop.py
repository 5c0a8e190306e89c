"""The one training loop, for every objective."""

import math
import time
from collections.abc import Callable, Iterator

from objectives_core.errors import NotFiniteError, TrainingError, UsageError, name_rows
from objectives_core.settings import TrainSettings
from objectives_core.training.batches import Split
from objectives_core.training.engine import Engine
from objectives_core.training.optimizer import Optimizer
from objectives_core.training.state import check_state


def planned_steps(settings: TrainSettings, data: Split) -> int:
    batches = (settings.epochs or 1) * data.batches_per_epoch(settings.batch_size)
    # Rounded first, since 0.1 * 30 is a little more than 3.
    steps = settings.steps or max(1, math.ceil(round(batches, 6)))
    if (settings.warmup_steps or 0) >= steps:
        raise UsageError(
            f"--warmup-steps {settings.warmup_steps} leaves none of the run's {steps} steps at the "
            "full rate. Lower it."
        )
    return steps


def run_steps(
    engine: Engine,
    optimizer: Optimizer,
    data: Split,
    steps: int,
    settings: TrainSettings,
    evaluate: Callable[[], dict[str, float]],
) -> Iterator[dict[str, float]]:
    """Train, yielding each step's metrics as it ends."""
    eval_every = settings.eval_every or data.batches_per_epoch(settings.batch_size)
    draws = data.draws(settings.batch_size, settings.seed if settings.shuffle else None)

    for step, (epoch, places) in zip(range(1, steps + 1), draws, strict=False):
        start = time.perf_counter()
        batch = data.table.batch(places, engine.device)
        try:
            metrics = engine.accumulate(batch, step, data.table)
            metrics |= optimizer.update(step)
        except TrainingError as error:
            rows = name_rows(sorted(batch.index.tolist()))
            advice = " Check those rows, or lower --learning-rate."
            raise TrainingError(
                f"Stopped before step {step}, whose batch is {rows}. {error}"
                + (advice if isinstance(error, NotFiniteError) else "")
            ) from error
        check_state(engine.state)
        metrics = {"step": step, "epoch": epoch, **metrics, "seconds": time.perf_counter() - start}

        if step % eval_every == 0 or step == steps:
            metrics |= {f"eval_{name}": value for name, value in evaluate().items()}
        yield metrics
