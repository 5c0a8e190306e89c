"""Check a cell that holds text or a conversation, and bring conversations to one form."""

import json
from collections.abc import Mapping
from typing import Any

from objectives_core.errors import suggest

Message = dict[str, Any]
Conversation = list[Message]

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    # ShareGPT's names.
    "human": "user",
    "gpt": "assistant",
    "function_call": "assistant",
    "observation": "tool",
}


def text_or_conversation(value: Any, field: str) -> str | Conversation:
    """Text stays text; a message or a list of them becomes `role` and `content` dicts."""
    if isinstance(value, str):
        return value
    turns = [value] if isinstance(value, Mapping) else value
    if not isinstance(turns, list | tuple):
        raise ValueError(f"'{field}' must be text or a list of messages, not {value!r:.60}")
    if not turns:
        raise ValueError(f"'{field}' is an empty list; it needs at least one message")
    return [_message(turn, f"message {n} of '{field}'") for n, turn in enumerate(turns, 1)]


def parse_json(value: Any, what: str) -> Any:
    """Tables often hold nested values as JSON text."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value) if value.strip() else None
    except json.JSONDecodeError as error:
        raise ValueError(f"{what} is not valid JSON ({error.msg})") from None


def _message(turn: Any, where: str) -> Message:
    if not isinstance(turn, Mapping):
        raise ValueError(f"{where} must have a 'role' and 'content', but is {turn!r:.60}")
    message = {key: value for key, value in turn.items() if value is not None}
    speaker = str(message.pop("role", None) or message.pop("from", "")).strip().lower()
    if not speaker:
        raise ValueError(f"{where} has no 'role' (or 'from')")
    if speaker not in _ROLES:
        raise ValueError(f"{where} has the role '{speaker}'. {suggest(speaker, _ROLES)}")
    content = message.pop("content") if "content" in message else message.pop("value", None)
    if speaker == "function_call":
        calls = parse_json(content, where)
        calls = calls if isinstance(calls, list) else [calls]
        message["tool_calls"], content = [{"type": "function", "function": c} for c in calls], None
    if calls := message.pop("tool_calls", None):
        message["tool_calls"] = [_tool_call(call, where) for call in calls]
        content = content or ""
    if message.get("weight", 1) != 1:
        raise ValueError(f"{where} has a 'weight', but every assistant turn counts the same")
    return {"role": _ROLES[speaker], "content": _text(content, where), **message}


def _tool_call(call: Any, where: str) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or "name" not in function:
        raise ValueError(f"{where} has a tool call without a 'name'")
    # Chat templates expect the arguments as an object; given text, they quote it twice.
    arguments = parse_json(function.get("arguments"), f"a tool call's 'arguments' in {where}")
    outer = dict(call) if "function" in call else {"type": "function"}
    return outer | {"function": {**function, "arguments": arguments or {}}}


def _text(content: Any, where: str) -> str:
    if isinstance(content, str):
        return content
    if content is None:
        raise ValueError(f"{where} has no 'content' (or 'value')")
    if isinstance(content, list) and all(
        isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content
    ):
        return "".join(part["text"] for part in content)
    raise ValueError(f"the content of {where} must be text, not {content!r:.60}")


def with_tools_as_text(conversation: Conversation, tools: Any) -> Conversation:
    """For a chat template that would drop them: tools and calls as JSON inside the messages."""
    written = []
    for message in conversation:
        calls = [_dump(call["function"]) for call in message.get("tool_calls", ())]
        content = "\n".join(filter(None, [message["content"], *calls]))
        written.append({k: v for k, v in message.items() if k != "tool_calls"})
        written[-1]["content"] = content
    if tools:
        if written[0]["role"] != "system":
            written.insert(0, {"role": "system", "content": ""})
        written[0]["content"] = f"{written[0]['content']}\n\nTools: {_dump(tools)}".lstrip()
    return written


def _dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
