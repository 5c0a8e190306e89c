"""Run the CUDA tests and then the GPU benchmark, offline, within a deadline.

Each part is a process of its own, so the others outlive its failure. Exits 1 if a part failed or
ran out of time, or a target is missed. This file needs only the standard library.
"""

import argparse
import importlib
import json
import os
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import tomllib
import zipfile
from collections import Counter
from contextlib import suppress
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from gpu_jobs import JOBS, NECESSARY_SHARE, SPEED_OVER_TRL, WARM_UP_STEPS
from report import Figure

ROOT = Path(__file__).resolve().parent.parent
# The most seconds that each part may take, the most valuable first. The last get what is left.
PARTS = {
    "tests": 180,
    "dpo/objectives": 70,
    "dpo/trl-liger": 80,
    "grpo/objectives": 90,
    "grpo/trl-liger": 110,
    "dpo-8b/objectives": 170,  # The first part on a shape writes its weights.
    "dpo-8b/trl-liger": 120,
    "grpo-8b/objectives": 170,
    "grpo-8b/trl-liger": 170,
    "qlora/objectives": 170,
    "bf16-base/objectives": 90,
    "dpo/kernels-on": 60,
    "grpo/kernels-on": 90,
    "dpo-8b/kernels-on": 120,
    "grpo-8b/kernels-on": 170,
    "dpo/trl": 60,
    "grpo/trl": 100,
    "dpo-8b/trl": 120,
    "grpo-8b/trl": 170,
    "grpo/trl-liger-continuous": 110,
    "grpo-8b/trl-liger-continuous": 170,
    "qlora/trl": 120,
    "bf16-base/trl": 90,
    "dpo/trl-defaults": 60,
}
_LEAST_SECONDS = 15  # The imports take about this long.
Result = dict[str, Any]


def parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/gpu", description=__doc__)
    add = parser.add_argument
    add("--output", type=Path, default=Path("runs/gpu"), help="default: %(default)s")
    add("--wheels", type=Path, metavar="FOLDER", help="wheels to use ahead of installed packages")
    add("--seconds", type=int, default=510, help="the deadline; default: %(default)s")
    add(
        "--parts",
        nargs="+",
        choices=[*PARTS, *JOBS],
        default=list(PARTS),
        metavar="PART",
        help=f"a job stands for all its parts: {[*PARTS]}",
    )
    add("--rehearse", action="store_true", help="on the CPU, with tiny models")
    options = parser.parse_args(argv)
    if options.wheels and not any(options.wheels.glob("*.whl")):
        parser.error(f"{options.wheels} has no .whl file.")
    named = (p for name in options.parts for p in PARTS if name in (p, p.partition("/")[0]))
    options.parts = list(dict.fromkeys(named))
    return options


def environment(wheels: Path | None, scratch: Path) -> dict[str, str]:
    """Make the checkout and the wheels importable, and install nothing."""
    site = scratch / "site"
    site.mkdir()
    for wheel in wheels.glob("*.whl") if wheels else ():
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(site)
    sys.path.insert(0, str(site))
    importlib.invalidate_caches()
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    if not any(distributions(name=project["name"])):  # The plugins are found by entry point.
        (info := site / f"objectives_core-{project['version']}.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: {project['name']}\nVersion: {project['version']}\n")
        points = (f"{k} = {v}\n" for k, v in project["entry-points"]["objectives_core"].items())
        (info / "entry_points.txt").write_text("[objectives_core]\n" + "".join(points))
    paths = [ROOT, ROOT / "plugins", site, os.environ.get("PYTHONPATH")]
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, filter(None, paths))),
        "PYTHONUNBUFFERED": "1",
        "HF_HUB_OFFLINE": "1",
        "TMPDIR": str(scratch),
        # Given several, TRL would use them all.
        "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0],
    }


def run(arguments: list[str], env: dict[str, str], log: Path, seconds: float) -> str:
    """Run Python until it ends or its time is up, and say which."""
    with log.open("w") as file:
        process = subprocess.Popen(
            [sys.executable, *arguments],
            cwd=ROOT,
            env=env,
            stdout=file,
            stderr=file,
            start_new_session=True,
        )
    try:
        return "failed" if process.wait(seconds) else "ok"
    except subprocess.TimeoutExpired:
        return "out of time"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # With any workers that it started.


def test_arguments(device: str) -> list[str]:
    files = [str(p) for p in ROOT.glob("tests/**/test_*.py") if "needs_cuda" in p.read_text()]
    workers = ["-n", "6"] if device == "cuda" and find_spec("xdist") else []
    selection = "cuda" if device == "cuda" else "cuda or on_cpu"
    return ["-m", "pytest", "-v", "--tb=short", "-k", selection, *workers, *sorted(files)]


