"""Text and conversations to token sequences, with the replies' tokens scored.

A sequence is always tokenised whole, as the model will meet it. A token that merges across the
prompt's end belongs to the reply.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from objectives_core.contract.tokens import TokenSequence, common_prefix
from objectives_core.data.messages import Conversation, with_tools_as_text
from objectives_core.errors import one_line

# Stands in for a reply, to find where the template puts it. Private-use characters match no text.
_MARKER = "\ue000reply\ue001"


@dataclass(frozen=True)
class Encoded:
    sequence: TokenSequence
    prompt_text: str
    """All that comes before the first scored character."""
    prompt_turns: int = 0


@dataclass(frozen=True)
class ChatOptions:
    tools: Any = None
    template_kwargs: dict[str, Any] = field(default_factory=dict)


class Encoder:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        # What the tokenizer itself puts before a text: its BOS, or nothing.
        bare = self._encode("a")
        dressed = tokenizer.encode("a", add_special_tokens=True)
        self._lead: list[int] = dressed[: dressed.index(bare[0])] if bare else []

    def text(self, prompt: str, reply: str | None) -> Encoded:
        """`reply` and an EOS are scored. With None there is only the prompt."""
        prompt_ids = self._encode_text(prompt)
        if reply is None:
            return Encoded(TokenSequence.of(prompt_ids, ()), prompt)
        ids, end = self._encode_text(prompt + reply), self._tokenizer.eos_token_id
        start = common_prefix(prompt_ids, ids)
        if end is not None and (ids[-1:] != [end] or start == len(ids)):
            ids.append(end)
        return Encoded(TokenSequence.of(ids, range(start, len(ids))), prompt)

    def start_token(self) -> int:
        """The context for a reply that has none."""
        for token in (self._tokenizer.bos_token_id, self._tokenizer.eos_token_id):
            if token is not None:
                return int(token)
        raise ValueError("the prompt is empty, and the tokenizer has no BOS or EOS to start from")

    def drops_tools(self, conversation: Conversation, options: ChatOptions) -> bool:
        """Whether this conversation has tools or calls that the chat template would not show."""
        if not options.tools and not any("tool_calls" in m for m in conversation):
            return False
        return "tool_calls" not in self._template(options)

    def chat(self, conversation: Conversation, first_reply: int, options: ChatOptions) -> Encoded:
        """Score the assistant turns from message `first_reply` on; with none, prompt for one."""
        if self.drops_tools(conversation, options):
            written = with_tools_as_text(conversation, options.tools)
            first_reply += len(written) - len(conversation)
            conversation, options = written, ChatOptions(None, options.template_kwargs)
        turns = [
            turn
            for turn in range(first_reply, len(conversation))
            if conversation[turn]["role"] == "assistant"
        ]
        whole = self._render(conversation, options, ask=not turns)
        ids = self._encode(whole)
        spans = [self._span(conversation, turn, whole, options) for turn in turns]
        scored = np.zeros(len(ids), bool)
        for start, end in spans:
            scored[self._token_at(whole, start, ids) : self._token_at(whole, end, ids)] = True
        sequence = TokenSequence.of(ids, np.flatnonzero(scored))
        return (
            Encoded(sequence, whole[: spans[0][0]], turns[0]) if turns else Encoded(sequence, whole)
        )

    def _span(
        self, conversation: Conversation, turn: int, whole: str, options: ChatOptions
    ) -> tuple[int, int]:
        """Where in `whole` an assistant turn starts, and where its end-of-turn text ends."""
        before, upto = conversation[:turn], conversation[: turn + 1]
        last = turn == len(conversation) - 1
        asked = self._render(before, options, ask=True) if before else None
        answered = whole if last else self._render(upto, options)
        start = len(asked) if asked is not None and whole.startswith(asked) else None
        end = len(answered) if whole.startswith(answered) else None
        if start is not None and end is not None and start < end:
            return start, end
        # The template rewrites turns as the conversation grows, so look inside the whole of it.
        marked = [*before, {**conversation[turn], "content": _MARKER}]
        head, found, rest = self._render(marked + conversation[turn + 1 :], options).partition(
            _MARKER
        )
        if start is None and asked is not None:
            start = self._after_generation_prompt(before, asked, head, whole, options)
        if start is None:
            start = _shared_start(head, whole)
        if end is None and whole.endswith(rest):
            closing = self._render(marked, options).partition(_MARKER)[2]
            end = len(whole) - len(rest) + _shared_start(closing, rest)
        if not found or end is None or start >= end:
            raise ValueError(
                f"cannot tell where the chat template puts message {turn + 1}. "
                "Pass another template with --chat-template"
            )
        return start, end

    def _after_generation_prompt(
        self, before: Conversation, asked: str, head: str, whole: str, options: ChatOptions
    ) -> int | None:
        """Where `whole` leaves the generation prompt, if the turns before it are unchanged."""
        earlier = self._render(before, options)
        if not (asked.startswith(earlier) and whole.startswith(earlier)):
            return None
        return min(_shared_start(text, whole) for text in (asked, head))

    def _token_at(self, whole: str, offset: int, ids: Sequence[int]) -> int:
        if offset == len(whole):
            return len(ids)
        return common_prefix(self._encode(whole[:offset]), ids)

    def _template(self, options: ChatOptions) -> str:
        if not self._tokenizer.chat_template:
            raise ValueError(
                "it is a conversation, but the tokenizer has no chat template. "
                "Use an instruction-tuned model, or pass --chat-template FILE_OR_MODEL"
            )
        return str(self._tokenizer.get_chat_template(tools=options.tools))

    def _render(self, conversation: Conversation, options: ChatOptions, ask: bool = False) -> str:
        template = self._template(options)
        try:
            return str(
                self._tokenizer.apply_chat_template(
                    conversation,
                    tools=options.tools,
                    chat_template=template,
                    tokenize=False,
                    add_generation_prompt=ask,
                    **options.template_kwargs,
                )
            )
        except Exception as error:
            raise ValueError(f"the chat template refused it: {one_line(error)}") from error

    def _encode(self, text: str) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise ValueError("it holds half of a Unicode surrogate pair; remove it") from None
        return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def _encode_text(self, text: str) -> list[int]:
        ids = self._encode(text)
        return ids if ids[: len(self._lead)] == self._lead else self._lead + ids


def _shared_start(first: str, second: str) -> int:
    return common_prefix([*map(ord, first)], [*map(ord, second)])
