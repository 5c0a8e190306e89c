"""Everything that can be checked before any weights load."""

from dataclasses import dataclass
from typing import Any

from objectives_core import registry
from objectives_core.contract.objective import POLICY, REFERENCE, Objective, roles
from objectives_core.data.sources import open_rows
from objectives_core.data.table import TokenTable
from objectives_core.errors import UsageError
from objectives_core.models import sources
from objectives_core.models.sources import ModelSource
from objectives_core.settings import DEFAULT_MAX_LENGTH, DataSettings, EvalSettings, TrainSettings
from objectives_core.training.display import Display
from objectives_core.training.folder import recorded_start


@dataclass(frozen=True)
class Inputs:
    settings: DataSettings
    objective: Objective
    tokenizer: Any
    models: dict[str, ModelSource]
    """By role. A reference that is made from the policy has no source of its own."""

    @classmethod
    def find(cls, objective: Any, settings: DataSettings, display: Display) -> "Inputs":
        objective = registry.resolve(objective, settings.set)
        named = _named_models(objective, settings) if isinstance(settings, EvalSettings) else {}
        policy = sources.find_model(settings.model, "--model")
        tokenizer = sources.find_tokenizer(policy, settings.tokenizer, settings.chat_template)
        models = {role: sources.find_model(name, _flag(role)) for role, name in named.items()}
        judging = isinstance(settings, EvalSettings) and not isinstance(settings, TrainSettings)
        if judging and policy.loaded is None:
            start, trained_with = recorded_start(policy.name)
            _mention_changes(objective, trained_with, display)
            needed = REFERENCE in roles(objective) and REFERENCE not in models
            if needed and start not in (None, policy.adapter_base):
                models[REFERENCE] = sources.find_model(start, "The run's --reference")
        for role, model in models.items():
            sources.check_same_tokens(model, tokenizer, role)
        if settings.tokenizer is not None:
            sources.check_same_tokens(policy, tokenizer, POLICY)
        return cls(settings, objective, tokenizer, {POLICY: policy, **models})

    @property
    def max_length(self) -> int:
        limits = (sources.position_limit(model.config) for model in self.models.values())
        return self.settings.max_length or min([DEFAULT_MAX_LENGTH, *filter(None, limits)])

    def read(self, data: Any, display: Display, *, held_out: bool = False) -> TokenTable:
        rows = open_rows(data, held_out=held_out)
        schema, renames = self.objective.schema, self.settings.column
        table = TokenTable(rows, schema, self.tokenizer, self.max_length, renames)
        for model in self.models.values():
            sources.check_fits(model, table.longest, table.highest_id)
        for line in table.report.lines():
            display.warn(line)
        return table


def _mention_changes(objective: Objective, recorded: dict[str, Any], display: Display) -> None:
    if recorded.get("name") == objective.name:
        for name, then in recorded.get("hyperparameters", {}).items():
            now = getattr(objective, name, then)
            if isinstance(now, int | float | str) and now != then:
                display.warn(f"Evaluating with {name}={now}; the run was trained with {then}.")


def _flag(role: str) -> str:
    return f"--{role}" if role in EvalSettings.model_fields else f"--role {role}"


def _named_models(objective: Objective, settings: EvalSettings) -> dict[str, Any]:
    """The user's models by role, which must be just those that the objective asks for."""
    named = dict(settings.role)
    for role in (REFERENCE, "teacher"):
        if (model := getattr(settings, role)) is not None:
            if role in named:
                raise UsageError(f"Give --{role} or --role {role}, not both.")
            named[role] = model
    if POLICY in named:
        raise UsageError("The policy is given by --model, not by --role.")
    asked = roles(objective)
    for role in named.keys() - set(asked):
        raise UsageError(
            f"{objective.name} has no use for {_flag(role)}; its models are: {', '.join(asked)}."
        )
    for role in asked:
        if role not in (POLICY, REFERENCE, *named):
            joiner = " " if _flag(role) == f"--{role}" else "="
            raise UsageError(f"{objective.name} needs a {role}. Pass {_flag(role)}{joiner}MODEL.")
    return named
