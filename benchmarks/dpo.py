"""DPO with LoRA: this project beside TRL, one process after another, on the same rows.

    python benchmarks/dpo.py --data PAIRS.jsonl

Exits 1 if the loss curves differ or a target is missed.
"""

import argparse
import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
from dataclasses import asdict, dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

from job import Job, Measurement

WARM_UP_STEPS = 1
LOSS_TOLERANCE = 1e-3
# What this project asks of glibc by itself.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}
LEAN = {"micro_batch": 1, "activation_checkpointing": False}


@dataclass(frozen=True)
class Side:
    script: str
    options: dict[str, Any] = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict)


OURS, DEFAULTS = "objectives", "TRL defaults"
# These two are close, so both run and the faster one counts as tuned TRL.
TUNED = {
    "TRL tuned": Side("side_trl.py", LEAN, KEEP_FREED_MEMORY),
    "TRL tuned, unpadded": Side(
        "side_trl.py", LEAN | {"pad_to_multiple_of": None}, KEEP_FREED_MEMORY
    ),
}
SIDES = {OURS: Side("side_objectives.py"), **TUNED, DEFAULTS: Side("side_trl.py")}


def measure(name: str, side: Side, job: Job) -> Measurement:
    print(f"Running {name} {side.options or ''}", file=sys.stderr)
    environment = {k: v for k, v in os.environ.items() if not k.startswith("MALLOC_")}
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result.json")
        request = [json.dumps(asdict(job)), json.dumps(side.options), str(result)]
        process = subprocess.run(
            [sys.executable, str(Path(__file__).with_name(side.script)), *request],
            env=environment | side.environment,
            capture_output=True,
            text=True,
        )
        if process.returncode:
            sys.exit(f"{name} failed with status {process.returncode}:\n{process.stderr[-3000:]}")
        return Measurement(**json.loads(result.read_text()))


def step_time(measurement: Measurement) -> float:
    """The mean: steps hold different rows, the same ones for every side."""
    return statistics.mean(measurement.step_seconds[WARM_UP_STEPS:])


def print_measurements(results: dict[str, Measurement]) -> None:
    print(f"\n{'':20}  {'s/step':>7}  {'range':>13}  {'peak GB':>7}")
    for name, result in results.items():
        timed = result.step_seconds[WARM_UP_STEPS:]
        spread = f"{min(timed):.1f} to {max(timed):.1f}"
        print(f"{name:20}  {step_time(result):7.1f}  {spread:>13}  {result.peak_bytes / 1e9:7.2f}")
    print("\nLoss by step")
    for name, result in results.items():
        print(f"{name:20}  " + "  ".join(f"{loss:.6f}" for loss in result.losses))


def meets_targets(results: dict[str, Measurement]) -> bool:
    ours, defaults = results[OURS], results[DEFAULTS]
    over_tuned = min(step_time(results[name]) for name in TUNED) / step_time(ours)
    over_defaults = step_time(defaults) / step_time(ours)
    memory = ours.peak_bytes / defaults.peak_bytes
    gap = max(
        abs(theirs - own)
        for result in results.values()
        for theirs, own in zip(result.losses, ours.losses, strict=True)
    )
    verdicts = {
        f"Speed over tuned TRL: {over_tuned:.2f}x (at least 1.8)": over_tuned >= 1.8,
        f"Speed over TRL's defaults: {over_defaults:.2f}x (at least 5)": over_defaults >= 5,
        f"Peak memory, of TRL's defaults: {memory:.2f} (at most 0.4)": memory <= 0.4,
        f"Largest gap in loss: {gap:.1e} (at most {LOSS_TOLERANCE})": gap <= LOSS_TOLERANCE,
    }
    print()
    for line, met in verdicts.items():
        print(f"{line}: {'met' if met else 'MISSED'}")
    return all(verdicts.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="a JSONL file of preference pairs")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=7, help="timed steps, after one of warm-up")
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error("--steps must be at least 1")
    job = Job(arguments.model, arguments.data, WARM_UP_STEPS + arguments.steps)
    job.rows()

    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "trl"))
    print(f"{job}\n{platform.machine()}, {os.cpu_count()} cores; {libraries}")
    results = {name: measure(name, side, job) for name, side in SIDES.items()}
    print_measurements(results)
    sys.exit(0 if meets_targets(results) else 1)


if __name__ == "__main__":
    main()
