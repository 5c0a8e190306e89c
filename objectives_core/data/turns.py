"""Find the assistant's turns in a rendered conversation, in time linear in their number.

A template needs no `{% generation %}` markers. A turn runs from the end of the generation prompt
through its closing text. Rendering the messages before and up to the turn shows both, but only
if the template leaves earlier turns as they were, and only in quadratic time. So in general:

1. The conversation is rendered once more, with an *anchor* (a numbered word) in each message.
2. For each turn, a *window* of the few messages before it is rendered, with the same anchors.
3. What follows the window's last anchor is matched with what follows that anchor in the text.
"""

import re
from dataclasses import dataclass
from functools import cached_property

from objectives_core.contract.tokens import common_prefix_length
from objectives_core.data.chat_template import (
    ASSISTANT,
    USER,
    WORD,
    ChatOptions,
    ChatTemplate,
    tool_round,
)
from objectives_core.data.messages import IMAGE_MARK, PREFILL, REASONING, Conversation, Message

MAX_QUADRATIC_MESSAGES = 500
_SHORT = 12  # Up to this many messages, a window is all of them.
TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")
_PIECE = re.compile(rf"(?P<markup>{TAG.pattern}|/\w+|\s|{IMAGE_MARK})|\w+|.")


@dataclass(frozen=True)
class Span:
    """The characters `text[start:end]`, which the assistant wrote as message `turn`."""

    turn: int
    start: int
    end: int


class TurnFinder:
    def __init__(self, template: ChatTemplate) -> None:
        self.template = template

    def spans(
        self, conversation: Conversation, turns: list[int], text: str, options: ChatOptions
    ) -> list[Span]:
        """Locate these assistant messages in `text`, the rendered conversation."""
        search = _Search(self, conversation, text, options)
        return [span for turn in turns for span in search.spans(turn)]

    def prefilled(self, conversation: Conversation, options: ChatOptions) -> str:
        """Render a conversation up to the end of its last message's content."""
        *before, last = conversation
        marked = [*before, last | {"content": last["content"] + WORD}]
        head, found, _ = self.template.render(marked, options).rpartition(WORD)
        if not found:
            raise cannot_locate(len(before))
        return head

    @cached_property
    def idle_header(self) -> str:
        """The generation prompt, if the template writes it even when it is not asked to."""
        after = self._after([USER, ASSISTANT | {"content": WORD}])
        header = after.removeprefix(tag := _tag_at(after, 0)).lstrip()
        is_header = tag and ("assistant" in header.lower() or TAG.sub("", header).strip())
        unanswered = self._after([USER | {"content": WORD}])
        return header if is_header and unanswered.endswith(header) else ""

    @cached_property
    def last_closing(self) -> str:
        """The text after the reply that ends a conversation."""
        return self._after([USER, ASSISTANT | {"content": WORD}]).removesuffix(self.idle_header)

    @cached_property
    def inner_closing(self) -> str:
        """The text that closes an earlier reply."""
        following = self._after([USER, ASSISTANT | {"content": WORD}, USER])
        shared = _matched(self.last_closing, following, 0)
        if shared == len(self.last_closing) or following[:shared].strip():
            return following[:shared]
        return _tag_at(following, 0)

    @cached_property
    def call_closing(self) -> str:
        """The text after the last argument of a tool call."""
        closing = self._after(tool_round()[:2]) if self.template.shows_calls else ""
        return closing.removesuffix(self.idle_header)

    @cached_property
    def inside_a_turn(self) -> str:
        """The text within turns that reason and call tools, where a model must not stop."""
        prompt, thought = self.template.render([USER], None, True), {REASONING: "c"}
        replies = [ASSISTANT | {"content": WORD}]
        if self.template.shows_parallel_calls:
            replies.append(tool_round(calls=2)[1])
        texts = [self.template.render([USER, reply | thought]) for reply in replies]
        return "".join(text[_matched(prompt, text, 0) :].rpartition(WORD)[0] for text in texts)

    @cached_property
    def numbers_turns(self) -> bool:
        """Whether a turn's header or closing depends on its position, so that windows won't do."""

        def around_a_turn(before: Conversation) -> list[str]:
            question = [*before, USER | {"content": WORD}]
            return [self._after(question, prompt=True), self._after([*question, ASSISTANT])]

        return around_a_turn([]) != around_a_turn([USER, ASSISTANT] * 2)

    def _after(self, conversation: Conversation, prompt: bool = False) -> str:
        """Return the text after the probe word; nothing, if the template refuses the probe."""
        try:
            _, found, rest = self.template.render(conversation, None, prompt).rpartition(WORD)
        except ValueError:
            return ""
        return rest if found else ""


