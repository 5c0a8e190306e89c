"""The job that every side of a benchmark runs, and what a side reports back."""

import json
import resource
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Job:
    """Training with LoRA in float32, on the first rows of a file in file order."""

    benchmark: str
    model: str
    data: str
    steps: int
    teacher: str | None = None
    batch_size: int = 8
    learning_rate: float = 1e-4
    max_length: int = 1024
    lora_r: int = 16
    lora_alpha: int = 32
    seed: int = 0
    rollouts: str | None = None
    """A file in which this project's side leaves its samples, for the others to train on."""

    def rows(self) -> list[dict[str, Any]]:
        wanted = self.steps * self.batch_size
        with open(self.data, encoding="utf-8") as file:
            is_array = file.readline().lstrip().startswith("[")
            file.seek(0)
            rows = list(islice(json.load(file) if is_array else map(json.loads, file), wanted))
        if len(rows) < wanted:
            raise SystemExit(f"{self.data} has {len(rows)} rows; {self.steps} steps need {wanted}.")
        return [
            from_alpaca(row) if {"instruction", "output"} <= set(row) else asked(row)
            for row in rows
        ]


def asked(row: dict[str, Any]) -> dict[str, Any]:
    if "question" not in row:
        return row
    return {"prompt": [{"role": "user", "content": row["question"]}], "answer": row["answer"]}


def from_alpaca(row: dict[str, Any]) -> dict[str, Any]:
    request = "\n\n".join(filter(None, [row["instruction"], row.get("input")]))
    return {
        "prompt": [{"role": "user", "content": request}],
        "completion": [{"role": "assistant", "content": row["output"]}],
    }


@dataclass(frozen=True)
class Measurement:
    step_seconds: list[float]
    losses: list[float]
    peak_bytes: int
    sampling_seconds: list[float]
    """The part of each step that went into sampling, if any did."""


def read_request() -> tuple[Job, dict[str, Any]]:
    """A side is started as `python SIDE.py JOB_JSON OPTIONS_JSON RESULT_FILE`."""
    return Job(**json.loads(sys.argv[1])), json.loads(sys.argv[2])


def timed(function: Callable[..., T], seconds: list[float], results: list[T]) -> Callable[..., T]:
    def run(*args: Any, **kwargs: Any) -> T:
        start = time.perf_counter()
        results.append(function(*args, **kwargs))
        seconds.append(time.perf_counter() - start)
        return results[-1]

    return run


def write_result(step_seconds: list[float], losses: list[float], sampling: list[float]) -> None:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak_bytes = peak if sys.platform == "darwin" else peak * 1024
    Path(sys.argv[3]).write_text(
        json.dumps(asdict(Measurement(step_seconds, losses, peak_bytes, sampling)))
    )
