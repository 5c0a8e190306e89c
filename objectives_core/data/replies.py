"""Join a row's prompt to each of its replies, finding the prompt where it is implicit."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from objectives_core.contract.tokens import TokenSequence, common_prefix_length
from objectives_core.data.chat_template import ChatOptions
from objectives_core.data.encoder import ChatSettings, Encoded, Encoder
from objectives_core.data.images import slots
from objectives_core.data.images.reader import ImageReader
from objectives_core.data.images.sequences import unscore_images
from objectives_core.data.messages import (
    IMAGE_MARK,
    PREFILL,
    Conversation,
    is_prefill,
    is_scored,
    join_turns,
    parse_json,
    tool_list,
)
from objectives_core.data.pretokenized import Ids
from objectives_core.data.report import RowWarning, Warn
from objectives_core.errors import UsageError

Prompt = str | Conversation | None

_UNTEMPLATED = "read as plain text; to put them in the model's chat template, pass --chat on"
_NO_USER_TURN = "left as plain text, with no chat template or system prompt, as they have no prompt"
_OWN_SYSTEM = "with a system message of their own, which is used in place of --system-prompt"
_PREFILLED = "with a prompt that ends in the assistant's turn, which the reply continues"


@dataclass(frozen=True)
class Reply:
    field: str
    content: str | Conversation
    every_turn: bool  # With no prompt, score every assistant turn, not only the last.


def encode_row(
    encoder: Encoder, prompt: Prompt, replies: list[Reply], row: Mapping[str, Any], warn: Warn
) -> tuple[TokenSequence, list[TokenSequence]]:
    """Return the prompt's tokens, and one sequence of prompt plus reply for each reply."""
    texts = [reply.content for reply in replies if isinstance(reply.content, str)]
    score_all = _scores_all(encoder.settings, prompt, replies)
    if is_chat := _is_chat(prompt, replies, encoder.settings):
        encoded = _encode_chat(encoder, prompt, replies, row, warn, score_all)
    else:
        assert not isinstance(prompt, list)
        if row.get("system") or row.get("tools"):
            warn(RowWarning.CHAT_COLUMNS_UNUSED)
        if encoder.settings.wrap_text:
            warn(_NO_USER_TURN)
        elif prompt and encoder.checks.is_untemplated(prompt.replace(slots.MARKER, "")):
            warn(_UNTEMPLATED)
        if prompt and texts and all(text.startswith(prompt) for text in texts):
            warn(RowWarning.REPEATS_PROMPT)
        if score_all:
            prompt, texts = "", [f"{prompt or ''}{texts[0]}"]
        pairs = zip(texts or (None,), _rows_by_reply(encoder, replies, row), strict=True)
        placed = (slots.in_text(prompt or "", *pair, encoder.images, warn) for pair in pairs)
        encoded = [encoder.text(*arguments) for arguments in placed]
    sequences = [unscore_images(item.sequence, encoder.processor) for item in encoded]
    if not replies:
        return _as_prompt(sequences[0]), []
    if not all(len(sequence.scored) for sequence in sequences):
        if is_chat:  # Every turn has weight 0.
            return _as_prompt(sequences[0]), sequences
        raise ValueError("a reply has no tokens, and the tokenizer has no EOS to end it with")

    if prompt is None and len(texts) == len(replies) > 1:
        sequences = _score_after_common_prefix(sequences)
    boundary = _prompt_length(sequences)
    if _share_a_prompt(encoded):
        # One reply may merge with the prompt's last token, or skip a tag that the generation
        # prompt opens. Score all replies from the same position.
        sequences = [
            replace(s, scored=np.concatenate([np.arange(boundary, s.scored[0]), s.scored]))
            for s in sequences
        ]
    sequences = [unscore_images(sequence, encoder.processor) for sequence in sequences]
    return _ensure_context(
        encoder, sequences, score_all or (len(replies) == 1 and not prompt), warn
    )


def raw_prompt(
    prompt: Prompt,
    replies: list[Reply],
    row: Mapping[str, Any],
    chat: ChatSettings | None = None,
    images: ImageReader | None = None,
) -> Prompt:
    """Return the prompt untokenised: in a conversation, the messages before the first reply."""
    chat = chat or ChatSettings()
    if not _is_chat(prompt, replies, chat):
        return prompt
    (whole, *_), first = _conversations(prompt, replies, lambda _: None)
    whole = slots.in_conversation(whole, row, images, lambda _: None)
    end = next((n for n in range(first, len(whole)) if is_scored(whole[n])), len(whole))
    is_continued = any(PREFILL in m for m in whole[end : end + 1])
    prefill = prompt[-1:] if isinstance(prompt, list) and is_continued else []
    return _system_turn(row.get("system"), whole, chat, lambda _: None) + whole[:end] + prefill


def _rows_by_reply(
    encoder: Encoder, replies: list[Reply], row: Mapping[str, Any]
) -> list[Mapping[str, Any]]:
    images = encoder.images
    return [images.row_for(reply.field, row) if images else row for reply in replies] or [row]


