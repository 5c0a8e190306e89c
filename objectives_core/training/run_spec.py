"""Set-up, part one: resolve and check all that can be known before any weights load.

Every command sets up the same way: `RunSpec.resolve`, `RunSpec.read`, then `build_engine`.
"""

import sys
from collections.abc import Callable, Container
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Generic, TypeVar

import torch

from objectives_core import registry
from objectives_core.checkpoint.record import ObjectiveRecord, RunRecord, find_record
from objectives_core.checkpoint.redaction import redact
from objectives_core.config.settings import (
    DEFAULT_MAX_LENGTH,
    DataSettings,
    EvalSettings,
    TrainSettings,
    flag,
)
from objectives_core.contract.objective import (
    POLICY,
    REFERENCE,
    REWARDS,
    SERVICES,
    Objective,
    bind_hook,
    needs_rewards,
    roles,
    roles_of,
)
from objectives_core.contract.sampler import Sampler
from objectives_core.contract.setup import Following, ModelRequirements, Setup
from objectives_core.contract.sums import terms_of
from objectives_core.data.dataset import TokenDataset
from objectives_core.data.encoder import ChatSettings
from objectives_core.data.images.processor import ImageProcessor
from objectives_core.data.mixture import has_several
from objectives_core.data.part import Part, stream_window
from objectives_core.data.preprocess import Options
from objectives_core.data.terms import TermDataset, data_by_terms, open_by_terms
from objectives_core.distributed.context import DistContext
from objectives_core.episodes.spec import EpisodeSpec
from objectives_core.errors import UsageError
from objectives_core.models.hardware import choose_device, limit_onednn_caches
from objectives_core.models.hub import Hub
from objectives_core.models.processor import check_same_pixels, find_processor, image_token_id
from objectives_core.models.source import (
    ModelSource,
    check_fits,
    find_model,
    find_policy,
    position_limit,
)
from objectives_core.models.stop_tokens import with_end_token
from objectives_core.models.tokenizer import (
    add_required_tokens,
    check_same_tokens,
    find_tokenizer,
    require_tokenizer,
    stop_ids,
)
from objectives_core.rewards.functions import ENVIRONMENTS
from objectives_core.rewards.reward_model import RewardModel
from objectives_core.rewards.runner import check_columns
from objectives_core.rewards.spec import Reward, find_rewards, from_environment
from objectives_core.training.console import Console
from objectives_core.training.eval_metrics import EvalMetrics
from objectives_core.training.precisions import with_recorded_precisions
from objectives_core.training.provenance import warn_of_changed_models

S = TypeVar("S", bound=DataSettings, covariant=True)
T = TypeVar("T", bound=DataSettings)


@dataclass(frozen=True)
class Process:
    """Where this process runs and prints. By default it is alone, on the CPU."""

    console: Console
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    dist: DistContext = field(default_factory=DistContext)

    def __post_init__(self) -> None:
        if self.device.type == "cpu":
            limit_onednn_caches()

    @classmethod
    def start(cls, settings: EvalSettings, *, silent: bool = False) -> "Process":
        """Pick the device, and join the other ranks if there are any."""
        device = choose_device(settings.device)
        dist = DistContext.join(device)
        return cls(Console(settings.quiet, silent=silent or not dist.is_main), device, dist)


