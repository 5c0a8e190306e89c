"""What every side's process does: read its request, take turns with the others, and report."""

import json
import os
import resource
import sys
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

import torch

from job import Job, Measurement

T = TypeVar("T")


class Entrant:
    """A side is started as `python SIDE.py JOB_JSON OPTIONS_JSON RESULT_FILE SIGNAL_FD`."""

    def __init__(self) -> None:
        self.job, self.options = Job(**json.loads(sys.argv[1])), json.loads(sys.argv[2])
        self.measured = Measurement()
        self._since = time.perf_counter()
        self.end_turn()
        self.measured.run_seconds = 0

    def now(self) -> float:
        if self.job.device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    def end_turn(self, aside: Callable[[], None] = lambda: None) -> None:
        """Do some untimed work, and wait while the other sides make their step."""
        self.measured.run_seconds += time.perf_counter() - self._since
        aside()
        os.write(int(sys.argv[4]), b".")
        if not os.read(0, 1):
            sys.exit("The benchmark has ended.")
        self._since = time.perf_counter()

    def as_sampling(self, function: Callable[..., T]) -> Callable[..., T]:
        def timed(*args: Any, **kwargs: Any) -> T:
            start, result = self.now(), function(*args, **kwargs)
            self.measured.sampling_seconds.append(self.now() - start)
            return result

        return timed

    def shared_batch(self, step: int) -> dict[str, Any] | None:
        """The tokens that this project's side trained on in a step, counted from 0."""
        path = Path(self.job.batches)
        lines = path.read_text().splitlines() if path.is_file() else []
        return json.loads(lines[step]) if step < len(lines) and not self.job.widest_only else None

    def finish(self) -> None:
        self.measured.run_seconds += time.perf_counter() - self._since
        self.measured.peak_bytes = peak_bytes(self.job.device)
        Path(sys.argv[3]).write_text(json.dumps(asdict(self.measured)))


def peak_bytes(device: str) -> int:
    if device == "cuda":
        return torch.cuda.max_memory_allocated()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024
