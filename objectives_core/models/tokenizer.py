"""Load a run's tokenizer and chat template, add special tokens, and find the stop tokens."""

import copy
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from objectives_core.contract.setup import ModelRequirements
from objectives_core.errors import UsageError, as_usage_error
from objectives_core.models.hub import Hub, UntrustedCodeError, reading
from objectives_core.models.processor import as_tokenizer, image_token_id, with_processor_template
from objectives_core.models.source import ModelSource, locate_folder


def own_tokenizer(model: ModelSource) -> Any:
    """Return the tokenizer passed or saved with a model or its base, or None."""
    if model.tokenizer is not None:
        return as_tokenizer(model.tokenizer)
    hub = Hub(model.trust_remote_code)
    for name, commit in ((model.name, model.own_commit), (model.adapter_base, model.commit)):
        try:
            if name:
                tokenizer = _load_tokenizer(name, "The tokenizer of", hub, commit)
                sees = image_token_id(model.config) is not None
                return with_processor_template(tokenizer, name, commit) if sees else tokenizer
        except UntrustedCodeError:
            raise
        except UsageError:
            continue
    return None


def require_tokenizer(model: ModelSource, flag: str) -> Any:
    if (tokenizer := own_tokenizer(model)) is None:
        raise UsageError(
            f"{flag}: found no tokenizer for {model.label}. Save one in its folder, or in Python "
            "pass the pair (model, tokenizer)."
        )
    return tokenizer


def find_tokenizer(model: ModelSource, tokenizer: Any, chat_template: str | None, hub: Hub) -> Any:
    tokenizer = as_tokenizer(tokenizer)
    if isinstance(tokenizer, str):
        tokenizer = _load_tokenizer(tokenizer, "--tokenizer", hub)
    elif tokenizer is None and (tokenizer := own_tokenizer(model)) is None:
        raise UsageError(f"Found no tokenizer for {model.label}. Name one with --tokenizer.")
    elif not hasattr(tokenizer, "apply_chat_template"):
        raise UsageError("--tokenizer takes a hub name, a folder or a transformers tokenizer.")
    if chat_template is not None:
        tokenizer = copy.deepcopy(tokenizer)
        tokenizer.chat_template = _read_template(str(chat_template), hub)
    return tokenizer


def _load_tokenizer(name: str, flag: str, hub: Hub, commit: str | None = None) -> Any:
    located = locate_folder(name, flag)
    with reading(f"{flag} {name}", "has no tokenizer"):
        tokenizer = AutoTokenizer.from_pretrained(
            located, revision=commit or hub.commit(located), trust_remote_code=hub.trust_remote_code
        )
    # From a config alone, transformers builds a tokenizer that knows only its special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise UsageError(f"{flag} {name} has no tokenizer files.")
    return tokenizer


def _read_template(name: str, hub: Hub) -> Any:
    if "{%" in name or "{{" in name:
        return name
    path = Path(os.path.expanduser(name))
    with as_usage_error(f"--chat-template {name} cannot be read", OSError, UnicodeDecodeError):
        text = path.read_text(encoding="utf-8-sig") if os.path.isfile(path) else None
    if text is None:
        text = _load_tokenizer(name, "--chat-template", hub).chat_template
    if not text:
        raise UsageError(f"--chat-template {name} has no chat template.")
    return text


def check_same_tokens(model: ModelSource, tokenizer: Any, role: str) -> None:
    """Refuse a model whose tokenizer maps an id to another token than the run's tokenizer does."""
    other = own_tokenizer(model)
    if other is None:
        return
    vocab = {token_id: token for token, token_id in tokenizer.get_vocab().items()}
    for token, token_id in sorted(other.get_vocab().items(), key=lambda item: item[1]):
        if vocab.get(token_id, token) != token:
            raise UsageError(
                f"The {role}, {model.label}, has another tokenizer: its id {token_id} is "
                f"{token!r}, where the data's is {vocab[token_id]!r}. Use models that share a "
                f"tokenizer. {model.needs.other_tokenizer_advice}".strip()
            )


def add_required_tokens(
    tokenizer: Any, needs: Iterable[ModelRequirements], eos_ids: frozenset[int]
) -> Any:
    """Add missing special tokens to a copy of the tokenizer. A score head needs a pad token."""
    missing: dict[str, str] = {}
    for need in needs:
        missing |= {k: text for k, text in need.tokens.items() if getattr(tokenizer, k) is None}
        if need.score_head:
            if tokenizer.pad_token_id in (None, *eos_ids):
                missing["pad_token"] = _choose_pad_token(tokenizer, eos_ids)
            need.tokens["pad_token"] = missing.get("pad_token", tokenizer.pad_token)
    if missing:
        tokenizer = copy.deepcopy(tokenizer)
        tokenizer.add_special_tokens(missing)
    return tokenizer


def _choose_pad_token(tokenizer: Any, eos_ids: frozenset[int]) -> str:
    """Pick a token that ends no sequence, preferably an existing one that has an embedding."""
    template = str(tokenizer.chat_template)
    unused = [token for token in tokenizer.all_special_tokens if token not in template]
    for token in (tokenizer.unk_token, tokenizer.bos_token):
        if token is not None and tokenizer.convert_tokens_to_ids(token) not in eos_ids:
            return str(token)
    return next((t for t in unused if tokenizer.convert_tokens_to_ids(t) not in eos_ids), "<|pad|>")


def decode_reply(
    tokenizer: Any, prompt: Sequence[int], reply: Sequence[int], **options: Any
) -> str:
    """Decode a reply after its prompt, as some tokenizers drop the leading space of a text."""
    prefix, text = (tokenizer.decode(ids, **options) for ids in (prompt, [*prompt, *reply]))
    if text.startswith(prefix):
        return str(text[len(prefix) :])
    return str(tokenizer.decode(reply, **options))


def stop_ids(*holders: Any) -> frozenset[int]:
    """Collect `eos_token_id`, an id or a list of ids, from these tokenizers and configs."""
    eos_ids = (getattr(holder, "eos_token_id", None) for holder in holders)
    lists = ([ids] if isinstance(ids, int) else ids or [] for ids in eos_ids)
    return frozenset(token for ids in lists for token in ids)


@dataclass(frozen=True)
class Vocabulary:
    """A tokenizer and its limits, shared by all the models that read its token ids."""

    tokenizer: Any
    max_length: int
    stop_ids: frozenset[int]
    size: int
    """The smallest vocabulary size among those models."""
    sampling_limit: int
    """The most tokens of a prompt and its sampled completion."""
    media_ids: tuple[int, ...] = ()
    """Placeholders of images and videos. None is sampled, as it would have nothing to stand for."""