def measurement(part: str, log: str) -> Result:
    """Read what a part has logged, which need not have finished."""
    if part == "tests":
        live = log.partition("short test summary info")[0]
        return {"tests": Counter(re.findall(r" (PASSED|FAILED|ERROR|SKIPPED) (?=[ \[(t])", live))}
    reports = re.findall(r"MEASURED (\{.*\})$", log, re.MULTILINE)
    return dict(json.loads(reports[-1])) if reports else {}


def figures(part: str, results: dict[str, Result]) -> list[Figure]:
    """Compare a whole run of this project with the job's fastest whole run of TRL, step by step."""

    def timed(name: str) -> list[float]:
        return list(results[name]["step_seconds"][WARM_UP_STEPS:])

    (job, _, side), found = part.partition("/"), list[Figure]()
    if "necessary_flops" not in (result := results[part]):
        return found
    held = JOBS[job].has_targets and side == "objectives"
    if peers := [p for p in results if p.startswith(f"{job}/trl") and "loss" in results[p]]:
        peer = min(peers, key=lambda name: sum(timed(name)))
        ratios = [theirs / ours for ours, theirs in zip(timed(part), timed(peer), strict=True)]
        least = SPEED_OVER_TRL if held else None
        found.append(Figure.of("speed", f"speed over {peer}", ratios, least=least))
    rate, flops = result["product_rate"], result["necessary_flops"][WARM_UP_STEPS:]
    shares = [work / seconds / rate for work, seconds in zip(flops, timed(part), strict=True)]
    label = f"necessary work, as a share of {rate / 1e12:.3g} TFLOP/s"
    return [*found, Figure.of("share", label, shares, least=NECESSARY_SHARE if held else None)]


def summary(results: dict[str, Result]) -> str:
    lines = [next((r["machine"] for r in results.values() if "machine" in r), ""), ""]
    lines += ["| Part | Status | Seconds | Result |", "|---|---|---|---|"]
    for part, result in results.items():
        cells = [f"{n} {outcome.lower()}" for outcome, n in result.get("tests", {}).items()]
        if timed := result.get("step_seconds", [])[WARM_UP_STEPS:]:
            cells.append(f"{statistics.median(timed):.3g} s a step")
        cells += map(str, figures(part, results))
        cells += [f"peak {n / 1e9:.1f} GB {kind}" for kind, n in result.get("peak", {}).items()]
        lines.append(f"| {part} | {result['status']} | {result['seconds']} | {', '.join(cells)} |")
    return "\n".join(lines) + "\n"


def missing_package(part: str, device: str) -> str | None:
    needs = {"/trl": "trl", "liger": "liger_kernel", "qlora": "bitsandbytes"}
    if "liger" in part and device != "cuda":
        return "a GPU"
    return next((name for key, name in needs.items() if key in part and not find_spec(name)), None)


def main(argv: list[str]) -> int:
    options, results = parse(argv), dict[str, Result]()
    deadline, device = time.monotonic() + options.seconds, "cpu" if options.rehearse else "cuda"
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # So that a running part is stopped.
    options.output.mkdir(parents=True, exist_ok=True)
    (logs := options.output / "logs.txt").write_text("")
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        env, log = environment(options.wheels, scratch), scratch / "log"
        check = f"import torch; torch.ones(1, device='{device}')"
        if run(["-c", check], env, log, options.seconds) != "ok":
            sys.exit(f"{log.read_text()[-500:]}\ntorch cannot use {device}. Try --rehearse.")
        log = options.output / "running.txt"
        for part in options.parts:
            start, result = time.monotonic(), Result()
            if needed := missing_package(part, device):
                status = f"skipped, needs {needed}"
            elif deadline - start < _LEAST_SECONDS:
                status = "skipped, no time left"
            else:
                arguments = [str(ROOT / "benchmarks/gpu_side.py"), part, device, folder]
                arguments = test_arguments(device) if part == "tests" else arguments
                # An empty cache, so that no part finds another's reference log-probs.
                cache = {"XDG_CACHE_HOME": tempfile.mkdtemp(dir=scratch)}
                status = run(arguments, env | cache, log, min(PARTS[part], deadline - start))
                result = measurement(part, text := log.read_text(errors="replace"))
                with logs.open("a") as file:
                    file.write(f"===== {part}: {status} =====\n{text}\n")
                log.unlink()
            results[part] = {"status": status, "seconds": round(time.monotonic() - start)} | result
            (options.output / "results.json").write_text(json.dumps(results, indent=1))
            (options.output / "summary.md").write_text(summary(results))
            print(f"{part}: {status}", flush=True)
    print(summary(results))
    broken = any(result["status"] in ("failed", "out of time") for result in results.values())
    met = all(figure.met for part in results for figure in figures(part, results))
    return int(broken or not (met or options.rehearse))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
