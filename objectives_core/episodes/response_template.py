"""Derive a transformers response template from how a chat template writes calls and reasoning.

Each *call format* looks for its own syntax in a rendered probe call. What surrounds that syntax,
in one call and between two, gives the markers. The caller keeps a result only if it round-trips.
"""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from objectives_core.data.chat_template import USER, ChatOptions
from objectives_core.data.messages import REASONING, Message
from objectives_core.episodes.observations import MARKUP, Observations, shared_end, shared_start

Spec = dict[str, Any]

_THOUGHT, _CONTENT, _ID = "zqthought", "zqcontent", "zqcallid0"
_NAMES, _KEYS, _VALUES = ("zqfirst", "zqsecond"), ("zqkeya", "zqkeyb"), ("zqvala", "zqvalb")
_PROBE_WORD = re.compile(r"zq[a-z]+\d?")
_NAME = r"(?P<name>[\w./-]++)"
_NAMED_CALL = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}

_TYPES = {"count": "integer", "exact": "boolean", "items": "array", "rate": "number"}
_TYPES |= {"table": "object", "text": "string", "zip": "string"}
_ARGUMENTS = {"count": 3, "exact": True, "items": ["a", "b"], "rate": 0.5, "table": {"name": 1}}
_ARGUMENTS |= {"text": 'Say "é", {x}\n  and <b>.', "zip": "10115"}
PROBE_TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": "f",
            "parameters": {
                "type": "object",
                "properties": {k: {"type": kind, "description": k} for k, kind in _TYPES.items()},
                "required": [],
            },
        },
    }
    for name in _NAMES
]


@dataclass(frozen=True)
class _Syntax:
    """Where a call's own syntax is in a turn, and its `tool_calls` field given the markers."""

    start: int
    end: int
    field: Callable[[str, str], Spec]
    holds_all_calls: bool = False


