"""Rows for self-distillation: build the teacher's prompt from a prompt and a demonstration."""

import ast
import json
from contextlib import suppress
from functools import cache
from typing import Any, ClassVar

from objectives_core import Prompt, Schema, Text, Tokens, column

_CHATS = ("messages", "conversations")
_ANSWERS = ("completion", "answer", "response")
_MESSAGE_TEXTS = ("reasoning_content", "thinking", "content", "value", "text")


class Privileged(Schema):
    """A prompt, and what only the teacher is shown: by default, the row's own answer."""

    prompt: Prompt = column(*_CHATS, "question")
    teacher_prompt: Prompt
    privileged_context: Text = column(*_ANSWERS, default="")
    sampled: Tokens | None = None
    template: ClassVar[str] = "{prompt}\n\n{privileged_context}"

    @classmethod
    def from_row(cls, row: dict[str, Any]) -> dict[str, Any]:
        """Unless the row has a `teacher_prompt`, put its context in the last user message."""
        name = next((name for name in (*_CHATS, "prompt", "question") if name in row), "prompt")
        prompt, answer = _messages_or_text(row[name]), []
        if name in _CHATS and isinstance(prompt, list):
            end = max((n + 1 for n, turn in enumerate(prompt) if _is_user(turn)), default=0)
            prompt, answer = prompt[:end], prompt[end:]
        given = next((row[key] for key in ("privileged_context", *_ANSWERS) if key in row), answer)
        context = _text(_messages_or_text(given))
        filled = row | {"prompt": prompt, "privileged_context": context}
        if "teacher_prompt" in row:
            return filled
        if not context.strip():
            raise ValueError(
                "it has nothing to show the teacher. Give it a 'privileged_context', a "
                "'completion' or an assistant's reply, or name another column with "
                "--column privileged_context=COLUMN"
            )
        is_chat = isinstance(prompt, list)
        if is_chat and not (prompt and _is_user(prompt[-1])):
            raise ValueError(f"'{name}' must end with the user's message")
        request, images = _without_images(prompt[-1]) if is_chat else (prompt, [])
        text = cls.template.format(prompt=_text(request), privileged_context=context)
        content = [*images, {"type": "text", "text": text}] if images else text
        seen: Any = [*prompt[:-1], {"role": "user", "content": content}] if is_chat else text
        if is_chat and "images" in prompt[-1]:
            seen[-1]["images"] = prompt[-1]["images"]
        return filled | {"teacher_prompt": seen}

    @classmethod
    def example_rows(cls) -> list[dict[str, Any]]:
        answers = {
            "Name a colour:": "red",
            "Name a city:": "Paris",
            "2+2=": "4",
            "Why?": "Because.",
        }
        return [{"prompt": prompt, "completion": answer} for prompt, answer in answers.items()]


@cache
def with_template(template: str) -> type[Privileged]:
    return type("Privileged", (Privileged,), {"template": template})


def _messages_or_text(cell: Any) -> Any:
    """Parse messages in a cell of a table, which are JSON or as Python prints them."""
    if isinstance(cell, str) and cell.lstrip().startswith("["):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError):
                if any(map(_role, messages := parse(cell.strip()))):
                    return messages
    return [cell] if _role(cell) else cell


def _without_images(turn: dict[str, Any]) -> tuple[dict[str, Any], list[Any]]:
    """Take the image parts out of a message, and return both."""
    if not isinstance(parts := turn.get("content"), list):
        return turn, []
    images = [x for x in parts if isinstance(x, dict) and "image" in str(x.get("type", list(x)))]
    return turn | {"content": [x for x in parts if x not in images]}, images


def _role(turn: Any) -> str:
    return str(turn.get("role") or turn.get("from") or "") if isinstance(turn, dict) else ""


def _is_user(turn: Any) -> bool:
    return _role(turn).lower() in ("user", "human")


def _text(value: Any) -> str:
    """Write out messages and their parts, a line each. Anything else is as Python prints it."""
    if isinstance(value, list) and all(_role(x) or _is_part(x) for x in value):
        return "\n".join(filter(None, map(_text, value)))
    if _role(value) or _is_part(value):
        texts = [_text(value[key]) for key in _MESSAGE_TEXTS if value.get(key)]
        return "\n".join(texts + [json.dumps(call) for call in value.get("tool_calls") or ()])
    return str(value)


def _is_part(value: Any) -> bool:
    return isinstance(value, dict) and value.get("type") in ("text", "thinking")
