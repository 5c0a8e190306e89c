"""Rewards that need no model."""

import re
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from typing import Any

_NUMBER = re.compile(
    r"(?:(?<![\w)])[-\u2212]\$?)?"  # A sign, but not the minus of a difference.
    r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))"
    r"(?:\.\d+)?(?:/[1-9]\d*)?"
)
_MARK = re.compile(r"####(?=\W*\d|\s*\\)|\\boxed\{|<answer>")  # Not a Markdown heading's.
_FRACTION = re.compile(r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}")
_EXPRESSION = re.compile(r"\\(sqrt|pi|[dt]?frac)|\^")
_MOST_DIGITS = 100


def final_answer(completions: list[Any], answer: list[Any]) -> list[float | None]:
    """1 if the completion's final number is that of the column `answer`, else 0.

    The final number is the first after the last `####`, `\\boxed{` or `<answer>`, or without such
    a mark the last one. It does not apply to a row whose answer is not a number.
    """
    expected = [None if each is None else _final_number(_text(each)) for each in answer]
    return [
        None if number is None else float(_final_number(_text(completion)) == number)
        for completion, number in zip(completions, expected, strict=True)
    ]


def regex(pattern: str, /) -> Callable[[list[Any]], list[float]]:
    """As regex:PATTERN, 1 if the pattern is found in the completion, else 0.

    A dot matches a line break too. Use ^ and $ to ask for the whole text.
    """
    compiled = re.compile(pattern, re.DOTALL)

    def regex(completions: list[Any]) -> list[float]:
        return [float(compiled.search(_text(each)) is not None) for each in completions]

    return regex


def length_penalty(free: str | int = 0, /) -> Callable[[list[Any]], list[float]]:
    """-1 for each 1,000 characters; as length_penalty:N, the first N are free."""
    allowed = int(free)
    if allowed < 0:
        raise ValueError("the number of free characters cannot be negative")

    def length_penalty(completions: list[Any]) -> list[float]:
        return [min(0, allowed - len(_text(each))) / 1000 for each in completions]

    return length_penalty


def _text(value: Any) -> str:
    if isinstance(value, list) and value and isinstance(value[-1], dict):
        return str(value[-1]["content"])
    return format(Decimal(repr(value)), "f") if isinstance(value, float) else str(value)


def _final_number(text: str) -> Fraction | None:
    plain = _FRACTION.sub(r"\1/\2", text.replace("{,}", ",").replace("\\!", ""))
    *before, last = _MARK.split(plain)
    last = last.strip()
    if _EXPRESSION.search(last.partition("\n")[0] if before else last.rpartition("\n")[2]):
        return None
    numbers = _NUMBER.findall(last)
    if not numbers or len(written := numbers[0 if before else -1]) > _MOST_DIGITS:
        return None
    top, _, bottom = re.sub(r"[,$]", "", written).replace("\u2212", "-").partition("/")
    return Fraction(top) / int(bottom or 1)
