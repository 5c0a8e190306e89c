"""Hold the measurements against the targets, and show both."""

import math
import statistics
from dataclasses import asdict, dataclass
from typing import Any

from job import Measurement
from table import DEFAULTS, OURS, Benchmark

WARM_UP_STEPS = 1
LOSS_TOLERANCE = 1e-3


@dataclass(frozen=True)
class Verdict:
    name: str
    value: float
    target: float
    met: bool
    text: str


def step_time(measurement: Measurement) -> float:
    """The mean: steps hold different rows, the same ones for every side."""
    return statistics.mean(measurement.step_seconds[WARM_UP_STEPS:])


def loss_gap(results: dict[str, Measurement]) -> float:
    """From the first side, which is this project's if it ran."""
    first, *others = results.values()
    gaps = [abs(a - b) for each in others for a, b in zip(first.losses, each.losses, strict=True)]
    # `max` can pass over a NaN.
    return math.inf if any(map(math.isnan, gaps)) else max(gaps)


def judge(benchmark: Benchmark, results: dict[str, Measurement]) -> list[Verdict]:
    """A verdict on each target whose sides ran."""
    verdicts = []

    def speed(name: str, peer: str, seconds: float, target: float) -> None:
        ratio = seconds / step_time(results[OURS])
        text = f"Speed over {peer}: {ratio:.2f}x (at least {target})"
        verdicts.append(Verdict(name, ratio, target, ratio >= target, text))

    tuned = [step_time(results[name]) for name in benchmark.tuned if name in results]
    if OURS in results and tuned:
        speed("speed_over_tuned", "tuned TRL", min(tuned), benchmark.speed_over_tuned)
    if OURS in results and DEFAULTS in results:
        if least := benchmark.speed_over_defaults:
            speed("speed_over_defaults", "TRL's defaults", step_time(results[DEFAULTS]), least)
        share = results[OURS].peak_bytes / results[DEFAULTS].peak_bytes
        most = benchmark.memory_of_defaults
        text = f"Peak memory, of TRL's defaults: {share:.2f} (at most {most})"
        verdicts.append(Verdict("memory_of_defaults", share, most, share <= most, text))
    if len(results) > 1:
        gap = loss_gap(results)
        text = f"Largest gap in loss: {gap:.1e} (at most {LOSS_TOLERANCE})"
        verdicts.append(Verdict("loss_gap", gap, LOSS_TOLERANCE, gap <= LOSS_TOLERANCE, text))
    return verdicts


def show(benchmark: Benchmark, results: dict[str, Measurement], verdicts: list[Verdict]) -> None:
    sides = benchmark.sides()
    width = max(20, *(len(sides[name].label) for name in results))
    rows = {sides[name].label.ljust(width): result for name, result in results.items()}
    print(f"\n{'':{width}}  {'s/step':>7}  {'range':>13}  {'peak GB':>7}")
    for label, result in rows.items():
        timed = result.step_seconds[WARM_UP_STEPS:]
        spread = f"{min(timed):.1f} to {max(timed):.1f}"
        print(f"{label}  {step_time(result):7.1f}  {spread:>13}  {result.peak_bytes / 1e9:7.2f}")
    if all(result.sampling_seconds for result in results.values()):
        print(f"\n{'':{width}}  {'sampling':>8}  {'update':>8}")
        for label, result in rows.items():
            sampling = statistics.mean(result.sampling_seconds[WARM_UP_STEPS:])
            print(f"{label}  {sampling:8.1f}  {step_time(result) - sampling:8.1f}")
    print("\nLoss by step")
    for label, result in rows.items():
        print(f"{label}  " + "  ".join(f"{loss:.6f}" for loss in result.losses))
    print()
    for verdict in verdicts:
        print(f"{verdict.text}: {'met' if verdict.met else 'MISSED'}")
    if skipped := [name for name in sides if name not in results]:
        print(f"Not run, so not counted: {', '.join(skipped)}")


def as_data(
    benchmark: Benchmark, results: dict[str, Measurement], verdicts: list[Verdict]
) -> dict[str, Any]:
    sides = benchmark.sides()
    return {
        "hyperparameters": benchmark.hyperparameters,
        "warm_up_steps": WARM_UP_STEPS,
        "sides": {
            name: asdict(sides[name]) | asdict(result) | {"seconds_per_step": step_time(result)}
            for name, result in results.items()
        },
        "not_run": [name for name in sides if name not in results],
        "verdicts": [asdict(verdict) for verdict in verdicts],
    }
