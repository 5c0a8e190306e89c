"""Teach SmolLM2-135M-Instruct the game in examples/treasure.py, beside a control.

SFT on random play teaches the format. From there `grpo` trains twice: on the game's rewards, and
on the same rewards shuffled. Exits 1 unless the first alone lifts held-out success, and in time.
"""

import argparse
import runpy
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor

import objectives_core as oc
from objectives_online import GRPO, Prompts, Rollouts

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GAME = Path(__file__).parents[1] / "examples" / "treasure.py"
LEAST_LIFT, MOST_SECONDS = 0.25, 20 * 60
TURN_TOKENS, PLAYS_OF_A_HELD_OUT_GAME = 4, 2


class Shuffled(oc.Rewards):
    def __init__(self, rewards: oc.Rewards) -> None:
        self.rewards = rewards

    def __call__(self, completions: oc.Tokens, index: Tensor) -> Tensor:
        return self.rewards(completions, index)[torch.randperm(len(index))]


class Control(GRPO):
    """GRPO in which each episode gets the reward of a random one in its batch."""

    name = "control"

    def prepare(  # type: ignore[override]
        self, batch: Prompts, policy: oc.Model, reference: oc.Model | None, rewards: oc.Rewards
    ) -> Rollouts:
        return super().prepare(batch, policy, reference, Shuffled(rewards))


@contextmanager
def timed(name: str) -> Iterator[None]:
    wall, cpu = time.monotonic(), time.process_time()
    yield
    wall, cpu = time.monotonic() - wall, time.process_time() - cpu
    print(f"{name}: {wall:.0f} s of wall time, {cpu:.0f} s of CPU time", flush=True)


def experiment(folder: Path, steps: int, precision: str, seed: int) -> bool:
    game = runpy.run_path(str(GAME))
    data = game["splits"]()
    common = {"precision": precision, "seed": seed, "quiet": True}
    playing = common | {"environment": f"{GAME}:Treasure", "max_turn_tokens": TURN_TOKENS}
    budget = {"max_new_tokens": game["TURNS"] * TURN_TOKENS}

    def success(name: str, model: Path) -> float:
        group = {"num_generations": PLAYS_OF_A_HELD_OUT_GAME}
        rate = oc.evaluate(
            "grpo", model=model, data=data["held_out"], set=budget | group, batch_size=32, **playing
        )["reward"]
        episodes = PLAYS_OF_A_HELD_OUT_GAME * len(data["held_out"])
        print(f"Success {name}: {rate:.3f} of {episodes} held-out episodes", flush=True)
        return rate

    def reinforce(objective: type[GRPO], start: Path) -> Path:
        return oc.train(
            objective,
            model=start,
            data=data["train"],
            output=folder / objective.name,
            set=budget | {"num_generations": 8},
            batch_size=4,
            steps=steps,
            lora=True,
            learning_rate=5e-4,
            **playing,
        ).output

    began = time.monotonic()
    with timed("Warm-up and evaluation"):
        start = oc.train(
            "sft",
            model=MODEL,
            data=data["warm_up"],
            output=folder / "warm-up",
            lora=True,
            merge=True,
            learning_rate=1e-3,
            **common,
        ).output
        before = success("before", start)
    with timed("grpo and evaluation"):
        after = success("after", reinforce(GRPO, start))
    in_time = time.monotonic() - began <= MOST_SECONDS
    with timed("Control and evaluation"):
        control = success("of the control", reinforce(Control, start))
    return in_time and after - before >= LEAST_LIFT > control - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--precision", choices=["auto", "fp32", "bf16"], default="auto")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=Path, help="keep the run folders here")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.output or Path(scratch)
        met = experiment(folder, arguments.steps, arguments.precision, arguments.seed)
    sys.exit(0 if met else 1)


if __name__ == "__main__":
    main()
