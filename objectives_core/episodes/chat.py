"""The chat template's side of an episode: parse the policy's turns, and tokenise observations."""

import json
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from transformers.utils.chat_parsing.response_templates import (
    ResponseTemplate,
    load_response_template,
)

from objectives_core.data.chat_template import ChatOptions
from objectives_core.data.messages import REASONING, Conversation, Message
from objectives_core.episodes.observations import Observations
from objectives_core.episodes.response_template import PROBE_TOOLS, TemplateProbe
from objectives_core.errors import UsageError, as_usage_error
from objectives_core.models.tokenizer import decode_reply

_PREFIX_TOKENS = 256  # The parser needs only what the prompt has written of the turn.
_TEMPLATE_FIX = "pass --chat-template FILE_OR_MODEL"
_RESPONSE_FIX = (
    "Describe the calls with --response-template FILE.json, in the format of transformers' "
    "`response_template`."
)


@dataclass(frozen=True)
class Turn:
    message: Message
    """The assistant's message, with any reasoning, and any tool calls in OpenAI's form."""
    text: str
    """The whole turn, without its stop token."""
    malformed: str | None = None
    """Why a tool call could not be read, worded for the policy. The message then has no calls."""


class EpisodeChat:
    def __init__(
        self,
        tokenizer: Any,
        tools: list[dict[str, Any]],
        response_template: dict[str, Any] | None = None,
    ) -> None:
        """Probe the chat template, and raise UsageError if it cannot serve these episodes."""
        if not tokenizer.chat_template:
            raise UsageError(
                "Episodes need a chat template, and the tokenizer has none. "
                f"Use an instruction-tuned model, or {_TEMPLATE_FIX}."
            )
        self._tokenizer, self._tools = tokenizer, tools
        try:
            self._observations = Observations(tokenizer, tools)
        except ValueError as error:
            raise UsageError(
                f"The chat template cannot render an episode's observations: {error}. "
                f"To use another, {_TEMPLATE_FIX}."
            ) from error
        self._response: ResponseTemplate | None = None
        own = getattr(tokenizer, "response_template", None)
        if response_template is not None:
            self._response = self._load(response_template, "--response-template")
        elif own and (not tools or "tool_calls" in own.get("fields", ())):
            self._response = self._load(own, "The tokenizer's response_template")
        if tools and self._response is None:
            self._response = self._derive()

    def parse(self, context: list[int], reply: list[int], stop_ids: Collection[int]) -> Turn:
        """Read the turn that the policy sampled as `reply` after `context`."""
        words = reply[:-1] if reply and reply[-1] in stop_ids else reply
        exact = {"clean_up_tokenization_spaces": False}
        text = decode_reply(self._tokenizer, context[-1:], words, **exact)
        whole = {"role": "assistant", "content": text}
        if self._response is None:
            return Turn(whole, text)
        prefix = self._tokenizer.decode(context[-_PREFIX_TOKENS:], **exact)
        try:
            message = self._read(self._response, prefix, text, self._tools)
        except _MalformedError as error:
            return Turn(whole, text, str(error) if self._tools else None)
        return Turn(message if self._tools or "tool_calls" not in message else whole, text)

    def observation(
        self, conversation: Conversation, new: Conversation, reply: list[int], options: ChatOptions
    ) -> list[int]:
        """Return the ids that follow `reply`, the sampled ids of the conversation's last turn.

        They hold what the policy left out of the turn's closing, the `new` messages (one from the
        user, or tool results), and the generation prompt. Control tokens in `new` stay text.
        """
        return self._observations.ids(conversation, new, reply, options)

    def _load(self, spec: Any, source: str) -> ResponseTemplate:
        with as_usage_error(f"{source} is not valid", ValueError, TypeError):
            response = load_response_template(spec)
        if self._tools and "tool_calls" not in response.fields:
            raise UsageError(f"{source} needs a field named 'tool_calls', as there are tools.")
        return response

    def _derive(self) -> ResponseTemplate:
        """Return a response template that reads back the calls that the chat template writes."""
        names = [tool.get("function", tool)["name"] for tool in self._tools]
        with suppress(ValueError):  # The chat template refuses the probes.
            probe = TemplateProbe(self._observations, names)
            examples = list(probe.examples())
            for spec in probe.candidates():
                with suppress(ValueError):
                    response = load_response_template(spec)
                    if all(self._reads_back(response, *example) for example in examples):
                        return response
        raise UsageError(
            "Cannot parse tool calls: the tokenizer has no response_template for them, and none "
            f"could be derived from the chat template. {_RESPONSE_FIX}"
        )

    def _reads_back(
        self, response: ResponseTemplate, prefix: str, text: str, functions: list[Message]
    ) -> bool:
        calls = self._read(response, prefix, text, PROBE_TOOLS).get("tool_calls", ())
        return [call["function"] for call in calls] == functions

    def _read(self, response: ResponseTemplate, prefix: str, text: str, tools: Any) -> Message:
        if not response.start_anchor_re.search(prefix):
            prefix = ""  # Or the parser would take earlier messages for a part of this turn.
        try:
            parsed = self._tokenizer.parse_response(text, response, prefix=prefix, tools=tools)
            # Python's parser lets NaN and half a surrogate pair through, but no log can hold them.
            json.dumps(parsed, allow_nan=False, ensure_ascii=False).encode()
        except Exception as error:  # The type depends on the response template and on the text.
            raise _MalformedError(_reason(error)) from error
        message: Message = {
            "role": "assistant",
            "content": str(parsed.get("content") or "").strip(),
        }
        if thought := parsed.get(REASONING) or parsed.get("thinking") or parsed.get("reasoning"):
            message[REASONING] = str(thought)
        if calls := [_call(call) for call in _flatten(parsed.get("tool_calls", []))]:
            message["tool_calls"] = calls
        return message


class _MalformedError(ValueError):
    """The policy wrote a tool call that cannot be read."""


def _reason(error: Exception) -> str:
    if isinstance(error.__cause__, json.JSONDecodeError):
        return f"The tool call is not valid JSON: {error.__cause__.msg}."
    return "The tool call is incomplete, or not in the expected format."


def _flatten(calls: Any, depth: int = 2) -> list[Any]:
    """A field gives one call or a list of them, and a repeated field a list of either."""
    if not (depth and isinstance(calls, list)):
        return [calls]
    return [call for item in calls for call in _flatten(item, depth - 1)]


def _call(call: Any) -> Message:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(name := function.get("name"), str):
        raise _MalformedError("The tool call needs the name of a tool.")
    # Other keys may be arguments in the wrong place, which must not be dropped.
    is_bare = function.keys() <= {"name", "type", "id"}
    if not isinstance(arguments := function.get("arguments", {} if is_bare else None), dict):
        raise _MalformedError("The tool call's arguments must be a JSON object.")
    key = call.get("id") or function.get("id")
    result = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return result | {"id": key} if isinstance(key, str) else result
