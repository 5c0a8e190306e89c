"""This project beside TRL, or on a GPU beside a plain implementation, on the same rows.

`all` runs the whole table. Exits 1 if the loss curves differ or a target is missed.
"""

import argparse
import json
import os
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from chart import chart
from job import MODEL, Job, Measurement
from processes import measure, run_script, with_inputs
from report import Report
from table import AUTO, BENCHMARKS, DEFAULTS, OURS, PLAIN, PLAIN_BF16, TUNED, WITHOUT_TRL

# More sides than this would not fit in memory together.
_TAKING_TURNS = 3


def run_job(job: Job, names: list[str], *, quick_defaults: bool) -> Iterator[Report]:
    """A report after each group of sides, so that one that fails does not lose the others."""
    benchmark = BENCHMARKS[job.benchmark]
    sides, results = benchmark.sides(), dict[str, Measurement]()
    # This project first, as the others train on its samples. Under `auto` it draws others.
    groups = [
        [name for name in sides if name in names and name not in (AUTO, PLAIN_BF16, DEFAULTS)],
        [name for name in (DEFAULTS,) if name in names],
        [name for name in (AUTO, PLAIN_BF16) if name in names],
    ]
    with tempfile.TemporaryDirectory() as folder:
        running = with_inputs(job, folder)
        for group in groups:
            running = replace(
                running,
                batches=str(Path(folder, "auto" if AUTO in group else "batches")),
                widest_only=quick_defaults and DEFAULTS in group,
            )
            for part in (group[n : n + _TAKING_TURNS] for n in range(0, len(group), _TAKING_TURNS)):
                print(f"{benchmark.title}: running {', '.join(part)}", file=sys.stderr)
                results |= measure(running, {name: sides[name] for name in part})
                yield Report(job, dict(results))


def parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="benchmark", required=True)
    for name in ("all", *BENCHMARKS):
        command = commands.add_parser(name, prog=f"compare.py {name}", description=__doc__)
        command.set_defaults(teacher=None, sides=None, jobs=[name], output=None, json=None)
        add = command.add_argument
        if name == "all":
            add("--data", required=True, metavar="FOLDER", help="with each job's file")
            add("--output", type=Path, required=True, metavar="FOLDER", help="for JSON and chart")
            add("--jobs", nargs="+", choices=BENCHMARKS, help="run only these")
            add("--sides", nargs="+", choices=[OURS, TUNED, DEFAULTS], help="run only these")
            command.set_defaults(jobs=list(BENCHMARKS))
        else:
            add("--data", required=True, help="rows as JSONL or a JSON array")
            add("--sides", nargs="+", choices=BENCHMARKS[name].sides(), help="run only these")
            add("--json", type=Path, metavar="FILE", help="also write the results here")
        if name == "all" or BENCHMARKS[name].teacher:
            add("--teacher")
        add("--model", help=f"default: {MODEL}, or on a GPU a random one of 1.1B weights")
        add("--device", choices=["cpu", "cuda"], default="cpu")
        add("--steps", type=int, help="timed steps of an epoch")
        add("--batch-size", type=int, help="rows, or prompts, of a step")
    arguments = parser.parse_args(argv)
    if any(n is not None and n < 1 for n in (arguments.batch_size, arguments.steps)):
        parser.error("--steps and --batch-size must be at least 1")
    for file in data_files(arguments).values():
        if not os.path.isfile(file):
            parser.error(f"--data: there is no file {file}")
    if arguments.json and (arguments.json.is_dir() or not arguments.json.parent.is_dir()):
        parser.error("--json must name a file in a folder that exists")
    if arguments.output and arguments.output.is_file():
        parser.error("--output must name a folder")
    wanted = arguments.sides or ([] if arguments.device == "cuda" else [TUNED])
    if set(wanted) - set(WITHOUT_TRL) and not find_spec("trl"):
        parser.error('TRL is not installed. Run: pip install ".[benchmark]"')
    return arguments


def data_files(arguments: argparse.Namespace) -> dict[str, str]:
    if arguments.benchmark != "all":
        return {arguments.benchmark: arguments.data}
    return {name: os.path.join(arguments.data, BENCHMARKS[name].file) for name in arguments.jobs}


def jobs_of(arguments: argparse.Namespace, model: str, offline: bool) -> list[Job]:
    jobs = []
    for name, file in data_files(arguments).items():
        benchmark = BENCHMARKS[name]
        teacher = arguments.teacher or (model if offline else benchmark.teacher)
        job = Job(
            name,
            model,
            file,
            arguments.steps or benchmark.steps,
            benchmark.epochs,
            teacher if benchmark.teacher else None,
            arguments.device,
            arguments.batch_size or benchmark.batch_size,
        )
        job.rows()  # Too few of them should show now.
        jobs.append(job)
    return jobs


def write(arguments: argparse.Namespace, machine: dict[str, Any], reports: list[Report]) -> None:
    if arguments.json:
        data = {"machine": machine["text"]} | reports[0].as_data()
        arguments.json.write_text(json.dumps(data, indent=2) + "\n")
    if arguments.output:
        arguments.output.mkdir(parents=True, exist_ok=True)
        jobs = {report.job.benchmark: report.as_data() for report in reports}
        table = {"machine": machine["text"], "auto": machine["auto"], "jobs": jobs}
        (arguments.output / "table.json").write_text(json.dumps(table, indent=2) + "\n")
        (arguments.output / "table.svg").write_text(chart(reports))


def main(argv: list[str]) -> None:
    arguments, reports = parse(argv), list[Report]()
    offline = arguments.device == "cuda" and arguments.model is None
    with tempfile.TemporaryDirectory() as folder:
        model = str(Path(folder, "offline")) if offline else arguments.model or MODEL
        jobs = jobs_of(arguments, model, offline)
        if offline:
            run_script("offline.py", model, *sorted({job.data for job in jobs}))
        # Not in this process: a child's peak memory starts from its parent's.
        machine = json.loads(run_script("machine.py", model, arguments.device))
        print(f"{machine['text']}\nPrecision `auto` chooses {machine['auto']}.")
        on_gpu = arguments.device == "cuda"
        usual = [OURS, PLAIN] if on_gpu else [OURS, TUNED, DEFAULTS]
        if machine["auto"] != "fp32":
            usual += [AUTO, PLAIN_BF16] if on_gpu else [AUTO]
        for job in jobs:
            names = arguments.sides or usual
            for report in run_job(job, names, quick_defaults=arguments.benchmark == "all"):
                write(arguments, machine, [*reports, report])
            reports.append(report)
            report.show()
    met = all(figure.met for report in reports for figure in report.figures())
    cut_short = any(m.stopped for r in reports for s, m in r.results.items() if s != DEFAULTS)
    sys.exit(0 if met and not cut_short else 1)


if __name__ == "__main__":
    main(sys.argv[1:])
