"""The job that every side of a benchmark runs, and what a side reports back."""

import json
import resource
import sys
from dataclasses import asdict, dataclass
from itertools import islice
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Job:
    """DPO with LoRA in float32, on the first rows of a JSONL file in file order."""

    model: str
    data: str
    steps: int
    batch_size: int = 8
    beta: float = 0.1
    learning_rate: float = 1e-4
    max_length: int = 1024
    lora_r: int = 16
    lora_alpha: int = 32
    seed: int = 0

    def rows(self) -> list[dict[str, Any]]:
        wanted = self.steps * self.batch_size
        with open(self.data, encoding="utf-8") as lines:
            rows = [json.loads(line) for line in islice(lines, wanted)]
        if len(rows) < wanted:
            raise SystemExit(f"{self.data} has {len(rows)} rows; {self.steps} steps need {wanted}.")
        return rows


@dataclass(frozen=True)
class Measurement:
    step_seconds: list[float]
    losses: list[float]
    peak_bytes: int


def read_request() -> tuple[Job, dict[str, Any]]:
    """A side is started as `python SIDE.py JOB_JSON OPTIONS_JSON RESULT_FILE`."""
    return Job(**json.loads(sys.argv[1])), json.loads(sys.argv[2])


def write_result(step_seconds: list[float], losses: list[float]) -> None:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak_bytes = peak if sys.platform == "darwin" else peak * 1024
    Path(sys.argv[3]).write_text(json.dumps(asdict(Measurement(step_seconds, losses, peak_bytes))))
