"""Around the loop: evaluation, callbacks, the logs, checkpoints and stopping."""

import math
import time
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from objectives_core.contract.callback import Step
from objectives_core.errors import NotFiniteError, TrainingError
from objectives_core.models.ranks import SHARED_ERRORS
from objectives_core.models.sources import is_peft_model
from objectives_core.training.batches import Split
from objectives_core.training.callbacks import Callbacks
from objectives_core.training.checkpoints import Checkpoint, Checkpoints
from objectives_core.training.display import Bar, Display
from objectives_core.training.folder import RunFolder
from objectives_core.training.interruption import Interruption, stop_as
from objectives_core.training.loop import Loop, steps_per_epoch
from objectives_core.training.measures import Measuring, evaluated
from objectives_core.training.result import save_result
from objectives_core.training.state import Snapshot, load_values

_SECONDS_BETWEEN_CHECKPOINTS = 15 * 60


@dataclass
class Supervisor:
    loop: Loop
    held_out: Split | None
    measuring: Measuring | None
    folder: RunFolder
    checkpoints: Checkpoints
    callbacks: Callbacks
    display: Display
    _saved_step: int = 0
    _reported_step: int = 0
    _due: float = 0
    _owed: dict[str, Any] | None = None
    """A step that was made, but whose evaluation or callbacks failed: what its report needs."""

    def resume(self, checkpoint: Checkpoint) -> None:
        loop = self.loop
        names = ("state", "batch", "optimizer")
        values = {name: load_values(checkpoint.path, name, loop.engine.device) for name in names}
        loop.optimizer.restore(checkpoint.tensors(), values["optimizer"])
        loop.restore(values)
        if (checkpoint.path / "frozen.json").is_file():  # Version 0.3 wrote none.
            loop.first_values.restore(load_values(checkpoint.path, "frozen", loop.engine.device))
        loop.step = self._saved_step = self._reported_step = checkpoint.facts["step"]
        self._owed = checkpoint.facts["owed"]

    def run(self, steps: int) -> Any:
        """Make the steps, save the result and return it. A signal waits for the saving too."""
        self._due = time.monotonic() + _SECONDS_BETWEEN_CHECKPOINTS
        loop, ranks = self.loop, self.loop.engine.ranks
        with Interruption(self.display.warn, launched=ranks.count > 1) as interruption:
            try:
                with self.display.progress("step", steps, loop.step - bool(self._owed)) as bar:
                    owed = self._owed
                    if not (owed and self._report(owed["metrics"], owed["samples"], steps, bar)):
                        loop.run(steps, partial(self._after_step, steps, interruption, bar))
                policy = self._save_model(self.folder.path)
                self.folder.finish(adapter=is_peft_model(policy) and not loop.settings.merge)
            except BaseException as error:
                # Saving takes all ranks, and only these errors reach them all.
                if ranks.count == 1 or isinstance(error, SHARED_ERRORS):
                    self._save_what_is_sound()
                raise
        if signal := max(ranks.gather(interruption.received)):
            stop_as(signal)
        return policy

    def _after_step(
        self, steps: int, interruption: Interruption, bar: Bar, metrics: dict[str, float]
    ) -> bool:
        loop, ranks, every = self.loop, self.loop.engine.ranks, self.loop.settings.save_every
        ended = self._report(metrics, loop.samples[: loop.settings.log_completions], steps, bar)
        heard = ranks.gather((interruption.received, time.monotonic() > self._due))
        signal, late = map(max, zip(*heard, strict=True))
        if signal and not ended:
            stop_as(signal)
        # An older checkpoint alone would make a run that is lengthened repeat steps.
        last = loop.step == steps and (every or self._saved_step)
        if not ended and (last or (loop.step % every == 0 if every else late)):
            self._save()
            self._due = time.monotonic() + _SECONDS_BETWEEN_CHECKPOINTS
        return ended

    def _save(self) -> None:
        loop = self.loop
        facts = {
            "step": loop.step,
            "token_budget": loop.engine.policy.runner.limits.token_budget,
            "log_bytes": self._owed["log_bytes"] if self._owed else self.folder.log_sizes(),
            "owed": self._owed,
        }
        frozen = {"frozen": Snapshot.of(loop.first_values.saved(), "The frozen models' values")}
        if self.checkpoints.save(facts, loop.optimizer.tensors(), loop.kept | frozen):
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
    ) -> bool:
        """Whether a callback ends the run."""
        loop, settings, ranks = self.loop, self.loop.settings, self.loop.engine.ranks
        every = settings.eval_every or steps_per_epoch(loop.engine.objective, settings, loop.data)
        complete, policy = dict(metrics), loop.engine.policy
        given = policy.runner.module, policy.tokenizer, self.folder.path, self.folder.history
        step = Step(metrics, *given, has_held_out=self.held_out is not None)
        try:
            if self.held_out is not None and (loop.step % every == 0 or loop.step == steps):
                bar.note("evaluating")
                complete |= {f"eval_{k}": v for k, v in self._evaluate(self.held_out).items()}
            measure = partial(self.callbacks.measure, replace(step, metrics=complete))
            complete = ranks.each(measure)[0]
        except BaseException as error:
            if ranks.count == 1 or isinstance(error, SHARED_ERRORS):
                sizes = self.folder.log_sizes()
                self._owed = {"metrics": metrics, "samples": samples, "log_bytes": sizes}
                self._reported_step = loop.step
                self.folder.log(complete, samples)
            raise
        self.folder.log(complete, samples)
        self._owed, self._reported_step = None, loop.step
        requests = ranks.on_main(partial(self.callbacks.record, replace(step, metrics=complete)))
        shown = (f"{name} {complete[name]:.4f}" for name in ("loss", "reward") if name in complete)
        bar.advance("  ".join(shown), complete["epoch"])
        if results := [f"{k} {v:.4f}" for k, v in complete.items() if k.startswith("eval_")]:
            self.display.say(f"After step {loop.step}: {', '.join(results)}")
        for kind, text in dict.fromkeys(requests):
            if kind == "save":
                self._save_model(self.folder.path / text)
                self.folder.describe(text, loop.step)
            else:
                self.display.warn(f"Stopping after step {loop.step} of {steps}: {text}.")
        return any(kind == "stop" for kind, _ in requests)

    def _save_model(self, path: Path) -> Any:
        engine, policy = self.loop.engine, self.loop.engine.whole_policy()
        save = partial(save_result, engine, policy, path, merge=self.loop.settings.merge)
        engine.ranks.on_main(self.folder.writing()(save))
        return policy

    def _evaluate(self, rows: Split) -> dict[str, float]:
        try:
            engine, batch_size = self.loop.engine, self.loop.settings.batch_size
            return evaluated(engine, rows, batch_size, self.measuring)
        except NotFiniteError as error:
            # The weights are sound, so this must not cost the run.
            self.display.warn(f"Held-out data: {error}")
            return {"loss": math.nan}
        except TrainingError as error:
            raise TrainingError(
                f"Stopped after step {self.loop.step}. Held-out data: {error}"
            ) from error
