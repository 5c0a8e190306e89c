"""Validate a cell that holds text or a conversation, and normalise its messages."""

import ast
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from objectives_core.errors import suggest

Message = dict[str, Any]
Conversation = list[Message]

REASONING = "reasoning_content"
TURN_WEIGHT = "weight"
"""A parsed assistant message has this key, with the value 0, if it is only context."""
PREFILL = "prefill length"
"""A message key: this many characters of the content came with the prompt."""
IMAGES = "images in the content"
"""A message key: a tuple with the source of each `IMAGE_MARK` in the content, in order."""
IMAGE_MARK = "\ufdd0"  # Unicode keeps this code point for a program's own use.
RESULT_LINKS = ("tool_call_id", "name")
"""These keys only tie a tool's result to its call, which the order of the messages does too."""

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    "human": "user",
    **dict.fromkeys(("gpt", "model", "function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "ipython", "tool_response"), "tool"),
}
CONTENT_KEYS = ("content", "value", "parts", "refusal")
_REASONING_KEYS = (REASONING, "thinking", "reasoning")
# The names that other trainers give to a turn's weight. torchtune's `masked` is the inverse.
_WEIGHT_KEYS = (
    *(TURN_WEIGHT, "loss_weight", "loss_scale", "loss_mask", "step_loss_mask", "loss"),
    *("train", "training", "trainable", "masked"),
)
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
IMAGE_PARTS = ("image", "image_url", "input_image")
_IMAGE_KEYS = ("image", "image_url", "url", "path", "base64", "source", "value", "index")
_REASONING_PARTS = ("reasoning", "reasoning_text", "thinking")
# The start of a message or a list of them, written out as JSON or as Python prints it.
_WRITTEN_MESSAGES = re.compile(r"""\s*\[?\s*\{\s*['"](role|content|from|value)['"]\s*:""", re.I)
_SPEAKER = re.compile(rf"""['"](role|from)['"]\s*:\s*['"]({"|".join(_ROLES)})['"]""", re.I)


def text_or_conversation(value: Any, field: str) -> str | Conversation:
    """Return text as it is, and one or more messages as `role` and `content` dicts."""
    if isinstance(value, str):
        if not (_WRITTEN_MESSAGES.match(value) and _SPEAKER.search(value)):
            return value
        value = _parse_written_messages(value, field)
    turns = [value] if isinstance(value, Mapping) else value
    if not isinstance(turns, list | tuple):
        raise ValueError(f"'{field}' must be text or a list of messages, not {value!r:.60}")
    if not turns:
        raise ValueError(f"'{field}' is an empty list; it needs at least one message")
    conversation: Conversation = []
    for number, turn in enumerate(turns, 1):
        speaker, messages = _parse_turn(turn, where := f"message {number} of '{field}'")
        if speaker == "tool_call" and conversation and conversation[-1]["role"] == "assistant":
            # ms-swift writes each call of a turn as a message of its own.
            _add_calls(conversation[-1], messages.pop(0), where)
        conversation += messages
    return conversation


def is_scored(message: Message) -> bool:
    return message["role"] == "assistant" and TURN_WEIGHT not in message


def is_prefill(message: Message) -> bool:
    """Whether a prompt that ends with this message ends in the middle of the assistant's turn."""
    return message["role"] == "assistant" and "tool_calls" not in message


def join_turns(prompt: Conversation, reply: Conversation) -> Conversation:
    """Append a reply to its prompt. It continues the prompt's last turn if that is a prefill."""
    if not (prompt and is_prefill(start := prompt[-1]) and reply[0]["role"] == "assistant"):
        return prompt + reply
    if start["content"] and REASONING in reply[0]:
        raise ValueError(
            "the prompt starts the assistant's answer, so the reply's reasoning has no place "
            "before it; remove one of the two"
        )
    start = {key: value for key, value in start.items() if key != TURN_WEIGHT}
    turn = start | reply[0] | {"content": start["content"] + reply[0]["content"]}
    if REASONING in start:
        turn[REASONING] = start[REASONING] + reply[0].get(REASONING, "")
    if start["content"] or REASONING not in reply[0]:
        turn[PREFILL] = len(start["content"])
    return [*prompt[:-1], turn, *reply[1:]]


def _parse_written_messages(text: str, field: str) -> Any:
    """Parse messages that are written as text, as they must be in CSV."""
    for read in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError):
            return read(text.strip())
    raise ValueError(f"'{field}' looks like messages, but is not valid JSON; write them as JSON")


def tool_list(value: Any) -> list[Any] | None:
    """Return tools in the form that chat templates expect; ShareGPT omits the outer object."""
    tools = parse_json(value, "'tools'")
    if not tools:
        return None
    if isinstance(tools, list):
        tools = [parse_json(tool, "an entry of 'tools'") for tool in tools]
    if not isinstance(tools, list) or not all(isinstance(tool, Mapping) for tool in tools):
        raise ValueError(f"'tools' must be a list of objects, not {tools!r:.60}")
    return [tool if "function" in tool else _wrap_tool(tool) for tool in tools]


