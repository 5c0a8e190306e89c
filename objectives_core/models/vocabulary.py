"""The special tokens of a run: those that an objective needs, and those that end a reply."""

import copy
from collections.abc import Iterable, Sequence
from typing import Any

from objectives_core.contract.setup import Needs


def with_needed_tokens(tokenizer: Any, needs: Iterable[Needs], ends: frozenset[int]) -> Any:
    """A copy of the tokenizer if it lacks a token. A score head adds a pad token to its needs."""
    wanted: dict[str, str] = {}
    for each in needs:
        wanted |= {k: text for k, text in each.tokens.items() if getattr(tokenizer, k) is None}
        if each.score_head:
            if tokenizer.pad_token_id in (None, *ends):
                wanted["pad_token"] = _spare_pad(tokenizer, ends)
            each.tokens["pad_token"] = wanted.get("pad_token", tokenizer.pad_token)
    if wanted:
        tokenizer = copy.deepcopy(tokenizer)
        tokenizer.add_special_tokens(wanted)
    return tokenizer


def _spare_pad(tokenizer: Any, ends: frozenset[int]) -> str:
    """A token that ends no sequence. One that the model has already needs no new embedding."""
    template = str(tokenizer.chat_template)
    unused = [token for token in tokenizer.all_special_tokens if token not in template]
    for token in (tokenizer.unk_token, tokenizer.bos_token):
        if token is not None and tokenizer.convert_tokens_to_ids(token) not in ends:
            return str(token)
    return next((t for t in unused if tokenizer.convert_tokens_to_ids(t) not in ends), "<|pad|>")


def decode_reply(
    tokenizer: Any, prompt: Sequence[int], reply: Sequence[int], **options: Any
) -> str:
    """Decoded after its prompt, as some tokenizers drop the space at the start of a text."""
    before, whole = (tokenizer.decode(ids, **options) for ids in (prompt, [*prompt, *reply]))
    if whole.startswith(before):
        return str(whole[len(before) :])
    return str(tokenizer.decode(reply, **options))


def stop_ids(*holders: Any) -> frozenset[int]:
    """Every `eos_token_id` of these tokenizers and configs. Each may give several."""
    found = (getattr(holder, "eos_token_id", None) for holder in holders)
    lists = ([ids] if isinstance(ids, int) else ids or [] for ids in found)
    return frozenset(token for ids in lists for token in ids)