def _is_chat(prompt: Prompt, replies: list[Reply], chat: ChatSettings) -> bool:
    contents = (prompt, *(reply.content for reply in replies))
    return any(isinstance(x, list) for x in contents) or (chat.wrap_text and bool(prompt))


def _scores_all(chat: ChatSettings, prompt: object, replies: list[Reply]) -> bool:
    if chat.train_on != "replies" and not (len(replies) == 1 and replies[0].every_turn):
        raise UsageError(
            f"--train-on {chat.train_on} is for an objective that learns from one demonstration "
            "a row. This one reads prompts and replies apart, so leave it out."
        )
    return chat.train_on == "all" or (chat.train_on == "completions" and prompt is None)


def join_ids(
    encoder: Encoder, prompt: Ids | None, replies: list[Ids], warn: Warn
) -> tuple[TokenSequence, list[TokenSequence]]:
    """Do what `encode_row` does for pre-tokenised ids. No BOS or EOS is added."""
    opening = np.empty(0, np.int64) if prompt is None else prompt.ids
    if not replies:
        return _as_prompt(TokenSequence(opening, opening[:0])), []
    if len(opening) and all(common_prefix_length(opening, r.ids) == len(opening) for r in replies):
        if all(reply.scored is not None for reply in replies):
            opening = opening[:0]  # The replies are whole sequences, with their own loss masks.
        else:
            warn(RowWarning.REPEATS_PROMPT)
    sequences = [
        TokenSequence(
            np.concatenate([opening, reply.ids]),
            len(opening) + (np.arange(len(reply.ids)) if reply.scored is None else reply.scored),
        )
        for reply in replies
    ]
    if not all(len(sequence.scored) for sequence in sequences):
        return _as_prompt(sequences[0], len(opening)), sequences
    has_mask = any(reply.scored is not None for reply in replies)
    if encoder.settings.train_on == "all" and len(replies) == 1 and not has_mask:
        sequences = [_as_prompt(sequences[0])]
    if prompt is None and len(replies) > 1 and not has_mask:
        sequences = _score_after_common_prefix(sequences)
    return _ensure_context(encoder, sequences, len(replies) == 1 or has_mask, warn)


def _score_after_common_prefix(texts: list[TokenSequence]) -> list[TokenSequence]:
    """Take the common prefix as the prompt, leaving each text at least one token to score."""
    boundary = min(
        min(common_prefix_length(texts[0].content, s.content), len(s.ids) - 1) for s in texts
    )
    return [replace(s, scored=np.arange(boundary, len(s.ids))) for s in texts]


def _prompt_length(sequences: list[TokenSequence]) -> int:
    return min(
        min(common_prefix_length(sequences[0].content, s.content), int(s.scored[0]))
        for s in sequences
    )


def _ensure_context(
    encoder: Encoder, sequences: list[TokenSequence], is_document: bool, warn: Warn
) -> tuple[TokenSequence, list[TokenSequence]]:
    """Handle a scored first token, which nothing predicts: unscore it, or prepend a BOS."""
    if boundary := _prompt_length(sequences):
        return _as_prompt(sequences[0], boundary), sequences
    if all(sequence.scored[0] > 0 for sequence in sequences):
        return _as_prompt(sequences[0], 0), sequences
    if is_document or encoder.scoring:  # In a reply, the first token may be all that matters.
        sequences = [replace(s, scored=s.scored[s.scored > 0]) for s in sequences]
    else:
        warn(RowWarning.EMPTY_PROMPT)
        start = encoder.start_token()
        sequences = [_prepend(start, s) for s in sequences]
    shared = all(sequence.ids[0] == sequences[0].ids[0] for sequence in sequences)
    return _as_prompt(sequences[0], int(shared)), sequences


def _prepend(token: int, sequence: TokenSequence) -> TokenSequence:
    images = tuple(replace(x, start=x.start + 1, end=x.end + 1) for x in sequence.images)
    return TokenSequence(np.insert(sequence.ids, 0, token), sequence.scored + 1, images=images)


def _share_a_prompt(encoded: list[Encoded]) -> bool:
    def images(sequence: TokenSequence) -> list[str]:
        return [image.digest for image in sequence.images if image.end <= sequence.scored[0]]

    shortest = min(encoded, key=lambda item: len(item.prompt_text))
    return all(
        item.prompt_turns == shortest.prompt_turns
        and item.prompt_text.startswith(shortest.prompt_text)
        and images(item.sequence) == images(shortest.sequence)
        for item in encoded
    )


def _as_prompt(sequence: TokenSequence, length: int | None = None) -> TokenSequence:
    ids = sequence.ids[:length]
    images = tuple(image for image in sequence.images if image.end <= len(ids))
    return TokenSequence(ids, np.arange(len(ids)), images=images)