def _wrap_tool(tool: Mapping[str, Any]) -> dict[str, Any]:
    function = {"parameters" if key == "input_schema" else key: v for key, v in tool.items()}
    return {"type": "function", "function": function}


def parse_json(value: Any, what: str) -> Any:
    """Parse a value if it is text: tables often hold nested values as JSON."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value) if value.strip() else None
    except json.JSONDecodeError as error:
        raise ValueError(f"{what} is not valid JSON ({error.msg})") from None


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _parse_turn(turn: Any, where: str) -> tuple[str, Conversation]:
    """Return the role as written, and the message. Tool results in it become their own messages."""
    if not isinstance(turn, Mapping):
        raise ValueError(f"{where} must have a 'role' and 'content', but is {turn!r:.60}")
    rest = {_normalize_key(key): value for key, value in turn.items() if value is not None}
    speaker = str(rest.pop("role", None) or rest.pop("from", "")).strip().lower()
    if not speaker:
        raise ValueError(f"{where} has no 'role' (or 'from')")
    if speaker not in _ROLES:
        raise ValueError(f"{where} has the role '{speaker}'. {suggest(speaker, _ROLES)}")
    role, content = _ROLES[speaker], _pop_first(rest, CONTENT_KEYS)
    calls = rest.pop("tool_calls", None) or rest.pop("function_call", None)
    if speaker in ("function_call", "tool_call") and not calls:
        calls, content = content, None
    calls = parse_json(calls, f"the tool call in {where}") or []
    reasoning = _pop_first(rest, _REASONING_KEYS)
    if content is None and not calls and not reasoning:
        raise ValueError(f"{where} has no 'content' (or 'value')")
    if role == "tool" and not isinstance(content, str) and not _is_typed_parts(content):
        content = to_json(content)

    parts = _Parts(where)
    parts.read("" if content is None else content, parts.texts)
    parts.read(reasoning or "", parts.thoughts)
    calls = [*(calls if isinstance(calls, list) else [calls]), *parts.calls]
    message: Message = {"role": role, "content": "".join(parts.texts)}
    if parts.images:
        message[IMAGES] = tuple(parts.images)
    if thought := "".join(parts.thoughts):
        message[REASONING] = thought
    if calls:
        message["tool_calls"] = [_parse_tool_call(call, where) for call in calls]
    weight = _pop_weight(rest, role, where)
    responses = rest.pop("tool_responses", [])
    message |= rest | parts.unread | weight
    if responses:  # Gemma's form: the calls, their results and the reply in one message.
        results = [_tool_response(response, where) for response in responses]
        reply = {"role": role, "content": message["content"]} | weight
        return speaker, [message | {"content": ""}, *results, *[reply] * bool(reply["content"])]
    only_results = parts.results and message == {"role": role, "content": ""}
    return speaker, [*parts.results, *[message] * (not only_results)]


def _normalize_key(name: Any) -> str:
    plain = str(name).strip().lower()
    return plain if plain in ("role", "content", "from", "value") else str(name)


def _pop_first(values: dict[str, Any], keys: tuple[str, ...]) -> Any:
    """Pop one value that has several names. A second, different one stays, to be reported."""
    present = [values[key] for key in keys if key in values]
    value = next(filter(None, present), present[0] if present else None)
    for key in keys:
        if key in values and values[key] in (value, ""):
            del values[key]
    return value


def _pop_weight(values: dict[str, Any], role: str, where: str) -> Message:
    """Pop a turn's weight. One that asks to score another role stays, to be reported."""
    weight: Message = {}
    for key in [key for key in _WEIGHT_KEYS if key in values]:
        word = str(values[key]).strip().lower().removesuffix(".0")
        is_on = {"1": True, "true": True, "0": False, "false": False}.get(word)
        is_context = is_on is (key == "masked")
        if role == "assistant" and is_on is None:
            raise ValueError(
                f"{where} sets '{key}' to {values[key]!r:.40}, but a turn is either scored or "
                "not. Use 1 or 0, or weight the whole row with a 'weight' column"
            )
        if role == "assistant" or is_context:
            del values[key]
        if role == "assistant" and is_context:
            weight[TURN_WEIGHT] = 0
    return weight


def _add_calls(message: Message, calling: Message, where: str) -> None:
    if is_scored(message) != is_scored(calling):
        raise ValueError(f"{where} is in the turn of the message before it; give both one weight")
    calls = message.setdefault("tool_calls", [])
    calls += calling.pop("tool_calls", [])
    for key in ("content", REASONING):
        if key in calling:
            calling[key] = message.get(key, "") + calling[key]
    message |= calling


