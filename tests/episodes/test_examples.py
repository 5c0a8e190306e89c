"""The calculator and the game under examples/."""

import itertools
import re
import runpy

import pytest

from support import ROOT

CALCULATOR, GAME = (
    runpy.run_path(str(ROOT / "examples" / f"{name}.py")) for name in ("calculator", "treasure")
)


def test_the_calculator_does_arithmetic():
    sums = {"347 * 29": "10063", " -(1 + 2) / 2": "-1.5", "-" * 199 + "1": "-1"}
    assert {text: CALCULATOR["calculate"](text) for text in sums} == sums


@pytest.mark.parametrize("text", ["9**9**9**9", "abs(1)", "2(3)", "...", "()", "1" * 201, ""])
def test_the_calculator_refuses_all_else(text):
    with pytest.raises(ValueError, match="only"):
        CALCULATOR["calculate"](text)


def test_held_out_rows_are_not_trained_on():
    sums = CALCULATOR["splits"]()
    asked = [(row.get("prompt") or row["messages"])[0] for rows in sums.values() for row in rows]
    assert len({turn["content"] for turn in asked}) == len(asked)
    games = GAME["splits"]()
    seen = set(re.findall(r"\w+", str([games["train"], games["warm_up"]])))
    assert not seen & {place for row in games["held_out"] for place in row["places"]}


def wins(game, choose):
    environment, done = GAME["Treasure"](), False
    text = environment.reset(**game)
    while not done:
        text, reward, done = environment.step(f"open {choose(text)}")
    return reward


def test_the_game_needs_its_clues():
    places = ["box", "jar", "bag", "bed"]
    hidden = itertools.permutations(places, 2)
    games = [{"places": places, "key": k, "gold": g, "seed": n} for n, (k, g) in enumerate(hidden)]

    def follow(text):
        return re.search(r"(?i)(?:try|one:) (\w+)", text)[1]

    def blind(moves):
        left = iter(moves)
        return lambda _: next(left)

    assert all(wins(game, follow) for game in games)
    plans = itertools.product(places, repeat=GAME["TURNS"])
    assert max(sum(wins(game, blind(plan)) for game in games) for plan in plans) == len(games) / 4


def test_the_games_warm_up_does_not_follow_the_clues():
    followed = [
        f"try {reply['content'].split()[1]}" in clue["content"].lower()
        for row in GAME["splits"]()["warm_up"]
        for clue, reply in zip(row["messages"][2::2], row["messages"][3::2], strict=True)
    ]
    assert sum(followed) / len(followed) == pytest.approx(1 / 4, abs=0.07)
