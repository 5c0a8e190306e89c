"""What each fast path gains. Exits 1 if one saves under a tenth of both time and memory."""

import argparse
import os
import sys
import tempfile
import time
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any
from unittest.mock import patch

from job import MODEL, Job, Measurement
from processes import measure, with_inputs
from report import Figure
from table import BENCHMARKS, Side

STEPS, LEAST_GAIN = 5, 1.1
_CACHE_IS_EXACT = "objectives_core.models.pattern_cache.PatternCache.is_exact"
# This model seldom answers rightly, so most groups have no advantage.
ONLY_CORRECTNESS: dict[str, Any] = {"reward": "final_answer"}


@dataclass(frozen=True)
class Trial:
    benchmark: str
    batch_size: int
    paths: list[str]
    """Patches of side_without.py. Each side lacks one more than the last."""
    always_without: list[str] = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)
    only_sampling: bool = False


TRIALS = {
    "onednn": Trial("dpo", 2, ["oneDNN"]),
    "qwen3.5": Trial("dpo-qwen3.5", 1, ["the fused delta net", "carried state", "packing"]),
    "gpt-oss": Trial("dpo-gpt-oss", 2, ["low-rank expert LoRA", "packing"]),
    "shared-prompts": Trial("grpo-long-prompts", 2, ["shared prompts"], only_sampling=True),
    # With this budget every group exceeds it. With the default only some do.
    "whole-groups": Trial("grpo-long-prompts", 1, ["whole groups"], options={"token_budget": 768}),
    # Completions of one sentence differ in length, and the KV cache holds two groups of the eight.
    "refill": Trial(
        "grpo",
        8,
        ["refilling"],
        always_without=["a large KV cache"],
        options=ONLY_CORRECTNESS | {"set": {"stop": ["."]}},
        only_sampling=True,
    ),
    "zero-gradient": Trial("grpo", 2, ["skipping zero gradients"], options=ONLY_CORRECTNESS),
}


def is_worthwhile(path: str, seconds: list[float], without: list[float], memory: float = 1) -> bool:
    ratios = [b / a for a, b in zip(seconds[1:], without[1:], strict=True)]  # After the warm-up.
    speed = Figure.of(path, f"Time without {path}", ratios, least=LEAST_GAIN)
    print(speed, *([f"Peak memory without it: {memory:.2f}"] if memory != 1 else []), sep="\n")
    return speed.met or memory >= LEAST_GAIN


def run(trial: Trial, data: str) -> list[bool]:
    def seconds(result: Measurement) -> list[float]:
        return result.sampling_seconds if trial.only_sampling else result.step_seconds

    sides = {}
    for count, label in enumerate(["nothing", *trial.paths]):
        options = {"precision": "fp32", "patches": trial.always_without + trial.paths[:count]}
        sides[label] = Side(f"Without {label}", "side_without.py", options | trial.options)
    file = os.path.join(data, BENCHMARKS[trial.benchmark].file)
    with tempfile.TemporaryDirectory() as folder:
        job = with_inputs(
            Job(trial.benchmark, MODEL, file, STEPS, batch_size=trial.batch_size), folder
        )
        results = measure(replace(job, batches=os.path.join(folder, "batches")), sides)
    return [
        is_worthwhile(path, seconds(has), seconds(lacks), lacks.peak_bytes / has.peak_bytes)
        for path, (has, lacks) in zip(trial.paths, pairwise(results.values()), strict=True)
    ]


def block_diffusion() -> bool:
    """Time the whole of `generate`, loading included."""
    import objectives_core as oc  # Not sooner: a child's peak memory starts from its parent's.

    seconds: dict[bool, list[float]] = {True: [], False: []}
    prompt = "Tom has three apples, and he buys two more. " * 12
    for cached in [True, False] * (STEPS + 1):
        with nullcontext() if cached else patch(_CACHE_IS_EXACT, False):
            start = time.perf_counter()
            oc.generate(
                model=MODEL,
                prompt=prompt,
                objective="block-diffusion",
                max_new_tokens=32,
                precision="fp32",
            )
            seconds[cached].append(time.perf_counter() - start)
    return is_worthwhile("block diffusion's KV cache", seconds[True], seconds[False])


def main() -> int:
    names = [*TRIALS, "block-diffusion"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, metavar="FOLDER", help="with each job's file")
    parser.add_argument("--trials", nargs="+", choices=names, default=names)
    arguments, met = parser.parse_args(), list[bool]()
    chosen = {name: trial for name, trial in TRIALS.items() if name in arguments.trials}
    for trial in chosen.values():
        file = os.path.join(arguments.data, BENCHMARKS[trial.benchmark].file)
        if not os.path.isfile(file):
            parser.error(f"--data: there is no file {file}")
    for name, trial in chosen.items():
        print(f"{name}:", flush=True)
        met += run(trial, arguments.data)
    if "block-diffusion" in arguments.trials:
        met.append(block_diffusion())
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
