"""Rule-based reward functions."""

import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any

from objectives_online.answers import is_correct

Reward = Callable[[list[Any]], list[float]]


def final_answer(completions: list[Any], answer: list[Any]) -> list[float | None]:
    """1 if the completion's final answer equals that of the column `answer`, else 0.

    The final answer is what the last `####`, `\\boxed{}` or `<answer>` marks, or else the last
    number. Tuples and expressions need math-verify. A row whose answer cannot be read gets None.
    """
    pairs = zip(completions, answer, strict=True)
    verdicts = (is_correct(_turns(completion)[-1], _expected(value)) for completion, value in pairs)
    return [None if verdict is None else float(verdict) for verdict in verdicts]


def regex(pattern: str, /) -> Reward:
    """regex:PATTERN gives 1 if the pattern is found in the completion, else 0.

    A dot also matches a newline. Use ^ and $ to match the whole text. An episode's text is the
    policy's turns, joined by newlines.
    """
    compiled = re.compile(pattern, re.DOTALL)

    def regex(completions: list[Any]) -> list[float]:
        return [
            float(compiled.search("\n".join(_turns(value))) is not None) for value in completions
        ]

    return _reading_whole_text(regex)


def length_penalty(free: str | int = 0, /) -> Reward:
    """-1 per 1,000 characters. With length_penalty:N, the first N characters are free."""
    free_characters = int(free)
    if free_characters < 0:
        raise ValueError("the number of free characters cannot be negative")

    def length_penalty(completions: list[Any]) -> list[float]:
        lengths = (sum(map(len, _turns(value))) for value in completions)
        return [min(0, free_characters - length) / 1000 for length in lengths]

    return _reading_whole_text(length_penalty)


def soft_overlong_punishment(max_completion_len: int, soft_punish_cache: int) -> Reward:
    """soft_overlong_punishment:MAX,CACHE falls from 0 at MAX - CACHE tokens to -1 at MAX.

    This is DAPO's overlong penalty, arXiv:2503.14476. Only the policy's own tokens count.
    """
    if not 0 <= soft_punish_cache <= max_completion_len:
        raise ValueError("CACHE must be from 0 to MAX")
    free = max_completion_len - soft_punish_cache

    def soft_overlong_punishment(completion_ids: list[list[int]]) -> list[float]:
        excess = (max(0, len(ids) - free) for ids in completion_ids)
        return [max(-1.0, -tokens / max(soft_punish_cache, 1)) for tokens in excess]

    return soft_overlong_punishment


def _reading_whole_text(reward: Reward) -> Reward:
    """Keep reasoning and tool calls in the text, even if the tokenizer can parse them out."""
    vars(reward)["reads_whole_text"] = True
    return reward


def _turns(completion: Any) -> list[str]:
    """Return what the policy wrote, by turn. A tool's or environment's text earns no reward."""
    if not (isinstance(completion, list) and completion and isinstance(completion[-1], dict)):
        return [_as_text(completion)]
    own = [turn for turn in completion if turn.get("role") not in ("user", "tool", "system")]
    return ["" if turn.get("content") is None else str(turn["content"]) for turn in own] or [""]


def _as_text(value: Any) -> str:
    """Return a conversation's last message, or a value as text (a float without an exponent)."""
    if _is_conversation(value):
        return str(value[-1]["content"])
    return format(Decimal(str(value)), "f") if isinstance(value, float) else str(value)


def _expected(value: Any) -> str:
    if isinstance(value, dict):
        key = "ground_truth" if "ground_truth" in value else "KEY"
        raise TypeError(f"`answer` is a dict. Name one value, with --column answer=COLUMN.{key}")
    if isinstance(value, list | tuple) and not _is_conversation(value):
        if len(value) > 1:
            raise TypeError("`answer` is a list of several values. Write it as one text")
        return _expected(value[0] if value else None)
    return "" if value is None else _as_text(value)


def _is_conversation(value: Any) -> bool:
    last = value[-1] if isinstance(value, list) and value else None
    return isinstance(last, dict) and "content" in last
