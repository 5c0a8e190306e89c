"""How time and memory grow with the length of rows, the batch and the vocabulary.

SFT with LoRA on random tokens, of which the second half is scored. Each case has a process of
its own. Exits 1 if memory follows anything but the token budget.
"""

import argparse
import json
import statistics
import sys
import tempfile
from dataclasses import asdict, dataclass, replace

from job import MODEL
from processes import run_script

# Of the peak, over the first case's.
MOST_GROWTH = 1.25


@dataclass(frozen=True)
class Case:
    length: int = 256
    rows: int = 4
    vocabulary: float = 1
    """Times the model's own."""


CASES = {
    "base": Case(),
    "rows 10x longer": Case(length=2560),
    "batch 10x larger": Case(rows=40),
    "vocabulary 3x larger": Case(vocabulary=3),
}


def measure(case: Case, model: str, device: str, budget: int) -> dict[str, float]:
    import torch

    import objectives_core as oc
    from job import Job
    from necessary import Counts, forward_flops, product_rate
    from offline import load
    from side import peak_bytes

    module = load(Job("", model, "", 0, device=device), model)
    config, own_bytes = module.config, sum(p.nbytes for p in module.parameters())
    ids = torch.randint(10, config.vocab_size, (case.rows, case.length)).tolist()
    if case.vocabulary != 1:
        module.resize_token_embeddings(
            int(config.vocab_size * case.vocabulary), mean_resizing=False
        )
    more_weights = sum(p.nbytes for p in module.parameters()) - own_bytes
    half = case.length // 2
    with tempfile.TemporaryDirectory() as output:
        run = oc.train(
            "sft",
            model=module,
            tokenizer=model,
            data=[{"input_ids": row, "labels": [-100] * half + row[half:]} for row in ids],
            output=output,
            device=device,
            precision="fp32",
            lora=True,
            max_length=case.length,
            batch_size=case.rows,
            token_budget=budget,
            # A small case is timed several times, after a warm-up.
            steps=1 if device == "cpu" and case.rows * case.length > 4096 else 4,
        )
    seconds = [step["seconds"] for step in run.metrics]
    counts = Counts.of([(row, list(range(half, case.length))) for row in ids], score_head=False)
    weights, attention, adapter = forward_flops(config, counts, rank=16, score_head=False)
    return {
        "seconds_per_token": statistics.median(seconds[1:] or seconds) / counts.tokens,
        "flops_per_token": (2 * weights + 3 * (attention + adapter)) / counts.tokens,
        "peak_bytes": peak_bytes(device) - more_weights,
        "product_rate": product_rate(device, torch.float32),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a Llama, or a folder from offline.py")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--token-budget", type=int, default=Case.length * Case.rows)
    parser.add_argument("--case", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.case:
        case = replace(Case(), **json.loads(arguments.case))
        print(json.dumps(measure(case, arguments.model, arguments.device, arguments.token_budget)))
        return
    print(f"{'':22}{'ms/token':>9}{'time':>7}{'work':>7}{'peak GB':>9}{'memory':>8}{'GFLOP/s':>9}")
    results = []
    for name, case in CASES.items():
        found = json.loads(
            run_script("growth.py", *sys.argv[1:], "--case", json.dumps(asdict(case)))
        )
        results.append(found)
        time, work, memory, _ = (found[key] / results[0][key] for key in found)
        print(
            f"{name:22}{found['seconds_per_token'] * 1e3:9.3f}{time:7.2f}{work:7.2f}"
            f"{found['peak_bytes'] / 1e9:9.2f}{memory:8.2f}{found['product_rate'] / 1e9:9.0f}",
            flush=True,
        )
    print("A larger vocabulary's own weights are left out of its peak.")
    peaks = [each["peak_bytes"] for each in results]
    sys.exit(0 if max(peaks) <= MOST_GROWTH * peaks[0] else 1)


if __name__ == "__main__":
    main()