@dataclass(frozen=True)
class RunSpec(Generic[S]):
    settings: S
    process: Process
    objective: Objective
    roles: list[str]
    models: dict[str, ModelSource]
    """By role. A reference that is derived from the policy has no source of its own."""
    hub: Hub
    tokenizer: Any
    own_tokenizers: dict[str, Any]
    """By role, for the models that do not read the policy's token ids."""
    processor: ImageProcessor | None = None
    """None if the policy reads only text. It loads nothing until it is used."""
    rewards: tuple[Reward, ...] = ()
    eval_metrics: EvalMetrics | None = None
    evaluates_own_run: bool = False
    """The policy is a run of this objective, so the objective's saved state applies."""
    followers: dict[str, Following] = field(default_factory=dict)
    """By role, for the models that follow the policy."""
    episodes: EpisodeSpec = field(default_factory=EpisodeSpec)
    sampler: Sampler | None = None
    """The user's --sampler, once it has started, and on the main rank only."""

    @staticmethod
    def resolve(objective: Any, settings: T, process: Process) -> "RunSpec[T]":
        """With mere `DataSettings`, as for a preview, only the policy is looked up."""
        objective = registry.resolve(objective, settings.set)
        if not isinstance(settings, EvalSettings):
            return RunSpec.policy_only(objective, settings, process)
        needs = model_requirements(objective, settings.role)
        followers = _followers(objective, settings, needs)
        needs[POLICY].vision_tower = getattr(settings, "vision_tower", "auto")
        names = _model_names(objective, settings, list(needs), followers)
        hub = Hub(settings.trust_remote_code, settings.revision_of)
        episodes = EpisodeSpec.find(settings)
        rewards = _find_rewards(objective, settings, hub, episodes)
        policy = find_policy(settings.model, needs[POLICY], hub, settings.revision)
        models = {POLICY: policy}
        models |= {r: find_model(name, _flag(r), needs[r], hub) for r, name in names.items()}

        evaluates_saved_model = not isinstance(settings, TrainSettings) and policy.loaded is None
        record = find_record(policy.name) if evaluates_saved_model else None
        own_run = record is not None and record.objective.name == objective.name
        if record and own_run:
            _warn_of_changes(objective, record.objective, process.console)
            _warn_of_other_prompts(settings, record, process.console)
        if record and REFERENCE in needs and REFERENCE not in models:
            models |= _recorded_reference(record, policy, needs[REFERENCE], hub)

        scorers = [reward.folder for reward in rewards if reward.folder is not None]
        settings = with_recorded_precisions(settings, models, scorers, process.console.warn)
        compares = record is not None and REFERENCE in needs
        if process.dist.is_main:
            warn_of_changed_models(models, scorers, process.console.warn, needs_reference=compares)
        tokenizers = _tokenizers(models, settings, hub, process.console.warn)
        spec = RunSpec(settings, process, objective, list(needs), models, hub, *tokenizers)
        for name in sorted(settings.revision_of.keys() - {*hub.commits, policy.name}):
            process.console.warn(f"--revision-of {name} has no effect: nothing here has that name.")
        eval_metrics = EvalMetrics.find(settings.eval_metric, spec.roles)
        held_out = getattr(settings, "eval_data", None)
        held_out = settings.data if held_out is None else held_out
        if eval_metrics and len(data_by_terms(objective, held_out)) > 1:
            raise UsageError("--eval-metric needs held-out data that all terms read together.")
        spec = replace(spec, followers=followers, evaluates_own_run=own_run, episodes=episodes)
        return replace(spec, rewards=rewards, eval_metrics=eval_metrics)

    @staticmethod
    def policy_only(objective: Objective, settings: T, process: Process) -> "RunSpec[T]":
        needs = model_requirements(objective, {})[POLICY]
        hub = Hub(settings.trust_remote_code, settings.revision_of)
        models = {POLICY: find_policy(settings.model, needs, hub, settings.revision)}
        if isinstance(settings, EvalSettings):
            settings = with_recorded_precisions(settings, models, [], process.console.warn)
            warn_of_changed_models(models, [], process.console.warn)
        tokenizers = _tokenizers(models, settings, hub, process.console.warn)
        spec = RunSpec(settings, process, objective, [POLICY], models, hub, *tokenizers)
        return replace(spec, episodes=EpisodeSpec.find(settings))

    @property
    def chat(self) -> ChatSettings:
        """An episode is a conversation, so its prompt always goes in the chat template."""
        chat, episodes = ChatSettings.of(self.settings), self.episodes
        if not episodes:
            return chat
        has_reset = episodes.environment is not None
        return replace(chat, wrap_text=True, tools=episodes.schemas, prompt_optional=has_reset)

    @property
    def max_length(self) -> int:
        """By default it makes room for the images of the data that has been read."""
        return self.length_with(self.models[POLICY].needs.image_tokens)

    def length_with(self, image_tokens: int) -> int:
        limits = [position_limit(model.config) for model in self._models_reading_data]
        if self.models[POLICY].needs.score_head:
            # Some encoders start counting positions at 2, which only their tokenizer shows.
            limits.append(self.tokenizer.model_max_length)
        return self.settings.max_length or min(
            [DEFAULT_MAX_LENGTH + image_tokens, *filter(None, limits)]
        )

    def read(
        self,
        data: Any,
        *,
        held_out: bool = False,
        rows_needed: int | None = None,
        window: int | None = None,
    ) -> TokenDataset:
        """Read, check and tokenise `data`: one source, or a list of them.

        A stream is read `window` rows at a time, for a run that draws `rows_needed` rows in all.
        """
        settings, console = self.settings, self.process.console
        is_eval_data = held_out and data is not settings.data
        other_fields = [p.name for reward in self.rewards for p in reward.parameters]
        environment = self.episodes.environment
        other_fields += environment.columns if environment else []
        sources = open_by_terms(
            self.objective,
            data,
            settings.column,
            other_fields,
            held_out=held_out,
            spare_renames=is_eval_data and has_several(settings.data),
            stream=settings.stream and not is_eval_data,
            max_chars=settings.max_row_chars,
        )
        for rows in (source.rows for source in sources):
            if rows.streamed and rows_needed is None and not held_out:
                raise UsageError(
                    f"{rows.name} is streamed, so its length is unknown. Pass --steps."
                )
            for line in rows.warnings:
                console.warn(line)
        if held_out and any(source.share for source in sources):
            console.warn("Shares have no effect on held-out data, where each row counts once.")
            sources = [replace(source, share=None) for source in sources]
        options = Options(
            self.length_with(0),
            scoring=self.models[POLICY].needs.score_head,
            keep_rows=bool(self.rewards or self.own_tokenizers or self.episodes),
            other_fields=other_fields,
            long_rows=settings.long_rows,
            skip_bad_rows=settings.skip_bad_rows,
            chat=self.chat,
            processor=self.processor,
            max_length_with_images=self.length_with(sys.maxsize),
            fetch_images=settings.fetch_images,
            image_folder=settings.image_folder,
        )
        if rows_needed and not window:
            window = stream_window(rows_needed, getattr(settings, "batch_size", 1))
        has_terms = bool(sources[0].terms)
        dataset = (TermDataset if has_terms else TokenDataset)(
            sources,
            self.objective if has_terms else self.objective.row_schema(),  # type: ignore[arg-type]
            self.tokenizer,
            options,
            window=window,
            rows_needed=rows_needed,
            check=self._check_part,
        )
        for source, part in zip(sources, dataset.parts, strict=True):
            readers = [terms_of(self.objective)[n][1] for n in source.terms] or [self.objective]
            if any(REWARDS in roles(reader) for reader in readers):
                check_columns(
                    self.rewards,
                    [*part.columns, *[ENVIRONMENTS] * bool(environment)],
                    part.report.source,
                )
            if environment and any(map(may_sample, readers)):
                environment.check_columns(part.columns, part.report.source)
        self.process.dist.require_same(dataset.fingerprint, "data")
        return dataset

    def expect_images(self, image_tokens: int, subject: str) -> None:
        """Have every model load its vision tower. Call this before `build_engine`."""
        assert self.processor is not None
        for reward in self.rewards:
            if isinstance(reward.source, RewardModel):
                reward.source.expect_images(subject)
        for role, model in self.models.items():
            is_same = image_token_id(model.config) == self.processor.image_token_id
            if role in self.own_tokenizers or not is_same:
                raise UsageError(
                    f"{subject} has images, which the {role}, {model.label}, cannot be shown. "
                    "Use a vision-language model with the policy's tokenizer."
                )
            # A run's recorded reference was checked when it trained.
            is_recorded = role == REFERENCE and not _names_reference(self.settings)
            if role != POLICY and not is_recorded:
                warn = partial(self.process.console.warn_once, f"{role}'s pixels")
                check_same_pixels(model, role, self.models[POLICY], self.processor, warn)
            model.needs.images = True
            model.needs.image_tokens = max(model.needs.image_tokens, image_tokens)

    def _check_part(self, part: Part) -> None:
        """Check and report a source, or one window of a stream."""
        if part.image_tokens and not part.first_row:
            self.expect_images(part.image_tokens, part.report.source)
        elif part.image_tokens and not self.models[POLICY].needs.images:
            raise UsageError(
                f"{part.report.source} has its first image after row {part.first_row:,}, but the "
                "model was set up for text. Move a row with an image to the start of the stream."
            )
        for model in self._models_reading_data:
            check_fits(model, part.longest, part.highest_id)
        for line in part.report.lines():
            self.process.console.warn_once(line, line)
        if part.first_row:
            self.process.dist.require_same(part.fingerprint, "data")

    @property
    def _models_reading_data(self) -> list[ModelSource]:
        return [model for role, model in self.models.items() if role not in self.own_tokenizers]


