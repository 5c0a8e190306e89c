"""Write a package around a starting point from `templates/`, for `objectives new`."""

import json
import keyword
import re
from importlib.metadata import distributions, version
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path

from packaging.utils import canonicalize_name

from objectives_core.errors import UsageError

_QUESTIONS = {"What is 2 + 2?": "4.", "Name a colour.": "Blue.", "Where is Lima?": "In Peru."}
_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_EXTRA_FLAGS = {
    "distillation": " --teacher HuggingFaceTB/SmolLM2-360M-Instruct",
    "online": " --reward my_objective_reward",
}

_PYPROJECT = """\
[build-system]
requires = ["hatchling"]
build-backend = "hatchling.build"

[project]
name = "my-objective"
version = "0.1.0"
readme = "README.md"
requires-python = ">=3.11"
dependencies = ["objectives-core>={core}"]

[project.optional-dependencies]
test = ["pytest"]

[project.entry-points.objectives_core]
my_objective = "my_objective"

[tool.hatch.build.targets.wheel]
only-include = ["my_objective.py"]
"""

_README = """\
# my-objective

A training objective for objectives-core. The loss is in `my_objective.py`.

```sh
pip install -e ".[test]"
objectives check my-objective
pytest
objectives train my-objective --model {model} \\
    --data example.jsonl --lora --output runs/first{more}
```

To share it, publish this folder or its git URL. Once it is installed, `objectives list` shows it.
"""

_TEST = """\
import pytest

import objectives_core as oc
from my_objective import MyObjective


@pytest.mark.parametrize("check", oc.checks(MyObjective()), ids=str)
def test_conforms(check):
    check()


def test_is_found_by_name():
    assert isinstance(oc.get("my-objective"), MyObjective)
"""

_ENVIRONMENT_README = """\
# my-objective

An environment for objectives-core. Its rules are in `my_objective.py`.

```sh
pip install -e ".[test]"
pytest
objectives train grpo --environment my-objective --model {model} \\
    --data example.jsonl --lora --output runs/first --max-turn-tokens 4 --set max_new_tokens=16
```

To share it, publish this folder or its git URL. Once it is installed,
`objectives list --kind environment` shows it.
"""

_ENVIRONMENT_TEST = """\
import json
from pathlib import Path

import pytest

from my_objective import MyObjective

LINES = (Path(__file__).parents[1] / "example.jsonl").read_text().splitlines()


@pytest.mark.parametrize("row", [json.loads(line) for line in LINES], ids=str)
def test_a_good_player_wins(row):
    environment, low, high, done = MyObjective(), 1, row["highest"], False
    environment.reset(**row)
    while not done:
        guess = (low + high) // 2
        text, reward, done = environment.step(str(guess))
        low, high = (guess + 1, high) if text == "Higher." else (low, guess - 1)
    assert reward == 1


def test_nonsense_ends_with_no_reward():
    environment = MyObjective()
    environment.reset(secret=2, highest=3)
    assert [environment.step(text)[1:] for text in ("", "1 2 3")] == [(0, False), (0, True)]
"""


def write_package(name: str, kind: str) -> Path:
    module, folder = _module_name(name), Path(name)
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise UsageError(f"./{name} exists already. Choose another name, or move it.")
    source = (files("objectives_core.cli") / "templates" / f"{kind}_start.py").read_text("utf-8")
    title, is_environment = module.title().replace("_", ""), kind == "environment"
    readme, test = (_ENVIRONMENT_README, _ENVIRONMENT_TEST) if is_environment else (_README, _TEST)
    if keyword.iskeyword(title) or re.search(rf"(class|import) {title}\b", source + test):
        title += "Environment" if is_environment else "Objective"
    contents = {
        "pyproject.toml": _PYPROJECT.format(core=version("objectives-core")),
        "README.md": readme.format(model=_MODEL, more=_EXTRA_FLAGS.get(kind, "")),
        f"{module}.py": source,
        f"tests/test_{module}.py": test,
        "example.jsonl": "".join(json.dumps(row) + "\n" for row in _rows(kind)),
    }
    names = {"my-objective": name, "my_objective": module, "MyObjective": title}
    try:
        for path, text in contents.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            named = re.sub("|".join(names), lambda match: names[match[0]], text)
            (folder / path).write_text(named, encoding="utf-8")
    except OSError as error:
        raise UsageError(f"./{name} cannot be written: {error.strerror}.") from error
    return folder


def _module_name(name: str) -> str:
    from objectives_core import registry

    if not re.fullmatch(r"[a-z][a-z0-9]*([-_][a-z0-9]+)*", name):
        raise UsageError(f"'{name}' cannot name a package. Use lower-case words, as in my-loss.")
    module = name.replace("-", "_")
    spec, kinds = find_spec(module), ("objective", "environment")
    installed = {canonicalize_name(dist.name) for dist in distributions() if dist.name}
    taken = name in {entry.name for entry in registry.catalogue().entries if entry.kind in kinds}
    taken = taken or canonicalize_name(name) in installed
    # A bare folder of that name passes for a namespace package, which has no origin.
    if taken or keyword.iskeyword(module) or (spec is not None and spec.origin is not None):
        raise UsageError(f"A plugin, a package or Python has the name '{name}'. Pick another.")
    return module


def _rows(kind: str) -> list[dict[str, object]]:
    if kind == "environment":
        return [{"secret": secret, "highest": 7} for secret in range(1, 8)]
    return [_row(kind, *pair) for pair in _QUESTIONS.items()]


def _row(kind: str, question: str, answer: str) -> dict[str, object]:
    replies = {
        "preference": {"chosen": answer, "rejected": "I would rather not say."},
        "online": {},
    }.get(kind, {"completion": answer})
    return {"prompt": [{"role": "user", "content": question}], **replies}
