"""Load the models that an objective asks for, verify how each runs, and say so."""

import sys
from collections.abc import Callable
from functools import partial
from itertools import chain, islice
from typing import Any

import torch

from objectives_core.contract.objective import PARAMETERS, POLICY, REFERENCE, method, roles
from objectives_core.errors import UsageError
from objectives_core.models import hardware, loading, sources, weights
from objectives_core.models.handle import Handle
from objectives_core.models.layout import Layout, tokens_run
from objectives_core.models.ranks import Ranks
from objectives_core.models.runner import Limits, Plan, Runner, Unverified
from objectives_core.models.scorer import Scorer
from objectives_core.models.selfcheck import choose_plan
from objectives_core.models.sharding import Sharding, is_sharded, wants_sharding
from objectives_core.models.shared import Shared, Vocabulary
from objectives_core.models.sources import ModelSource
from objectives_core.models.vocabulary import stop_ids
from objectives_core.settings import EvalSettings, TrainSettings
from objectives_core.training.batches import Split, sequences_by_row
from objectives_core.training.display import Display
from objectives_core.training.engine import Engine, seeded
from objectives_core.training.inputs import Inputs
from objectives_core.training.reward_models import RewardModel

_ROWS_FOR_ESTIMATE = 512


def assemble(
    inputs: Inputs,
    settings: EvalSettings,
    device: torch.device,
    display: Display,
    ranks: Ranks | None = None,
) -> Engine:
    source, ranks = inputs.models[POLICY], ranks or Ranks()
    precision = ranks.gather(hardware.choose_precision(settings.precision, device, source.config))[
        0
    ]
    loaded = [each.loaded for each in inputs.models.values() if each.loaded is not None]
    if any(ranks.gather(any(is_sharded(p) for each in loaded for p in each.parameters()))):
        raise UsageError(
            "A model that was given is sharded. Pass its folder, such as `run.output`."
        )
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
    if sources.is_peft_model(source.loaded):
        # The caller drew its adapter in each process. Views of these weights follow.
        ranks.copy_from_main(p for name, p in policy.named_parameters() if "lora_" in name)
    if derive:
        modules[REFERENCE] = start
    modules = {POLICY: policy} | {
        role: weights.apart_from(policy, m) for role, m in modules.items()
    }

    sharded = wants_sharding(settings.parallel, ranks)
    fitting = hardware.default_token_budget(device, policy, shards=ranks.count if sharded else 1)
    budget = settings.token_budget or min(ranks.gather(fitting))
    limits = Limits(hardware.DTYPES[precision], budget, checkpointing)
    fastest = Layout.TREE if settings.layout == "auto" else Layout(settings.layout)
    shared, common = Shared(display.warn, ranks), _common_vocabulary(inputs, modules)
    handles: dict[str, Handle] = {}
    for role, module in modules.items():
        if role in inputs.models:
            runner = _verified(module, role, inputs.models[role], fastest, limits, display)
        else:
            # The policy's own code on the policy's plan, so that the two start out equal.
            like = handles[POLICY].runner
            runner = type(like)(module, like.plan, limits)
        own = inputs.own_tokenizers.get(role)
        vocabulary = common if own is None else _own_vocabulary(own, module)
        handles[role] = Handle(runner, role, vocabulary, shared, trained=role == POLICY)
    for reward in inputs.rewards:
        if isinstance(reward.source, RewardModel):
            reward.source.load(device, budget, ranks, display.warn)
    with seeded(settings.seed, device):
        parameters = _own_parameters(inputs, handles[POLICY])
    fingerprints = {role: weights.fingerprint(module) for role, module in modules.items()}
    everything = [weights.fingerprint(policy, whole=True), fingerprints]
    ranks.require_same(everything, "weights")
    if sharded:
        if any(isinstance(handle.runner, Unverified) for handle in handles.values()):
            raise UsageError(f"{inputs.objective.name} runs a model itself. Use --parallel ddp.")
        ranks.pace = Sharding(list(modules.values()), ranks, device)
    return Engine(
        inputs.objective, handles, shared, settings.seed, inputs.rewards, parameters, fingerprints
    )


def _common_vocabulary(inputs: Inputs, modules: dict[str, Any]) -> Vocabulary:
    sharing = [module for role, module in modules.items() if role not in inputs.own_tokenizers]
    return _vocabulary(inputs.tokenizer, inputs.max_length, sharing)


def _own_vocabulary(tokenizer: Any, module: Any) -> Vocabulary:
    """The run's --max-length counts the policy's tokens, so only the model's own limit applies."""
    return _vocabulary(tokenizer, sources.position_limit(module.config) or sys.maxsize, [module])


def _vocabulary(tokenizer: Any, max_length: int, modules: list[Any]) -> Vocabulary:
    configs = [module.config.get_text_config() for module in modules]
    shipped = [getattr(module, "generation_config", None) for module in modules]
    size = min(config.vocab_size for config in configs)
    return Vocabulary(tokenizer, max_length, stop_ids(tokenizer, *configs, *shipped), size)


def _own_parameters(inputs: Inputs, policy: Handle) -> torch.nn.Module | None:
    built = method(inputs.objective, "build_parameters")(policy)
    asks = PARAMETERS in roles(inputs.objective) and PARAMETERS not in inputs.models
    if built is None and not asks:
        return None
    if not isinstance(built, torch.nn.Module):
        raise UsageError(
            f"{inputs.objective.name}: `build_parameters` must return the torch.nn.Module that "
            "hooks get as `parameters`."
        )
    return built.to(policy.runner.device, torch.float32).eval()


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
        "processes": engine.ranks.count,
        "parallel": "fsdp" if isinstance(engine.ranks.pace, Sharding) else "ddp",
    }


def start_line(engine: Engine, data: Split, batch_size: int, seed: int | None, batches: int) -> str:
    """Layout, precision, and what sharing saves on the first batches that will be drawn."""
    batches = min(batches, data.batches_per_epoch(batch_size), -(-_ROWS_FOR_ESTIMATE // batch_size))
    sharing = engine.policy.runner.plan.layout is Layout.TREE
    rows = separate = shared = 0
    for _, places in islice(data.draws(batch_size, seed), batches):
        batch = data.table.batch(places, engine.device)
        rows, by_row = rows + len(batch), sequences_by_row(batch)
        for group in chain(*engine.split_among_ranks(batch)):
            sequences = [sequence for row in group for sequence in by_row[row]]
            separate += tokens_run(sequences, Layout.PACKED)
            shared += tokens_run(sequences, Layout.TREE if sharing else Layout.PACKED)
    saved = separate - shared
    how = how_it_runs(engine)
    if engine.ranks.count > 1:
        how["device"] = f"{engine.ranks.count} {engine.device.type} processes ({how['parallel']})"
    return (
        "Running layout {layout}, precision {precision}, on {device}, token budget {token_budget}"
    ).format(**how) + (
        f"; sharing saves {saved:,} of {separate:,} tokens ({saved / max(separate, 1):.0%}) "
        f"in the first {rows:,} rows."
        if separate
        else "."
    )