def model_requirements(objective: Objective, named: Container[str]) -> dict[str, ModelRequirements]:
    """Call the objective's `setup`. The reference is the policy's kind of model, unless it says."""
    # A model that the user names for a role takes that name from the engine's service.
    needs = {r: ModelRequirements() for r in roles(objective) if r not in SERVICES or r in named}
    for role in set(roles_of(objective, "setup")) - needs.keys():
        raise UsageError(f"`setup` takes models only. Ask for `{role}` in `prepare`.")
    bind_hook(objective, "setup", {role: Setup(need) for role, need in needs.items()})()
    if any(needs[role].own_tokenizer for role in (POLICY, REFERENCE) if role in needs):
        raise UsageError("use_own_tokenizer is for models other than the policy and the reference.")
    if REFERENCE in needs and REFERENCE not in roles_of(objective, "setup"):
        needs[REFERENCE] = needs[POLICY]
    return needs


def _followers(
    objective: Objective, settings: EvalSettings, needs: dict[str, ModelRequirements]
) -> dict[str, Following]:
    followers = {role: need.following for role, need in needs.items() if need.following}
    if POLICY in followers or any(needs[role].own_tokenizer for role in followers):
        raise UsageError("follow_policy is for another model, which shares the policy's tokenizer.")
    if isinstance(settings, TrainSettings) and settings.reference_sync:
        if REFERENCE not in needs:
            raise UsageError(f"--reference-sync has no effect: {objective.name} has no reference.")
        followers[REFERENCE] = Following(settings.reference_sync, settings.reference_mix)
    return followers


