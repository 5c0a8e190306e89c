"""Each side runs in a process of its own, and only one of them runs at any time."""

import json
import os
import select
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path

import psutil

from job import MODEL, Job, Measurement
from table import BENCHMARKS, Side

# A side is stopped when the machine has less than this left, before the system would kill one.
_LEAST_FREE_BYTES = 1 << 30


def command(script: str, *arguments: str) -> list[str]:
    return [sys.executable, str(Path(__file__).with_name(script)), *arguments]


def environment(cache: Path | str, more: Iterable[tuple[str, str]] = ()) -> dict[str, str]:
    """With an empty cache, so that no run finds another's results. Downloads are kept."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("MALLOC_")}
    home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "huggingface"
    return {"HF_HOME": str(home)} | inherited | {"XDG_CACHE_HOME": str(cache)} | dict(more)


def run_script(script: str, *arguments: str, cache: str | None = None) -> str:
    """The last line that it prints."""
    with tempfile.TemporaryDirectory() as empty:
        process = subprocess.run(
            command(script, *arguments),
            env=environment(cache or empty),
            capture_output=True,
            text=True,
        )
    if process.returncode:
        sys.exit(f"{script} failed with status {process.returncode}:\n{process.stderr[-3000:]}")
    return process.stdout.strip().rpartition("\n")[2]


def with_inputs(job: Job, folder: str) -> Job:
    """Write any model or rows that are made for the job, once for all its sides."""
    benchmark, offline = BENCHMARKS[job.benchmark], job.model.endswith("offline")
    if benchmark.score_head and not offline:
        run_script("score_head.py", job.model, str(job.seed), folder)
        job = replace(job, model=folder)
    if benchmark.family and (job.model == MODEL or offline):
        run_script("recent_model.py", benchmark.family, job.model, folder)
        job = replace(job, model=folder)
    if bounds := benchmark.prompt_tokens:
        data = os.path.join(folder, "prompts-of-{}-to-{}-tokens.jsonl".format(*bounds))
        run_script("select_prompts.py", job.model, job.data, *map(str, bounds), data)
        job = replace(job, data=data)
        job.rows()  # Too few of them should show now.
    return job


class _Process:
    def __init__(self, job: Job, side: Side, stack: ExitStack) -> None:
        self._label, self._folder = (
            side.label,
            Path(stack.enter_context(tempfile.TemporaryDirectory())),
        )
        self._signals, writer = os.pipe()
        stack.callback(os.close, self._signals)
        request = json.dumps(asdict(job)), json.dumps(side.options), str(self._folder / "result")
        with (self._folder / "log").open("w") as log:
            self._process = subprocess.Popen(
                command(side.script, *request, str(writer)),
                env=environment(self._folder, side.environment.items()),
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                pass_fds=[writer],
                bufsize=0,
            )
        os.close(writer)
        stack.enter_context(self._process)
        stack.callback(self._process.kill)
        self.result: Measurement | None = None

    def take_turn(self) -> None:
        if self.result is None and self._process.stdin:
            self._process.stdin.write(b".")
            self.wait()

    def wait(self) -> None:
        while not select.select([self._signals], [], [], 0.1)[0]:
            if psutil.virtual_memory().available < _LEAST_FREE_BYTES:
                size = psutil.Process(self._process.pid).memory_info().rss
                self._process.kill()
                self.result = Measurement(peak_bytes=size, stopped=True)
                return
        if os.read(self._signals, 1):
            return
        if status := self._process.wait():
            log = (self._folder / "log").read_text(errors="replace")[-3000:]
            sys.exit(f"{self._label} failed with status {status}:\n{log}")
        self.result = Measurement(**json.loads((self._folder / "result").read_text()))


def measure(job: Job, sides: dict[str, Side]) -> dict[str, Measurement]:
    """On a CPU the sides take turns step by step, as a machine's speed drifts within minutes.

    On a GPU they would not fit side by side, so each runs to its end.
    """
    with ExitStack() as stack:
        processes = {name: _Process(job, side, stack) for name, side in sides.items()}
        for process in processes.values():
            process.wait()  # For its imports.
        while running := [process for process in processes.values() if process.result is None]:
            for process in running[:1] if job.device == "cuda" else running:
                process.take_turn()
        return {name: process.result for name, process in processes.items() if process.result}
