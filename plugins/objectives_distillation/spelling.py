"""The bytes that a tokenizer's tokens stand for, and where in a text each token lies."""

import json
import re
from collections.abc import Sequence
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import Any

Place = range | None
"""A token's bytes in a text. None if it has no faithful place there."""

# Byte-level BPE writes a printable byte as itself, and the others as the characters from 256 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + n): byte for n, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}
_ONE_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class Speller:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._names: dict[int, str] = {n: name for name, n in tokenizer.get_vocab().items()}
        self._added = tokenizer.added_tokens_decoder
        marked = (n for n, token in self._added.items() if token.special)
        self._special = {*tokenizer.all_special_ids, *marked}
        self._backend = getattr(tokenizer, "backend_tokenizer", None)
        decoder = self._backend and json.loads(self._backend.to_str())["decoder"]
        steps = decoder.get("decoders", [decoder]) if decoder else []
        kinds = {step["type"] for step in steps}
        self._byte_level, self._byte_fallback = "ByteLevel" in kinds, "ByteFallback" in kinds
        self._sentencepiece = "▁" in json.dumps(steps, ensure_ascii=False)

    def spell(self, ids: Sequence[int]) -> list[bytes | None]:
        """None for a special token, and for an id that only the model's head has."""
        textual = [n in self._names and n not in self._special for n in ids]
        words = [n for n, is_text in zip(ids, textual, strict=True) if is_text]
        by_table = self._byte_level or self._sentencepiece
        pieces = iter(map(self._looked_up, words) if by_table else self._decoded(words))
        return [next(pieces) if is_text else None for is_text in textual]

    def text(self, ids: Sequence[int]) -> bytes:
        return b"".join(filter(None, self.spell(ids)))

    def read(self, ids: Sequence[int]) -> tuple[str, list[Place]]:
        """The text of these tokens, and their places. A byte that is not UTF-8 reads as "?"."""
        pieces = self.spell(ids)
        raw = b"".join(filter(None, pieces))
        # One byte for one, unlike U+FFFD, so that no later offset moves.
        valid = raw.decode(errors="surrogateescape").encode(errors="replace")
        starts = accumulate((len(piece or b"") for piece in pieces), initial=0)
        return valid.decode(), [
            _place(piece, valid, start) for piece, start in zip(pieces, starts, strict=False)
        ]

    def write(self, text: str) -> tuple[list[int], list[Place]]:
        """Tokens that continue a prompt with this text, and their places."""
        raw, (ids, ends) = text.encode(), self._continuing(text)
        offsets = list(accumulate((len(letter.encode()) for letter in text), initial=0))
        places, at = [], 0
        for piece, end in zip(self.spell(ids), ends, strict=True):
            places.append(place := _place(piece, raw, at))
            # After a token that was normalised or is unknown, only the tokenizer knows the way on.
            at = offsets[max(end, 0)] if place is None else place.stop
        return ids, places

    @cached_property
    def vocabulary(self) -> dict[bytes | str, int]:
        """Ids by their bytes, and those of special tokens by name."""
        found: dict[bytes | str, int] = {}
        # Where a byte has a fallback token and an ordinary one, models write the ordinary one.
        for n in sorted(self._names, key=lambda n: (bool(_ONE_BYTE.fullmatch(self._names[n])), n)):
            found.setdefault(self.spell([n])[0] or self._names[n], n)
        return found

    def _looked_up(self, token: int) -> bytes:
        name = self._names[token]
        if self._byte_level:
            literal = token in self._added or not all(letter in _BYTE_OF for letter in name)
            return name.encode() if literal else bytes(_BYTE_OF[letter] for letter in name)
        if self._byte_fallback and (byte := _ONE_BYTE.fullmatch(name)):
            return bytes.fromhex(byte[1])
        return name.replace("▁", " ").encode()

    def _decoded(self, words: list[int]) -> list[bytes]:
        """For any tokenizer: what each token adds to the text, b"" within a character."""

        def decode(ids: list[int]) -> str:
            return str(self._tokenizer.decode(ids, clean_up_tokenization_spaces=False))

        # Decoders treat a text's first token apart, so each is read after another.
        before, waiting, pieces = self._encoded("a")[0], [], []
        for token in words:
            waiting.append(token)
            old, new = decode(before), decode(before + waiting)
            whole = new.startswith(old) and new != old and not new.endswith("\ufffd")
            pieces.append(new[len(old) :].encode() if whole else b"")
            if whole:
                before, waiting = waiting, []
        return pieces

    def _continuing(self, text: str) -> tuple[list[int], list[int]]:
        alone = self._encoded(text)
        if self.text(alone[0]) == text.encode():
            return alone
        # Some tokenizers open every text with a space. Let that fall on a character before it.
        for lead in "\n.":
            head, (ids, ends) = self._encoded(lead)[0], self._encoded(lead + text)
            if head and ids[: len(head)] == head:
                return ids[len(head) :], [end - 1 for end in ends[len(head) :]]
        return alone

    def _encoded(self, text: str) -> tuple[list[int], list[int]]:
        """Ids, and the character at which each ends: the text's end, if that is not known."""
        found = self._tokenizer(
            text,
            add_special_tokens=False,
            split_special_tokens=True,  # Text that only looks like a special token stays text.
            return_offsets_mapping=self._backend is not None,
            verbose=False,
        )
        ids = found["input_ids"]
        return ids, [end for _, end in found.get("offset_mapping", [(0, len(text))] * len(ids))]


@lru_cache(maxsize=4)
def speller(tokenizer: Any) -> Speller:
    return Speller(tokenizer)


def _place(piece: bytes | None, text: bytes, start: int) -> Place:
    if piece is None or not text.startswith(piece, start):
        return None
    return range(start, start + len(piece))
