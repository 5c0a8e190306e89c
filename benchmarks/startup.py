"""Seconds from a process's start to its first step, over importing the libraries and loading.

DPO with LoRA on a file that is not in the token cache. Exits 1 if the target is missed.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from typing import NoReturn

from job import MODEL
from processes import run_script

MOST_SECONDS, RUNS = 3, 5


def stop(*_: object) -> NoReturn:
    print(time.time(), flush=True)
    os._exit(0)


def load_only(model: str) -> None:
    import datasets  # noqa: F401
    import peft  # noqa: F401
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    AutoTokenizer.from_pretrained(model)
    AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    stop()


def up_to_a_step(model: str, data: str, output: str) -> None:
    import objectives_core as oc
    from objectives_core.training.engine import Engine

    Engine.accumulate = stop  # type: ignore[method-assign, assignment]
    oc.train("dpo-sigmoid", model=model, data=data, output=output, lora=True, device="cpu")


def seconds_to(part: str) -> float:
    with tempfile.TemporaryDirectory() as output:
        start = time.time()
        return float(run_script("startup.py", *sys.argv[1:], part, output)) - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="a file of pairs")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--load", help=argparse.SUPPRESS)
    parser.add_argument("--step", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.load:
        load_only(arguments.model)
    if arguments.step:
        up_to_a_step(arguments.model, arguments.data, arguments.step)
    runs = [(seconds_to("--load"), seconds_to("--step")) for _ in range(RUNS)]
    added = sorted(step - load for load, step in runs)
    median = statistics.median(added)
    print(f"Importing and loading: {statistics.median(load for load, _ in runs):.1f} s")
    print(f"Start-up adds {median:.1f} s ({added[0]:.1f} to {added[-1]:.1f}); under {MOST_SECONDS}")
    sys.exit(0 if median < MOST_SECONDS else 1)


if __name__ == "__main__":
    main()
