"""LoRA DPO on SmolVLM-256M-Instruct beside tuned TRL, on generated pictures, in float32.

Exits 1 if the loss curves differ or a target is missed.
"""

import argparse
import json
import random
import runpy
import sys
import tempfile
from dataclasses import asdict, replace
from importlib.util import find_spec
from pathlib import Path

from job import Job, Measurement
from processes import measure, run_script
from report import Figure, Report
from table import DPO, OURS, TUNED

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
EXAMPLE = Path(__file__).parents[1] / "examples" / "shapes.py"
LEAST_SPEED, MOST_MEMORY = 3, 0.5
PROCESSOR = {"processor_option": {"do_image_splitting": False}}  # One tile, of 512 pixels a side.
_SENTENCES = [
    "The picture shows a single {} shape on a plain, light background.",
    "Its edges are sharp, and it is filled evenly with {}.",
    "Nothing else can be seen, so the {} figure draws the eye.",
    "There is no text, shadow or texture on the {} area.",
    "A drawing program probably made this {} figure.",
    "Apart from the {} part, every pixel is a shade of grey.",
]


def write_pairs(folder: Path, count: int) -> str:
    """Each pair has its own picture. A reply has 3 to 6 sentences, in an order of its own."""
    example, rng = runpy.run_path(str(EXAMPLE)), random.Random(0)
    with (file := folder / "pairs.jsonl").open("w") as rows:
        for number in range(count):
            right, wrong = rng.sample(list(example["WORDS"]), 2)
            example["draw"](right, rng).save(path := folder / f"{number}.png")
            row = {"images": [str(path)], "prompt": _turn("user", "Describe this picture.")}
            for name, colour in (("chosen", right), ("rejected", wrong)):
                sentences = rng.sample(_SENTENCES, rng.randint(3, 6))
                row[name] = _turn("assistant", " ".join(s.format(colour) for s in sentences))
            print(json.dumps(row), file=rows)
    return str(file)


def _turn(role: str, text: str) -> list[object]:
    return [{"role": role, "content": text}]


def figures(job: Job, results: dict[str, Measurement]) -> list[Figure]:
    """Of the tuned sides, the fastest counts, for memory too."""
    report, found = Report(job, results), list[Figure]()
    for side, result in results.items():
        found += [
            Figure.of(f"{side}/seconds", f"Seconds a step, {side}", report.seconds(side)),
            Figure(f"{side}/peak", f"Peak GB, {side}", result.peak_bytes / 1e9),
        ]
    fastest = min(results.keys() - {OURS}, key=lambda side: sum(report.seconds(side)))
    share = results[OURS].peak_bytes / results[fastest].peak_bytes
    speeds = report.speeds(OURS, fastest)
    return [
        *found,
        Figure.of("speed_over_tuned", "Speed over tuned TRL", speeds, least=LEAST_SPEED),
        Figure("memory_of_tuned", "Peak memory, of tuned TRL", share, most=MOST_MEMORY),
        *(figure for figure in report.figures() if figure.name in ("loss_gap", "norm_gap")),
    ]


def parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--steps", type=int, default=5, help="timed, after a warm-up; default: %(default)s")
    add("--batch-size", type=int, default=4, help="default: %(default)s")
    add("--peers", nargs="+", choices=DPO.tuned, default=[TUNED], help="set-ups of TRL")
    add("--json", type=Path, metavar="FILE", help="also write the results here")
    arguments = parser.parse_args(argv)
    if min(arguments.steps, arguments.batch_size) < 1:
        parser.error("--steps and --batch-size must be at least 1")
    if "micro-2" in arguments.peers and arguments.batch_size % 2:
        parser.error("micro-2 needs an even --batch-size")
    if arguments.json and (arguments.json.is_dir() or not arguments.json.parent.is_dir()):
        parser.error("--json must name a file in a folder that exists")
    if not (find_spec("trl") and find_spec("PIL")):
        parser.error('This needs TRL and Pillow. Run: pip install ".[benchmark,images]"')
    return arguments


def main(argv: list[str]) -> int:
    arguments = parse(argv)
    # Not in this process: a child's peak memory starts from its parent's.
    machine = json.loads(run_script("machine.py", MODEL, "cpu"))["text"]
    print(machine, flush=True)
    sides = {
        name: replace(side, options=side.options | PROCESSOR)
        for name, side in DPO.sides().items()
        if name in (OURS, *arguments.peers)
    }
    with tempfile.TemporaryDirectory() as folder:
        size, batches = arguments.batch_size, str(Path(folder, "batches"))
        data = write_pairs(Path(folder), (arguments.steps + 1) * size)
        job = Job("dpo", MODEL, data, arguments.steps, batch_size=size, batches=batches)
        results = measure(job, sides)
    for side, result in results.items():
        if result.stopped:
            sys.exit(f"{side} was stopped, as the machine's memory was nearly full.")
        print(f"Losses, {side}:", *(f"{loss:.6f}" for loss in result.losses))
    print(*(found := figures(job, results)), sep="\n")
    if arguments.json:
        measured = {name: asdict(sides[name]) | asdict(result) for name, result in results.items()}
        saved = {"machine": machine, "job": asdict(job), "sides": measured}
        saved["figures"] = [asdict(figure) for figure in found]
        arguments.json.write_text(json.dumps(saved, indent=2) + "\n")
    return int(not all(figure.met for figure in found))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
