"""Tokenise text and conversations, with a loss mask (`scored`) on the replies' tokens.

Prompt and reply are tokenised together. A token that merges across the boundary is the reply's.
"""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from objectives_core.config.settings import DataSettings
from objectives_core.contract.tokens import TokenSequence, common_prefix_length
from objectives_core.data.adapt import adapt
from objectives_core.data.chat_checks import ChatChecks
from objectives_core.data.chat_template import ChatOptions, ChatTemplate
from objectives_core.data.images.files import ImageFile
from objectives_core.data.images.reader import ImageReader
from objectives_core.data.images.sequences import expand, whole_length
from objectives_core.data.images.slots import images_of
from objectives_core.data.messages import (
    IMAGE_MARK,
    IMAGES,
    TURN_WEIGHT,
    Conversation,
    is_prefill,
    is_scored,
)
from objectives_core.data.report import RowWarning, Warn
from objectives_core.data.turns import Span, TurnFinder, check_quadratic


@dataclass(frozen=True)
class Encoded:
    sequence: TokenSequence
    prompt_text: str  # Everything before the first scored character.
    prompt_turns: int = 0


@dataclass(frozen=True)
class ChatSettings:
    """The settings that hold for every row of a run."""

    system_prompt: str | None = None
    template_options: dict[str, Any] = field(default_factory=dict)
    wrap_text: bool = False  # A prompt and reply in plain text become a conversation.
    train_on: str = "replies"
    tools: tuple[dict[str, Any], ...] = ()  # The run's, which every prompt lists.
    prompt_optional: bool = False  # An environment may give all of it.

    @classmethod
    def of(cls, settings: DataSettings) -> Self:
        wrap_text = settings.chat == "on" or bool(settings.system_prompt)
        options = settings.chat_template_option
        return cls(settings.system_prompt, options, wrap_text, settings.train_on)


