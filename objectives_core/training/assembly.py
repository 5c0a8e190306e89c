"""Load the models that an objective asks for, and verify how each runs."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from objectives_core.contract.objective import PARAMETERS, POLICY, REFERENCE, method, roles
from objectives_core.data.cache import cache_root
from objectives_core.errors import UsageError
from objectives_core.models import adapters, hardware, loading, lowering, sources, stored, weights
from objectives_core.models.handle import Handle
from objectives_core.models.layout import Layout
from objectives_core.models.ranks import Ranks
from objectives_core.models.remembering import Remembered
from objectives_core.models.runner import Limits, Plan, Runner, Unverified
from objectives_core.models.scorer import Scorer
from objectives_core.models.selfcheck import choose_plan
from objectives_core.models.sharding import Sharding, wants_sharding
from objectives_core.models.shards import is_sharded
from objectives_core.models.shared import Shared, Vocabulary
from objectives_core.models.sources import ModelSource
from objectives_core.models.vocabulary import stop_ids
from objectives_core.settings import EvalSettings, TrainSettings, as_literal
from objectives_core.training.display import Display
from objectives_core.training.engine import Engine
from objectives_core.training.inputs import Inputs
from objectives_core.training.reward_models import RewardModel
from objectives_core.training.seeding import seeded


def assemble(
    inputs: Inputs,
    settings: EvalSettings,
    device: torch.device,
    display: Display,
    ranks: Ranks | None = None,
    remembered: Remembered | None = None,
) -> Engine:
    shared = Shared(display.warn, ranks := ranks or Ranks())
    lowering.check_available(settings.frozen_precision)
    precision = hardware.choose_precision(settings.precision, device, inputs.models[POLICY].config)
    modules = _loaded(inputs, settings, device, display, ranks)
    fingerprints = {role: weights.fingerprint(module) for role, module in modules.items()}
    if ranks.count > 1:
        with_adapter = weights.fingerprint(modules[POLICY], whole=True)
        ranks.require_same([with_adapter, fingerprints], "weights")

    sharded = wants_sharding(settings.parallel, ranks)
    fitting = hardware.default_token_budget(device, modules[POLICY], ranks.count if sharded else 1)
    limits = Limits(
        hardware.DTYPES[ranks.gather(precision)[0]],
        settings.token_budget or min(ranks.gather(fitting)),
        settings.gradient_checkpointing if isinstance(settings, TrainSettings) else "off",
    )
    fastest = Layout.TREE if settings.layout == "auto" else Layout(settings.layout)
    common, handles = _common_vocabulary(inputs, modules), dict[str, Handle]()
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
    frozen = [role for role in modules if role != POLICY]
    names = {role: stored.identity(modules[role], device) for role in frozen}
    if settings.frozen_precision != "fp32":
        _lower_the_frozen(handles, settings.frozen_precision, sharded, display)
    for reward in inputs.rewards:
        if isinstance(reward.source, RewardModel):
            reward.source.load(device, limits.token_budget, shared)
    with seeded(settings.seed, device):
        parameters = _own_parameters(inputs, handles[POLICY])
    if sharded:
        if any(isinstance(handle.runner, Unverified) for handle in handles.values()):
            raise UsageError(f"{inputs.objective.name} runs a model itself. Use --parallel ddp.")
        ranks.pace = Sharding(list(modules.values()), ranks, device)
    for role in frozen:
        passes = remembered
        from_files = inputs.models.get(role, inputs.models[POLICY]).loaded is None
        if passes is None and from_files and not weights.is_quantised(modules[role]):
            passes = stored.StoredPasses(cache_root() / "passes" / f"{names[role]}.sqlite")
        handles[role].remember(names[role], passes, any_pass=remembered is not None)
    return Engine(
        inputs.objective, handles, shared, settings.seed, inputs.rewards, parameters, fingerprints
    )


def _loaded(
    inputs: Inputs, settings: EvalSettings, device: torch.device, display: Display, ranks: Ranks
) -> dict[str, Any]:
    """By role, the policy first."""
    source = inputs.models[POLICY]
    given = [each.loaded for each in inputs.models.values() if each.loaded is not None]
    if any(ranks.gather(any(is_sharded(p) for each in given for p in each.parameters()))):
        raise UsageError("A model that was given is sharded. Pass its folder, as `run.output` is.")
    derive = REFERENCE in inputs.roles and REFERENCE not in inputs.models

    def load(model: ModelSource, frozen: bool) -> Any:
        with seeded(settings.seed, device):
            module = loading.load(model, inputs.tokenizer, device, display.warn, frozen=frozen)
        if model is source and weights.is_quantised(module):
            raise UsageError(f"{source.label} is quantised. Only a reference or teacher can be.")
        return module

    modules = {role: load(model, True) for role, model in inputs.models.items() if role != POLICY}
    if isinstance(settings, TrainSettings):
        policy, start = _trainable(source, partial(load, source), settings, device, derive)
    else:
        policy = load(source, True)
        start = weights.without_adapter(policy) if derive and source.has_adapter else policy
        if derive and start is policy:
            display.warn("With no --reference, the model is compared with itself.")
    if sources.is_peft_model(source.loaded):
        # The caller drew its adapter in each process. Views of these weights follow.
        ranks.copy_from_main(p for name, p in policy.named_parameters() if "lora_" in name)
    modules |= {REFERENCE: start} if derive else {}
    return {POLICY: policy} | {role: weights.apart_from(policy, m) for role, m in modules.items()}


def _lower_the_frozen(
    handles: dict[str, Handle], precision: str, sharded: bool, display: Display
) -> None:
    if sharded and precision == "int8":
        raise UsageError("--frozen-precision int8 cannot be sharded. Use bf16, or --parallel ddp.")
    if len(handles) == 1:
        raise UsageError("--frozen-precision has no effect, as this objective has no other model.")
    policy = {parameter.data_ptr() for parameter in handles[POLICY].runner.parameters()}
    for role, handle in list(handles.items())[1:]:
        if weights.is_quantised(handle.runner.module):
            display.warn(f"The {role} is quantised already, and stays as it is.")
        elif any(parameter.data_ptr() in policy for parameter in handle.runner.parameters()):
            display.warn(f"The {role} shares the policy's weights, so it stays in float32.")
        else:
            handle.lower(precision)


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
            return adapters.with_adapter(base, _adapter_options(settings), source.needs), start
    if settings.lora_sizes_given or settings.peft_config:
        raise UsageError(f"{source.label} has an adapter, whose rank and alpha stay as they are.")
    policy = load(False)
    if source.adapter_base is not None and source.has_adapter and not settings.lora:
        policy = weights.merged(policy)
        weights.freeze(policy, source.needs)
    if not any(parameter.requires_grad for parameter in policy.parameters()):
        raise UsageError(f"{source.label} has no parameter with requires_grad, so none can train.")
    return policy, weights.frozen_view(policy) if keep_start else None


def _adapter_options(settings: TrainSettings) -> Any:
    """LoRA's options, or a whole peft config."""
    given, sizes = settings.peft_config, {"r": settings.lora_r, "lora_alpha": settings.lora_alpha}
    typed = settings.lora_sizes_given
    if isinstance(given, str):
        given = adapters.read_options(given)
    if isinstance(given, dict | None):
        options = {name: as_literal(value) for name, value in (given or {}).items()}
        named = {key: sizes[key] for key in (("r" if n == "lora_r" else n) for n in typed)}
        return (sizes if options.get("peft_type", "LORA") == "LORA" else {}) | options | named
    if typed:
        raise UsageError("Set the rank and alpha in `peft_config`, not beside it.")
    return given
