"""Load the models that an objective asks for, verify how each runs, and say so."""

from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import Any

import torch

from objectives_core.contract.objective import POLICY, REFERENCE
from objectives_core.errors import UsageError
from objectives_core.models import hardware, loading, weights
from objectives_core.models.handle import Handle, Shared
from objectives_core.models.layout import Layout, tokens_run
from objectives_core.models.runner import Limits, Plan, Runner, Unverified
from objectives_core.models.scorer import Scorer
from objectives_core.models.selfcheck import choose_plan
from objectives_core.models.sources import ModelSource
from objectives_core.models.vocabulary import stop_ids
from objectives_core.settings import EvalSettings, TrainSettings
from objectives_core.training.batches import Split, sequences_by_row
from objectives_core.training.display import Display
from objectives_core.training.engine import Engine, seeded
from objectives_core.training.inputs import Inputs

_ROWS_FOR_ESTIMATE = 512


def assemble(
    inputs: Inputs, settings: EvalSettings, device: torch.device, display: Display
) -> Engine:
    source = inputs.models[POLICY]
    precision = hardware.choose_precision(settings.precision, device, source.config)
    derive = REFERENCE in inputs.roles and REFERENCE not in inputs.models

    def load(source: ModelSource, frozen: bool) -> Any:
        with seeded(settings.seed, device):
            return loading.load(source, inputs.tokenizer, device, display.warn, frozen=frozen)

    modules = {role: load(model, True) for role, model in inputs.models.items() if role != POLICY}
    if isinstance(settings, TrainSettings):
        policy, start = _trainable(source, partial(load, source), settings, device, derive)
        checkpointing: str = settings.gradient_checkpointing
    else:
        policy, checkpointing = load(source, True), "off"
        start = weights.without_adapter(policy) if derive and source.has_adapter else policy
        if derive and start is policy:
            display.warn("With no --reference, the model is compared with itself.")
    if derive:
        modules[REFERENCE] = start
    modules = {POLICY: policy} | {
        role: weights.apart_from(policy, m) for role, m in modules.items()
    }

    budget = settings.token_budget or hardware.default_token_budget(device, policy)
    limits = Limits(hardware.DTYPES[precision], budget, checkpointing)
    fastest = Layout.TREE if settings.layout == "auto" else Layout(settings.layout)
    configs = [module.config.get_text_config() for module in modules.values()]
    shipped = [getattr(module, "generation_config", None) for module in modules.values()]
    shared = Shared(
        inputs.tokenizer,
        inputs.max_length,
        stop_ids(inputs.tokenizer, *configs, *shipped),
        min(config.vocab_size for config in configs),
        display.warn,
    )
    handles: dict[str, Handle] = {}
    for role, module in modules.items():
        if role in inputs.models:
            runner = _verified(module, role, inputs.models[role], fastest, limits, display)
        else:
            # The policy's own code on the policy's plan, so that the two start out equal.
            like = handles[POLICY].runner
            runner = type(like)(module, like.plan, limits)
        handles[role] = Handle(runner, role, shared, trained=role == POLICY)
    return Engine(inputs.objective, handles, settings.seed, inputs.rewards)


def _verified(
    module: Any, role: str, source: ModelSource, fastest: Layout, limits: Limits, display: Display
) -> Runner:
    if source.needs.model_class is not None:
        if fastest is not Layout.TREE or limits.checkpointing == "on":
            display.warn(
                f"The objective runs the {role} itself, so --layout and --gradient-checkpointing "
                "have no effect on it."
            )
        return Unverified(module, Plan(Layout.SINGLE, None), limits)
    scoring = source.needs.score_head
    verdict = choose_plan(module, source.label, fastest, scoring=scoring)
    if verdict.reasons:
        how = "; ".join([verdict.plan.layout, *verdict.reasons])
        display.warn(f"The {role} ({module.config.model_type}) runs on layout {how}.")
    return (Scorer if scoring else Runner)(module, verdict.plan, limits)


def _trainable(
    source: ModelSource,
    load: Callable[[bool], Any],
    settings: TrainSettings,
    device: torch.device,
    keep_start: bool,
) -> tuple[Any, Any]:
    """The policy to train and, if wanted, the same model frozen as it starts."""
    if settings.lora and not source.has_adapter:
        base = load(True)
        start = weights.frozen_view(base) if keep_start else None
        with seeded(settings.seed, device):
            return weights.with_lora(
                base, settings.lora_r, settings.lora_alpha, source.needs
            ), start
    if {"lora_r", "lora_alpha"} & settings.model_fields_set:
        raise UsageError(f"{source.label} has an adapter, whose rank and alpha stay as they are.")
    policy = load(False)
    if source.adapter_base is not None and source.has_adapter and not settings.lora:
        policy = weights.merged(policy)
        weights.freeze(policy, source.needs)
    if not any(parameter.requires_grad for parameter in policy.parameters()):
        raise UsageError(f"{source.label} has no parameter with requires_grad, so none can train.")
    return policy, weights.frozen_view(policy) if keep_start else None


def how_it_runs(engine: Engine) -> dict[str, Any]:
    runner = engine.policy.runner
    precision = next(
        name for name, dtype in hardware.DTYPES.items() if dtype == runner.limits.dtype
    )
    return {
        "layout": "own" if isinstance(runner, Unverified) else str(runner.plan.layout),
        "precision": precision,
        "device": str(runner.device),
        "token_budget": runner.limits.token_budget,
    }


def start_line(engine: Engine, data: Split, batch_size: int, seed: int | None, batches: int) -> str:
    """Layout, precision, and what sharing saves on the first batches that will be drawn."""
    batches = min(batches, data.batches_per_epoch(batch_size), -(-_ROWS_FOR_ESTIMATE // batch_size))
    sharing = engine.policy.runner.plan.layout is Layout.TREE
    rows = separate = shared = 0
    for _, places in islice(data.draws(batch_size, seed), batches):
        batch = data.table.batch(places, engine.device)
        rows, by_row = rows + len(batch), sequences_by_row(batch)
        for group in engine.split(batch):
            sequences = [sequence for row in group for sequence in by_row[row]]
            separate += tokens_run(sequences, Layout.PACKED)
            shared += tokens_run(sequences, Layout.TREE if sharing else Layout.PACKED)
    saved = separate - shared
    return (
        "Running layout {layout}, precision {precision}, on {device}, token budget {token_budget}"
    ).format(**how_it_runs(engine)) + (
        f"; sharing saves {saved:,} of {separate:,} tokens ({saved / max(separate, 1):.0%}) "
        f"in the first {rows:,} rows."
    )
