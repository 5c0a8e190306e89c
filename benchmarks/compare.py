"""Training with LoRA: this project beside TRL, one process after another, on the same rows.

Exits 1 if the loss curves differ or a target is missed.
"""

import argparse
import json
import os
import platform
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path

from job import Job, Measurement
from report import WARM_UP_STEPS, as_data, judge, show
from table import BENCHMARKS, Side


def run_script(name: str, script: str, arguments: list[str], environment: dict[str, str]) -> None:
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("MALLOC_")}
    process = subprocess.run(
        [sys.executable, str(Path(__file__).with_name(script)), *arguments],
        env=inherited | environment,
        capture_output=True,
        text=True,
    )
    if process.returncode:
        sys.exit(f"{name} failed with status {process.returncode}:\n{process.stderr[-3000:]}")


def measure(job: Job, sides: dict[str, Side]) -> Iterator[tuple[str, Measurement]]:
    with tempfile.TemporaryDirectory() as folder:
        if BENCHMARKS[job.benchmark].score_head:
            # Not in this process: a child's peak memory starts from its parent's.
            saved = str(Path(folder, "model"))
            run_script("Adding a head", "score_head.py", [job.model, str(job.seed), saved], {})
            job = replace(job, model=saved)
        job = replace(job, rollouts=str(Path(folder, "rollouts.json")))
        for name, side in sides.items():
            print(f"Running {side.label} {side.options or ''}", file=sys.stderr)
            result = Path(folder, f"{name}.json")
            request = [json.dumps(asdict(job)), json.dumps(side.options), str(result)]
            run_script(side.label, side.script, request, side.environment)
            yield name, Measurement(**json.loads(result.read_text()))


def parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="benchmark", required=True)
    for name, benchmark in BENCHMARKS.items():
        command = commands.add_parser(name, prog=f"compare.py {name}", description=__doc__)
        sides = list(benchmark.sides())
        add = command.add_argument
        add("--data", required=True, help="rows as JSONL or a JSON array; Alpaca's are converted")
        add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
        if benchmark.teacher:
            add("--teacher")
        command.set_defaults(teacher=benchmark.teacher)
        add("--steps", type=int, default=7, help="timed steps, after one of warm-up")
        add("--sides", nargs="+", choices=sides, default=sides, help="run only these")
        add("--json", type=Path, metavar="FILE", help="also write the results here")
    arguments = parser.parse_args(argv)
    if arguments.steps < 1:
        parser.error("--steps must be at least 1")
    if not os.path.isfile(arguments.data):
        parser.error(f"--data: there is no file {arguments.data}")
    if arguments.json and (arguments.json.is_dir() or not arguments.json.parent.is_dir()):
        parser.error("--json must name a file in a folder that exists")
    return arguments


def main(argv: list[str]) -> None:
    arguments = parse(argv)
    benchmark = BENCHMARKS[arguments.benchmark]
    steps = WARM_UP_STEPS + arguments.steps
    job = Job(arguments.benchmark, arguments.model, arguments.data, steps, arguments.teacher)
    job.rows()
    sides = {name: side for name, side in benchmark.sides().items() if name in arguments.sides}

    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "trl"))
    machine = f"{platform.machine()}, {os.cpu_count()} cores; {libraries}"
    print(f"{job} {benchmark.hyperparameters or ''}\n{machine}")
    results = {}
    for name, measurement in measure(job, sides):
        results[name] = measurement
        verdicts = judge(benchmark, results)
        # After every side, so that one that runs out of memory does not lose the others.
        if arguments.json:
            data = {"job": asdict(job), "machine": machine} | as_data(benchmark, results, verdicts)
            arguments.json.write_text(json.dumps(data, indent=2) + "\n")
    show(benchmark, results, verdicts)
    sys.exit(0 if all(verdict.met for verdict in verdicts) else 1)


if __name__ == "__main__":
    main(sys.argv[1:])
