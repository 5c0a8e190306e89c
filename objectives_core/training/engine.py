"""The engine: an objective with its loaded models, ready to have its hooks called."""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from objectives_core.contract.objective import (
    PARAMETERS,
    POLICY,
    REWARDS,
    STATE,
    Objective,
    bind_hook,
)
from objectives_core.contract.randomness import seed_python_and_numpy, seed_streams, seed_torch
from objectives_core.contract.schema import Schema
from objectives_core.contract.services import LOG, MORE_ROWS, PROGRESS, Log, MoreRows, Progress
from objectives_core.contract.setup import Following
from objectives_core.data.dataset import TokenDataset
from objectives_core.distributed.context import DistContext
from objectives_core.generation.rollouts import RolloutRunner
from objectives_core.models.context import Phase, StepContext
from objectives_core.models.hardware import without_cudnn_attention
from objectives_core.models.language_model import LanguageModel, ModelView
from objectives_core.models.logprob_cache import sequence_key
from objectives_core.models.packing import split_across_ranks
from objectives_core.models.runner import CustomModelRunner
from objectives_core.rewards.functions import TrainerState
from objectives_core.rewards.runner import RewardRunner
from objectives_core.rewards.spec import Reward
from objectives_core.training.console import Console
from objectives_core.training.eval_metrics import EvalMetrics
from objectives_core.training.frozen_weights import FrozenWeights
from objectives_core.training.microbatch import all_sequences, sequences_by_row
from objectives_core.training.signals import interruptible
from objectives_core.training.state import TrainState

Hook = Callable[[Schema], Any]


@dataclass(frozen=True)
class Engine:
    objective: Objective
    models: dict[str, LanguageModel]
    """By role, the policy first."""
    dist: DistContext
    console: Console
    seed: int
    rewards: tuple[Reward, ...]
    eval_metrics: EvalMetrics | None
    parameters: nn.Module | None
    """The objective's own trainable weights, such as a value head."""
    fingerprints: dict[str, str]
    """Of each model's weights at the start."""
    followers: dict[str, Following]
    rollouts: RolloutRunner

    @property
    def frozen_weights(self) -> FrozenWeights:
        return FrozenWeights(self.models, self.followers, self.dist)

    @property
    def policy(self) -> LanguageModel:
        return self.models[POLICY]

    @property
    def device(self) -> torch.device:
        return self.policy.runner.device

    @property
    def token_budget(self) -> int:
        """The budget to start with. `TrainState` has the current one."""
        return self.policy.runner.runtime.token_budget

    def trainable_parameters(self) -> dict[str, nn.Parameter]:
        owners = nn.ModuleDict({POLICY: self.policy.runner.module})
        if self.parameters is not None:
            owners["objective"] = self.parameters
        return {name: p for name, p in owners.named_parameters() if p.requires_grad}

    def reward_runner(
        self, dataset: TokenDataset, progress: TrainerState | None = None
    ) -> RewardRunner:
        view = ModelView(self.policy, StepContext(self.token_budget, self.dist))
        warn, progress = self.console.warn_once, progress or TrainerState()
        return RewardRunner(self.rewards, dataset, view, self.dist, warn, progress, interruptible)

    def step_context(
        self,
        state: TrainState,
        dataset: TokenDataset,
        batch: Schema | None,
        rewards: RewardRunner,
        num_updates: int,
        more_rows: Callable[[], Schema | None] = lambda: None,
    ) -> StepContext:
        """`batch` is as the loader gave it, or None if it was prepared in an earlier step."""
        sequences, logged = [] if batch is None else all_sequences(batch), dict[str, float]()
        step = state.step + 1 if num_updates else max(1, state.step)
        return StepContext(
            state.token_budget,
            self.dist,
            num_updates=num_updates,
            step=state.step,
            services={
                STATE: state.objective_state,
                REWARDS: rewards if self.rewards else None,
                PARAMETERS: self.parameters,
                PROGRESS: Progress(step, max(step, state.total_steps), num_updates > 0),
                LOG: Log(logged),
                MORE_ROWS: MoreRows(more_rows),
            },
            logged=logged,
            row_weights=dataset.weights,
            encode_prompts=dataset.retokenize_prompts if dataset.keeps_rows else None,
            raw_rows=dataset.raw_rows if dataset.keeps_rows else None,
            prompts=[sequence for sequence in sequences if sequence.row is not None],
            dataset_keys=frozenset(sequence_key([sequence]) for sequence in sequences),
            run_cache=state.logprob_cache,
        )

    @contextmanager
    def bind_models(self, context: StepContext) -> Iterator[dict[str, ModelView]]:
        """Yield a fresh view of each model. Their cached activations are freed on exit."""
        views = {role: ModelView(model, context) for role, model in self.models.items()}
        with without_cudnn_attention(), ExitStack() as stack:
            for view in views.values():
                stack.callback(view.close)
            if isinstance(self.policy.runner, CustomModelRunner):
                # The verbs apply the run's precision, but this model is run without them.
                stack.enter_context(self.policy.runner.autocast())
            yield views

    @contextmanager
    def hook(self, name: Phase, context: StepContext) -> Iterator[tuple[Hook, list[Tensor] | None]]:
        """Yield `prepare` or `loss` with its models bound, and the policy's MoE router losses."""
        services = dict(context.services)
        if name == "loss" and self.dist.world_size > 1 and services.get(REWARDS):
            services[REWARDS] = RewardRunner.refuse_in_loss
        with self.bind_models(replace(context, phase=name)) as views:
            function = bind_hook(self.objective, name, services | views)
            yield function, views[POLICY].runner.router_losses

    def split_batch(
        self, batch: Schema, token_budget: int, apart: Collection[int] = ()
    ) -> list[list[list[int]]]:
        """Return the row numbers of each micro-batch of each rank, balanced by token count.

        No micro-batch mixes the rows `apart` with others.
        """
        rows, layout = sequences_by_row(batch), self.policy.runner.plan.layout
        recomputes = all(model.runner.exceeds_budget_safely for model in self.models.values())
        by_rank: list[list[list[int]]] = [[] for _ in range(self.dist.world_size)]
        for numbers in (sorted(apart), [n for n in range(len(rows)) if n not in apart]):
            chosen = [rows[number] for number in numbers]
            split = split_across_ranks(
                len(by_rank), chosen, layout, token_budget, recomputes=recomputes
            )
            for own, groups in zip(by_rank, split, strict=True):
                own += [[numbers[n] for n in group] for group in groups]
        return by_rank

    @contextmanager
    def seed_step(
        self, number: int, *, training: bool = True, python_and_numpy: bool = True
    ) -> Iterator[Callable[[], None]]:
        """Seed all generators for one step or held-out batch. Yields a function to seed again."""

        def derive(number: int) -> int:
            entropy = [self.seed, 0 if training else 1, number]
            return int(np.random.SeedSequence(entropy).generate_state(1)[0])

        def seed() -> None:
            stack.enter_context(seed_torch(derive(number), self.device))
            if python_and_numpy:
                stack.enter_context(seed_python_and_numpy(derive(number)))
            # A held-out row keeps its noise, whichever batch it falls in.
            stack.enter_context(seed_streams(derive(number if training else 0)))

        with ExitStack() as stack:
            seed()
            yield seed
