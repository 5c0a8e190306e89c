"""Where one step of each job goes on a CPU, by torch's profiler, after a step of warm-up."""

import argparse
import os
import tempfile
from collections import defaultdict
from dataclasses import replace
from typing import Any

from job import MODEL, Job
from processes import measure, with_inputs
from table import BENCHMARKS, OURS

_PRODUCTS = {"aten::mm", "aten::addmm", "aten::addmm_", "aten::matmul", "aten::linear"}
_PRODUCTS |= {"aten::bmm", "mkldnn::_linear_pointwise"}


def seconds_by_operation(profile: Any) -> dict[str, float]:
    """An operation's time includes that of those it calls."""
    events = profile.profiler.kineto_results.events()
    found, busy_until = defaultdict[str, float](float), 0
    for event in sorted(events, key=lambda each: (each.start_ns(), -each.duration_ns())):
        if event.name().startswith(("aten::", "mkldnn::")) and event.start_ns() >= busy_until:
            found[event.name()] += event.duration_ns() / 1e9
            busy_until = event.start_ns() + event.duration_ns()
    return dict(found)


def main() -> None:
    names = [name for name, benchmark in BENCHMARKS.items() if benchmark.epochs == 1]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, metavar="FOLDER", help="with each job's file")
    parser.add_argument("--jobs", nargs="+", choices=names, default=names)
    arguments = parser.parse_args()
    columns = ("seconds", "products", "attention", "other ops", "Python", "necessary")
    print(f"{'':36}" + "".join(f"{column:>11}" for column in columns))
    for name in arguments.jobs:
        benchmark = BENCHMARKS[name]
        data = os.path.join(arguments.data, benchmark.file)
        side = benchmark.sides()[OURS]
        side = replace(side, options=side.options | {"profile": True})
        with tempfile.TemporaryDirectory() as folder:
            job = Job(
                name, MODEL, data, 1, teacher=benchmark.teacher, batch_size=benchmark.batch_size
            )
            job = replace(with_inputs(job, folder), batches=os.path.join(folder, "batches"))
            found = measure(job, {OURS: side})[OURS]
        whole, times = found.step_seconds[-1], found.seconds_by_operation
        products = sum(times.get(operation, 0) for operation in _PRODUCTS)
        attention = sum(seconds for operation, seconds in times.items() if "attention" in operation)
        in_torch = sum(times.values())
        parts = [products, attention, in_torch - products - attention, whole - in_torch]
        if found.necessary_flops:  # They are counted only for a Llama.
            parts.append(found.necessary_flops[-1] / max(found.product_rates))
        shares = "".join(f"{part / whole:11.0%}" for part in parts)
        print(f"{benchmark.title:36}{whole:11.1f}{shares}", flush=True)


if __name__ == "__main__":
    main()
