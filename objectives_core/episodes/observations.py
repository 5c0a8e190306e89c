"""Tokenise what stands between two of the policy's turns, without rendering those turns.

The chat template renders a short *window*: the system message, a stand-in question, a stand-in
turn that ends in an anchor word, and the new messages. The observation is what follows the anchor.
So the cost does not grow with the conversation, and a template may rewrite earlier turns freely.
"""

import re
from collections.abc import Iterator
from functools import cached_property
from itertools import count, groupby, takewhile
from typing import Any
from uuid import uuid4

from objectives_core.data.adapt import adapt
from objectives_core.data.chat_template import USER, WORD, ChatOptions, ChatTemplate, tool_round
from objectives_core.data.messages import Conversation, Message
from objectives_core.data.turns import TAG, TurnFinder

# Random, so that no observation can hold them. Neither reaches the ids.
_ANCHOR, _BREAK = (f"z{uuid4().hex}z" for _ in range(2))
MARKUP = re.compile(rf"{TAG.pattern}|<[^<>\n]+>")
"""A tag, perhaps with spaces in it."""
_PIECE = re.compile(rf"{MARKUP.pattern}|\w+|.", re.DOTALL)
_RECENT_TOKENS = 64  # Enough for any turn's closing.


class Observations:
    def __init__(self, tokenizer: Any, tools: list[dict[str, Any]]) -> None:
        """Raises ValueError if the template cannot show an observation after a turn."""
        self._tokenizer, self._options = tokenizer, ChatOptions(tools or None)
        self.template = ChatTemplate(tokenizer)
        self.turns = TurnFinder(self.template)
        self._control_ids = {
            token.content: token_id
            for token_id, token in tokenizer.added_tokens_decoder.items()
            if token.special or (token.content.strip() and token.content in self.template.source)
        }
        control = "|".join(map(re.escape, sorted(self._control_ids, key=len, reverse=True)))
        self._control_start = re.compile(f"(?={control or '(?!)'})(.)", re.DOTALL)
        self._piece = re.compile(rf"{control or '(?!)'}|{TAG.pattern}|.", re.DOTALL)
        self._headers: dict[str, str] = {}  # From a turn's last word to a role's first.
        self._counts_turns = False
        for role in ("user", "tool") if tools else ("user",):
            self._probe(role)

    def ids(
        self, conversation: Conversation, new: Conversation, reply: list[int], options: ChatOptions
    ) -> list[int]:
        """Return the ids of the turn's unwritten closing, `new`, and the generation prompt."""
        role = new[0]["role"]
        if role not in self._headers:
            self._probe(role)
        new = [{key: self._as_text(value) for key, value in message.items()} for message in new]
        text = self._text(conversation, new, options, whole=self._counts_turns)
        recent = reply[-_RECENT_TOKENS:]
        written = self._written(text, len(shared_start(text, self._headers[role])), recent)
        first, *rest = text[written:].split(_BREAK)
        ids = self._encode(first, self._decode(recent[-1:]))
        return ids + [token for piece in rest for token in self._encode(piece, "\n")]

    def render(self, messages: Conversation, options: ChatOptions, prompt: bool = False) -> str:
        """Render messages as the training data would be."""
        return self.template.render(
            *adapt(self.template, messages, options, lambda _: None), prompt=prompt
        )

    def without_turn_end(self, calls: str) -> str:
        """Remove the closing from a rendered turn of calls."""
        head, found, _ = calls.rpartition(self._call_end) if self._call_end else ("", "", "")
        return head if found else calls

    def _after_call(self, text: str) -> str:
        """Skip what is left of a call in the text that follows its last argument."""
        if self._call_end and (found := re.search(rf"\s*{re.escape(self._call_end)}", text)):
            return text[found.start() :]
        return text.removeprefix(shared_start(text, self.turns.call_closing.rstrip()))

    @cached_property
    def _call_end(self) -> str:
        """The tag that ends a turn of calls: the usual one, or the first that no call holds."""
        text = self.render(tool_round()[:3], self._options, prompt=True)
        tags = TAG.findall(text.rpartition(WORD)[0].rpartition(WORD)[2])
        usual = [tag for tag in TAG.findall(self.turns.inner_closing)[-1:] if tag in tags]
        return str([*usual, *(tag for tag in tags if tag not in self.turns.inside_a_turn), ""][0])

    def _probe(self, role: str) -> None:
        """Check that the role's messages are shown, and learn what precedes them."""
        message = {"role": role, "content": WORD} | ({"name": "f"} if role == "tool" else {})
        turn = tool_round()[1]
        for new in ([message] * 2, [message]) if role == "tool" else ([message],):
            text = self._text([USER, turn], new, self._options, whole=False)
            if text.count(WORD) < len(new):
                raise ValueError(f"it does not show a {role} message after the assistant's turn")
        self._headers[role] = text.partition(WORD)[0]
        later = self._text([USER, turn, message, turn], new, self._options, whole=True)
        self._counts_turns |= later != text

    def _text(
        self, conversation: Conversation, new: Conversation, options: ChatOptions, *, whole: bool
    ) -> str:
        """Render from the end of the last turn's words. `whole` gives every turn a stand-in."""
        window = [m for m in conversation[:1] if m["role"] in ("system", "developer")] + [USER]
        if whole:
            runs = groupby(conversation, lambda message: message["role"] == "assistant")
            earlier = [[*messages] for is_turn, messages in runs if not is_turn][1:]
            for messages in earlier:
                stubs = [message | {"content": "c"} for message in messages]
                window += self._exchange(stubs, "b", (f"{len(window):05}{n:04}" for n in count()))
        # The ids that the policy wrote come first, but a template may refuse them.
        problem = ValueError("the chat template does not show the assistant's turn")
        for call_ids in dict.fromkeys(self._call_ids(conversation, len(new))):
            try:
                exchange = self._exchange(new, _ANCHOR, iter(call_ids))
                text = self.render(window + exchange, options, prompt=True)
            except ValueError as error:
                problem = error
                continue
            _, found, text = text.rpartition(_ANCHOR)
            if found:
                return self._after_call(text) if "tool_calls" in exchange[0] else text
        raise problem

    def _call_ids(self, conversation: Conversation, results: int) -> list[tuple[str, ...]]:
        """Return the ids of the last turn's calls, and then ids numbered as `adapt` does."""
        template, numbered = self.template, ("",) * results
        # A template that shows no ids may still need them to name each of several results.
        is_ambiguous = results > 1 and not template.shows_parallel_call_ids
        if template.shows_calls and (is_ambiguous or not template.shows_calls_without_ids):
            made = sum(len(message.get("tool_calls", ())) for message in conversation[:-1])
            numbered = tuple(f"call{made + number + 1:05}" for number in range(results))
        written = [self._as_text(c.get("id")) for c in conversation[-1].get("tool_calls", ())]
        return [tuple(written)] * (len(written) == results and all(written)) + [numbered]

    def _exchange(self, new: Conversation, words: str, call_ids: Iterator[str]) -> Conversation:
        """Put a stand-in turn that ends in `words` before messages, with a call for each result."""
        if new[0]["role"] != "tool" or not self.template.shows_calls:
            return [{"role": "assistant", "content": words}, *new]
        if not self.template.shows_parallel_calls:  # The policy may still make several calls.
            new = [new[0] | {"content": "\n\n".join(message["content"] for message in new)}]
        calls, results = list[Message](), list[Message]()
        for message, key in zip(new, call_ids, strict=False):
            name = message.get("name") or "tool"
            call = {"type": "function", "function": {"name": name, "arguments": {"x": words}}}
            calls.append(call | {"id": key} if key else call)
            results.append(message | {"name": name} | ({"tool_call_id": key} if key else {}))
        return [{"role": "assistant", "content": "", "tool_calls": calls}, *results]

    def _written(self, text: str, header: int, recent: list[int]) -> int:
        """Count the characters at the start of `text` that the reply has taken care of."""
        pieces = [p for p in self._piece.finditer(text[: header + 100]) if p.end() <= header]
        tail, written = self._decode(recent), 0
        for piece in pieces:
            if piece[0] in self._control_ids and self._control_ids[piece[0]] not in recent:
                break  # A control token that is spelt in ordinary tokens closes nothing.
            if tail.endswith(text[: piece.end()]):
                written = piece.end()
        last, closing = self._decode(recent[-1:]).strip(), self.turns.inner_closing.rstrip()
        if written or last not in self._control_ids:
            return written
        # It stopped on a token of the closing, but skipped some text before that token.
        if last in closing or last == self._call_end:
            return next((piece.end() for piece in pieces if piece[0] == last), 0)
        # It closed the turn as the template closes the last one, which serves as well.
        is_closed = self.turns.last_closing.lstrip().startswith(last) and text.startswith(closing)
        return len(closing) * is_closed

    def _as_text(self, value: Any) -> Any:
        """Put a break inside each control token that a string spells, so that it stays text."""
        if not isinstance(value, str):
            return value
        return self._control_start.sub(
            rf"\1{_BREAK}", value.encode(errors="backslashreplace").decode()
        )

    def _encode(self, text: str, before: str) -> list[int]:
        """Tokenise text as a continuation: SentencePiece adds a space to the start of a string."""
        for lead in (before, "\n", "0"):
            head, ids = (
                self._tokenizer.encode(part, add_special_tokens=False, verbose=False)
                for part in (lead, lead + text)
            )
            if head and ids[: len(head)] == head:
                return list(ids[len(head) :])
        return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def _decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, clean_up_tokenization_spaces=False))


def shared_start(first: str, second: str) -> str:
    """Return the common prefix of two texts, in whole tags and words."""
    return "".join(_shared(_PIECE.findall(first), _PIECE.findall(second)))


def shared_end(first: str, second: str) -> str:
    return "".join(_shared(_PIECE.findall(first)[::-1], _PIECE.findall(second)[::-1])[::-1])


def _shared(first: list[str], second: list[str]) -> list[str]:
    return [a for a, _ in takewhile(lambda p: p[0] == p[1], zip(first, second, strict=False))]
