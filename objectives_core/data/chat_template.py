"""Render messages with a chat template, and find out by probing what the template supports."""

import re
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from objectives_core.contract.tokens import common_prefix_length
from objectives_core.data.messages import (
    IMAGE_MARK,
    IMAGES,
    PREFILL,
    REASONING,
    TURN_WEIGHT,
    Conversation,
    Message,
    content_parts,
    to_json,
)
from objectives_core.errors import one_line

WORD = "zqxjkv"
"""A probe word, in letters that no quoting changes."""
USER: Message = {"role": "user", "content": "a"}
ASSISTANT: Message = {"role": "assistant", "content": "b"}


@dataclass(frozen=True)
class ChatOptions:
    tools: Any = None
    template_kwargs: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class _Form:
    """How a template wants a message's values. Templates disagree on each of these."""

    content_as_parts: bool = False
    arguments_as_text: bool = False
    omits_empty_content: bool = False  # Beside tool calls.
    reasoning: str = REASONING
    """A message key, or "part" for a content part, or "inline" for <think> tags."""

    def apply(self, message: Message) -> Message:
        parts, has_images = content_parts(message), IMAGES in message
        message = {k: v for k, v in message.items() if k not in (TURN_WEIGHT, PREFILL, IMAGES)}
        if self.content_as_parts or has_images:
            message["content"] = parts
        if thought := message.pop(REASONING, None):
            if self.reasoning == "part":
                thinking = {"type": "thinking", "thinking": thought}
                message["content"] = [thinking, *parts]
            elif self.reasoning == "inline":
                message["content"] = f"<think>\n{thought}\n</think>\n\n{parts[0]['text']}"
            else:
                message[self.reasoning] = thought
        if self.arguments_as_text and "tool_calls" in message:
            message["tool_calls"] = [
                c | {"function": c["function"] | {"arguments": to_json(c["function"]["arguments"])}}
                for c in message["tool_calls"]
            ]
        if self.omits_empty_content and "tool_calls" in message and not message["content"]:
            del message["content"]
        return message


