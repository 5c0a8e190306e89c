"""Pictures of coloured shapes, each to be matched with a thing of its colour.

Every row asks the same question, and the colours take turns, so a model that does not use the
picture is right one time in four.

`python examples/shapes.py FOLDER` writes the pictures, and sft.jsonl, pairs.jsonl and
held_out.jsonl. The held-out rows are pairs, on pictures of their own.
"""

import json
import random
import sys
from collections.abc import Iterable, Iterator
from itertools import cycle
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw

Row = dict[str, Any]

QUESTION = "Which has the colour of this shape: tomato, grass, sky or banana?"
WORDS = {"red": "Tomato.", "green": "Grass.", "blue": "Sky.", "yellow": "Banana."}
SIDE = 256
TRAINING_PICTURES, HELD_OUT_PICTURES = 64, 32


def draw(colour: str, rng: random.Random) -> Image.Image:
    """Draw a triangle, square, hexagon or circle, of any size and at any place, on grey."""
    picture = Image.new("RGB", (SIDE, SIDE), (rng.randint(170, 255),) * 3)
    radius = rng.randint(SIDE // 5, SIDE // 3)
    x, y = (rng.randint(radius, SIDE - radius) for _ in "xy")
    sides, angle = rng.choice([3, 4, 6, 100]), rng.uniform(0, 360)
    ImageDraw.Draw(picture).regular_polygon((x, y, radius), sides, angle, fill=colour)
    return picture


def questions(folder: Path, name: str, count: int) -> Iterator[tuple[Row, str]]:
    """Save each picture, and yield its row with the right answer."""
    rng = random.Random(name)
    (folder / name).mkdir(parents=True, exist_ok=True)
    for number, colour in zip(range(count), cycle(WORDS)):
        draw(colour, rng).save(folder / (path := f"{name}/{number}.png"))
        yield {"images": [path], "prompt": [{"role": "user", "content": QUESTION}]}, WORDS[colour]


def reply(word: str) -> list[Row]:
    return [{"role": "assistant", "content": word}]


def pairs(asked: Iterable[tuple[Row, str]]) -> list[Row]:
    """Each word is rejected as often as it is chosen, so liking a word gains nothing."""
    return [
        row | {"chosen": reply(right), "rejected": reply(wrong)}
        for row, right in asked
        for wrong in WORDS.values()
        if wrong != right
    ]


def write(folder: Path) -> None:
    train = list(questions(folder, "train", TRAINING_PICTURES))
    files = {
        "sft": [row | {"completion": reply(right)} for row, right in train],
        "pairs": pairs(train),
        "held_out": pairs(questions(folder, "held_out", HELD_OUT_PICTURES)),
    }
    for name, rows in files.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    if len(sys.argv) != 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    write(Path(sys.argv[1]))