class Encoder:
    def __init__(
        self,
        tokenizer: Any,
        *,
        scoring: bool = False,
        chat: ChatSettings | None = None,
        images: ImageReader | None = None,
    ) -> None:
        """`scoring` is for a model with a score head, whose first token needs no context.

        `images` is for a vision-language model.
        """
        self.images, self.processor = images, images.processor if images else None
        self.scoring, self.saw_conversation = scoring, False
        self.settings = chat or ChatSettings()
        self._last_prompt: tuple[str | None, list[int]] = None, []  # Shared by a row's replies.
        self._tokenizer, self._template = tokenizer, ChatTemplate(tokenizer)
        self._turns, self.checks = TurnFinder(self._template), ChatChecks(tokenizer, self._template)
        # Find the special tokens that the tokenizer adds around a text, such as BOS.
        bare = self._encode("a")
        with_special = tokenizer.encode("a", add_special_tokens=True)
        self._prefix: list[int] = with_special[: with_special.index(bare[0])] if bare else []
        # An encoder model has no EOS, and ends a text with a token such as [SEP].
        suffix = with_special[len(self._prefix) + len(bare) :] if scoring else []
        self._end: int | None = suffix[-1] if suffix else tokenizer.eos_token_id
        self._ends_in_sep = bool(suffix) and suffix[-1] == tokenizer.sep_token_id
        self.padding_ids = {tokenizer.pad_token_id, tokenizer.eos_token_id}
        # A classifier's forward pass skips this token at the end of a sequence.
        self.pad_id: int | None = tokenizer.pad_token_id if scoring else None

    def text(self, prompt: str, reply: str | None, images: Sequence[ImageFile] = ()) -> Encoded:
        """Tokenise plain text, scoring `reply` and an EOS. With None, tokenise only the prompt."""
        if images and self.processor:
            boundary = Span(0, 0, len(prompt))
            text, [span] = expand(prompt + (reply or ""), [boundary], images, self.processor)
            prompt, reply = text[: span.end], reply and text[span.end :]
        if prompt != self._last_prompt[0]:
            self._last_prompt = prompt, self._encode_text(prompt)
        prompt_ids = self._last_prompt[1]
        if reply is None:
            return Encoded(self._sequence(prompt_ids, (), images), prompt)
        ids, end = self._encode_text(prompt + reply), self._end
        start = common_prefix_length(prompt_ids, ids)
        if end is not None and (ids[-1:] != [end] or start == len(ids)):
            ids.append(end)
        return Encoded(self._sequence(ids, range(start, len(ids)), images), prompt)

    def plain(self, text: str, images: Sequence[ImageFile] = ()) -> TokenSequence:
        """Tokenise with the tokenizer's own special tokens, and score nothing."""
        if images and self.processor:
            text, _ = expand(text, (), images, self.processor)
        return self._sequence(self._tokenizer.encode(text, verbose=False), (), images)

    def truncate(self, sequence: TokenSequence, length: int) -> TokenSequence:
        ids = sequence.ids[: (length := whole_length(sequence, length))].copy()
        if self._ends_in_sep and sequence.ids[-1] == self._end:
            ids[-1] = sequence.ids[-1]  # An encoder model needs its closing token.
        images = tuple(image for image in sequence.images if image.end <= length)
        return TokenSequence(ids, sequence.scored[sequence.scored < length], images=images)

    def start_token(self) -> int:
        """Return the token to put before a reply that has no prompt."""
        for token in (self._tokenizer.bos_token_id, self._tokenizer.eos_token_id):
            if token is not None:
                return int(token)
        raise ValueError("the prompt is empty, and the tokenizer has no BOS or EOS to start from")

    def chat(
        self,
        conversation: Conversation,
        first_reply: int,
        options: ChatOptions,
        warn: Warn,
        *,
        score_all: bool = False,
    ) -> Encoded:
        """Score the assistant turns from message `first_reply` on; with none, prompt for one.

        `score_all` scores every token but those of the turns of weight 0.
        """
        self.saw_conversation, is_prompt = True, first_reply == len(conversation)
        conversation = [
            m | {TURN_WEIGHT: 0} if n < first_reply * (not score_all) and is_scored(m) else m
            for n, m in enumerate(conversation)
        ]
        conversation, options = adapt(self._template, conversation, options, warn)
        conversation, images = self._for_template(conversation)
        if is_prompt and is_prefill(conversation[-1]):
            text = self._turns.prefilled(conversation, options)
        else:
            text = self._template.render(conversation, options, prompt=is_prompt)
        replies = (n for n, message in enumerate(conversation) if message["role"] == "assistant")
        turns = [n for n in replies if is_scored(conversation[n]) != score_all]
        spans = self._turns.spans(conversation, turns, text, options)
        self.checks.run(conversation, options, text, spans, warn)
        if images and self.processor:
            text, spans = expand(text, spans, images, self.processor)

        ids, scored = self._mask(text, spans, len(conversation))
        if spans and not self.scoring and not self.checks.ends_in_control_token(ids, scored):
            warn(RowWarning.NO_STOP)
        if spans and not (self.scoring or score_all) and text[: spans[0].start][-2:].isspace():
            alone = self._encode(text[: spans[0].start])
            if (n := common_prefix_length(alone, ids)) < min(len(alone), len(ids)) and not scored[
                n
            ]:
                warn(RowWarning.OTHER_PROMPT_TOKENS)
        prefix, suffix = self._missing_special_tokens(ids)
        positions = np.flatnonzero(scored != score_all) + len(prefix)
        sequence = self._sequence(prefix + ids + suffix, positions, images)
        if not spans:
            return Encoded(sequence, text)
        return Encoded(sequence, text[: spans[0].start], spans[0].turn)

    def whole(self, conversation: Conversation) -> TokenSequence:
        """Return the ids that `chat` would for a prompt and its reply, without locating turns."""
        adapted, _ = adapt(self._template, conversation, ChatOptions(), lambda _: None)
        adapted, images = self._for_template(adapted)
        text = self._template.render(adapted)
        if images and self.processor:
            text, _ = expand(text, (), images, self.processor)
        prefix, suffix = self._missing_special_tokens(ids := self._encode(text))
        return self._sequence(prefix + ids + suffix, (), images)

    def _for_template(self, conversation: Conversation) -> tuple[Conversation, list[ImageFile]]:
        images = images_of(conversation)
        if images and self.processor and self.processor.template_slot is None:
            conversation = _with_placeholders(conversation, self.processor.placeholder)
        return conversation, images

    def _sequence(self, ids: list[int], scored: Any, images: Sequence[ImageFile]) -> TokenSequence:
        sequence = TokenSequence.of(ids, scored)
        if self.processor is None:
            return sequence
        return replace(sequence, images=self.processor.place(ids, images))

    def _mask(self, text: str, spans: list[Span], messages: int) -> tuple[list[int], Any]:
        """Tokenise a conversation, and mark the tokens that hold the spans' text."""
        if not getattr(self._tokenizer, "is_fast", False):
            check_quadratic(messages, "the tokenizer gives no offsets")
            ids = self._encode(text)
            scored = np.zeros(len(ids), bool)
            for span in spans:
                heads = (self._encode(text[:offset]) for offset in (span.start, span.end))
                scored[slice(*(common_prefix_length(head, ids) for head in heads))] = True
            return ids, scored
        _check_unicode(text)
        tokens = self._tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        ids, offsets = list(tokens["input_ids"]), tokens["offset_mapping"]
        scored, ends = np.zeros(len(ids), bool), [end for _, end in offsets]
        for span in spans:
            first, last = bisect_right(ends, span.start), bisect_right(ends, span.end)
            if first < len(ids) and ids[first] in self.checks.control_ids:
                # A header's last token may swallow the whitespace that a reply starts with.
                first += bool(text[offsets[first][0] : span.start].strip())
            if last < len(ids) and not text[span.end : ends[last]].strip():
                # The turn's last token may take in the whitespace after it.
                last += bool(text[offsets[last][0] : span.end].strip())
            scored[first:last] = True
        return ids, scored

    def _missing_special_tokens(self, ids: list[int]) -> tuple[list[int], list[int]]:
        """Return an encoder model's [CLS] and [SEP], if the chat template left them out.

        A vision-language model's processor adds a missing BOS, which LLaVA's template relies on.
        """
        if ids[: len(self._prefix)] == self._prefix:
            return [], []
        if self._ends_in_sep and self._end is not None:
            return self._prefix, [self._end]
        return self._prefix if self.processor else [], []

    def _encode(self, text: str) -> list[int]:
        _check_unicode(text)
        return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def _encode_text(self, text: str) -> list[int]:
        ids = self._encode(text)
        return ids if ids[: len(self._prefix)] == self._prefix else self._prefix + ids


def _with_placeholders(conversation: Conversation, placeholder: str) -> Conversation:
    """Write the images into the content, for a chat template that takes only text."""
    return [
        {key: value for key, value in message.items() if key != IMAGES}
        | {"content": message["content"].replace(IMAGE_MARK, placeholder)}
        for message in conversation
    ]


def _check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError("it holds half of a Unicode surrogate pair; remove it") from None
