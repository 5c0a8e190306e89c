"""A run's record of what it was given and what it chose, as run.json and as config.yaml."""

import json
import os
import re
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ConfigDict, field_validator

from objectives_core.checkpoint.redaction import HIDDEN, redact
from objectives_core.config.settings import TrainSettings, as_literal
from objectives_core.contract.sums import term_labels
from objectives_core.errors import UsageError

FILE_NAME, FORMAT_VERSION = "run.json", 1


class _Record(BaseModel):
    """Fields with a default may be missing: in older files, or before the models have loaded."""

    model_config = ConfigDict(frozen=True, extra="allow")

    @field_validator("hyperparameters", "settings", "rewards", "sources", check_fields=False)
    @classmethod
    def _without_secrets(cls, value: Any) -> Any:
        """On reading too, as earlier versions wrote them down."""
        return redact(value)


class ObjectiveRecord(_Record):
    weight: float = 1.0
    name: str
    distribution: str | None = None
    version: str | None = None
    hyperparameters: dict[str, Any] = {}
    has_sampler: bool = False
    terms: list["ObjectiveRecord"] = []
    file: str | None = None
    sha256: str | None = None

    @property
    def all_terms(self) -> list["ObjectiveRecord"]:
        return self.terms or [self]


class Choices(_Record):
    """The settings as they took effect, with every `auto` and default resolved."""

    max_length: int | None = None
    chat: bool | None = None
    streamed_rows: int | None = None
    layout: str | None = None
    precision: str | None = None
    device: str | None = None
    token_budget: int | None = None
    processes: int | None = None
    parallel: str | None = None
    steps: int | None = None
    learning_rate: float | None = None
    warmup_steps: int | None = None
    fastest_layout: str | None = None
    optimizer: str | None = None
    revision: str | None = None
    """The commit of --model, if that is on the hub."""
    revision_of: dict[str, str] = {}
    """The commit of each other hub repository that the run read."""


class RunRecord(_Record):
    format: int = FORMAT_VERSION
    objectives_core: str = ""
    objective: ObjectiveRecord
    reference: str | None
    reference_commit: str | None = None
    settings: dict[str, Any] = {}
    chosen: Choices = Choices()
    rows: dict[str, int] = {}
    sources: list[dict[str, Any]] = []
    """Each data source's name, files, share and row counts."""
    data: str | None = None
    """The fingerprint of the tokenised rows."""
    finished: bool = True
    models: dict[str, str] = {}
    """The fingerprint of each role's starting weights."""
    names: dict[str, str] = {}
    """Each role's folder or hub name, unless it was passed in loaded."""
    digests: dict[str, dict[str, str]] = {}
    """Each role's hashes, of all its starting weights and its config."""
    rewards: list[str] = []
    lengthened: bool = False
    """The number of steps was changed on a resume."""
    narrowed: bool = False
    """`compare` kept only the rows that all its objectives could use."""
    saved_at_step: int | None = None

    @classmethod
    def read(cls, folder: Path) -> "RunRecord":
        return cls.model_validate(json.loads((folder / FILE_NAME).read_text(encoding="utf-8")))

    def to_json(self) -> str:
        record = self.model_validate(self.model_dump(exclude_unset=True))  # A copy is not redacted.
        return json.dumps(record.model_dump(exclude_unset=True), indent=2) + "\n"


def find_record(model: str) -> RunRecord | None:
    """Read the record of `model`, if that is a run directory."""
    folder = Path(os.path.expanduser(model))
    if not model or not os.path.isfile(folder / FILE_NAME):
        return None
    try:
        return RunRecord.read(folder)
    except ValueError as error:
        raise UsageError(
            f"{folder / FILE_NAME} is damaged. Delete it, and pass --reference if one is needed."
        ) from error


FIRST_LINE = "# objectives train --config config.yaml --output NEW_FOLDER"


def config_for_run(record: RunRecord) -> str:
    terms, chosen = record.objective.all_terms, record.chosen
    summands, hyperparameters = [], dict[str, object]()
    for term, label in zip(terms, term_labels([term.name for term in terms]), strict=True):
        name = f"{term.file}:{term.name}" if term.file else term.name
        summands.append(name if term.weight == 1 else f"{term.weight}*{name}")
        prefix = f"{label}." if record.objective.terms else ""
        hyperparameters |= {prefix + key: value for key, value in term.hyperparameters.items()}
    values = record.settings | {"set": hyperparameters, "layout": chosen.fastest_layout}
    values |= chosen.model_dump(include={"precision", "token_budget"})
    values |= chosen.model_dump(include={"revision", "revision_of"})
    for name in values.keys() & {name for name in record.settings if name.endswith("_option")}:
        options = record.settings[name]  # Text such as "on" must not come back as True.
        values[name] = {k: v if as_literal(v) == v else repr(v) for k, v in options.items()}
    if record.lengthened:
        values |= {"warmup_steps": chosen.warmup_steps, "warmup_share": None}
    config = {"objective": " + ".join(summands)} | {
        name: values[name]
        for name, field in TrainSettings.model_fields.items()
        if name not in ("output", "push_to_hub", "resume", "quiet", "trust_remote_code")
        and values.get(name, field.default) != field.default
    }

    notes = [FIRST_LINE]
    if record.lengthened:
        notes.append("# The run's length was changed on resume, so its early rates were not these.")
    if record.settings.get("trust_remote_code"):
        notes.append("# The run had --trust-remote-code, which only that flag can switch on.")
    if record.narrowed:
        notes.append(
            "# In a comparison, the run had only the rows that all its objectives could use."
        )
    if secrets := [name for name, value in config.items() if HIDDEN in str(value)]:
        notes.append(f"# Secrets are not saved. Replace {HIDDEN} in: {', '.join(secrets)}.")
    texts = {name: str(value).replace(HIDDEN, "") for name, value in config.items()}
    if objects := [name for name, text in texts.items() if re.search(r"(^|')<\w+>('|$)", text)]:
        notes.append(
            f"# These were objects in Python, and must be given again: {', '.join(objects)}."
        )
    return "\n".join([*notes, yaml.safe_dump(config, sort_keys=False, allow_unicode=True)])