def _is_typed_parts(content: Any) -> bool:
    """Tell content parts from a tool's result that happens to be a list."""
    media = (*IMAGE_PARTS, "audio", "video")
    return isinstance(content, list) and all(
        isinstance(part, Mapping)
        and (part.get("type") in (*_TEXT_PARTS, *media) or part.keys() == {"text"})
        for part in content or [None]
    )


class _Parts:
    """Sorts the typed parts of a message's content into text, images, reasoning and tool use."""

    def __init__(self, where: str) -> None:
        self._where = where
        self.texts: list[str] = []
        self.thoughts: list[str] = []
        self.images: list[Any] = []
        self.calls: list[Any] = []
        self.results: Conversation = []
        self.unread: Message = {}

    def read(self, content: Any, into: list[str]) -> None:
        for part in content if isinstance(content, list | tuple) else [content]:
            if isinstance(part, str):
                into.append(part)
            elif isinstance(part, Mapping):
                rest = {key: value for key, value in part.items() if value is not None}
                self._read_part(rest, into)
                self.unread |= {f"content.{key}": value for key, value in rest.items()}
            else:
                raise ValueError(f"the content of {self._where} must be text, not {content!r:.60}")

    def _read_part(self, part: dict[str, Any], into: list[str]) -> None:
        """Pop what is read from the part."""
        untyped = "image" if part.keys() == {"image"} else "text"  # Qwen's parts have no type.
        given, kind = f"{part!r:.60}", str(part.pop("type", untyped))
        if kind in ("tool_use", "tool_call"):
            call = part.pop("value", None) or {k: part.pop(k) for k in list(part)}
            self.calls.append(parse_json(call, f"the tool call in {self._where}"))
        elif kind == "tool_result":
            result = {"role": "tool", "tool_call_id": part.pop("tool_use_id", None)}
            result["content"] = _pop_first(part, ("content", "value")) or ""
            self.results += _parse_turn(result, self._where)[1]
        elif kind in IMAGE_PARTS:
            key = next((key for key in _IMAGE_KEYS if key in part), None)
            self.images.append({key: part.pop(key)} if key == "base64" else key and part.pop(key))
            self.texts.append(IMAGE_MARK)
        elif kind not in (*_TEXT_PARTS, *_REASONING_PARTS):
            raise ValueError(
                f"{self._where} has a part of type {kind!r:.40}, but only text, images, "
                "reasoning, tool calls and their results can be read; remove it"
            )
        elif (text := _pop_first(part, ("text", "value", "content", kind))) is None:
            raise ValueError(f"the content of {self._where} must be text, not {given}")
        else:
            is_thought = part.pop("thought", False) or kind in _REASONING_PARTS
            self.read(text, self.thoughts if is_thought else into)


def _tool_response(response: Any, where: str) -> Message:
    if not isinstance(response, Mapping) or "response" not in response:
        raise ValueError(f"each of the 'tool_responses' in {where} needs a 'response'")
    rest = {key: value for key, value in response.items() if key != "response"}
    return _parse_turn(rest | {"role": "tool", "content": response["response"]}, where)[1][0]


def _parse_tool_call(call: Any, where: str) -> dict[str, Any]:
    call = parse_json(call, f"the tool call in {where}")
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise ValueError(f"{where} has a tool call without a 'name'")
    rest = {key: value for key, value in function.items() if value is not None}
    # Chat templates expect the arguments as an object; given text, they quote it twice.
    arguments = _pop_first(rest, ("arguments", "parameters", "input", "args"))
    arguments = parse_json(arguments, f"a tool call's 'arguments' in {where}")
    with suppress(ValueError):
        while isinstance(arguments, str):  # It was encoded more than once.
            arguments = json.loads(arguments)
    outer = dict(call) if "function" in call else {"type": "function"}
    if "function" not in call and "id" in rest:
        outer["id"] = rest.pop("id")
    return {"type": "function"} | outer | {"function": rest | {"arguments": arguments or {}}}


def content_parts(message: Message) -> list[dict[str, Any]]:
    """Return the content as typed parts, as transformers has them. An image part has no source."""
    if IMAGES not in message:
        return [{"type": "text", "text": message["content"]}]
    pieces = filter(None, re.split(f"({IMAGE_MARK})", message["content"]))
    return [{"type": "image"} if x == IMAGE_MARK else {"type": "text", "text": x} for x in pieces]


def as_plain_text(conversation: Conversation) -> str:
    """Join the messages into a prompt for a model with no chat template."""
    return "".join(f"{calls_as_text(message)['content']}\n\n" for message in conversation)


def calls_as_text(message: Message) -> Message:
    """Move a message's tool calls into its content, for a template that would drop them."""
    calls = [to_json(call["function"]) for call in message.get("tool_calls", ())]
    content = "\n".join(filter(None, [message["content"], *calls]))
    return {key: v for key, v in message.items() if key != "tool_calls"} | {"content": content}
