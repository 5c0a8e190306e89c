"""`objectives new`."""

import re
import runpy
import tomllib

import pytest
from click.testing import CliRunner

from objectives_core.cli.main import cli


def run(*arguments):
    return CliRunner().invoke(cli, [str(argument) for argument in arguments])


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("kind", ["preference", "token", "distillation", "online"])
def test_new_writes_a_package_that_conforms_and_trains(kind, model_folder, tmp_path, install):
    name, module = f"my-{kind}", f"my_{kind}"
    assert run("new", name, "--kind", kind).exit_code == 0
    folder = tmp_path / name
    project = tomllib.loads((folder / "pyproject.toml").read_text())["project"]
    assert project["entry-points"] == {"objectives_core": {module: module}}
    install(module, (folder / f"{module}.py").read_text())

    tests = runpy.run_path(str(folder / "tests" / f"test_{module}.py"))
    tests["test_is_found_by_name"]()
    for check in tests["test_conforms"].pytestmark[0].args[1]:
        tests["test_conforms"](check)
    train_as_the_readme_says(folder, model_folder)


def test_new_writes_an_environment_that_is_listed_and_trains(model_folder, tmp_path, install):
    assert run("new", "my-game", "--kind", "environment").exit_code == 0
    folder = tmp_path / "my-game"
    install("my_game", (folder / "my_game.py").read_text())
    listed = run("list", "--kind", "environment").stdout
    assert re.search(r"my-game .* Guess a number", listed)
    assert run("list", "--kind", "sampler").stdout.startswith("NAME")

    tests = runpy.run_path(str(folder / "tests" / "test_my_game.py"))
    tests["test_nonsense_ends_with_no_reward"]()
    for row in tests["test_a_good_player_wins"].pytestmark[0].args[1]:
        tests["test_a_good_player_wins"](row)
    train_as_the_readme_says(folder, model_folder)


def train_as_the_readme_says(folder, model_folder):
    command = (
        (folder / "README.md").read_text().partition("objectives train")[2].partition("```")[0]
    )
    arguments = [
        model_folder if "/Smol" in word else word for word in command.split() if word != "\\"
    ]
    arguments[arguments.index("example.jsonl")] = folder / "example.jsonl"
    assert run("train", *arguments).exit_code == 0


@pytest.mark.parametrize("name", ["My Loss", "../up", "sft", "torch", "random", "class", "full"])
def test_new_refuses_a_name_that_would_not_work(name, tmp_path):
    (tmp_path / "full").mkdir()
    (tmp_path / "full" / "notes").touch()
    assert run("new", name).exit_code == 2
    assert [path.name for path in tmp_path.rglob("*")] == ["full", "notes"]
