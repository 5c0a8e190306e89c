"""The table as an SVG chart: a panel for each kind of figure, and a bar for each job."""

from collections.abc import Sequence
from html import escape

from report import Figure, Report
from table import BENCHMARKS

_PANELS = {
    "speed_over_tuned": "Speed over tuned TRL",
    "memory_of_defaults": "Peak memory, of TRL's defaults",
    "necessary_share": "Necessary work, of the product rate",
    "speed_over_plain": "Speed over plain, float32",
    "auto_over_plain": "Speed over plain, bf16",
    "auto_memory_of_plain": "Peak memory, of plain, bf16",
}
_LABELS, _PANEL, _BAR, _ROW, _TOP = 140, 250, 175, 26, 30
_MET, _MISSED = "#0072b2", "#d55e00"


def chart(reports: Sequence[Report]) -> str:
    rows = [{figure.name: figure for figure in report.figures()} for report in reports]
    panels = [name for name in _PANELS if any(name in row for row in rows)]
    parts = [
        _text(8, _TOP + _ROW * row + 14, BENCHMARKS[report.job.benchmark].title)
        for row, report in enumerate(reports)
    ]
    for column, name in enumerate(panels):
        left = _LABELS + _PANEL * column
        figures = {number: row[name] for number, row in enumerate(rows) if name in row}
        ends = (max(f.value, f.least or f.most or 0, *f.spread or ()) for f in figures.values())
        scale = _BAR / max(ends)
        parts.append(_text(left, 18, _PANELS[name]))
        parts += [_bar(f, left, _TOP + _ROW * row, scale) for row, f in figures.items()]
    width, height = _LABELS + _PANEL * max(len(panels), 2), _TOP + _ROW * len(reports) + 26
    key = "Whiskers: the range over steps. Black marks: targets. Orange: missed."
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" '
        f'font-family="sans-serif" font-size="12">'
        f'<path d="M0 0H{width}V{height}H0z" fill="#fff"/>\n'
        + "\n".join([*parts, _text(8, height - 8, key), "</svg>\n"])
    )


def _bar(figure: Figure, left: int, top: int, scale: float) -> str:
    def x(value: float) -> float:
        return round(left + value * scale, 1)

    colour = _MET if figure.met else _MISSED
    parts = [f'<path d="M{left} {top + 2}H{x(figure.value)}v16H{left}z" fill="{colour}"/>']
    if figure.spread:
        low, high = map(x, figure.spread)
        parts.append(f'<path d="M{low} {top + 10}H{high}" stroke="#999" stroke-width="3"/>')
    if target := figure.least or figure.most:
        parts.append(f'<path d="M{x(target)} {top}v20" stroke="#000" stroke-width="2"/>')
    value = "<" * figure.bound + f"{figure.value:.2f}"
    return "".join([*parts, _text(left + _BAR + 8, top + 14, value)])


def _text(x: float, y: float, text: str) -> str:
    return f'<text x="{x}" y="{y}">{escape(text)}</text>'
