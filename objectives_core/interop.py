"""For a backend that hands a run to another trainer: its plan, its hooks and its rewards."""

import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from types import MethodType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig

from objectives_core import registry
from objectives_core.config.settings import TrainSettings
from objectives_core.contract.loss import LossTerm, check_loss, loss_parts
from objectives_core.contract.model import Model
from objectives_core.contract.objective import POLICY, Objective, bind_hook, roles_of
from objectives_core.contract.schema import Schema
from objectives_core.contract.tokens import TokenCount, Tokens, sequences_of
from objectives_core.data.loader import Loader
from objectives_core.distributed.context import DistContext
from objectives_core.errors import UsageError, name_rows
from objectives_core.models.hub import Hub
from objectives_core.models.source import position_limit
from objectives_core.models.tokenizer import stop_ids
from objectives_core.rewards.runner import RewardRunner
from objectives_core.rewards.spec import Reward, find_rewards
from objectives_core.training.console import Console
from objectives_core.training.optimizer import Optimizer, ScheduleConfig
from objectives_core.training.plan import plan_run
from objectives_core.training.run_spec import Process, RunSpec

__all__ = ["Plan", "PromptRow", "Scorer", "call_hook", "reduce_loss", "resolve"]


def resolve(objective: Any, **options: Any) -> tuple[Objective, TrainSettings]:
    """Validate a backend's arguments. Return the built objective, and every setting."""
    settings = TrainSettings.of(**options)
    return registry.resolve(objective, settings.set), settings


@dataclass(frozen=True)
class PromptRow:
    index: int
    ids: list[int]
    prompt: Any
    """Text or messages, as reward functions get it. None for a row of token ids."""
    columns: dict[str, Any]


class Plan:
    """What the native loop would do with a dataset of prompts. No weights are loaded."""

    def __init__(self, objective: Objective, settings: TrainSettings) -> None:
        settings = settings.model_copy(update={"set": {}, "resume": False})
        spec = RunSpec.resolve(objective, settings, Process(Console(settings.quiet)))
        self._settings, self._policy = settings, spec.models[POLICY]
        no_checkpoints: Any = None
        plan = plan_run(spec, None, no_checkpoints, None)
        self._loader, self._eval_loader, self.steps = plan.loader, plan.eval_loader, plan.steps
        if self._policy.loaded is not None or self._policy.has_adapter:
            raise UsageError(
                f"--backend {settings.backend} needs --model to be the folder or hub name of a "
                "whole model. Save a loaded one first, and run `objectives merge` on an adapter."
            )
        self.model: str = self._policy.name
        self.tokenizer = spec.tokenizer
        self.max_length = settings.max_length or position_limit(self._policy.config) or sys.maxsize
        """The most tokens of a prompt and its sample."""

    @property
    def stop_ids(self) -> frozenset[int]:
        holders = [self.tokenizer, self._policy.config.get_text_config()]
        with suppress(OSError):  # A model need not have this file.
            holders.append(
                GenerationConfig.from_pretrained(self.model, revision=self._policy.commit)
            )
        return stop_ids(*holders)

    @cached_property
    def learning_rates(self) -> list[float]:
        """The rate of each optimizer step."""
        config = ScheduleConfig.of(self._settings, self.steps, self._settings.lora)
        dummy = {"": nn.Parameter(torch.ones(2, 2))}
        optimizer = Optimizer(dummy, self._settings, config, DistContext())
        return [optimizer.schedule_lr(step) for step in range(1, self.steps + 1)]

    def rows(self) -> Iterator[PromptRow]:
        """Yield the training rows in the order in which they are drawn, without end."""
        for _, batch in self._loader.from_step(0):
            yield from self._prompt_rows(self._loader, batch)

    def held_out_rows(self) -> Iterator[PromptRow]:
        if (loader := self._eval_loader) is not None:
            yield from chain.from_iterable(self._prompt_rows(loader, x) for x in loader.once())

    def _prompt_rows(self, loader: Loader, batch: Any) -> Iterator[PromptRow]:
        dataset, indices = loader.split.dataset, batch.index.tolist()
        backend = f"--backend {self._settings.backend}"
        if dataset.weights is not None:
            raise UsageError(
                f"{backend} cannot weight rows. Switch the column off with --column weight="
            )
        rows = zip(indices, sequences_of(batch.prompt), dataset.raw_rows(indices), strict=True)
        for index, sequence, (prompt, columns) in rows:
            if sequence.images:
                raise UsageError(f"{backend} takes no images, as in {name_rows([index])}.")
            columns = {name: columns.get(name) for name in dataset.columns}
            yield PromptRow(index, sequence.ids.tolist(), prompt, columns)