def _recorded_reference(
    record: RunRecord, policy: ModelSource, needs: ModelRequirements, hub: Hub
) -> dict[str, ModelSource]:
    """Find the reference of the run that made `policy`, unless it is that adapter's own base."""
    name, commit = record.reference, record.reference_commit
    if name is None or (name == policy.adapter_base and commit in (None, policy.commit)):
        return {}
    hub = replace(hub, revisions={**record.chosen.revision_of, **hub.revisions})
    return {REFERENCE: find_model(name, "The run's --reference", needs, hub, commit)}


def _tokenizers(
    models: dict[str, ModelSource], settings: DataSettings, hub: Hub, warn: Callable[[str], None]
) -> tuple[Any, Any, ImageProcessor | None]:
    """Return the run's tokenizer, by role those that models keep, and the image processor."""
    tokenizer = find_tokenizer(models[POLICY], settings.tokenizer, settings.chat_template, hub)
    own = {}
    for role, model in models.items():
        if model.needs.own_tokenizer:
            own[role] = require_tokenizer(model, _flag(role))
        elif role != POLICY or settings.tokenizer is not None:
            check_same_tokens(model, tokenizer, role)
    tokenizer = with_end_token(tokenizer, models, settings, warn)
    stops = stop_ids(tokenizer, models[POLICY].config.get_text_config())
    tokenizer = add_required_tokens(tokenizer, (model.needs for model in models.values()), stops)
    policy, options = models[POLICY], settings.processor_option
    if image_token_id(policy.config) is not None and (record := find_record(policy.name)):
        options = (record.settings.get("processor_option") or {}) | options
    return tokenizer, own, find_processor(policy, tokenizer, settings.tokenizer, options)


