"""How much of a GRPO step `--max-staleness 1` saves, when sampling takes as long as the update.

The server is the tests' stand-in for vLLM, with its delay set to the rest of a step, as measured
after warm-up. It computes in the same process, within that delay. Exits 1 on a missed target.
"""

import argparse
import runpy
import statistics
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

import objectives_core as oc
from job import MODEL
from objectives_vllm import VLLMSampler
from report import Figure

MOST_SHARE = 0.6
WARM_UP_STEPS = 2  # These also check the server's log-probs.
NEW_TOKENS = 2
STAND_IN = Path(__file__).parent.parent / "tests" / "vllm_server.py"


class Timed(VLLMSampler):
    """Times each batch. After warm-up, it sets the server's delay to the time between two."""

    def __init__(self, server: Any) -> None:
        super().__init__(server.url)
        self.server, self.seconds, self.end = server, list[float](), 0.0

    def generate(self, requests: Sequence[oc.SampleRequest]) -> list[oc.Sample]:
        if requests[0].max_new_tokens != NEW_TOKENS:  # The check of log-probs.
            return super().generate(requests)
        start = time.perf_counter()
        if len(self.seconds) == WARM_UP_STEPS and not self.server.delay:
            self.server.delay = start - self.end
        samples = super().generate(requests)
        self.end = time.perf_counter()
        self.seconds.append(self.end - start)
        return samples


def reward(completion_ids: list[list[int]]) -> list[float]:
    """Differs within each group, so that no group is left out of the update."""
    return [float(number % 2) for number in range(len(completion_ids))]


def measure(server: Any, model: str, steps: int, staleness: int) -> tuple[list[float], float]:
    """Return the seconds of each timed step, and the median of the sampler's."""
    rows = [{"prompt": f"{n}: " + "Tell me about the sea. " * 16} for n in range(64)]
    sampler = Timed(server)
    with tempfile.TemporaryDirectory() as output:
        run = oc.train(
            "grpo",
            model=model,
            data=rows,
            output=output,
            reward=reward,
            set={"num_generations": 2, "max_new_tokens": NEW_TOKENS},
            lora=True,
            learning_rate=1e-3,  # The checks go on until the policy has moved.
            batch_size=4,
            steps=WARM_UP_STEPS + steps + staleness,  # The last step samples nothing ahead.
            sampler=sampler,
            max_staleness=staleness,
            device="cpu",
            quiet=True,
        )
        seconds = [line["seconds"] for line in run.metrics[WARM_UP_STEPS:][:steps]]
    return seconds, statistics.median(sampler.seconds[-steps:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--steps", type=int, default=5, help="timed steps in each mode")
    arguments = parser.parse_args()
    torch.set_num_threads(1)  # One core for the trainer, and one for the server.
    with runpy.run_path(str(STAND_IN))["serving"](arguments.model, max_model_len=1024) as server:
        steps, sampling = measure(server, arguments.model, arguments.steps, 0)
        overlapped, _ = measure(server, arguments.model, arguments.steps, 1)
    total = statistics.median(steps)
    print(f"One after the other: sampling {sampling:.2f} s, the update {total - sampling:.2f} s")
    print(f"Overlapped: {statistics.median(overlapped):.2f} s")
    shares = [seconds / total for seconds in overlapped]
    print(figure := Figure.of("", "A step, as a share of their sum", shares, most=MOST_SHARE))
    sys.exit(0 if figure.met else 1)


if __name__ == "__main__":
    main()
