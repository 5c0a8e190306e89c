"""Report what a chat template did not render as the row gave it."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from objectives_core.data.chat_template import ChatOptions, ChatTemplate
from objectives_core.data.messages import (
    IMAGES,
    PREFILL,
    REASONING,
    RESULT_LINKS,
    TURN_WEIGHT,
    Conversation,
    Message,
    to_json,
)
from objectives_core.data.report import RowWarning, Warn
from objectives_core.data.turns import Span, cannot_locate

_READ = frozenset(("role", "content", "tool_calls", REASONING, PREFILL, IMAGES))
_MAX_CLOSING = 32  # In tokens.
_MAX_KEYS = 10  # A key's check renders the row again.


class ChatChecks:
    def __init__(self, tokenizer: Any, template: ChatTemplate) -> None:
        self._tokenizer, self._template = tokenizer, template
        self._rendered_keys: set[tuple[str, str]] = set()

    def run(
        self,
        conversation: Conversation,
        options: ChatOptions,
        text: str,
        spans: list[Span],
        warn: Warn,
    ) -> None:
        written = defaultdict[int, str](str)
        for span in spans:
            written[span.turn] += text[span.start : span.end]
        for turn, reply in written.items():
            _check_reply(conversation[turn], turn, reply, warn)
        context = (m for n, m in enumerate(conversation) if n not in written or PREFILL in m)
        if not _has_words(text, [part for message in context for part in _texts(message)]):
            warn(RowWarning.OMITTED)

        calls = [call["function"] for m in conversation for call in m.get("tool_calls", ())]
        parts = [part for message in conversation for part in _texts(message)]
        if found := self._special_tokens.search("\n".join([*parts, to_json(calls)])):
            warn(f"with {found[0]} inside a message, which is tokenised as that special token")
        for role, key in self._unread_keys(conversation, options):
            warn(f"with the key {key!r:.40} in a message of the {role}, which nothing reads")
        for name in options.template_kwargs:
            if not re.search(rf"\b{re.escape(name)}\b", self._template.source):
                warn(f"with the template option {name!r:.40}, which the chat template never reads")

    def ends_in_control_token(self, ids: list[int], scored: Any) -> bool:
        """Whether the last reply closes with a token that generation could stop at."""
        return any(ids[at] in self.control_ids for at in np.flatnonzero(scored)[-_MAX_CLOSING:])

    def is_untemplated(self, prompt: str) -> bool:
        """Whether there is a chat template, and this text shows no sign of it."""
        return bool(self._template.source) and not self._special_tokens.search(prompt)

    @cached_property
    def control_ids(self) -> frozenset[int]:
        return frozenset(self._tokenizer.added_tokens_decoder)

    @cached_property
    def _special_tokens(self) -> re.Pattern[str]:
        added = self._tokenizer.added_tokens_decoder.values()
        tokens = {*self._tokenizer.all_special_tokens, *(t.content for t in added if t.special)}
        return re.compile("|".join(map(re.escape, sorted(tokens))) or "(?!)")

    def _unread_keys(
        self, conversation: Conversation, options: ChatOptions
    ) -> Iterator[tuple[str, str]]:
        """Yield each role and key that the text would be the same without."""
        keys = {(m["role"], key) for m in conversation for key in _extra_keys(m)}
        for role, key in sorted(keys - self._rendered_keys)[:_MAX_KEYS]:
            if key in self._template.source and self._changes(conversation, options, role, key):
                self._rendered_keys.add((role, key))
            else:
                yield role, key

    def _changes(self, messages: Conversation, options: ChatOptions, role: str, key: str) -> bool:
        rest = [{k: v for k, v in m.items() if (m["role"], k) != (role, key)} for m in messages]
        try:
            return self._template.render(rest, options) != self._template.render(messages, options)
        except ValueError:
            return True


def _check_reply(message: Message, turn: int, written: str, warn: Warn) -> None:
    content = message["content"][message.get(PREFILL, 0) :]
    if PREFILL not in message and not _has_words(written, _texts(message)):
        warn(RowWarning.OMITTED)
    if "tool_calls" not in message and (words := re.findall(r"\w+", content)):
        # If the template strips the reasoning, a reply may have no word left.
        clues = [*words, *content.split()[-1:]]
        if not (content.rstrip().endswith("</think>") or any(clue in written for clue in clues)):
            raise cannot_locate(turn)
        if written.rstrip().endswith(content.rstrip()[-20:]):
            warn(RowWarning.NO_STOP)


def _extra_keys(message: Message) -> Iterator[str]:
    links = RESULT_LINKS if message["role"] == "tool" else ()
    weight = (TURN_WEIGHT,) if message["role"] == "assistant" else ()
    for key, value in message.items():
        if key not in _READ and key not in (*links, *weight) and value not in ("", [], {}):
            yield key


def _texts(message: Message) -> list[str]:
    names = [call["function"]["name"] for call in message.get("tool_calls", ())]
    return [message["content"], message.get(REASONING, ""), *names]


def _has_words(text: str, parts: list[str]) -> bool:
    """Match by words, since templates trim, quote and respace what they keep."""
    if len(parts) < 50 and all(part.strip() in text for part in parts):
        return True
    missing = set(re.findall(r"\w+", "\n".join(parts))) - set(re.findall(r"\w+", text))
    return all(word in text for word in missing)
