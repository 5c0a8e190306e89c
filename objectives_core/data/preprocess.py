"""Validate and tokenise a source's rows, and write the tokens and a report to a folder."""

import hashlib
import json
from array import array
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from datasets import Features, List, Value
from datasets.arrow_writer import ArrowWriter

from objectives_core.contract import schema as schemas
from objectives_core.contract.schema import (
    ARRAY_KINDS,
    SCORED_KINDS,
    WEIGHT,
    DataField,
    Kind,
    Schema,
    SkipRow,
)
from objectives_core.data import numbers, raw_rows, unpair
from objectives_core.data.cache import NotShareableError
from objectives_core.data.columns import IMAGE_COLUMNS, REJECTED_IMAGES, ColumnMap, Formats
from objectives_core.data.encoder import ChatSettings, Encoder
from objectives_core.data.images import slots, stored
from objectives_core.data.images.files import ImageSetupError
from objectives_core.data.images.processor import ImageProcessor
from objectives_core.data.images.reader import ImageReader, UnreadableImageError, looks_like_images
from objectives_core.data.images.sequences import image_tokens
from objectives_core.data.images.store import MANIFEST, ImageStore, manifest_line
from objectives_core.data.pretokenized import Ids, unpack
from objectives_core.data.readers.rows import UNDECODED, Rows
from objectives_core.data.records import RAW_PROMPT, LengthLimit, make_records, parse_number
from objectives_core.data.report import Report, RowWarning, too_large
from objectives_core.errors import UsageError

TOKENS, NUMBERS, METADATA = "tokens.arrow", "numbers.safetensors", "facts.json"
_SEQUENCES = List({"ids": List(Value("int32")), "scored": List(Value("int32"))})
_ARROW_TYPES = {Kind.NUMBER: Value("float32"), Kind.FLAG: Value("bool"), Kind.TEXT: Value("string")}
_ARROW_TYPES |= dict.fromkeys(ARRAY_KINDS, numbers.ARROW_TYPE)
_WEIGHT_FIELD = DataField(WEIGHT, Kind.NUMBER, (), 1.0)
_MAX_DROPPED_IN_A_ROW = 100_000  # Of a stream, which may never end.
_MEDIA = ("image", "video", "audio")
_FILE_NAMES = ("file_names", "file_name")  # In the metadata file of an ImageFolder of `datasets`.
_IDS_BESIDE_CHAT = (
    "already tokenised, in the data or by the objective, so --chat on, --system-prompt and "
    "--chat-template-option do not change them"
)


@dataclass(frozen=True)
class Options:
    max_length: int
    scoring: bool = False
    keep_rows: bool = False  # Also store each row's raw prompt and columns, for rewards.
    other_fields: Sequence[str] = ()  # More names that --column accepts.
    long_rows: str = "cut"
    skip_bad_rows: bool = False
    chat: ChatSettings = field(default_factory=ChatSettings)
    processor: ImageProcessor | None = None  # Of a vision-language model.
    max_length_with_images: int | None = None  # If set, image tokens are added to `max_length`.
    fetch_images: bool = False
    image_folder: str | None = None


@dataclass(frozen=True)
class _Outcome:
    """What became of one row. It has no record if it was dropped."""

    record: dict[str, Any] | None
    weight: float = 1
    warnings: Sequence[RowWarning | str] = ()
    skipped_for: str | None = None