class _Search:
    """The search in one conversation."""

    def __init__(
        self, finder: TurnFinder, conversation: Conversation, text: str, options: ChatOptions
    ) -> None:
        self._finder, self._conversation = finder, conversation
        self._text, self._options = text, options

    def spans(self, turn: int) -> list[Span]:
        spans = (turn < _SHORT and self._by_prefixes(turn)) or self._by_anchors(turn)
        message = self._conversation[turn]
        if (length := message.get(PREFILL)) or (length == 0 and REASONING in message):
            marked = list(self._conversation)
            marked[turn] = message | {"content": _insert(message["content"], length, self._word)}
            head, found, _ = self._render(marked).partition(self._word)
            if found:  # Or the template has dropped the prefill, with an earlier turn's thinking.
                start = _common_prefix(head, self._text)
                spans = [Span(turn, max(s.start, start), s.end) for s in spans if s.end > start]
        return spans

    def _by_prefixes(self, turn: int) -> list[Span]:
        conversation, text = self._conversation, self._text
        if not turn or not text.startswith(prompted := self._render(conversation[:turn], True)):
            return []
        is_last = turn == len(conversation) - 1
        answered = text if is_last else self._render(conversation[: turn + 1])
        answered = answered.removesuffix(self._finder.idle_header)
        found = text.startswith(answered) and len(prompted) < len(answered)
        return [Span(turn, len(prompted), len(answered))] if found else []

    def _by_anchors(self, turn: int) -> list[Span]:
        marked, positions = self._anchors
        window, message = self._window(turn), marked[turn]
        start = self._start(window, turn)
        results = range(turn + 1, self._next_non_result(turn))
        late = []
        if any(positions.get(2 * n, len(self._text)) < positions.get(2 * turn, 0) for n in results):
            # Gemma 4 writes a turn's text after the results of its calls.
            end = self._end([*window, message, *(marked[n] for n in results)], turn, start)
            words = message["content"].partition(self._word)[0].lstrip()
            late = [Span(turn, positions[2 * turn] - len(words), end)]
            if not self._text.startswith(words, late[0].start):
                raise cannot_locate(turn)
            message = message | {"content": ""}
        if turn == len(marked) - 1:
            end = len(self._text.removesuffix(self._finder.idle_header))
        else:
            end = self._end([*window, message], turn, start)
        spans = [Span(turn, start, end), *late]
        neighbours = [positions.get(2 * n, -1) for n in (turn - 1, turn + 1)]
        if start > end or any(s.start < at < s.end for s in spans for at in neighbours):
            raise cannot_locate(turn)
        return spans

    def _start(self, window: Conversation, turn: int) -> int:
        """Find where the text departs from the generation prompt."""
        start = 0
        if window:
            at, prompt = self._tail(self._render(window, True))
            start = at + _matched(prompt, self._text, at)
            if start == at + len(prompt):
                return start
            at, unprompted = self._tail(self._render(window))
            if self._text.startswith(unprompted, at):
                return start
        # The message before closes differently once it is answered, so find the reply's content.
        reply = {"role": "assistant", "content": self._word * 2}
        head, found, _ = self._render([*window, reply]).partition(reply["content"])
        if not found:
            raise cannot_locate(turn)
        at, header = self._tail(head)
        return max(start, at + _matched(header, self._text, at))

    def _end(self, window: Conversation, turn: int, start: int) -> int:
        """Find where the turn that ends `window` ends in the text."""
        text, message = self._text, self._conversation[turn]
        at, tail = self._tail(self._render(window).removesuffix(self._finder.idle_header))
        if at < start and not text.startswith(tail, at):  # Nothing is left of the reply's words.
            closing = self._finder.inner_closing
            if (found := text.find(closing, start)) < 0:
                raise cannot_locate(turn)
            return found + len(closing)
        matched = _matched(tail, text, at)
        end, unmatched = at + matched, tail[matched:]
        if not unmatched.strip():
            return end
        if "tool_calls" in message and TAG.sub("", unmatched).strip():
            raise cannot_locate(turn)
        # Only the last turn closes this way: with one more token, or with another.
        closing = self._finder.inner_closing.rstrip()
        if not (closing and text.startswith(closing, end)):
            return end
        end += len(closing)
        return end + _matched(unmatched[len(unmatched.rstrip()) :], text, end)

    def _window(self, turn: int) -> Conversation:
        """Return the fewest messages before a turn that make a valid conversation."""
        marked, _ = self._anchors
        if turn < _SHORT:
            return marked[:turn]
        if self._finder.numbers_turns:
            check_quadratic(len(marked), "the chat template numbers its turns")
            return marked[:turn]
        first = turn - 1
        while first and marked[first]["role"] == "tool":
            first -= 1
        system = [m for m in marked[: min(first, 1)] if m["role"] in ("system", "developer")]
        return [*system, *[USER] * (marked[first]["role"] != "user"), *marked[first:turn]]

    def _next_non_result(self, turn: int) -> int:
        end, conversation = turn + 1, self._conversation
        while end < len(conversation) and conversation[end]["role"] == "tool":
            end += 1
        return end

    @cached_property
    def _word(self) -> str:
        """A word that the text lacks."""
        longest = max(re.findall(f"{WORD}(j*)", self._text), key=len, default="")
        return f"{WORD}j{longest}"

    @cached_property
    def _anchors(self) -> tuple[Conversation, dict[int, int]]:
        """Return the messages with their anchors, and where each anchor is in the text.

        Anchor 2n is in the content of message n, and 2n + 1 after the name of its last call.
        """
        # An anchor must change nothing else, but it can: a blank message is no longer blank.
        for in_blank in (("user", "tool", "assistant"), ("user", "tool"), ()):
            marked = [self._mark(m, n, in_blank) for n, m in enumerate(self._conversation)]
            text, positions = self._split(self._render(marked))
            if text == self._text:
                return marked, positions
        raise cannot_locate([m["role"] for m in self._conversation].index("assistant"))

    def _mark(self, message: Message, number: int, in_blank: tuple[str, ...]) -> Message:
        content, calls, word = message["content"], message.get("tool_calls"), self._word
        if content.replace(IMAGE_MARK, "").strip() or (message["role"] in in_blank and not calls):
            marked = _insert(content, _anchor_offset(content), f"{word}{2 * number}q")
            message = message | {"content": marked}
        if calls:
            *others, last = calls
            name = {"name": f"{last['function']['name']}{word}{2 * number + 1}q"}
            last = last | {"function": last["function"] | name}
            message = message | {"tool_calls": [*others, last]}
        return message

    def _split(self, rendered: str) -> tuple[str, dict[int, int]]:
        """Return the text without its anchors, and where each first stood, in that order."""
        first, *pieces = re.split(rf"{self._word}(\d+)q", rendered)
        positions, at = dict[int, int](), len(first)
        for anchor, piece in zip(pieces[::2], pieces[1::2], strict=True):
            positions.setdefault(int(anchor), at)
            at += len(piece)
        return "".join([first, *pieces[1::2]]), positions

    def _tail(self, rendered: str) -> tuple[int, str]:
        """Return where a window's last anchor is in the text, and what follows it in the window."""
        (window, local), (_, positions) = self._split(rendered), self._anchors
        anchor = next((anchor for anchor in reversed(local) if anchor in positions), None)
        return (0, window) if anchor is None else (positions[anchor], window[local[anchor] :])

    def _render(self, messages: Conversation, prompt: bool = False) -> str:
        return self._finder.template.render(messages, self._options, prompt)