def chat_options(row: Mapping[str, Any], chat: ChatSettings) -> ChatOptions:
    """Return a row's tools and template options, with those of the run."""
    template_kwargs = parse_json(row.get("chat_template_kwargs"), "'chat_template_kwargs'") or {}
    if not isinstance(template_kwargs, dict):
        raise ValueError("'chat_template_kwargs' must be an object")
    tools = tool_list(row.get("tools")) or []
    names = [tool["function"].get("name") for tool in tools] if chat.tools else []
    tools += [tool for tool in chat.tools if tool["function"]["name"] not in names]
    return ChatOptions(tools or None, chat.template_options | template_kwargs)


def _encode_chat(
    encoder: Encoder,
    prompt: Prompt,
    replies: list[Reply],
    row: Mapping[str, Any],
    warn: Warn,
    score_all: bool,
) -> list[Encoded]:
    chat = encoder.settings
    options = chat_options(row, chat)
    conversations, first_reply = _conversations(prompt, replies, warn)
    encoded = []
    for messages, own in zip(conversations, _rows_by_reply(encoder, replies, row), strict=True):
        messages = slots.in_conversation(messages, own, encoder.images, warn)
        system = _system_turn(row.get("system"), messages, chat, warn)
        first = first_reply + len(system)
        encoded.append(encoder.chat(system + messages, first, options, warn, score_all=score_all))
    return encoded


def _system_turn(
    system: Any, conversation: Conversation, chat: ChatSettings, warn: Warn
) -> Conversation:
    """Return the message to put first: the row's `system` column, or else --system-prompt."""
    if not isinstance(system or "", str):
        raise ValueError(f"'system' must be text, not {system!r:.60}")
    first = conversation[0]
    if first["role"] == "system" and system and first["content"] != system:
        raise ValueError("'system' differs from the conversation's own system message; keep one")
    has_own = first["role"] == "system" or (first["role"] == "developer" and not system)
    content = first["content"] if has_own else system or chat.system_prompt
    if chat.system_prompt and content != chat.system_prompt:
        warn(_OWN_SYSTEM)
    return [{"role": "system", "content": content}] if content and not has_own else []


def _conversations(
    prompt: Prompt, replies: list[Reply], warn: Warn
) -> tuple[list[Conversation], int]:
    """Return each reply as a whole conversation, and the number of messages in the prompt."""
    opening = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt or []
    if not replies:
        if is_prefill(opening[-1]):
            warn(_PREFILLED)
        return [opening], len(opening)
    if not prompt and any(isinstance(reply.content, str) for reply in replies):
        raise ValueError("it mixes text and messages, with no prompt; use one form for all replies")
    turns = [
        [{"role": "assistant", "content": r.content}] if isinstance(r.content, str) else r.content
        for r in replies
    ]
    if not prompt or prompt in turns or all(_contains_prompt(prompt, chat) for chat in turns):
        conversations, first_reply = turns, _implicit_prompt_turns(turns, replies)
    elif repeated := min(_repeated_turns(opening, chat) for chat in turns):
        conversations, first_reply = turns, repeated
    elif opening[-1]["role"] == "user" and any(chat[0]["role"] != "assistant" for chat in turns):
        raise ValueError(
            "the replies are whole conversations, and the prompt is not in them. "
            "Remove the prompt, or keep only the assistant's turns as the replies"
        )
    else:
        if len(opening) > 1 and len(turns) > 1 and opening[-1:] in turns:
            opening = opening[
                :-1
            ]  # The prompt's column is the conversation with one of the replies.
        conversations = [join_turns(opening, chat) for chat in turns]
        if continued := is_prefill(opening[-1]) and any(t[0]["role"] == "assistant" for t in turns):
            warn(_PREFILLED)
        first_reply = len(opening) - continued
    for reply, conversation in zip(replies, conversations, strict=True):
        if not any(message["role"] == "assistant" for message in conversation[first_reply:]):
            raise ValueError(f"'{reply.field}' has no assistant message to learn from; add one")
    return conversations, first_reply


def _contains_prompt(prompt: str | Conversation, turns: Conversation) -> bool:
    """Detect a prompt column that only quotes a user message of the conversation."""

    def words(text: str) -> str:
        return text.replace(IMAGE_MARK, "").strip()

    return (
        isinstance(prompt, str)
        and turns[0]["role"] != "assistant"
        and any(m["role"] == "user" and words(m["content"]) == words(prompt) for m in turns)
    )


def _repeated_turns(prompt: Conversation, turns: Conversation) -> int:
    """Count the messages that repeat the prompt at a reply's start, with its system message."""
    skipped = int(turns[0]["role"] == "system" and prompt[0]["role"] != "system")
    end = skipped + len(prompt)
    return end if turns[skipped:end] == prompt else 0


def _implicit_prompt_turns(conversations: list[Conversation], replies: list[Reply]) -> int:
    """Count the messages that all conversations share before their last assistant turns."""
    if len(replies) == 1 and replies[0].every_turn:
        return 0
    limit = min(
        max((i for i, message in enumerate(chat) if message["role"] == "assistant"), default=0)
        for chat in conversations
    )
    first = conversations[0]
    differing = (i for i in range(limit) if any(chat[i] != first[i] for chat in conversations))
    return next(differing, limit)