def _find_rewards(
    objective: Objective, settings: EvalSettings, hub: Hub, episodes: EpisodeSpec
) -> tuple[Reward, ...]:
    asks, given = REWARDS in roles(objective) and REWARDS not in settings.role, settings.reward
    if given and not asks:
        raise UsageError(f"{objective.name} has no use for --reward.")
    if asks and (environment := episodes.environment) and environment.has_reward:
        given = [*given, Reward(environment.name, 1.0, from_environment, environment.origin)]
    if asks and needs_rewards(objective) and not given:
        raise UsageError(
            f"{objective.name} needs a reward. Pass --reward MODEL, NAME or FILE.py:FUNCTION."
        )
    return find_rewards(given, hub)


def may_sample(objective: Objective) -> bool:
    prepares = any(type(term).prepare is not Objective.prepare for _, term in terms_of(objective))
    return prepares or REWARDS in roles(objective)


def _warn_of_changes(objective: Objective, trained_with: ObjectiveRecord, console: Console) -> None:
    for (_, term), recorded in zip(terms_of(objective), trained_with.all_terms, strict=False):
        for name, then in recorded.hyperparameters.items():
            now = redact(getattr(term, name, then), name)
            if isinstance(now, int | float | str | None) and now != then:
                console.warn(f"Evaluating with {name}={now}; the run was trained with {then}.")


def _warn_of_other_prompts(settings: EvalSettings, record: RunRecord, console: Console) -> None:
    """The saved tokenizer has the run's template and end token, but not these settings."""
    for name in ("system_prompt", "chat_template_option", "chat", "train_on"):
        now = getattr(settings, name)
        if name not in settings.model_fields_set and record.settings.get(name, now) != now:
            console.warn(
                f"The run was trained with {flag(name)}. For its loss, pass that here too."
            )


def _names_reference(settings: DataSettings) -> bool:
    return isinstance(settings, EvalSettings) and (
        settings.reference is not None or REFERENCE in settings.role
    )


def _flag(role: str) -> str:
    return f"--{role}" if role in EvalSettings.model_fields else f"--role {role}"


def _model_names(
    objective: Objective, settings: EvalSettings, asked: list[str], followers: Container[str]
) -> dict[str, Any]:
    """Return the user's models by role, which must be just those that the objective asks for."""
    named = dict(settings.role)
    for role in (REFERENCE, "teacher"):
        if (model := getattr(settings, role)) is not None:
            if role in named:
                raise UsageError(f"Give --{role} or --role {role}, not both.")
            named[role] = model
    if POLICY in named:
        raise UsageError("The policy is given by --model, not by --role.")
    for role in named.keys() - set(asked):
        raise UsageError(
            f"{objective.name} has no use for {_flag(role)}; its models are: {', '.join(asked)}."
        )
    for role in asked:
        if role not in (POLICY, REFERENCE, *named) and role not in followers:
            joiner = " " if _flag(role) == f"--{role}" else "="
            problem = f"{objective.name} needs a {role}. Pass {_flag(role)}{joiner}MODEL."
            if role in ("progress", "log"):
                problem += f" If it is no model, annotate it as `{role}: oc.{role.title()}`."
            raise UsageError(problem)
    return named
