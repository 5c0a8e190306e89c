"""Write one HTML page about some runs. The page has no script, and loads nothing."""

from collections.abc import Iterator, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2

from objectives_core.checkpoint.run_log import RunLog, as_rows, format_value
from objectives_core.data.messages import REASONING
from objectives_core.errors import UsageError, as_usage_error, printable
from objectives_core.tools.charts import chart, stroke
from objectives_core.tools.thumbnails import Thumbnails, is_logged_images

Table = list[list[Any]]  # A cell is text, or a list of thumbnails.

_HEADLINES = ("loss", "reward", "kl", "rewards/accuracies", "rewards/margins", "grad_norm")
_SAMPLES_PER_BATCH = 4
# Every version's page has this line near its start.
_MARKER = b"default-src 'none'; style-src 'unsafe-inline'\">\n<style>\n:root {"


def check_replaceable(path: Path) -> None:
    """Refuse to write over any file but an earlier report."""
    with as_usage_error(f"{path} cannot be written", OSError):
        if path.is_file() and path.stat().st_size:
            with path.open("rb") as file:
                if _MARKER not in file.read(1024).replace(b"\r", b""):
                    raise UsageError(
                        f"{path} is not a report. Move it, or choose another --output."
                    )


def write_page(
    path: Path, runs: Sequence[RunLog], comparison: Sequence[dict[str, Any]] = ()
) -> None:
    check_replaceable(path)
    logged = {name for run in runs for name in run.metric_names() if run.series(name)}
    headlines = [name for base in _HEADLINES for name in (base, f"eval_{base}") if name in logged]
    others = sorted(logged - {*headlines}, key=lambda name: (name.removeprefix("eval_"), len(name)))
    settings = [run.settings() for run in runs]
    common = {k: v for k, v in settings[0].items() if all(s.get(k) == v for s in settings)}
    differing = [{k: v for k, v in values.items() if k not in common} for values in settings]
    thumbnails = Thumbnails()
    samples = [(run.name, *_sample_completions(run, thumbnails)) for run in runs if run.completions]
    source = (files("objectives_core.tools") / "report.html.j2").read_text("utf-8")
    page = jinja2.Template(source, autoescape=True, trim_blocks=True, lstrip_blocks=True).render(
        title=runs[0].name if len(runs) == 1 else f"{len(runs)} runs",
        runs=runs,
        objectives={run.record.objective.name for run in runs},
        comparison=as_rows(comparison) if comparison else [],
        headline_metrics=headlines,
        other_metrics=others,
        held_out=_column_per_run(runs, [run.held_out() for run in runs]),
        differing_settings=_column_per_run(runs, differing),
        common_settings=[["setting", "value"], *([k, format_value(v)] for k, v in common.items())],
        completions=samples,
        chart=lambda metric: chart(metric, [(run.name, run.series(metric)) for run in runs]),
        stroke=stroke,
        printable=printable,
    )
    with as_usage_error(f"{path} cannot be written", OSError):
        path.write_text(page, encoding="utf-8", errors="backslashreplace")


def _column_per_run(runs: Sequence[RunLog], values: list[dict[str, Any]]) -> list[Sequence[str]]:
    header = ["", *(run.name for run in runs)]
    return [header, *zip(*as_rows(values), strict=True)] if any(values) else []


def _sample_completions(
    run: RunLog, thumbnails: Thumbnails
) -> tuple[Table, list[tuple[Table, Table]]]:
    """Tabulate a few completions of the first batch and of the last.

    An episode gets two tables of its own: its row and rewards, and its turns.
    """
    steps = [sample["step"] for sample in run.completions]
    samples = []
    for step in sorted({min(steps), max(steps)}):
        samples += [s for s in run.completions if s["step"] == step][:_SAMPLES_PER_BATCH]
    single = [s | {"prompt": _prompt_text(s["prompt"])} for s in samples if not _is_episode(s)]
    episodes = [_episode(s, thumbnails) for s in samples if _is_episode(s)]
    return _table(single, thumbnails) if single else [], episodes


def _table(samples: list[dict[str, Any]], thumbnails: Thumbnails) -> Table:
    table: Table = as_rows(samples)
    for row, sample in zip(table[1:], samples, strict=True):
        if is_logged_images(sample.get("images")):
            row[table[0].index("images")] = list(thumbnails(sample["images"]))
    return table


def _is_episode(sample: dict[str, Any]) -> bool:
    """A reward function may log a column of its own as `messages`."""
    turns = sample.get("messages")
    is_chat = isinstance(sample["prompt"], list) and isinstance(turns, list) and bool(turns)
    return is_chat and all(isinstance(t, dict) and "role" in t for t in sample["messages"])


def _episode(sample: dict[str, Any], thumbnails: Thumbnails) -> tuple[Table, Table]:
    facts = {k: v for k, v in sample.items() if k not in ("prompt", "completion", "messages")}
    turns = [row for turn in sample["prompt"] + sample["messages"] for row in _turn_rows(turn)]
    return _table([facts], thumbnails), [["turn", "text"], *turns]


def _turn_rows(message: dict[str, Any]) -> Iterator[list[str]]:
    role, calls = message["role"], message.get("tool_calls") or ()
    if thought := message.get(REASONING):
        yield [f"{role} reasons", format_value(thought)]
    if message.get("content") or not calls:
        label = f"{role} {message['name']}" if message.get("name") else role
        yield [label, format_value(_content_text(message.get("content")))]
    for function in (call.get("function", call) for call in calls):
        yield [f"{role} calls {function.get('name')}", format_value(function.get("arguments"))]


def _prompt_text(prompt: Any) -> str:
    if isinstance(prompt, str):
        return prompt
    return "\n".join(f"{turn['role']}: {_content_text(turn['content'])}" for turn in prompt)


def _content_text(content: Any) -> Any:
    """Join typed parts, with a label where an image stands."""
    if isinstance(content, list) and all(isinstance(p, dict) and "type" in p for p in content):
        return "".join(str(part.get("text", f"⟨{part['type']}⟩")) for part in content)
    return content
