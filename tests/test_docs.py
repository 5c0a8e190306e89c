import re
import runpy

import pytest

from support import ROOT

PAGES = [page for page in sorted((ROOT / "docs").glob("*.md")) if "```python" in page.read_text()]


def python_blocks(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


def test_the_readme_shows_the_tested_example():
    assert python_blocks(ROOT / "README.md") == [(ROOT / "examples" / "my_hinge.py").read_text()]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_python_blocks_run(page, model_folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    names = {"__name__": __name__, "MODEL": model_folder}
    for number, block in enumerate(python_blocks(page)):
        exec(block, names := names | {"OUTPUT": tmp_path / str(number)})
    assert "{'loss': " in capsys.readouterr().out


def test_the_tutorial_shows_the_tested_example():
    first = python_blocks(ROOT / "docs" / "write-an-objective.md")[0]
    assert first == (ROOT / "examples" / "listwise.py").read_text()


def test_the_reference_page_is_current():
    made = runpy.run_path(str(ROOT / "scripts" / "reference.py"))["page"]()
    found = (ROOT / "docs" / "reference.md").read_text()
    assert found == made, "Run: python scripts/reference.py > docs/reference.md"
