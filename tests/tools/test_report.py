"""The HTML page that `objectives report` writes."""

import base64
import io
import json
import re
import shutil

from click.testing import CliRunner
from PIL import Image

import objectives_core as oc
from html_page import Page
from objectives_core.cli.main import cli
from support import ROOT
from tiny import Echo, user
from tiny_vlm import make_vlm, picture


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


def test_a_report_shows_a_few_thumbnails_and_outlives_their_files(train, tmp_path):
    paths = [tmp_path / f'"<b>{n}.png' for n in range(5)]
    for seed, path in enumerate(paths):
        picture(seed, (300, 150)).save(path)
    parts = [*[{"type": "image"}] * 5, {"type": "text", "text": "Look."}]
    rows = [{"prompt": [user(parts)], "images": list(map(str, paths))}]
    options = {"reward": "length_penalty", "set": {"num_generations": 2, "max_new_tokens": 2}}
    folder = train("grpo", model=make_vlm("llava", tmp_path / "vlm"), data=rows, **options).output

    def thumbnails():
        assert run("report", folder).exit_code == 0
        found = re.findall('<img src="data:image/jpeg;base64,(.*?)"', report.read_text())
        return [Image.open(io.BytesIO(base64.b64decode(data))).size for data in found]

    report = folder / "report.html"
    assert thumbnails() == [(128, 64)] * 8
    paths[0].unlink()
    picture(9).save(paths[1])
    assert len(thumbnails()) == 4
    page = Page(report)
    assert "b" not in page.tags
    assert sum(text.endswith("⟨image⟩Look.") for text in page.texts) == 2
    for note in ("can no longer be read", "has changed", "1 not shown"):
        assert sum(note in text for text in page.texts) == 2