class Scorer:
    """Decodes completions and calls the functions that `--reward` names, as a run does."""

    def __init__(self, rewards: Sequence[Any], tokenizer: Any, stop_ids: Collection[int]) -> None:
        self._rewards: Sequence[Reward] = find_rewards(rewards, Hub())
        for reward in self._rewards:
            if reward.folder is not None:
                raise UsageError(f"The reward {reward.label} is a model, not a function.")
            for name in {"trainer_state", "log_metric", "log_extra"} & set(_names(reward)):
                raise UsageError(f"The reward {reward.label} takes `{name}`.")
        self._policy = policy = SimpleNamespace(tokenizer=tokenizer, stop_ids=frozenset(stop_ids))
        policy.truncated = MethodType(Model.truncated, policy)
        self._console = Console()

    def takes(self, column: str) -> bool:
        return any(reward.takes(column) for reward in self._rewards)

    def __call__(self, row: PromptRow, completion: Sequence[int]) -> tuple[float, dict[str, float]]:
        """Return the weighted sum, and each reward by its name. NaN means that none applies."""
        raw_row = row.prompt, row.columns
        dataset: Any = SimpleNamespace(
            columns=list(row.columns), raw_rows=lambda _: [raw_row], has_images=False
        )
        policy: Any = self._policy
        no_state: Any = None
        runner = RewardRunner(
            self._rewards, dataset, policy, DistContext(), self._warn_once, no_state, lambda f: f()
        )
        field = Tokens([row.ids], [[False] * len(row.ids)]).followed_by([completion])
        total, means = runner(field, torch.tensor([row.index])), runner.means()
        return total.item(), {r.label: means[f"reward/{r.label}"] for r in self._rewards}

    def _warn_once(self, key: str, text: str) -> None:
        if key != "no reward":  # That is about a whole batch.
            self._console.warn_once(key, text)


def _names(reward: Reward) -> list[str]:
    return [parameter.name for parameter in reward.parameters]


def call_hook(objective: Objective, hook: str, batch: Schema, provide: Callable[[str], Any]) -> Any:
    """Call `prepare` or `loss`. `provide(name)` gives each role and service that it asks for.

    A service that is known by its annotation has a name such as "<log>" or "<progress>".
    """
    asked = [*roles_of(objective, hook), *objective._service_keys(hook).values()]
    return bind_hook(objective, hook, {name: provide(name) for name in asked})(batch)


def reduce_loss(
    objective: Objective,
    batch: Schema,
    provide: Callable[[str], Any],
    *,
    rows: int,
    tokens: Mapping[str, int],
) -> tuple[Tensor, dict[str, Tensor]]:
    """Call `loss` on a micro-batch. Return its share of the batch's loss, and its own mean metrics.

    `rows` counts the whole batch's rows, and `tokens` its scored tokens by field.
    """
    fields = {name: copy(getattr(batch, name)) for name in tokens}
    for name, field in fields.items():
        field._count = TokenCount(name, tokens[name], field.sampler_logprobs is not None)
    loss = call_hook(objective, "loss", batch.replace(**fields), provide)
    terms, metrics = loss_parts(check_loss(loss, len(batch)))

    def mean(parts: Sequence[LossTerm], rows: int, tokens: Mapping[str, int]) -> Tensor:
        counts = (rows if part.tokens is None else tokens[part.tokens.field] for part in parts)
        first, *rest = (x.per_row.sum() / max(n, 1) for x, n in zip(parts, counts, strict=True))
        return sum(rest, first)

    own = {name: sum(len(s.scored) for s in sequences_of(field)) for name, field in fields.items()}
    return mean(terms, rows, tokens), {k: mean(x, len(batch), own) for k, x in metrics.items()}
