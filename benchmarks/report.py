"""Hold one job's measurements against its targets, and show both."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from job import Job, Measurement
from table import AUTO, BENCHMARKS, DEFAULTS, OURS, PLAIN, PLAIN_BF16

# GRPO's loss can be 0 whatever the model does, so the gradients' norms are compared too.
LOSS_TOLERANCE, NORM_TOLERANCE = 1e-3, 1e-2
_LEAST_NORM = 1e-4  # A gradient that should be 0 is rounding error, so its gap is relative to this.
# In bf16 the sides round in different places, so only a gross difference can be seen.
BF16_TOLERANCES = 0.05, 0.2


@dataclass(frozen=True)
class Figure:
    name: str
    label: str
    value: float
    """The median over the timed steps, where it has a spread."""
    spread: tuple[float, float] | None = None
    least: float | None = None
    most: float | None = None
    bound: bool = False
    """The real value is lower still."""

    @classmethod
    def of(cls, name: str, label: str, values: Sequence[float], **target: Any) -> "Figure":
        spread = (min(values), max(values)) if len(values) > 1 else None
        return cls(name, label, statistics.median(values), spread, **target)

    @property
    def met(self) -> bool:
        return (self.least or -math.inf) <= self.value <= (self.most or math.inf)

    def __str__(self) -> str:
        text = "under " * self.bound + format(self.value, ".2f" if self.value > 0.01 else ".1e")
        text += " ({:.2f} to {:.2f})".format(*self.spread) if self.spread else ""
        target = f"at least {self.least}" if self.least else f"at most {self.most}"
        verdict = (
            f"; {target}: {'met' if self.met else 'MISSED'}" if self.least or self.most else ""
        )
        return f"{self.label}: {text}{verdict}"


@dataclass(frozen=True)
class Report:
    job: Job
    results: dict[str, Measurement]

    def seconds(self, side: str) -> list[float]:
        """Return the duration of each timed step, or of the whole run."""
        result = self.results[side]
        if self.job.epochs > 1:
            return [result.run_seconds]
        return result.step_seconds[self.job.warm_up_steps :]

    def speeds(self, side: str, over: str) -> list[float]:
        """Step by step, as steps hold different rows."""
        return [b / a for a, b in zip(self.seconds(side), self.seconds(over), strict=True)]

    def whole(self, *sides: str) -> bool:
        """Whether they all ran, and made every step."""
        return all(
            s in self.results and len(self.results[s].losses) == self.job.steps for s in sides
        )

    def figures(self) -> list[Figure]:
        found = [*self._speeds(), *self._memory(), *self._shares()]
        exact = [s for s in self.results if s not in (AUTO, PLAIN_BF16) and self.whole(s)]
        if len(exact) > 1:
            bf16 = BENCHMARKS[self.job.benchmark].bf16
            loss, norm = BF16_TOLERANCES if bf16 else (LOSS_TOLERANCE, NORM_TOLERANCE)
            gap = _gap([self.results[side].losses for side in exact])
            found.append(Figure("loss_gap", "Largest gap in loss", gap, most=loss))
            gap = _gap([self.results[side].grad_norms for side in exact], relative=True)
            label = "Largest relative gap in the gradient's norm"
            found.append(Figure("norm_gap", label, gap, most=norm))
        if self.whole(OURS, AUTO):
            gap = _gap([self.results[side].losses for side in (OURS, AUTO)])
            found.append(Figure("auto_loss_gap", "Largest gap in loss, auto to float32", gap))
        return found

    def _fastest_tuned(self) -> str:
        tuned = [side for side in BENCHMARKS[self.job.benchmark].tuned if self.whole(side)]
        return min(tuned, key=lambda side: sum(self.seconds(side)), default="")

    def _speeds(self) -> list[Figure]:
        benchmark, fastest = BENCHMARKS[self.job.benchmark], self._fastest_tuned()
        contests = [
            ("speed_over_tuned", "tuned TRL", OURS, fastest, benchmark.speed_over_tuned),
            (
                "speed_over_defaults",
                "TRL's defaults",
                OURS,
                DEFAULTS,
                benchmark.speed_over_defaults,
            ),
            ("speed_over_plain", "plain", OURS, PLAIN, None),
            ("auto_over_plain", "plain in bf16, with auto", AUTO, PLAIN_BF16, None),
            ("auto_over_float32", "float32, with auto", AUTO, OURS, None),
        ]
        return [
            Figure.of(name, f"Speed over {peer}", self.speeds(side, over), least=least)
            for name, peer, side, over, least in contests
            if self.whole(side, over)
        ]

    def _memory(self) -> list[Figure]:
        results, benchmark = self.results, BENCHMARKS[self.job.benchmark]
        contests = [
            ("memory_of_defaults", "TRL's defaults", OURS, DEFAULTS, benchmark.memory_of_defaults),
            ("memory_of_plain", "plain", OURS, PLAIN, None),
            ("auto_memory_of_plain", "plain in bf16, with auto", AUTO, PLAIN_BF16, None),
        ]
        if most := benchmark.memory_of_tuned:
            contests.append(("memory_of_tuned", "tuned TRL", OURS, self._fastest_tuned(), most))
        return [
            Figure(
                name,
                f"Peak memory, of {peer}",
                results[side].peak_bytes / results[of].peak_bytes,
                most=most,
                bound=results[of].stopped,
            )
            for name, peer, side, of, most in contests
            if self.whole(side) and of in results
        ]

    def _shares(self) -> list[Figure]:
        found, target = [], BENCHMARKS[self.job.benchmark].necessary_share
        for side, name in ((OURS, "necessary_share"), (AUTO, "auto_necessary_share")):
            if self.whole(side) and (result := self.results[side]).necessary_flops:
                rate = statistics.median(result.product_rates)
                steps = zip(result.necessary_flops, result.step_seconds, strict=True)
                shares = [flops / seconds / rate for flops, seconds in steps]
                label = f"Necessary work of {side}, as a share of {rate / 1e9:,.0f} GFLOP/s"
                least = target if side == OURS and self.job.device == "cpu" else None
                found.append(Figure.of(name, label, shares[self.job.warm_up_steps :], least=least))
        return found

    def show(self) -> None:
        benchmark = BENCHMARKS[self.job.benchmark]
        print(f"\n{benchmark.title:28}  {'seconds':>7}  {'range':>16}  {'peak GB':>7}  losses")
        for side, result in self.results.items():
            seconds = self.seconds(side) if self.whole(side) else []
            times = f"{'stopped' if result.stopped else '':25}"
            if seconds:
                spread = f"{min(seconds):.2f} to {max(seconds):.2f}"
                times = f"{statistics.median(seconds):7.2f}  {spread:>16}"
            losses = " ".join(f"{loss:.6f}" for loss in result.losses)
            label = benchmark.sides()[side].label
            print(f"{label:28}  {times}  {result.peak_bytes / 1e9:7.2f}  {losses}")
            if sampling := seconds and result.sampling_seconds[self.job.warm_up_steps :]:
                print(f"{'  of which sampling':28}  {statistics.median(sampling):7.2f}")
        if benchmark.speed_over_defaults and not self.whole(DEFAULTS) and DEFAULTS in self.results:
            print("Speed over TRL's defaults: not measured, as they did not make every step")
        print(*self.figures(), sep="\n", flush=True)

    def as_data(self) -> dict[str, Any]:
        benchmark = BENCHMARKS[self.job.benchmark]
        sides = benchmark.sides()
        return {
            "job": asdict(self.job),
            "hyperparameters": benchmark.hyperparameters,
            "warm_up_steps": self.job.warm_up_steps,
            "sides": {
                name: asdict(sides[name])
                | asdict(result)
                | {
                    "seconds_per_step": statistics.mean(
                        result.step_seconds[self.job.warm_up_steps :] or result.step_seconds or [0]
                    )
                }
                for name, result in self.results.items()
            },
            "not_run": [name for name in sides if name not in self.results],
            "verdicts": [
                asdict(figure)
                | {"target": figure.least or figure.most, "met": figure.met, "text": str(figure)}
                for figure in self.figures()
            ],
        }


def _gap(curves: list[list[float]], relative: bool = False) -> float:
    """From the first, which is this project's if it ran."""
    pairs = (pair for curve in curves[1:] for pair in zip(curves[0], curve, strict=True))
    gaps = [abs(a - b) / (max(abs(a), _LEAST_NORM) if relative else 1) for a, b in pairs]
    # `max` can pass over a NaN.
    return math.inf if any(map(math.isnan, gaps)) else max(gaps)
