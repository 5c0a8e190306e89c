import re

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
    for number, block in enumerate(python_blocks(page)):
        exec(block, {"__name__": __name__, "MODEL": model_folder, "OUTPUT": tmp_path / str(number)})
        assert "{'loss': " in capsys.readouterr().out
