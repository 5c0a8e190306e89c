"""Teach distilgpt2 to go on positively from the first words of film reviews.

The reward is a sentiment classifier with another tokenizer. Exits 1 if an objective misses the
lift on held-out prompts, or the time.
"""

import argparse
import json
import random
import sys
import tempfile
import time
from pathlib import Path
from statistics import mean
from typing import Any

import objectives_core as oc

POLICY = "distilbert/distilgpt2"
REWARD = "distilbert/distilbert-base-uncased-finetuned-sst-2-english:POSITIVE"
WORDS, HELD_OUT, NEW_TOKENS = 4, 64, 16
LEAST_LIFT, MOST_SECONDS = 0.25, 15 * 60
# Each batch has 32 completions.
RUNS: dict[str, dict[str, Any]] = {
    "grpo": {"batch_size": 8, "steps": 24, "set": {"num_generations": 4, "beta": 0.02}},
    "rloo": {"batch_size": 8, "steps": 24, "set": {"num_generations": 4, "beta": 0.02}},
    "ppo": {"batch_size": 32, "steps": 48, "set": {"passes": 2, "kl_coef": 0.02}},
    "online-dpo": {"batch_size": 16, "steps": 24, "set": {}},
}


def prompts(path: Path) -> list[dict[str, str]]:
    """Distinct ones, so that none is both trained on and held out."""
    lines = path.read_text(encoding="utf-8").split("\n")
    starts = sorted({" ".join(line.rpartition("\t")[0].split()[:WORDS]) for line in lines} - {""})
    random.Random(0).shuffle(starts)
    return [{"prompt": start} for start in starts]


def run(name: str, rows: list[dict[str, str]], folder: Path) -> dict[str, Any]:
    options, start = RUNS[name], time.monotonic()
    common = {
        "model": POLICY,
        "reward": REWARD,
        "precision": "fp32",
        "batch_size": options["batch_size"],
        "set": options["set"] | {"max_new_tokens": NEW_TOKENS, "temperature": 1.0},
    }
    before = oc.evaluate(name, data=rows[:HELD_OUT], quiet=True, **common)
    trained = oc.train(
        name,
        data=rows[HELD_OUT:],
        eval_data=rows[:HELD_OUT],
        output=folder / name,
        steps=options["steps"],
        eval_every=options["steps"] // 2,
        lora=True,
        learning_rate=1e-3,
        **common,
    )
    judged = [line for line in trained.metrics if "eval_reward" in line]
    size = len(trained.metrics) // 6
    sixths = [trained.metrics[start : start + size] for start in range(0, 6 * size, size)]
    return {
        "training": {
            key: [mean(line[key] for line in part) for part in sixths] for key in ("reward", "kl")
        },
        "steps": [0, *(line["step"] for line in judged)],
        "positive": [before["reward"], *(line["eval_reward"] for line in judged)],
        "kl": [before["kl"], *(line["eval_kl"] for line in judged)],
        "seconds": time.monotonic() - start,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a sentence, a tab and a label")
    parser.add_argument("--objectives", nargs="+", choices=list(RUNS), default=list(RUNS))
    parser.add_argument("--output", type=Path, help="keep the run folders here")
    arguments, met = parser.parse_args(), True
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.objectives:
            found = run(name, prompts(arguments.data), arguments.output or Path(scratch))
            lift = found["positive"][-1] - found["positive"][0]
            met &= lift >= LEAST_LIFT and found["seconds"] <= MOST_SECONDS
            print(json.dumps({"objective": name, "lift": lift, **found}), flush=True)
    sys.exit(0 if met else 1)


if __name__ == "__main__":
    main()