def check_quadratic(messages: int, reason: str) -> None:
    if messages > MAX_QUADRATIC_MESSAGES:
        raise ValueError(
            f"it has {messages} messages, and the limit is {MAX_QUADRATIC_MESSAGES} because "
            f"{reason}. Split the conversation"
        )


def _anchor_offset(content: str) -> int:
    """Return the end of the last word or sign. Templates look for tags and commands, and trim."""
    end = len(content.rstrip()) or len(content)
    pieces = _PIECE.finditer(content, max(end - 200, 0), end)
    return max((piece.end() for piece in pieces if not piece["markup"]), default=end)


def _matched(expected: str, text: str, at: int) -> int:
    """Count the characters of `expected` that stand at `text[at:]`, in whole tags and words."""
    if text.startswith(expected, at):
        return len(expected)
    shared = _common_prefix(expected, text[at : at + len(expected)])
    return next(piece.start() for piece in _PIECE.finditer(expected) if piece.end() > shared)


def _common_prefix(first: str, second: str) -> int:
    return common_prefix_length([*map(ord, first)], [*map(ord, second)])


def _tag_at(text: str, at: int) -> str:
    """Return the tag at `text[at:]` with any whitespace before it, or nothing."""
    match = re.compile(rf"\s*({TAG.pattern})").match(text, at)
    return match[0] if match else ""


def _insert(text: str, at: int, word: str) -> str:
    return text[:at] + word + text[at:]


def cannot_locate(turn: int) -> ValueError:
    return ValueError(
        f"cannot tell where the chat template puts message {turn + 1}. "
        "Pass another template with --chat-template"
    )
