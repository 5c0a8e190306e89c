"""Decide which column of a row fills which field, also in the formats of other trainers."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

from objectives_core.contract.schema import SCORED_KINDS, DataField, Kind
from objectives_core.data.messages import as_plain_text, parse_json, text_or_conversation
from objectives_core.data.winner import SIDES, WINNER, Winner, looks_like_winner
from objectives_core.errors import UsageError, suggest

_OPENAI_REPLIES = {"chosen": "preferred_output", "rejected": "non_preferred_output"}
_REQUESTS = ("instruction", "question", "query", "input")
_SHORT = 12  # A request such as "Hi" may be in a reply by chance.
_REPLIES = ("output", "answer", "response")
_SWIFT_REJECTED = ("rejected_response", "rejected_messages")
FORMAT_COLUMNS = (
    *(*_OPENAI_REPLIES.values(), *_REQUESTS, *_REPLIES, *_SWIFT_REJECTED),
    *("context", "history", "functions", "enable_thinking"),
)


class Formats:
    def __init__(self, fields: tuple[DataField, ...], has_template: bool) -> None:
        names = {name for field in fields for name in (field.name, *field.aliases)}
        self._format_columns = [name for name in FORMAT_COLUMNS if name not in names]
        self._prompt = next((field for field in fields if field.kind is Kind.PROMPT), None)
        self._replies = [field for field in fields if field.kind in SCORED_KINDS]
        self._has_template = has_template
        self._replies_hold_prompt: bool | None = None
        forms = ("{}_ids", "{}_input_ids", "input_ids_{}")
        self._id_columns = {"input_ids"} | {form.format(name) for name in names for form in forms}
        self.columns_read: set[str] = set()
        self.wrote_plain_text = False

    def complete(self, row: dict[str, Any]) -> dict[str, Any]:
        extra = {name: row[name] for name in self._format_columns if name in row}
        if not extra or any(name in self._id_columns for name in row):
            return row
        missing = [field.name for field in self._replies if not _has(row, field)]
        if extra.keys() & _OPENAI_REPLIES.values():
            return self._from_openai(extra, missing) | row
        row, added = row | self._chat_columns(row, extra), {}
        rejected = next((name for name in _SWIFT_REJECTED if name in extra), None)
        if rejected and tuple(missing) == SIDES:
            row = row | self._from_swift(row, extra, rejected)
        request = next((name for name in _REQUESTS if extra.get(name)), None)
        has_prompt = self._prompt is None or _has(row, self._prompt)
        if request and self._prompt and not has_prompt and self._needs_prompt(row, extra[request]):
            added[self._prompt.name], has_prompt = self._build_prompt(extra, request), True
        reply = next((name for name in _REPLIES if name in extra), None)
        if reply and has_prompt and missing and len(self._replies) == 1:
            value = self._take(extra, reply)
            added[missing[0]] = str(value) if type(value) in (int, float) else value
        return row | added

    def _chat_columns(self, row: dict[str, Any], extra: dict[str, Any]) -> dict[str, Any]:
        """Read OpenAI's older name for `tools`, and verl's column for one template option."""
        added, functions = {}, extra.get("functions", ())
        is_list = isinstance(functions, list) and not row.get("tools")
        if is_list and all(isinstance(tool, Mapping) and "name" in tool for tool in functions):
            added["tools"] = self._take(extra, "functions")
        options = parse_json(row.get("chat_template_kwargs"), "'chat_template_kwargs'") or {}
        if isinstance(thinks := extra.get("enable_thinking"), bool) and isinstance(options, dict):
            self._take(extra, "enable_thinking")
            added["chat_template_kwargs"] = {"enable_thinking": thinks} | options
        return added

    def _from_swift(self, row: dict[str, Any], extra: dict[str, Any], name: str) -> dict[str, Any]:
        """ms-swift's pair is a demonstration, and another reply to its last user turn."""
        if reply := next((column for column in _REPLIES if column in extra), None):
            return {"chosen": self._take(extra, reply), "rejected": self._take(extra, name)}
        column = next((column for column in ("messages", "conversations") if column in row), None)
        if column is None or isinstance(chat := text_or_conversation(row[column], column), str):
            return {}
        self.columns_read.add(column)
        end = max((n + 1 for n, message in enumerate(chat) if message["role"] == "user"), default=0)
        if end in (0, len(chat)):
            raise ValueError(f"beside '{name}', '{column}' must end with a reply to the user")
        rejected = text_or_conversation(self._take(extra, name), name)
        if isinstance(rejected, str) or rejected[0]["role"] == "assistant":
            turns = (
                [{"role": "assistant", "content": rejected}]
                if isinstance(rejected, str)
                else rejected
            )
            rejected = chat[:end] + turns
        # The replies are compared from the last user turn on, unless they differ before it.
        prompt = chat[:end] if rejected[:end] == chat[:end] else chat
        return {column: prompt, "chosen": chat, "rejected": rejected}

    def _needs_prompt(self, row: Mapping[str, Any], request: Any) -> bool:
        """False if the replies are conversations, or if the first row's contain the request."""
        cells: list[Any] = [row.get(field.name) for field in self._replies if _has(row, field)]
        replies = [cell[0] if isinstance(cell, list) and len(cell) == 1 else cell for cell in cells]
        if not all(isinstance(reply, str | Mapping) for reply in replies):
            return False
        if replies and self._replies_hold_prompt is None:
            conclusive = isinstance(request, str) and (len(replies) > 1 or len(request) > _SHORT)
            self._replies_hold_prompt = conclusive and all(request.strip() in r for r in replies)
        return not (replies and self._replies_hold_prompt)

    def _from_openai(self, extra: dict[str, Any], missing: list[str]) -> dict[str, Any]:
        columns = {name: column for name, column in _OPENAI_REPLIES.items() if name in missing}
        replies = {name: self._take(extra, col) for name, col in columns.items() if col in extra}
        request = parse_json(self._take(extra, "input"), "'input'")
        if not isinstance(request, Mapping) or "messages" not in request:
            raise ValueError("beside 'preferred_output', 'input' must be an object with 'messages'")
        prompt = {self._prompt.name: request["messages"]} if self._prompt else {}
        return replies | prompt | ({"tools": request["tools"]} if request.get("tools") else {})

    def _build_prompt(self, extra: dict[str, Any], request: str) -> Any:
        """Build a prompt from the request and Alpaca's `history` of [request, reply] pairs."""
        if not isinstance(extra[request], str):
            return self._take(extra, request)
        history = parse_json(self._take(extra, "history"), "'history'") or []
        if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in history):
            raise ValueError("'history' must be a list of [request, reply] pairs")
        parts = [self._take(extra, name) for name in dict.fromkeys([request, "input", "context"])]
        if not all(isinstance(part, str | None) for part in parts):
            raise ValueError(f"beside '{request}', 'input' and 'context' must be text")
        texts = [*(text for pair in history for text in pair), "\n\n".join(filter(None, parts))]
        turns = [{"role": ("user", "assistant")[n % 2], "content": x} for n, x in enumerate(texts)]
        self.wrote_plain_text |= not self._has_template
        return turns if self._has_template else as_plain_text(turns)

    def _take(self, extra: dict[str, Any], name: str) -> Any:
        if name in extra:
            self.columns_read.add(name)
        return extra.get(name)


