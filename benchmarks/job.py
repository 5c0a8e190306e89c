"""The job that every side of a benchmark runs, and what a side reports back."""

import json
from dataclasses import dataclass, field
from typing import Any

from table import BENCHMARKS

Row = dict[str, Any]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_ROLES = {"human": "user", "gpt": "assistant", "system": "system"}


@dataclass(frozen=True)
class Job:
    """Training on the first rows of a file, in file order."""

    benchmark: str
    model: str
    data: str
    timed_steps: int
    """Of one epoch."""
    epochs: int = 1
    teacher: str | None = None
    device: str = "cpu"
    batch_size: int = 8
    learning_rate: float = 1e-4
    max_length: int = 2048
    lora_r: int = 16
    lora_alpha: int = 32
    seed: int = 0
    widest_only: bool = False
    """Just the step with the longest row, which sets a padded run's memory, and up to its peak."""
    batches: str = ""
    """A file in which this project's side leaves each step's tokens, a line for each."""

    @property
    def warm_up_steps(self) -> int:
        """In full tuning the peak needs one too, as the optimizer's moments come after a step."""
        return 0 if self.epochs > 1 or (self.widest_only and BENCHMARKS[self.benchmark].lora) else 1

    @property
    def steps(self) -> int:
        return self.warm_up_steps + (1 if self.widest_only else self.timed_steps * self.epochs)

    def rows(self) -> list[Row]:
        every, size = read_rows(self.data), self.batch_size
        wanted = (self.timed_steps + self.warm_up_steps) * size
        if len(every) < wanted:
            raise SystemExit(f"{self.data} has {len(every)} rows; these steps need {wanted}.")
        timed, rest = every[: self.timed_steps * size], every[self.timed_steps * size :]
        longest = max(timed, key=length)
        if self.widest_only:
            timed = timed[timed.index(longest) // size * size :][:size]
        if not self.warm_up_steps:
            return timed
        if self.device == "cpu":  # There one long row about fills a micro-batch.
            rest.sort(key=length)
        # A row as long as any makes the process touch all the memory that it will need.
        long = min(rest[size - 1 :], key=lambda row: abs(length(row) - length(longest)))
        return [*rest[: size - 1], long, *timed]


@dataclass
class Measurement:
    step_seconds: list[float] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    sampling_seconds: list[float] = field(default_factory=list)
    """The part of each step that went into sampling, if any did."""
    run_seconds: float = 0.0
    """From the end of the imports to the end of the run, less the waits for a turn."""
    peak_bytes: int = 0
    stopped: bool = False
    """It was about to fill the machine's memory, so its real peak is higher."""
    grad_norms: list[float] = field(default_factory=list)
    necessary_flops: list[float] = field(default_factory=list)
    product_rates: list[float] = field(default_factory=list)
    """The machine's, in operations per second, measured after each of this side's steps."""
    seconds_by_operation: dict[str, float] = field(default_factory=dict)
    """Of the last step, if it was profiled."""


def length(row: Row) -> int:
    """In characters, of the longest sequence."""
    replies = [len(str(row.get(name, ""))) for name in ("chosen", "rejected", "completion")]
    return len(str(row.get("prompt", ""))) + max(replies)


def read_rows(path: str) -> list[Row]:
    with open(path, encoding="utf-8") as file:
        is_array = file.readline().lstrip().startswith("[")
        file.seek(0)
        rows = json.load(file) if is_array else [json.loads(line) for line in file if line.strip()]
    return [_as_trl_takes_it(row) for row in rows]


def _as_trl_takes_it(row: Row) -> Row:
    if {"instruction", "output"} <= set(row):
        request = "\n\n".join(filter(None, [row["instruction"], row.get("input")]))
        return {
            "prompt": [{"role": "user", "content": request}],
            "completion": [{"role": "assistant", "content": row["output"]}],
        }
    if "question" in row:
        return {"prompt": [{"role": "user", "content": row["question"]}], "answer": row["answer"]}
    if {"conversations", "chosen", "rejected"} <= set(row):
        turns = {"prompt": row["conversations"]} | {n: [row[n]] for n in ("chosen", "rejected")}
        return {
            name: [{"role": _ROLES[turn["from"]], "content": turn["value"]} for turn in each]
            for name, each in turns.items()
        }
    return row
