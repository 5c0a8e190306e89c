"""Teach SmolVLM-256M-Instruct the task of examples/shapes.py, by `sft` and by `dpo-sigmoid`.

A held-out picture counts as right if its word is the likeliest of the four. Exits 1 unless both
objectives lift that accuracy.
"""

import argparse
import json
import runpy
import sys
import tempfile
from pathlib import Path

import objectives_core as oc
from episodes import timed

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
EXAMPLE = Path(__file__).parents[1] / "examples" / "shapes.py"
# Each objective's file, and the rows that four pictures make. A picture has three pairs.
DATA = {"sft": ("sft.jsonl", 4), "dpo-sigmoid": ("pairs.jsonl", 12)}
LEAST_LIFT = 0.25


class Choices(oc.Schema):
    prompt: oc.Prompt
    words: oc.CompletionList  # The right one is last, so that it loses a tie.


class Choose(oc.Objective):
    """Choose among the words by log-probability."""

    name = "choose"
    schema = Choices

    def loss(self, batch: Choices, policy: oc.Model) -> oc.Loss:
        scores = policy.logprobs(batch.words).sum(-1).log_softmax(-1)  # [rows, words]
        is_right = scores.argmax(-1) == scores.shape[-1] - 1
        return oc.Loss.per_row(-scores[:, -1], accuracy=is_right.float())


def experiment(folder: Path, arguments: argparse.Namespace) -> bool:
    example = runpy.run_path(str(EXAMPLE))
    example["write"](folder)
    words = list(example["WORDS"].values())
    held_out = [
        {
            "images": [str(folder / path) for path in row["images"]],
            "prompt": row["prompt"],
            "words": sorted(words, key=row["chosen"][0]["content"].__eq__),
        }
        for row in map(json.loads, (folder / "held_out.jsonl").read_text().splitlines()[::3])
    ]
    common = {"precision": arguments.precision, "quiet": True}
    common["processor_option"] = {"do_image_splitting": False}

    def accuracy(name: str, model: str | Path) -> float:
        result = oc.evaluate(Choose, model=model, data=held_out, **common)
        print(
            f"Accuracy {name}: {result['accuracy']:.3f} of {len(held_out)} held-out pictures, "
            f"where chance is {1 / len(words)}. Cross-entropy of the choice: {result['loss']:.3f}",
            flush=True,
        )
        return result["accuracy"]

    with timed("Evaluation"):
        before, lifts = accuracy("before", MODEL), []
    for objective in arguments.objectives:
        file, batch_size = DATA[objective]
        with timed(f"{objective} and evaluation"):
            run = oc.train(
                objective,
                model=MODEL,
                data=folder / file,
                output=folder / objective,
                lora=True,
                batch_size=batch_size,
                learning_rate=1e-3,
                shuffle=False,  # The colours take turns, so each batch has all four.
                seed=arguments.seed,
                **common,
            )
            lifts.append(accuracy(f"after {objective}", run.output) - before)
    return min(lifts) >= LEAST_LIFT


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--objectives", nargs="+", choices=DATA, default=list(DATA))
    add("--precision", choices=["auto", "fp32", "bf16"], default="auto")
    add("--seed", type=int, default=0)
    add("--output", type=Path, help="keep the pictures and the run folders here")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        met = experiment((arguments.output or Path(scratch)).absolute(), arguments)
    sys.exit(0 if met else 1)


if __name__ == "__main__":
    main()