class TemplateProbe:
    def __init__(self, observations: Observations, tool_names: list[str]) -> None:
        self._observations, self._tool_names = observations, [*tool_names, *_NAMES]
        template = observations.template
        self._parallel = template.shows_parallel_calls or not template.shows_calls
        self._options = ChatOptions(PROBE_TOOLS)
        self._prompt = observations.render([USER], self._options, prompt=True)

    def candidates(self) -> Iterator[Spec]:
        """Yield a response template for each call format that the rendered calls resemble."""
        calls = [(name, dict(zip(_KEYS, _VALUES, strict=True))) for name in _NAMES]
        one, two = (self._turn(_calling(calls[:n]))[1] for n in (1, 1 + self._parallel))
        plain = self._turn({"role": "assistant", "content": _CONTENT})[1]
        opening, closing, thinking = self._reasoning(_calling(calls[:1]))
        fields: Spec = {"content": {"repeats": True, "join": "", "content_args": {"strip": False}}}
        # The parser consumes a field's `close`, which keeps the template's tags out of the content.
        turn_end = self._observations.turns.last_closing
        turns = _PROBE_WORD.sub("\n", "\n".join([plain, two, thinking, turn_end]))
        if tags := re.findall(rf"(?:{MARKUP.pattern})\w*", turns):
            fields["content"]["close"] = tags
        anchor = r"\Z"
        if opening:
            fields[REASONING] = {"open": opening, "close": closing, "repeats": True, "join": "\n"}
            # All that the generation prompt writes of a turn is the opening of its reasoning.
            anchor = rf"\A.+?(?={re.escape(opening)}\s*\Z|\Z)"
            if closing in one.partition(_NAMES[0])[0]:  # An empty thought comes first.
                one, two = (text.partition(closing)[2] for text in (one, two))
        for find in (self._json_call, _python_calls, _named_json, _named_tags):
            with suppress(ValueError):  # The calls are not in this format.
                for field in self._call_fields(find, one, two):
                    calls_field = {"tool_calls": field | {"repeats": True}}
                    yield {"start_anchor_pattern": anchor, "fields": fields | calls_field}

    def examples(self) -> Iterator[tuple[str, str, list[Message]]]:
        """Yield the prompt, the reply and the calls of turns that a response template must read."""
        calls = [(_NAMES[0], _ARGUMENTS), (_NAMES[1], {})]
        for made in ([], calls[:1], calls[1:], *[calls] * self._parallel):
            message = _calling(made) if made else {"role": "assistant", "content": _CONTENT}
            yield *self._turn(message), [{"name": name, "arguments": a} for name, a in made]

    def _turn(self, message: Message) -> tuple[str, str]:
        """Render a turn. Return what the prompt holds of the text, and what a policy writes."""
        observations = self._observations
        text = observations.render([USER, message], self._options)
        text = text.removesuffix(observations.turns.idle_header)
        prompt = shared_start(text, self._prompt)
        reply = text[len(prompt) :]
        if "tool_calls" in message and observations.template.shows_calls:
            return prompt, observations.without_turn_end(reply)
        return prompt, reply.removesuffix(observations.turns.last_closing)

    def _reasoning(self, calling: Message) -> tuple[str, str, str]:
        """Return the markers around reasoning and a turn that has them, or three empty strings."""
        for message in ({"role": "assistant", "content": _CONTENT}, calling):
            prompt, reply = self._turn(message | {REASONING: _THOUGHT})
            before, found, after = reply.partition(_THOUGHT)
            if found and (closing := MARKUP.search(_PROBE_WORD.split(after)[0])):
                in_prompt = [prompt[tag.start() :] for tag in MARKUP.finditer(prompt)]
                if opening := (before.strip() or ["", *in_prompt][-1].strip()):
                    return opening, closing[0], reply
        return "", "", ""

    def _call_fields(self, find: Callable[[str, str], _Syntax], one: str, two: str) -> list[Spec]:
        call = find(one, _NAMES[0])
        opening, closing = one[: call.start], one[call.end :]
        if self._parallel and not call.holds_all_calls:
            # Markers around all the calls of a turn are not repeated between two of them.
            between = two[find(two, _NAMES[0]).end : find(two, _NAMES[1]).start]
            opening, closing = shared_end(opening, between), shared_start(closing, between)
        # Every turn may start as a call does, so a later tag may be the marker.
        starts = sorted({0, *(tag.start() for tag in MARKUP.finditer(opening))})
        return [call.field(opening[at:].strip(), closing.strip()) for at in starts]

    def _json_call(self, text: str, name: str) -> _Syntax:
        """`{"name": ..., "arguments": ...}`, or a list of these, under any keys."""
        for bracket in re.finditer(r"[\[{]", text[: text.rindex(name)]):
            with suppress(ValueError):
                value, end = json.JSONDecoder().raw_decode(text, bracket.start())
                call = value[0] if value and isinstance(value, list) else value
                if isinstance(call, dict) and name in call.values():
                    break
        else:
            raise ValueError("no JSON holds the name")
        keys, values, is_list = list(call), list(call.values()), isinstance(value, list)
        name_key = keys[values.index(name)]
        arguments_key = keys[values.index(dict(zip(_KEYS, _VALUES, strict=True)))]

        def field(opening: str, closing: str) -> Spec:
            spec: Spec = {"content": "json"}
            if (name_key, arguments_key) != ("name", "arguments"):
                scope = "" if is_list else "content."
                function = {"name": f"{{{scope}{name_key}}}"}
                function["arguments"] = f"{{{scope}{arguments_key}}}"
                spec |= {"transform": {"function": function}, "transform_each": is_list}
            elif not is_list:
                spec["transform"] = {"function": "{content}"}
            if opening:
                return spec | {"open_pattern": _loose(opening)} | _close(opening, closing)
            # Without markers, JSON is a call if it names a tool, or has a name and arguments.
            known = "|".join(map(re.escape, self._tool_names))
            start = r"\[\s*" * is_list + rf'\{{\s*(?:"\w+"\s*:\s*"\w*"\s*,\s*)?"{name_key}"\s*:\s*'
            start += rf'(?:"(?:{known})"|"[^"]*"\s*,\s*"{arguments_key}")'
            # No JSON string holds a line break, so one that nothing continues ends the call.
            ends = [rf"\s+(?={start})", r"[ \t]*\n(?=\s*[^\s,\]}])"]
            ends += map(re.escape, MARKUP.findall(self._observations.turns.last_closing))
            end = rf"(?<=[\]}}])(?:{'|'.join(ends)})"
            return spec | {"open_pattern": f"(?={start})", "close_pattern": end}

        return _Syntax(bracket.start(), end, field, is_list)


def _python_calls(text: str, name: str) -> _Syntax:
    """`[name(key=value), ...]`."""

    def field(opening: str, closing: str) -> Spec:
        transform = {"function": {"name": "{name}", "arguments": "{arguments}"}}
        spec = {"content": "python-call-list", "transform": transform, "transform_each": True}
        return spec | {"open_pattern": _open(opening)} | _close(opening, closing)

    return _Syntax(text.index(f"[{name}("), text.rindex(")]") + 2, field, holds_all_calls=True)


