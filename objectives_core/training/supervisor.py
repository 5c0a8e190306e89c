"""Around the loop: evaluation, callbacks, the logs, checkpoints and stopping."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from objectives_core.errors import NotFiniteError, TrainingError
from objectives_core.models.ranks import SHARED_ERRORS
from objectives_core.training.batches import Split
from objectives_core.training.callbacks import Callbacks
from objectives_core.training.checkpoints import Checkpoint, Checkpoints
from objectives_core.training.display import Bar, Display
from objectives_core.training.folder import RunFolder
from objectives_core.training.interruption import Interruption, stop_as
from objectives_core.training.loop import Loop, steps_per_epoch
from objectives_core.training.state import load_values

_SECONDS_BETWEEN_CHECKPOINTS = 15 * 60


@dataclass
class Supervisor:
    loop: Loop
    held_out: Split | None
    folder: RunFolder
    checkpoints: Checkpoints
    callbacks: Callbacks
    display: Display
    _saved_step: int = 0
    _reported_step: int = 0
    _owed: dict[str, Any] | None = None
    """A step that was made, but whose evaluation or callbacks failed: what its report needs."""

    def resume(self, checkpoint: Checkpoint) -> None:
        loop = self.loop
        loop.optimizer.restore(checkpoint.tensors())
        names = ("state", "batch")
        loop.restore({n: load_values(checkpoint.path, n, loop.engine.device) for n in names})
        loop.step = self._saved_step = self._reported_step = checkpoint.facts["step"]
        self._owed = checkpoint.facts["owed"]

    def run(self, steps: int, finish: Callable[[], None]) -> None:
        """`finish` saves the result. A signal waits for it too."""
        loop, ranks = self.loop, self.loop.engine.ranks
        with Interruption(self.display.warn, launched=ranks.count > 1) as interruption:
            try:
                with self.display.progress("step", steps, loop.step - bool(self._owed)) as bar:
                    self._make_steps(steps, interruption, bar)
                finish()
            except BaseException as error:
                # Saving takes all ranks, and only these errors reach them all.
                if ranks.count == 1 or isinstance(error, SHARED_ERRORS):
                    self._save_what_is_sound()
                raise
        if signal := max(ranks.gather(interruption.received)):
            stop_as(signal)

    def _make_steps(self, steps: int, interruption: Interruption, bar: Bar) -> None:
        loop, ranks, every = self.loop, self.loop.engine.ranks, self.loop.settings.save_every
        if self._owed:
            self._report(self._owed["metrics"], self._owed["samples"], steps, bar)
        due = time.monotonic() + _SECONDS_BETWEEN_CHECKPOINTS
        for metrics in loop.run(steps):
            self._report(metrics, loop.samples[: loop.settings.log_completions], steps, bar)
            heard = ranks.gather((interruption.received, time.monotonic() > due))
            signal, late = map(max, zip(*heard, strict=True))
            if signal:
                stop_as(signal)
            # An older checkpoint alone would make a run that is lengthened repeat steps.
            last = loop.step == steps and (every or self._saved_step)
            if last or (loop.step % every == 0 if every else late):
                self._save()
                due = time.monotonic() + _SECONDS_BETWEEN_CHECKPOINTS

    def _save(self) -> None:
        loop = self.loop
        facts = {
            "step": loop.step,
            "token_budget": loop.engine.policy.runner.limits.token_budget,
            "log_bytes": self._owed["log_bytes"] if self._owed else self.folder.log_sizes(),
            "owed": self._owed,
        }
        if self.checkpoints.save(facts, loop.optimizer.tensors(), loop.kept):
            self._saved_step = loop.step

    def _save_what_is_sound(self) -> None:
        loop = self.loop
        if loop.kept and self._saved_step < loop.step == self._reported_step:
            self._save()
        if self._saved_step:
            self.display.warn(
                f"{self.folder.path} has a checkpoint of step {self._saved_step}. "
                "To go on from it, run the same command with --resume."
            )

    def _report(
        self, metrics: dict[str, float], samples: list[dict[str, Any]], steps: int, bar: Bar
    ) -> None:
        loop, settings, ranks = self.loop, self.loop.settings, self.loop.engine.ranks
        every = settings.eval_every or steps_per_epoch(loop.engine.objective, settings, loop.data)
        complete = dict(metrics)
        try:
            if self.held_out is not None and (loop.step % every == 0 or loop.step == steps):
                bar.note("evaluating")
                complete |= {f"eval_{k}": v for k, v in self._evaluate(self.held_out).items()}
            complete = ranks.each(partial(self.callbacks.measure, complete))[0]
        except BaseException as error:
            if ranks.count == 1 or isinstance(error, SHARED_ERRORS):
                sizes = self.folder.log_sizes()
                self._owed = {"metrics": metrics, "samples": samples, "log_bytes": sizes}
                self._reported_step = loop.step
                self.folder.log(complete, samples)
            raise
        self.folder.log(complete, samples)
        self._owed, self._reported_step = None, loop.step
        ranks.on_main(partial(self.callbacks.record, complete))
        shown = (f"{name} {complete[name]:.4f}" for name in ("loss", "reward") if name in complete)
        bar.advance("  ".join(shown), complete["epoch"])
        if results := [f"{k} {v:.4f}" for k, v in complete.items() if k.startswith("eval_")]:
            self.display.say(f"After step {loop.step}: {', '.join(results)}")

    def _evaluate(self, rows: Split) -> dict[str, float]:
        try:
            engine, batch_size = self.loop.engine, self.loop.settings.batch_size
            return engine.within_memory(partial(engine.evaluate, rows, batch_size))
        except NotFiniteError as error:
            # The weights are sound, so this must not cost the run.
            self.display.warn(f"Held-out data: {error}")
            return {"loss": math.nan}
        except TrainingError as error:
            raise TrainingError(
                f"Stopped after step {self.loop.step}. Held-out data: {error}"
            ) from error
