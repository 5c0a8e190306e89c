"""Well-known row formats, put into the columns that a schema reads.

They fill only what the row lacks, and never take a column away.
"""

from collections.abc import Mapping
from typing import Any

from objectives_core.contract.schema import SCORED_KINDS, DataField, Kind
from objectives_core.data.messages import as_plain_text, parse_json

_OPENAI_REPLIES = {"chosen": "preferred_output", "rejected": "non_preferred_output"}
_REQUESTS = ("instruction", "question", "input")
_SHORT = 12  # A request such as "Hi" may be in a reply by chance.
_REPLIES = ("output", "answer", "response")
FORMAT_COLUMNS = (*_OPENAI_REPLIES.values(), *_REQUESTS, *_REPLIES, "context", "history")


class Formats:
    def __init__(self, fields: tuple[DataField, ...], has_template: bool) -> None:
        self._own = {name for field in fields for name in (field.name, *field.aliases)}
        self._prompt = next((field for field in fields if field.kind is Kind.PROMPT), None)
        self._replies = [field for field in fields if field.kind in SCORED_KINDS]
        self._has_template = has_template
        self._texts_are_whole: bool | None = None
        self._id_columns = {"input_ids"} | {
            form.format(name)
            for name in self._own
            for form in ("{}_ids", "{}_input_ids", "input_ids_{}")
        }
        self.columns_read: set[str] = set()
        self.wrote_plain_text = False

    def complete(self, row: dict[str, Any]) -> dict[str, Any]:
        spare = {
            name: row[name] for name in FORMAT_COLUMNS if name in row and name not in self._own
        }
        if not spare or any(name in self._id_columns for name in row):
            return row
        missing = [field.name for field in self._replies if not _has(row, field)]
        if spare.keys() & _OPENAI_REPLIES.values():
            return self._from_openai(spare, missing) | row
        added = {}
        request = next((name for name in _REQUESTS if spare.get(name)), None)
        prompted = self._prompt is None or _has(row, self._prompt)
        if request and self._prompt and not prompted and self._is_wanted(row, spare[request]):
            added[self._prompt.name], prompted = self._asked(spare, request), True
        reply = next((name for name in _REPLIES if name in spare), None)
        if reply and prompted and missing and len(self._replies) == 1:
            value = self._take(spare, reply)
            added[missing[0]] = str(value) if type(value) in (int, float) else value
        return row | added

    def _is_wanted(self, row: Mapping[str, Any], request: Any) -> bool:
        """Not beside whole texts or conversations. The first row shows if texts are whole."""
        given: list[Any] = [row.get(field.name) for field in self._replies if _has(row, field)]
        given = [each[0] if isinstance(each, list) and len(each) == 1 else each for each in given]
        if not all(isinstance(each, str | Mapping) for each in given):
            return False
        if given and self._texts_are_whole is None:
            telling = isinstance(request, str) and (len(given) > 1 or len(request) > _SHORT)
            self._texts_are_whole = telling and all(request.strip() in each for each in given)
        return not (given and self._texts_are_whole)

    def _from_openai(self, spare: dict[str, Any], missing: list[str]) -> dict[str, Any]:
        found = {
            n: self._take(spare, c)
            for n, c in _OPENAI_REPLIES.items()
            if n in missing and c in spare
        }
        request = parse_json(self._take(spare, "input"), "'input'")
        if not isinstance(request, Mapping) or "messages" not in request:
            raise ValueError("beside 'preferred_output', 'input' must be an object with 'messages'")
        prompt = {self._prompt.name: request["messages"]} if self._prompt else {}
        return found | prompt | ({"tools": request["tools"]} if request.get("tools") else {})

    def _asked(self, spare: dict[str, Any], request: str) -> Any:
        """Alpaca's `history` is pairs of a request and its reply."""
        if not isinstance(spare[request], str):
            return self._take(spare, request)
        history = parse_json(self._take(spare, "history"), "'history'") or []
        if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in history):
            raise ValueError("'history' must be a list of [request, reply] pairs")
        parts = [self._take(spare, name) for name in dict.fromkeys([request, "input", "context"])]
        if not all(isinstance(part, str | None) for part in parts):
            raise ValueError(f"beside '{request}', 'input' and 'context' must be text")
        texts = [*(text for pair in history for text in pair), "\n\n".join(filter(None, parts))]
        turns = [{"role": ("user", "assistant")[n % 2], "content": x} for n, x in enumerate(texts)]
        self.wrote_plain_text |= not self._has_template
        return turns if self._has_template else as_plain_text(turns)

    def _take(self, spare: dict[str, Any], name: str) -> Any:
        if name in spare:
            self.columns_read.add(name)
        return spare.get(name)


def _has(row: Mapping[str, Any], field: DataField) -> bool:
    return any(row.get(name) is not None for name in (field.name, *field.aliases))