class Preprocessor:
    """Maps columns, unpacks, tokenises and truncates each row of one source, in one pass."""

    def __init__(
        self,
        rows: Rows,
        renames: Mapping[str, str],
        schema: type[Schema],
        tokenizer: Any,
        options: Options,
    ) -> None:
        self._rows, self._schema, self._tokenizer, self._options = rows, schema, tokenizer, options
        paired = unpair.pair_fields(schema, rows, renames)
        self._fields = paired or schemas.data_fields(schema)  # As the rows have them.
        own = {name for field in self._fields for name in (field.name, *field.aliases)}
        switches = [name for name in IMAGE_COLUMNS if name not in own]
        # `--column images=` switches both columns off.
        image_columns = [] if any(renames.get(name) == "" for name in switches) else switches
        self._images = None
        if options.processor:
            is_image_folder = any(path.stem == "metadata" for path in rows.files)
            self._images = ImageReader(
                options.processor,
                fetch=options.fetch_images,
                columns=[*image_columns, *_FILE_NAMES * (is_image_folder and bool(image_columns))],
                folder=options.image_folder,
            )
        self._like_images: set[str] = set()
        for name in {*image_columns} & renames.keys() - {*options.other_fields}:
            if self._images is None:
                raise UsageError(f"--column {name} has no effect: the model reads only text.")
        self._encoder = Encoder(
            tokenizer, scoring=options.scoring, chat=options.chat, images=self._images
        )
        self._limit = LengthLimit(
            options.max_length,
            options.long_rows,
            tokenizer.bos_token_id,
            options.max_length_with_images,
        )
        self._formats = Formats(self._fields, bool(tokenizer.chat_template))
        self._raw_columns: dict[str, None] = {}  # An ordered set.
        # `--column weight=` switches the weight column off.
        self._weighted = schemas.weight_field(schema) is None and renames.get(WEIGHT) != ""
        self._renames = {k: v for k, v in renames.items() if v or k not in (WEIGHT, *switches)}
        self._all_fields = (*self._fields, _WEIGHT_FIELD) if self._weighted else self._fields
        self._columns = ColumnMap(
            self._all_fields,
            self._renames,
            [*options.other_fields, *image_columns * bool(self._images)],
        )
        self._notes: list[str] = []
        self._float_fields, self._entry_shapes = set[str](), dict[str, list[int]]()
        self._outcomes, self._rows_done = self._read(), 0
        if paired:
            self._outcomes = (
                replace(pair, record=unpair.one_side(pair.record, side))
                for pair, side in unpair.sides(self._outcomes, rows.streamed)
            )
            self._notes.append(f"{rows.name}: {unpair.NOTE}")

    def write(
        self, folder: Path, private: bool, store: ImageStore, max_rows: int | None = None
    ) -> None:
        """Write the next `max_rows` kept rows. Only a `private` folder may hold pickles."""
        with ExitStack() as stack:
            if self._images:
                manifest = stack.enter_context((folder / MANIFEST).open("w", encoding="utf-8"))
                self._images.store, store.spare_folder = store, folder if private else None
                self._images.on_file = lambda path: manifest.write(manifest_line(path))
            self._write(folder, private, max_rows)

    def _write(self, folder: Path, private: bool, max_rows: int | None) -> None:
        fields = schemas.data_fields(self._schema)
        types = {field.name: _ARROW_TYPES.get(field.kind, _SEQUENCES) for field in fields}
        hashed = ["index", *types, *[raw_rows.AS_JSON] * self._options.keep_rows]
        types |= raw_rows.FEATURES if self._options.keep_rows else {}
        types |= dict.fromkeys((stored.PLACED, stored.OF_PROMPT), Value("string"))
        token_fields = [name for name, kind in types.items() if kind is _SEQUENCES]
        report, first_row = Report(self._rows.name, self._options.max_length), self._rows_done
        indices, weights, longest, highest_id, most_image_tokens = array("q"), array("f"), 0, 0, 0
        # Hash the values, not the file, so that a run can resume after Arrow's format changes.
        digest, features = hashlib.sha256(), Features(index=Value("int64"), **types)
        with ArrowWriter(features=features, path=str(folder / TOKENS)) as writer:
            for record in self._take(max_rows, report, weights):
                indices.append(record["index"])
                record[stored.PLACED], digests = stored.encode({k: record[k] for k in token_fields})
                record.setdefault(stored.OF_PROMPT, None)
                for name in token_fields:
                    most_image_tokens = max(most_image_tokens, image_tokens(*record[name]))
                    record[name] = [
                        {"ids": s.ids.tolist(), "scored": s.scored.tolist()} for s in record[name]
                    ]
                    longest = max(longest, *(len(s["ids"]) for s in record[name]))
                    highest_id = max(highest_id, *(max(s["ids"], default=0) for s in record[name]))
                if record.get(raw_rows.AS_PICKLE) and not private:
                    raise NotShareableError
                writer.write(record)
                digest.update((repr([record[name] for name in hashed]) + digests).encode())
            writer.finalize()
        report.weighted = any(weight != 1 for weight in weights)
        self._finish_report(report)
        if not indices and not first_row:
            reasons = " ".join(report.lines())
            raise UsageError(f"{self._rows.name} has no rows to use. {reasons}".strip())
        arrays = {"indices": np.asarray(indices), "weights": np.asarray(weights)}
        # Not `save_file`, which reports a full disk with no errno.
        (folder / NUMBERS).write_bytes(safetensors.numpy.save(arrays))
        digest.update(weights.tobytes())
        processor = self._images.processor if self._images and self._images.saw_image else None
        if processor:  # They may change the pixels, and leave the tokens as they were.
            digest.update(repr(sorted(processor.options.items())).encode())
        metadata = {
            "fingerprint": digest.hexdigest(),
            "report": report.to_dict(),
            "first_row": first_row,
            "longest": longest,
            "highest_id": highest_id,
            "has_conversations": self._encoder.saw_conversation,
            "image_tokens": most_image_tokens,
            "processor": processor and processor.identity,
            "columns": list(self._raw_columns),
            "float_fields": sorted(self._float_fields),
            "entry_shapes": self._entry_shapes,
        }
        (folder / METADATA).write_text(json.dumps(metadata), encoding="utf-8")

    def _take(
        self, max_rows: int | None, report: Report, weights: "array[float]"
    ) -> Iterator[dict[str, Any]]:
        """Yield the next records. Number all rows, and note their weights, dropped ones too."""
        kept = dropped = 0
        for outcome in self._outcomes:
            index, self._rows_done = self._rows_done, self._rows_done + 1
            report.add_row(index, outcome.warnings, outcome.skipped_for)
            weights.append(outcome.weight)
            if outcome.record is not None:
                yield outcome.record | {"index": index}
                kept, dropped = kept + 1, 0
            elif (dropped := dropped + 1) == _MAX_DROPPED_IN_A_ROW and max_rows:
                raise UsageError(
                    f"{report.source}: {dropped:,} rows in a row were dropped, so the stream "
                    f"seems to have none to use. {' '.join(report.lines())}"
                )
            if kept == max_rows:
                return

    def _read(self) -> Iterator[_Outcome]:
        rows, had_good_row = self._rows, False
        has_hook = schemas.classes_with_from_row(self._schema)
        # Beside a text-only model, only the user's code could look at an image.
        wants_pil = self._images is None and (self._options.keep_rows or has_hook)
        names = self._columns.names + [UNDECODED] * (not wants_pil)
        items = rows.read(names, self._renames.values(), self._notes.append)
        for number, (raw, location) in enumerate(items, 1):
            if self._images:
                self._images.start_row(rows.folder_of(location))
            try:
                yield from self._tokenize(raw)
                had_good_row = True
            except ImageSetupError:
                raise
            except SkipRow as skip:
                yield _Outcome(None, skipped_for=str(skip).rstrip("."))
            except ValueError as error:
                at, reason = f" ({location})" if location else "", str(error).rstrip(".")
                if not self._options.skip_bad_rows:
                    # A first row that fails more likely means a wrong format or option.
                    hint = " To leave such rows out, pass --skip-bad-rows." * had_good_row
                    raise UsageError(f"{rows.name}, row {number}{at}: {reason}.{hint}") from error
                reason = error.summary if isinstance(error, UnreadableImageError) else reason
                yield _Outcome(None, skipped_for=reason)

    def _tokenize(self, raw: Any) -> list[_Outcome]:
        """Return one outcome, or several if the row is packed or is split."""
        columns, encoder, outcomes = self._columns, self._encoder, []
        if not isinstance(raw, Mapping):
            raise ValueError(f"a row must be an object of columns, not {raw!r:.60}")
        if _count_chars(raw) > self._rows.max_chars:
            raise ValueError(too_large(self._rows.max_chars))
        renamed = columns.rename(raw)
        replies = (renamed.get(field.name) for field in self._fields if field.kind in SCORED_KINDS)
        has_blank = any(isinstance(reply, str) and not reply.strip() for reply in replies)
        packed = self._formats.complete(self._apply_from_row(renamed))
        rows, id_columns, packing_warnings = unpack(packed, self._all_fields, encoder)
        columns.used |= id_columns
        for row in map(self._with_prompt, rows):
            values, warnings = columns.read(row, raw), list[RowWarning | str](packing_warnings)
            warnings += [RowWarning.EMPTY_REPLY] * has_blank
            chat = encoder.settings
            if id_columns and (chat.wrap_text or chat.template_options):
                warnings.append(_IDS_BESIDE_CHAT)
            self._note_image_columns(row)
            self._check_media(row, values)
            weight = _parse_weight(values[WEIGHT]) if self._weighted else 1
            records = make_records(self._fields, values, row, encoder, self._limit, warnings.append)
            for record in records:
                prompt = record.pop(RAW_PROMPT, None)
                record |= self._store_arrays(record)
                if self._options.keep_rows:
                    record |= self._raw_row(prompt, row, raw, warnings)
                outcomes.append(_Outcome(record, weight, warnings))
            if not records:
                outcomes.append(_Outcome(None, weight, warnings))
        return outcomes

    def _note_image_columns(self, row: Mapping[str, Any]) -> None:
        if self._images is None or not self._images.columns:
            return
        used, column = self._columns.used, self._images.column_of(row)
        used |= {column} if column else set()
        if any(field.name == "rejected" for field in self._fields):
            used.add(REJECTED_IMAGES)
        # Beside an image, a column such as `id` may just repeat the name of its file.
        others = (x for x in row.keys() - used if column is None or "image" in x.lower())
        self._like_images.update(name for name in others if looks_like_images(row[name]))

    def _with_prompt(self, row: dict[str, Any]) -> dict[str, Any]:
        """Give a row with no prompt an empty user turn, for an environment's `reset` to fill."""
        prompts = [field for field in self._fields if field.kind is Kind.PROMPT]
        has_replies = any(row.get(f.name) for f in self._fields if f.kind in SCORED_KINDS)
        if not (self._options.chat.prompt_optional and prompts) or has_replies:
            return row
        has_prompt = any(row.get(name) for name in (prompts[0].name, *prompts[0].aliases))
        return row if has_prompt else row | {prompts[0].name: [{"role": "user", "content": ""}]}

    def _store_arrays(self, record: Mapping[str, Any]) -> dict[str, Any]:
        names = [field.name for field in self._fields if field.kind in ARRAY_KINDS]
        for name, values in ((key, x) for key in names for x in record[key]):
            shape = list(values.shape[1:])
            if (first := self._entry_shapes.setdefault(name, shape)) != shape:
                raise ValueError(f"an entry of '{name}' has the shape {shape}, but was {first}")
            if values.dtype.kind == "f":
                self._float_fields.add(name)
        return {name: numbers.to_arrow(record[name]) for name in names}

    def _raw_row(
        self, prompt: Any, row: dict[str, Any], raw: Mapping[str, Any], warnings: list[Any]
    ) -> dict[str, Any]:
        renamed = {name: raw[name] for name in self._renames.values() if name in raw}
        kept = {k: v for k, v in (renamed | row).items() if not isinstance(v, Ids)}
        self._raw_columns |= dict.fromkeys([*kept, *raw_rows.null_columns(raw)])
        if not (self._images and self._images.row_has_image):
            return raw_rows.encode(prompt, kept, warnings.append)
        if isinstance(prompt, list):
            images = slots.images_of(prompt)
        else:
            images = self._images.listed_in(row, warnings.append)
        # The dataset opens the images for rewards. What they were made from is not kept.
        columns = [name for name in self._images.columns if name not in _FILE_NAMES]
        sources = [REJECTED_IMAGES, *map(self._renames.get, columns)]
        kept = {
            name: stored.without_sources(value)
            for name, value in kept.items()
            if name not in columns and (name not in sources or isinstance(value, str))
        }
        self._raw_columns["images"] = None
        encoded = raw_rows.encode(stored.without_sources(prompt), kept, warnings.append)
        return encoded | {stored.OF_PROMPT: stored.encode_files(images)}

    def _check_media(self, row: Mapping[str, Any], values: Mapping[str, Any]) -> None:
        for kind in _MEDIA:
            unread = {kind, f"{kind}s"} & (row.keys() - self._columns.used)
            if kind == "image" and self._images:
                continue
            if unread and f"<{kind}>" in str(values):
                problem = slots.NO_VISION if kind == "image" else f"{kind} cannot be read"
                raise ValueError(
                    f"<{kind}> in its text stands for the column '{min(unread)}', so the model "
                    f"would never see the {kind}: {problem}"
                )
            # A vision-language model would be taught to answer without having seen it.
            for name in sorted(unread - {*self._options.other_fields}) if self._images else ():
                if not isinstance(row[name], list | str) or row[name]:
                    raise ValueError(
                        f"it has the column '{name}', but {kind} cannot be read, only text and "
                        "images; remove it"
                    )

    def _apply_from_row(self, row: dict[str, Any]) -> dict[str, Any]:
        hook, columns = f"{self._schema.__name__}.from_row", ", ".join(row)
        watched = _WatchedRow(row)
        watched.used = set()
        try:
            result = schemas.apply_from_row(self._schema, watched, self._tokenizer)
        except KeyError as error:
            raise ValueError(f"{hook} needs the column {error}. Found: {columns}") from error
        finally:
            self._columns.used |= watched.used
        if not isinstance(result, Mapping):
            raise ValueError(f"{hook} must return the row, not {result!r:.60}")
        # A hook that builds a new row, and knows nothing of images, must not lose them.
        names = (*self._images.columns, REJECTED_IMAGES) if self._images else ()
        if not watched.used.isdisjoint(names) or not result.keys().isdisjoint(names):
            return dict(result)
        return {**result, **{name: row[name] for name in names if name in row}}

    def _finish_report(self, report: Report) -> None:
        columns, source = self._columns, self._rows.name
        if report.rows_read:
            columns.check_renames(source)
        columns.used |= self._formats.columns_read | set(self._options.other_fields)
        notes = columns.notes()
        if names := sorted(self._formats.columns_read):
            notes.insert(0, f"prompt or reply is made from {', '.join(names)}.")
        notes += [
            f"'{name:.40}' seems to hold images, which the model is not shown. To show them, "
            f"pass --column images={name:.40}."
            for name in sorted(self._like_images.intersection(columns.unused()))
        ]
        if self._formats.wrote_plain_text:
            notes.append(
                "the tokenizer has no chat template, so a blank line stands between "
                "request and reply. Pass --chat-template to train on conversations."
            )
        if not (schemas.classes_with_from_row(self._schema) or self._options.keep_rows):
            report.unused_columns = columns.unused()
        elif unused := columns.unused():  # Code may still reach them, as through **kwargs.
            notes.append(f"columns that nothing asks for by name: {', '.join(unused)}.")
        report.notes = [f"{source}: {note}" for note in notes] + self._notes
        self._notes.clear()


class _WatchedRow(dict[str, Any]):
    """Notes which columns `from_row` looks up."""

    used: set[str]

    def __getitem__(self, key: str) -> Any:
        self.used.add(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        self.used.add(key)
        return super().get(key, default)

    def pop(self, key: str, *default: Any) -> Any:
        self.used.add(key)
        return super().pop(key, *default)


def _count_chars(value: Any, depth: int = 4) -> int:
    """Estimate the characters of text in a value, down to a message's parts."""
    if isinstance(value, str):
        return len(value)
    if not depth or not isinstance(value, Mapping | list):
        return 0
    if isinstance(value, list) and value and isinstance(value[0], int):
        return len(value)
    items = value.values() if isinstance(value, Mapping) else value
    return sum(_count_chars(item, depth - 1) for item in items)


def _parse_weight(value: Any) -> float:
    with suppress(ValueError):
        if (weight := parse_number(value, WEIGHT)) >= 0:
            return weight
    raise ValueError(
        f"'{WEIGHT}' scales the row's loss, so it must be a number from 0, not {value!r:.60}. "
        f"If the column means something else, pass --column {WEIGHT}="
    )