def _named_json(text: str, name: str) -> _Syntax:
    """The name, then the arguments as JSON, perhaps with bare keys and a quote of its own."""
    start, key = _name_and_key(text, name)
    brace = text.rindex("{", start, key)
    end = text.index("}", text.index(_VALUES[1], key)) + 1
    middle = text[start + len(name) : brace]
    quote = text[key : text.index(_VALUES[0], key)].partition(":")[2].strip()

    def field(opening: str, closing: str) -> Spec:
        spec: Spec = {"content": "json", "transform": _NAMED_CALL}
        if quote != '"':
            spec["content_args"] = {"unquoted_keys": True, "string_delims": [[quote, quote]]}
        # Models vary what they write between the name and the arguments.
        rest = rf"[^{{]{{0,{len(middle) + 40}}}(?=\{{)"
        if _ID in middle:
            rest = rf"\s*+{_loose(middle.partition(_ID)[0])}(?P<id>\w++){rest}"
            spec["transform"] = _NAMED_CALL | {"id": "{id}"}
        return spec | {"open_pattern": _open(opening, _NAME + rest)} | _close(opening, closing)

    return _Syntax(start, end, field)


def _named_tags(text: str, name: str) -> _Syntax:
    """The name, then each key and its value between tags. The tool's schema gives the types."""
    start, key = _name_and_key(text, name)
    middle = text[start + len(name) : key]
    separator, _, rest = text[key + len(_KEYS[0]) :].partition(_VALUES[0])
    if not (joint := re.match(rf"(\s*(?:{MARKUP.pattern}))(.*?){_KEYS[1]}", rest, re.DOTALL)):
        raise ValueError("no tag closes a value")
    value_end, key_start = joint[1], joint[2].strip()
    # Whitespace at a value's edge is the value's, but for what the template itself puts there.
    left = separator[len(separator.rstrip()) :]
    right = value_end[: -len(value_end.lstrip())]
    link = _loose(separator).replace("true", "(?:true|false)")  # A flag for the value's type.
    pair = rf"{_loose(key_start)}(?P<key>[^<>]+?){link}(?:{re.escape(left)})?"
    value = rf"(?:(?!{_loose(key_start or value_end)}).)*?"  # It never runs into the next key.
    pair += rf"(?P<value>{value})(?:{re.escape(right)})?{_loose(value_end)}"

    def field(opening: str, closing: str) -> Spec:
        # The parser skips text that is no pair, so the opening checks that there is none.
        pairs = rf"(?=(?>\s*+{re.sub(r'[?]P<(key|value)>', '?:', pair)})*+\s*+{_loose(closing)})"
        header = _NAME + r"\s*+" + _loose(middle.removesuffix(key_start)) + pairs
        spec = {"content": "xml-inline", "content_args": {"tag_pattern": pair}}
        markers = {"open_pattern": _open(opening, header)} | _close(opening, closing)
        return spec | {"transform": _NAMED_CALL} | markers

    return _Syntax(start, text.index(_VALUES[1], key) + len(_VALUES[1] + value_end), field)


def _name_and_key(text: str, name: str) -> tuple[int, int]:
    """Return where a call's name and its first key start."""
    key = text.index(_KEYS[0], text.index(name))
    return text.rindex(name, 0, key), key


def _open(opening: str, header: str = "") -> str:
    """The first tag alone opens a call, so that a bad header is an error and not mere text."""
    if not opening:
        raise ValueError("nothing marks a call")
    marker = tag[0] if (tag := MARKUP.match(opening)) else opening
    return rf"{_loose(marker)}(?:\s*+{_loose(opening[len(marker) :])}\s*+{header})?"


def _close(opening: str, closing: str) -> Spec:
    return {"close_pattern": _loose(closing) or f"(?={_loose(opening)})"}


def _loose(text: str) -> str:
    """Return a pattern for the text with any whitespace, or none, where it has some."""
    return r"\s*+".join(map(re.escape, text.split()))


def _calling(calls: list[tuple[str, Any]]) -> Message:
    made = [
        {"type": "function", "id": f"{_ID[:-1]}{n}", "function": {"name": name, "arguments": a}}
        for n, (name, a) in enumerate(calls)
    ]
    return {"role": "assistant", "content": "", "tool_calls": made}