class ChatTemplate:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.source = str(tokenizer.chat_template or "")

    def render(
        self, messages: Conversation, options: ChatOptions | None = None, prompt: bool = False
    ) -> str:
        """With `prompt`, the text ends in the generation prompt."""
        if not self.source:
            raise ValueError(
                "it is a conversation, but the tokenizer has no chat template. "
                "Use an instruction-tuned model, or pass --chat-template FILE_OR_MODEL"
            )
        return self._render(messages, options or ChatOptions(), self._form, prompt)

    def image_slot(self, placeholder: str) -> str | None:
        """Return the text that an image part adds, or None if that lacks the `placeholder`."""
        message = {"role": "user", "content": IMAGE_MARK + WORD, IMAGES: (None,)}
        head, found, tail = (
            self._try([message], self._form).partition(WORD)[0].partition(placeholder)
        )
        without = self._try([_probe("user")], self._form).partition(WORD)[0]
        before = head[common_prefix_length([*map(ord, head)], [*map(ord, without)]) :]
        return (before + found + tail).strip() if found else None

    @cached_property
    def shows_system(self) -> bool:
        return self._shows([_probe("system"), USER], prompt=True)

    @cached_property
    def shows_developer(self) -> bool:
        return self._shows([_probe("developer"), USER, ASSISTANT])

    @cached_property
    def shows_two_user_turns(self) -> bool:
        return self._shows([_probe("user"), _probe("user"), ASSISTANT], times=2)

    @cached_property
    def shows_bare_results(self) -> bool:
        return self._shows([USER, ASSISTANT, _probe("tool"), ASSISTANT])

    @cached_property
    def shows_tools(self) -> bool:
        return self._shows([USER, ASSISTANT], [_tool(WORD)])

    @cached_property
    def shows_calls(self) -> bool:
        """Whether the template renders both a tool call's argument and its result."""
        return self._shows(tool_round(), [_tool()], times=2)

    @cached_property
    def shows_calls_without_ids(self) -> bool:
        return self._shows(tool_round(with_ids=False), [_tool()], times=2)

    @cached_property
    def shows_parallel_calls(self) -> bool:
        return self._shows(tool_round(calls=2), [_tool()], times=4)

    @cached_property
    def shows_parallel_call_ids(self) -> bool:
        """Whether the text ties each result to its call, whatever their order."""
        probe = tool_round(calls=2)
        return self._try(probe, self._form, [_tool()]).count(probe[3]["tool_call_id"]) >= 2

    @cached_property
    def _form(self) -> _Form:
        """Take each departure from the usual form that makes the template show more."""
        form, calling = _Form(), tool_round()
        exchange = [_probe("user"), _probe("assistant")]
        for probe, change in ((exchange, "content_as_parts"), (calling, "arguments_as_text")):
            other = replace(form, **{change: True})  # type: ignore[arg-type]
            if self._try(probe, form).count(WORD) < 2 <= self._try(probe, other).count(WORD):
                form = other
        terse = replace(form, omits_empty_content=True)
        short, long = (self._try(calling[:2], other) for other in (terse, form))
        # Some templates write an empty block for empty content, and others need it to close a turn.
        if len(short) < len(long) and short.endswith(long[long.rfind(WORD) :]) and WORD in short:
            form = terse

        thought = {REASONING: f"{WORD} {WORD}"}
        places = (
            REASONING,
            "thinking",
            "reasoning",
            "part",
            *["inline"] * ("think>" in self.source),
        )
        for place in places:
            # Some templates keep reasoning only before a call.
            for reply in (ASSISTANT,) if place == "inline" else (ASSISTANT, calling[1]):
                text = self._try([USER, reply | thought], other := replace(form, reasoning=place))
                # A template that knows no such part prints it as JSON, or as Python would.
                if thought[REASONING] in text and not re.search("['\"]thinking['\"]", text):
                    return other
        return form

    def _shows(
        self, messages: Conversation, tools: Any = None, times: int = 1, prompt: bool = False
    ) -> bool:
        return self._try(messages, self._form, tools, prompt).count(WORD) >= times

    def _try(
        self, messages: Conversation, form: _Form, tools: Any = None, prompt: bool = False
    ) -> str:
        try:
            return self._render(messages, ChatOptions(tools), form, prompt)
        except ValueError:
            return ""

    def _render(
        self, messages: Conversation, options: ChatOptions, form: _Form, prompt: bool
    ) -> str:
        try:
            text = self._tokenizer.apply_chat_template(
                [form.apply(message) for message in messages],
                tools=options.tools,
                tokenize=False,
                add_generation_prompt=prompt,
                **options.template_kwargs,
            )
        except Exception as error:
            raise ValueError(f"the chat template failed on it: {one_line(error)}") from error
        return str(text)


def tool_round(calls: int = 1, with_ids: bool = True) -> Conversation:
    """Return a conversation with `WORD` in each tool call and in each result."""
    call = {"type": "function", "function": {"name": "f", "arguments": {"x": WORD}}}
    keys = [f"call{number:05}" for number in range(calls)]
    made = [call | {"id": key} if with_ids else call for key in keys]
    result = _probe("tool") | {"name": "f"}
    results = [result | {"tool_call_id": key} if with_ids else result for key in keys]
    return [USER, {"role": "assistant", "content": "", "tool_calls": made}, *results, ASSISTANT]


def _probe(role: str) -> Message:
    return {"role": role, "content": WORD}


def _tool(description: str = "f") -> dict[str, Any]:
    argument = {"x": {"type": "string", "description": "x"}}
    parameters = {"type": "object", "properties": argument, "required": ["x"]}
    function = {"name": "f", "description": description, "parameters": parameters}
    return {"type": "function", "function": function}