def _has(row: Mapping[str, Any], field: DataField) -> bool:
    return any(row.get(name) is not None for name in (field.name, *field.aliases))


# Columns that shape how a conversation is rendered, whatever the schema.
CHAT_COLUMNS = ("system", "tools", "chat_template_kwargs")
IMAGE_COLUMNS = ("images", "image")
REJECTED_IMAGES = "rejected_images"  # ms-swift's, for a rejected reply that saw other images.
ID_COLUMNS = ("input_ids", "attention_mask", "position_ids", "labels", "completion_mask")


@lru_cache(maxsize=1024)
def normalize_name(name: str) -> str:
    """Ignore case, spaces, underscores and hyphens in a column's name."""
    return re.sub(r"[\s\ufeff_-]+", "", name).lower()


class ColumnMap:
    """Maps each row's columns to fields, and tracks which columns were used, for the report."""

    def __init__(
        self, fields: tuple[DataField, ...], renames: Mapping[str, str], others: Iterable[str] = ()
    ) -> None:
        """`others` are further names that --column may give to a column."""
        names = {name for field in fields for name in (field.name, *field.aliases)} | set(others)
        self._is_pair, self._winner = names >= set(SIDES), None
        if self._is_pair and WINNER in renames and WINNER not in names:
            first, second = (renames.get(side, side) for side in SIDES)
            self._winner = Winner(renames[WINNER], (first, second))
            renames, names = {**renames, WINNER: self._winner.column}, names | {WINNER}
        for name in renames:
            if name not in (*names, *CHAT_COLUMNS, *ID_COLUMNS, *IMAGE_COLUMNS):
                raise UsageError(f"--column: there is no field '{name}'. {suggest(name, names)}")
        self.names = [*sorted(names), *CHAT_COLUMNS, *ID_COLUMNS, *FORMAT_COLUMNS]
        self._spellings = {normalize_name(name): name for name in (*self.names, *renames.values())}
        self._exact = {*self.names, *renames.values()}
        self.respelt: dict[str, str] = {}
        # The prompt picks last: a conversation is the prompt only beside another reply.
        self._fields = sorted(fields, key=lambda field: field.kind is Kind.PROMPT)
        self._renames = renames
        self._replies = [field.name for field in fields if field.kind in SCORED_KINDS]
        self._had_prompt: dict[tuple[str, ...], bool] = {}
        self._seen: set[str] = set()
        self._saw_text = False
        self.used: set[str] = set(CHAT_COLUMNS) | set(renames.values())
        self._used_renames: set[str] = set()

    def unused(self) -> list[str]:
        return sorted(n for n in self._seen if self.respelt.get(n, n) not in self.used)

    def notes(self) -> list[str]:
        """Return what to tell the user about the columns. Call this after reading every row."""
        notes = [f"'{given}' is read as '{name}'." for given, name in self.respelt.items()]
        if self._winner is not None:
            return [*notes, self._winner.note()]
        unused, renamed = self.unused(), not self._renames.keys().isdisjoint(SIDES)
        first = self._renames.get(SIDES[0], SIDES[0])
        notes += [
            f"'{name:.40}' is not read, so every row prefers '{first}'. "
            f"If it names the better reply, pass --column {WINNER}={name:.40}."
            for name in unused
            if self._is_pair and looks_like_winner(name, renamed)
        ]
        named = [name for name in self._replies if name in self._renames]
        if named and unused and self._saw_text and set(self._had_prompt.values()) == {False}:
            notes.append(
                f"no prompt is read beside '{self._renames[named[0]]}'. If another column holds "
                "it, name that with --column prompt=COLUMN."
            )
        return notes

    def check_renames(self, source: str) -> None:
        """Raise if a --column matched no row. Call this after reading every row."""
        for name, column in self._renames.items():
            if name not in self._used_renames:
                raise UsageError(
                    f"{source} has no column '{column}' for --column {name}={column}. "
                    f"{suggest(column, self._seen)}"
                )
        if self._winner is not None:
            self._winner.check()

    def rename(self, row: Mapping[str, Any]) -> dict[str, Any]:
        """Apply the user's --column choices to a row, and drop its nulls. A tie raises SkipRow."""
        values = {str(key): value for key, value in row.items() if value is not None}
        self._seen.update(values)
        for key in [key for key in values if key not in self._exact]:
            if (name := self._spellings.get(normalize_name(key))) and name not in row:
                if name in values:
                    raise ValueError(
                        f"'{key}' and another column both look like '{name}'; rename one"
                    )
                self.respelt[key], values[name] = name, values[key]
        found = {name: self._look_up(values, old) for name, old in self._renames.items()}
        moved = {name: value for name, value in found.items() if value is not None}
        self._used_renames.update(moved)
        taken = {*self._renames, *self._renames.values()}
        renamed = {key: value for key, value in values.items() if key not in taken} | moved
        return renamed if self._winner is None else self._winner.order(renamed)

    def _look_up(self, row: dict[str, Any], column: str) -> Any:
        """Return a column's value. A dotted name reaches into objects, and into lists by index."""
        root, *steps = column.split(".")
        if column in row or root not in row:
            return row.get(column)
        self.used.add(root)
        value = row[root]
        for step in steps:
            with suppress(ValueError):
                value = parse_json(value, root)
            if isinstance(value, list | tuple) and re.fullmatch(r"-?\d+", step):
                value = value[int(step)] if -len(value) <= int(step) < len(value) else None
            else:
                value = value.get(step) if isinstance(value, Mapping) else None
        return value

    def read(self, row: Mapping[str, Any], raw: Mapping[str, Any]) -> dict[str, Any]:
        """Return each field's value, None for an implicit prompt. Raise ValueError if missing."""
        columns: dict[str, str] = {}
        values: dict[str, Any] = {}
        for field in self._fields:
            aliases = () if field.name in self._renames else field.aliases
            free = (c for c in (field.name, *aliases) if c not in columns.values())
            column = next((c for c in free if row.get(c) is not None), None)
            if field.kind is Kind.PROMPT and self._replies and field.name not in self._renames:
                self._check_prompts_agree(field.name, column is not None, columns)
            elif column is None and field.default is None:
                raise ValueError(self._missing_message(field, raw))
            if column is not None:
                columns[field.name] = column
            # An empty cell is how CSV leaves a value out.
            blank = column is None or (field.default is not None and row[column] == "")
            values[field.name] = field.default if column is None or blank else row[column]
        self.used.update(columns.values())
        self._saw_text |= any(isinstance(values[reply], str) for reply in self._replies)
        return values

    def _check_prompts_agree(self, name: str, has_prompt: bool, columns: dict[str, str]) -> None:
        """Raise unless all rows have a prompt or none does: a lost one would look implicit."""
        reply_columns = tuple(columns[reply] for reply in self._replies)
        if self._had_prompt.setdefault(reply_columns, has_prompt) != has_prompt:
            this, earlier = ("a", "none") if has_prompt else ("no", "one")
            raise ValueError(
                f"it has {this} '{name}', but earlier rows have {earlier}. "
                "Give every row a prompt, or none"
            )

    def _missing_message(self, field: DataField, row: Mapping[str, Any]) -> str:
        wanted = self._renames.get(field.name, field.name)
        expected = ", ".join(self._describe(other) for other in self._fields)
        columns = [str(key)[:40] for key, value in row.items() if value is not None]
        found = ", ".join(columns) or "none"
        problem = f"'{wanted}' is null" if wanted in row else f"there is no column '{wanted}'"
        prompts = [other.name for other in self._fields if other.kind is Kind.PROMPT]
        also = [f" and its prompt with --column {n}=COLUMN" for n in prompts if n not in row]
        also = also if field.kind in SCORED_KINDS and not self._renames.keys() & prompts else []
        return (
            f"{problem}. Expected columns: {expected}. Found: {found}. "
            f"Fill it in, or name another column with --column {field.name}=COLUMN"
            f"{''.join(also)}; in a file with no header, count the columns: --column {field.name}=1"
        )

    def _describe(self, field: DataField) -> str:
        if field.name in self._renames:
            return self._renames[field.name]
        if field.default is not None or (field.kind is Kind.PROMPT and self._replies):
            return f"{field.name} (optional)"
        return field.name + (f" (or {' or '.join(field.aliases)})" if field.aliases else "")
