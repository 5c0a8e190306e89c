"""The HTML page that `objectives report` writes."""

import json
import shutil

from click.testing import CliRunner

import objectives_core as oc
from html_page import Page
from objectives_core.cli.main import cli
from support import ROOT
from tiny import Echo


def run(*arguments):
    return CliRunner().invoke(cli, list(map(str, arguments)))


def test_a_report_reads_old_and_unfinished_runs_and_escapes_html(model_folder, tmp_path):
    markup = "<script>alert(1)</script><img src=x>"
    options = {"reward": "length_penalty", "set": {"max_new_tokens": 2}, "steps": 2}
    rows = [{"prompt": markup}]
    online = oc.train(
        "grpo", model=model_folder, data=rows, eval_data=rows, output=tmp_path / "a<b>", **options
    )
    with (online.output / "metrics.jsonl").open("a") as file:
        file.write('{"step": 3, "lo')
    shutil.copytree(ROOT / "tests" / "stored" / "0.2", tmp_path / "old")
    assert run("report", tmp_path).stdout.strip() == str(tmp_path / "report.html")
    page = Page(tmp_path / "report.html")
    assert {markup, "a<b>", "old", "eval_reward", "Sample completions"} <= set(page.texts)
    assert not {"script", "img", "b"} & set(page.tags)
    result = run("report", tmp_path / "nothing")
    assert (result.exit_code, "not a readable run" in result.stderr) == (2, True)


def test_a_report_shows_episodes_turn_by_turn(train):
    options = {"environment": Echo, "max_turn_tokens": 2, "set": {"num_generations": 2}}
    folder = train("grpo", data=[{"prompt": "Go.", "turns": 2}], **options).output
    assert "reward went from" in (folder / "README.md").read_text()
    first, second = map(json.loads, (folder / "completions.jsonl").read_text().splitlines())
    call = {"type": "function", "function": {"name": "<i>", "arguments": {"x": "<b>"}}}
    second["messages"] = [
        {"role": "assistant", "content": "", "reasoning_content": "<u>", "tool_calls": [call]},
        {"role": "tool", "name": "<i>", "content": "<script>"},
        {"role": "assistant", "content": "<img src=x>"},
    ]
    (folder / "completions.jsonl").write_text(f"{json.dumps(first)}\n{json.dumps(second)}\n")
    assert run("report", folder).exit_code == 0
    page = Page(folder / "report.html")
    assert not {"script", "img", "b", "i", "u"} & set(page.tags)
    texts = [text for text in page.texts if text.strip()]
    assert texts.count("user") == 3
    start = texts.index("assistant reasons")
    assert texts[start + 1 : start + 8] == [
        *("<u>", "assistant calls <i>", '{"x": "<b>"}'),
        *("tool <i>", "<script>", "assistant", "<img src=x>"),
    ]
