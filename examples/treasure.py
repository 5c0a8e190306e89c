"""A text game of three turns: find the key, and then the gold, by following clues.

Each turn opens one of four places, and is answered with a clue to what is needed next. A player
who ignores the clues wins at most one game in four. One who follows them wins every game.

`python examples/treasure.py FOLDER` writes train.jsonl, held_out.jsonl and warm_up.jsonl.
"""

import json
import random
import sys
from pathlib import Path
from typing import Any

import objectives_core as oc

Row = dict[str, Any]

TURNS = 3
SYSTEM = "Find the key, then the gold."
# The held-out games share no place with those that are trained on.
PLACES = "box jar bag bed pot desk tent car barn safe oven boat case cage tank shed"
HELD_OUT_PLACES = "chest drawer basket bottle bucket closet trunk barrel"


class Treasure(oc.Environment):
    def reset(self, places: list[str], key: str, gold: str, seed: int) -> str:
        self.places, self.to_find, self.turns_left = places, [key, gold], TURNS
        self.random = random.Random(seed)
        return f"Open one: {', '.join(places)}."

    def step(self, action: str) -> tuple[str, float, bool]:
        self.turns_left -= 1
        found = action.strip().lower() == f"open {self.to_find[0]}"
        if found:
            self.to_find.pop(0)
        if not self.to_find:
            return "The gold!", 1.0, True
        return ("The key! " if found else "") + self._clue(), 0.0, self.turns_left == 0

    def _clue(self) -> str:
        """Name a wrong place too, in either order, so that position gives nothing away."""
        right = self.to_find[0]
        wrong = self.random.choice([place for place in self.places if place != right])
        return self.random.choice([f"Try {right}, not {wrong}.", f"Not {wrong}, try {right}."])


def games(count: int, seed: int, names: str = PLACES) -> list[Row]:
    rng, rows = random.Random(seed), []
    for _ in range(count):
        places = rng.sample(names.split(), 4)
        key, gold = rng.sample(places, 2)
        rows.append({"places": places, "key": key, "gold": gold, "seed": rng.randrange(2**31)})
    return rows


def random_play(game: Row) -> Row:
    """Play with no regard to the clues. The transcript teaches the format, and not how to win."""
    environment, rng = Treasure(), random.Random(game["seed"] + 1)
    messages, text, done = [], environment.reset(**game), False
    while not done:
        action = f"open {rng.choice(game['places'])}"
        messages += [{"role": "user", "content": text}, {"role": "assistant", "content": action}]
        text, _, done = environment.step(action)
    return {"messages": messages}


def splits() -> dict[str, list[Row]]:
    parts = {
        "train": games(512, seed=0),
        "held_out": games(128, seed=1, names=HELD_OUT_PLACES),
        "warm_up": [random_play(game) for game in games(96, seed=2)],
    }
    return {name: [{"system": SYSTEM} | row for row in rows] for name, rows in parts.items()}


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in splits().items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
