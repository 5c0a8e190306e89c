"""Around the loop: evaluation, callbacks, the logs, checkpoints and stopping."""

import math
import time
from dataclasses import dataclass
from functools import partial

from objectives_core.errors import NotFiniteError, TrainingError, UsageError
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
    _logged_step: int = 0

    def resume(self, checkpoint: Checkpoint) -> None:
        loop = self.loop
        loop.optimizer.restore(checkpoint.tensors())
        names = ("state", "batch")
        loop.restore({n: load_values(checkpoint.path, n, loop.engine.device) for n in names})
        loop.step = self._saved_step = self._logged_step = checkpoint.facts["step"]

    def run(self, steps: int) -> None:
        loop, ranks, every = self.loop, self.loop.engine.ranks, self.loop.settings.save_every
        due = time.monotonic() + _SECONDS_BETWEEN_CHECKPOINTS
        with (
            Interruption(self.display.warn, launched=ranks.count > 1) as interruption,
            self.display.progress("step", steps, done=loop.step) as bar,
        ):
            try:
                for metrics in loop.run(steps):
                    self._report(metrics, steps, bar)
                    heard = ranks.gather((interruption.received, time.monotonic() > due))
                    signal, late = map(max, zip(*heard, strict=True))
                    if signal:
                        stop_as(signal)
                    if (loop.step % every == 0 or loop.step == steps) if every else late:
                        self.save()
                        due = time.monotonic() + _SECONDS_BETWEEN_CHECKPOINTS
            except BaseException as error:
                # Saving takes all ranks, and only these errors reach them all.
                agreed = isinstance(
                    error, TrainingError | UsageError | KeyboardInterrupt | SystemExit
                )
                if ranks.count == 1 or agreed:
                    self._save_what_is_sound()
                raise

    def save(self) -> None:
        loop = self.loop
        facts = {
            "step": loop.step,
            "token_budget": loop.engine.policy.runner.limits.token_budget,
            "log_bytes": self.folder.log_sizes(),
        }
        if self.checkpoints.save(facts, loop.optimizer.tensors(), loop.kept):
            self._saved_step = loop.step

    def _save_what_is_sound(self) -> None:
        loop = self.loop
        if loop.kept and self._saved_step < loop.step == self._logged_step:
            self.save()
        if self._saved_step:
            self.display.warn(
                f"{self.folder.path} has a checkpoint of step {self._saved_step}. "
                "To go on from it, run the same command with --resume."
            )

    def _report(self, metrics: dict[str, float], steps: int, bar: Bar) -> None:
        loop, settings, ranks = self.loop, self.loop.settings, self.loop.engine.ranks
        every = settings.eval_every or steps_per_epoch(loop.engine.objective, settings, loop.data)
        try:
            if self.held_out is not None and (loop.step % every == 0 or loop.step == steps):
                bar.note("evaluating")
                metrics |= {f"eval_{k}": v for k, v in self._evaluate(self.held_out).items()}
            metrics = ranks.each(partial(self.callbacks.measure, metrics))[0]
        finally:
            # The step was made, so a checkpoint of it needs its line.
            self.folder.log(metrics, loop.samples[: settings.log_completions])
            self._logged_step = loop.step
        ranks.on_main(partial(self.callbacks.record, metrics))
        shown = (f"{name} {metrics[name]:.4f}" for name in ("loss", "reward") if name in metrics)
        bar.advance("  ".join(shown), metrics["epoch"])
        if results := [f"{k} {v:.4f}" for k, v in metrics.items() if k.startswith("eval_")]:
            self.display.say(f"After step {loop.step}: {', '.join(results)}")

    def _evaluate(self, rows: Split) -> dict[str, float]:
        try:
            return self.loop.engine.evaluate(rows, self.loop.settings.batch_size)
        except NotFiniteError as error:
            # The weights are sound, so this must not cost the run.
            self.display.warn(f"Held-out data: {error}")
            return {"loss": math.nan}
        except TrainingError as error:
            raise TrainingError(
                f"Stopped after step {self.loop.step}. Held-out data: {error}"
            ) from error
