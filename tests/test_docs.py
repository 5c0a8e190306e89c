import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner

import objectives_core as oc
from objectives_core.cli.main import cli
from support import ROOT

README = ROOT / "README.md"
DOCS = sorted((ROOT / "docs").rglob("*.md"))
PYTHON_PAGES = [page for page in DOCS if "```python" in page.read_text()]
SHELL_PAGES = [
    page
    for page in [README, *DOCS]
    if re.search(r"```sh\n[^`]*^objectives [a-z]", page.read_text(), re.M)
]
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def page_id(page):
    return page.relative_to(ROOT).as_posix()


def python_blocks(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


def prose(page):
    """Return the page without its code blocks, where a comment would look like a heading."""
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def headings(page):
    return re.findall(r"^#+ (.*)", prose(page), re.M)


def anchors(page):
    """Return the anchors that GitHub gives the page's headings."""
    return [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in headings(page)]


def links(page):
    """Yield the target path and the anchor, which may be empty, of each relative link."""
    for file, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        yield (page.parent / (file or page.name)).resolve(), anchor


def test_the_readme_shows_the_tested_example():
    assert python_blocks(README) == [(ROOT / "examples" / "my_hinge.py").read_text()]


@pytest.mark.parametrize("page", PYTHON_PAGES, ids=page_id)
def test_python_blocks_run(page, model_folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    names = {"__name__": __name__, "MODEL": model_folder}
    for number, block in enumerate(python_blocks(page)):
        exec(block, names := names | {"OUTPUT": tmp_path / str(number)})
    assert "{'loss': " in capsys.readouterr().out


@pytest.mark.parametrize("page", SHELL_PAGES, ids=page_id)
def test_shell_blocks_run(page, model_folder, tmp_path, monkeypatch):
    """Run the `objectives` commands on a tiny model, for two steps. Skip other programs."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "examples", "examples")
    text = page.read_text().replace(SMALL_MODEL, model_folder)
    for name, contents in re.findall(r"```(?:yaml|toml)\n# (\S+)\n(.*?)```", text, re.DOTALL):
        Path(name).write_text(contents)
    blocks = "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL)).replace("\\\n", " ")
    commands = [shlex.split(line, comments=True) for line in blocks.splitlines()]
    ours = [words[1:] for words in commands if words[:1] == ["objectives"]]
    assert ours
    for words in ours:
        if words[0] in ("check", "train") and words[1] == "my-loss":
            words[1] = "my-loss/my_loss.py"  # As if it had been installed.
        shorter = ["--steps", "2"] if words[0] in ("train", "compare") else []
        result = CliRunner().invoke(cli, words + shorter)
        assert result.exit_code == 0, (words, result.output, result.exception)


def test_the_exported_names_are_those_that_the_docs_describe():
    assert " ".join(oc.__all__) == (
        "Callback Completion CompletionList Demonstrations Environment Flag Log Loss Model "
        "MoreRows Number NumberList Objective ObjectiveTrainer Pairs Pattern PerToken Progress "
        "Prompt Rewards Run Sample SampleRequest Sampler SamplerSetup Schema Setup Shared "
        "SkipBatch SkipRow Step Text Tokens TrainingError Transcript UsageError "
        "checks column evaluate generate get giving_way hookimpl interop names train"
    )
    docs = "".join(page.read_text() for page in DOCS)
    for name in oc.__all__:
        assert getattr(oc, name)
        assert re.search(rf"(`|oc\.|objectives_core\.){name}\b", docs), name


def test_links_between_pages_lead_somewhere():
    for page in [README, *DOCS]:
        for target, anchor in links(page):
            assert target.exists(), (page, target)
            assert not anchor or anchor in anchors(target), (page, target, anchor)


@pytest.mark.parametrize("index", [README, ROOT / "docs" / "README.md"], ids=page_id)
def test_the_index_links_to_every_page(index):
    linked = {target for target, _ in links(index)}
    assert {page.resolve() for page in DOCS if page != index} <= linked


@pytest.mark.parametrize(
    "term",
    [
        "gradient accumulation",
        "activation checkpointing",
        "gradient checkpointing",
        "KV cache",
        "mixed precision",
        "packing",
        "loss mask",
        "reference log-probs",
    ],
)
def test_a_search_for_a_standard_term_finds_a_heading(term):
    assert any(term.lower() in title.lower() for page in DOCS for title in headings(page))


def test_the_tutorial_shows_the_tested_example():
    first = python_blocks(ROOT / "docs" / "tutorials" / "write-an-objective.md")[0]
    assert first == (ROOT / "examples" / "listwise.py").read_text()


def test_the_reference_page_is_current():
    generated = runpy.run_path(str(ROOT / "scripts" / "reference.py"))["page"]()
    committed = (ROOT / "docs" / "reference" / "objectives.md").read_text()
    assert committed == generated, "Run: python scripts/reference.py > docs/reference/objectives.md"
