"""How much of a GRPO step `--max-staleness 1` saves, when sampling takes as long as the update.

The server is the tests' stand-in for vLLM, with its delay set to the rest of a step, as measured
after warm-up. It computes in its own process, within that delay. Exits 1 on a missed target.
"""

import argparse
import multiprocessing
import runpy
import statistics
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

import torch

import objectives_core as oc
from job import MODEL
from objectives_vllm import VLLMSampler
from report import Figure

MOST_SHARE = 0.6
WARM_UP_STEPS = 2  # These also check the server's log-probs.
NEW_TOKENS = 2
STAND_IN = Path(__file__).parent.parent / "tests" / "vllm_server.py"


def serve(model: str, connection: Connection) -> None:
    """Send the stand-in's URL, and then take each delay that comes."""
    torch.set_num_threads(1)
    with runpy.run_path(str(STAND_IN))["serving"](model, max_model_len=1024) as server:
        connection.send(server.url)
        with suppress(EOFError):
            while True:
                server.delay = connection.recv()


class Timed(VLLMSampler):
    """Times each batch. After warm-up, it sends `delays` the time between two."""

    def __init__(self, url: str, delays: Connection | None = None) -> None:
        super().__init__(url)
        self.delays, self.end = delays, 0.0
        self.seconds, self.load_seconds = list[float](), list[float]()

    def update_weights(self, folder: Path, version: int) -> None:
        start = time.perf_counter()
        super().update_weights(folder, version)
        self.load_seconds.append(time.perf_counter() - start)

    def generate(self, requests: Sequence[oc.SampleRequest]) -> list[oc.Sample]:
        if requests[0].max_new_tokens != NEW_TOKENS:  # The check of log-probs.
            return super().generate(requests)
        start = time.perf_counter()
        if len(self.seconds) == WARM_UP_STEPS and self.delays:
            self.delays.send(start - self.end)
        samples = super().generate(requests)
        self.end = time.perf_counter()
        self.seconds.append(self.end - start)
        return samples


def reward(completion_ids: list[list[int]]) -> list[float]:
    """Differs within each group, so that no group is left out of the update."""
    return [float(number % 2) for number in range(len(completion_ids))]


def measure(
    sampler: Timed, arguments: argparse.Namespace, staleness: int
) -> tuple[list[float], float]:
    """Return the seconds of each timed step, and the median of the sampler's."""
    steps = arguments.steps
    rows = [{"prompt": f"{n}: " + "Tell me about the sea. " * 16} for n in range(64)]
    with tempfile.TemporaryDirectory() as output:
        run = oc.train(
            "grpo",
            model=arguments.model,
            data=rows,
            output=output,
            reward=reward,
            set={"num_generations": 2, "max_new_tokens": NEW_TOKENS},
            lora=True,
            learning_rate=1e-3,  # The checks go on until the policy has moved.
            batch_size=arguments.batch_size,
            steps=WARM_UP_STEPS + steps + staleness,  # The last step samples nothing ahead.
            sampler=sampler,
            max_staleness=staleness,
            device="cpu",
            precision="fp32",  # So that the stand-in, in bf16, takes little of the CPU beside it.
            quiet=True,
        )
        seconds = [line["seconds"] for line in run.metrics[WARM_UP_STEPS:][:steps]]
    return seconds, statistics.median(sampler.seconds[-steps:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--steps", type=int, default=5, help="timed steps in each mode")
    parser.add_argument("--batch-size", type=int, default=4, help="prompts a step")
    arguments = parser.parse_args()
    torch.set_num_threads(1)  # One core for the trainer, and one for the server.
    ours, theirs = (context := multiprocessing.get_context("spawn")).Pipe()
    context.Process(target=serve, args=(arguments.model, theirs), daemon=True).start()
    theirs.close()  # So that `recv` raises if the server fails to start.
    url = ours.recv()
    steps, sampling = measure(Timed(url, ours), arguments, 0)
    overlapped, ahead = measure(sampler := Timed(url), arguments, 1)
    total = statistics.median(steps)
    print(f"One after the other: sampling {sampling:.2f} s, the update {total - sampling:.2f} s")
    loading = statistics.median(sampler.load_seconds)
    print(
        f"Overlapped: {statistics.median(overlapped):.2f} s, with sampling {ahead:.2f} s, after "
        f"the server has loaded the weights in {loading:.2f} s"
    )
    shares = [seconds / total for seconds in overlapped]
    print(figure := Figure.of("", "A step, as a share of their sum", shares, most=MOST_SHARE))
    sys.exit(0 if figure.met else 1)


if __name__ == "__main__":
    main()
