"""Show the first rows exactly as training would see them, for `objectives preview`."""

from dataclasses import asdict
from itertools import groupby
from typing import Any

import click
import numpy as np
import torch

from objectives_core.config.files import apply_config_file
from objectives_core.config.settings import DataSettings
from objectives_core.contract.schema import SCORED_KINDS, Kind, data_fields
from objectives_core.contract.tokens import Tokens, TokenSequence, rows_of
from objectives_core.data import summary
from objectives_core.data.dataset import TokenDataset
from objectives_core.data.loader import Split
from objectives_core.errors import printable
from objectives_core.training.console import Console
from objectives_core.training.run_spec import Process, RunSpec


def build_preview(name: str | None, typed: dict[str, Any], count: int) -> dict[str, Any]:
    console = Console()
    name, values = apply_config_file(name, typed, DataSettings, console.warn)
    settings = DataSettings.of(**values)
    spec = RunSpec.resolve(name, settings, Process(console))
    dataset = spec.read(settings.data, rows_needed=count)
    split = Split.whole(dataset)
    for line in summary.describe(split, "Reading"):
        console.say(line)
    sources = summary.by_source(split)
    first = zip(sources, split.by_source(), strict=True)
    names = {int(index): source["name"] for source, indices in first for index in indices[:count]}
    rows = []
    for index in names:
        batch, fields = TokenDataset.collate(dataset, [index], torch.device("cpu")), {}
        for field in data_fields(type(batch)):
            value = getattr(batch, field.name)
            if isinstance(value, Tokens):
                scored = field.kind in SCORED_KINDS
                shown = [_describe(s, spec.tokenizer, scored) for s in rows_of(value)[0]]
                value = shown if field.kind is Kind.COMPLETION_LIST else shown[0]
            else:
                value = value[0] if field.kind is Kind.TEXT else value[0].tolist()
            fields[field.name] = value
        rows.append(
            {"row": index + 1, "fields": fields} | ({"source": names[index]} if sources[1:] else {})
        )
    preview = {"objective": name, "counts": dataset.report.counts(), "rows": rows}
    return preview | ({"sources": sources} if sources[1:] else {})


def _describe(sequence: TokenSequence, tokenizer: Any, scored: bool) -> dict[str, Any]:
    ids = sequence.ids.tolist()
    loss_mask = np.isin(range(len(ids)), sequence.scored if scored else []).tolist()
    image_at = {at: x for x in sequence.images for at in range(x.start, x.end)}
    runs = groupby(range(len(ids)), key=lambda at: (loss_mask[at], image_at.get(at)))
    described = {
        "ids": ids,
        "tokens": tokenizer.convert_ids_to_tokens(ids),
        "scored": loss_mask,
        "spans": [
            {"scored": flag, "text": tokenizer.decode([ids[at] for at in run])}
            | ({"image": asdict(image)} if image else {})
            for (flag, image), run in runs
        ],
    }
    return described | ({"images": list(map(asdict, sequence.images))} if sequence.images else {})


def render_preview(preview: dict[str, Any]) -> str:
    lines = ["Scored tokens stand between ⟦ and ⟧."]
    for row in preview["rows"]:
        for name, value in row["fields"].items():
            is_replies = isinstance(value, list) and all(isinstance(x, dict) for x in value)
            for item in value if is_replies else [value]:
                source = f" ({printable(row['source'])})" if "source" in row else ""
                title = f"\nRow {row['row']}{source}, {name}"
                if isinstance(item, dict):
                    title += f" ({len(item['ids'])} tokens, {sum(item['scored'])} scored)"
                    text = "".join(map(_render_span, item["spans"]))
                else:
                    text = printable(str(item))
                lines += [click.style(title, bold=True), text]
    counts = "{read} rows read: {kept} kept, {cut} cut, {dropped} dropped."
    lines.append("")
    for source in preview.get("sources", []):
        lines.append(f"{printable(source['name'])}: {counts.format(**source)}")
    return "\n".join([*lines, counts.format(**preview["counts"])])


def _render_span(span: dict[str, Any]) -> str:
    if image := span.get("image"):
        label = f"⟨image {printable(image['path'])}: {image['end'] - image['start']} tokens⟩"
        return click.style(label, fg="cyan")
    text = printable(span["text"])
    return click.style(f"⟦{text}⟧", fg="green") if span["scored"] else text
