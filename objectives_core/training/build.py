"""Set-up, part two: load the models, self-check them, shard them, and build the engine."""

import sys
from dataclasses import replace
from typing import Any

import torch

from objectives_core.config.settings import EvalSettings, TrainSettings
from objectives_core.contract.objective import PARAMETERS, POLICY, method, roles
from objectives_core.contract.randomness import seed_torch
from objectives_core.data.images.processor import ImageProcessor
from objectives_core.distributed.fsdp import FSDP, wants_fsdp
from objectives_core.errors import UsageError
from objectives_core.generation.sampler import NativeSampler
from objectives_core.models import (
    hardware,
    heap,
    logprob_cache,
    memory,
    quantized,
    sharding,
    storage,
)
from objectives_core.models.context import StepContext
from objectives_core.models.fingerprint import WeightWatcher, fingerprint
from objectives_core.models.fused_ops import FusedOps
from objectives_core.models.language_model import LanguageModel, ModelView
from objectives_core.models.module_watch import ModuleWatch
from objectives_core.models.packing import Layout
from objectives_core.models.runner import CustomModelRunner, ExecutionPlan, Runner, RuntimeConfig
from objectives_core.models.scorer import ScoreRunner
from objectives_core.models.source import position_limit
from objectives_core.models.tokenizer import Vocabulary, stop_ids
from objectives_core.models.validation import RequestValidator
from objectives_core.models.verify.images import ImageProbe, choose_image_plan
from objectives_core.models.verify.self_check import choose_plan
from objectives_core.models.vision import Vision
from objectives_core.rewards.reward_model import RewardModel
from objectives_core.training.engine import Engine
from objectives_core.training.load_roles import check_precisions, load_roles
from objectives_core.training.run_spec import RunSpec
from objectives_core.training.sampling_setup import build_rollout_runner

Spec = RunSpec[EvalSettings]


@hardware.without_cudnn_attention()
def build_engine(spec: Spec, sweep_cache: logprob_cache.MemoryLogprobCache | None = None) -> Engine:
    settings, console, device = spec.settings, spec.process.console, spec.process.device
    dist = spec.process.dist
    precision = hardware.choose_precision(settings.precision, device, spec.models[POLICY].config)
    dtype = hardware.DTYPES[dist.all_gather(precision)[0]]
    fsdp = FSDP(dist, device) if wants_fsdp(settings.parallel, dist) else None
    check_precisions(spec, sharded=fsdp is not None)
    if fsdp and any(source.needs.model_class for source in spec.models.values()):
        raise UsageError(f"{spec.objective.name} runs a model itself. Use --parallel ddp.")

    if any(source.needs.model_class and source.needs.images for source in spec.models.values()):
        raise UsageError(f"{spec.objective.name} runs a model itself, so it cannot take images.")

    modules, lowered = load_roles(spec, fsdp)
    fingerprints = {role: fingerprint(module) for role, module in modules.items()}
    if dist.world_size > 1:
        with_adapter = fingerprint(modules[POLICY], include_adapter=True)
        dist.require_same([with_adapter, fingerprints], "weights")
    frozen = {r: module for r, module in modules.items() if r not in (POLICY, *spec.followers)}
    keys = {role: logprob_cache.model_key(module, device) for role, module in frozen.items()}
    if processor := _image_processor(spec):  # An option can change the pixels and no token.
        keys = {role: f"{key} {processor.identity}" for role, key in keys.items()}

    checkpointing = (
        settings.gradient_checkpointing if isinstance(settings, TrainSettings) else "off"
    )
    runtime = RuntimeConfig(dtype, settings.token_budget or memory.CPU_TOKEN_BUDGET, checkpointing)
    vocabularies = _vocabularies(spec, modules)
    served_dist = replace(dist, strategy=fsdp) if fsdp else dist
    vocab_size = vocabularies[POLICY].size
    rollouts = build_rollout_runner(spec, served_dist, modules[POLICY], dtype, vocab_size)
    models = {}
    for role, runner in _verified_runners(spec, modules, runtime).items():
        passed_in = spec.models.get(role, spec.models[POLICY]).loaded is not None
        parts = RequestValidator(runner, role), rollouts
        watch = ModuleWatch(runner.module, held_by_caller=passed_in)
        models[role] = LanguageModel(role, runner, vocabularies[role], *parts, watch)
    vision = models[POLICY].runner.vision
    if spec.models[POLICY].needs.vision_tower == "train" and not (vision and vision.is_trained):
        why = "the adapter or the objective leaves it out" if vision else "no row has an image"
        console.warn(f"--vision-tower train has no effect, as {why}.")
    heap.trim()
    for role in lowered if settings.frozen_precision == "int8" else ():
        _quantize_int8(models[role], rollouts.native)
    with seed_torch(settings.seed, device):
        parameters = _objective_parameters(spec, models[POLICY])
    if fsdp:
        sharding.shard_models(list(modules.values()), fsdp, dtype)
        dist = replace(dist, strategy=fsdp)
    elif dtype != torch.float32:
        for module in modules.values():
            storage.recast_in_backward(module)
    for model in models.values():
        model.watch.track_parameters()

    reward_models = [r.source for r in spec.rewards if isinstance(r.source, RewardModel)]
    for reward_model in reward_models:
        reward_model.load(device, settings.frozen_precision, dist, console.warn_once)
    if settings.token_budget is None and device.type == "cuda":
        # Last, so that the free memory is what training will have.
        runtime = memory.fit_token_budget(models[POLICY].runner, dist)
        models = {
            r: replace(m, runner=replace(m.runner, runtime=runtime)) for r, m in models.items()
        }
    for reward_model in reward_models:
        reward_model.token_budget = runtime.token_budget

    for role, key in keys.items():
        # A model that was passed in loaded may hold code that no key can cover.
        from_files = spec.models.get(role, spec.models[POLICY]).loaded is None
        on_disk = sweep_cache is None and from_files and not quantized.is_quantized(modules[role])
        store = logprob_cache.DiskLogprobCache(key) if on_disk else sweep_cache
        full_key = f"{key} {settings.frozen_precision}" if role in lowered else key
        watcher = WeightWatcher(modules[role], private=from_files)
        cache = logprob_cache.LogprobCache(role, watcher, full_key, store)
        models[role] = replace(models[role], logprob_cache=cache)
    return Engine(
        spec.objective,
        models,
        dist,
        console,
        settings.seed,
        spec.rewards,
        spec.eval_metrics,
        parameters,
        fingerprints,
        spec.followers,
        rollouts,
    )


def _verified_runners(
    spec: Spec, modules: dict[str, Any], runtime: RuntimeConfig
) -> dict[str, Runner]:
    """Give each model the fastest execution plan that passes the self-check."""
    settings, warn, runners = spec.settings, spec.process.console.warn, dict[str, Runner]()
    fastest = Layout.TREE if settings.layout == "auto" else Layout(settings.layout)
    for role, module in modules.items():
        source, kernels = spec.models.get(role), FusedOps(spec.process.device)
        if settings.kernels != "off":
            from objectives_core.kernels import load_kernels

            kernels = load_kernels(module, spec.process.device, untested=settings.kernels == "on")
        if source is None:
            # A derived reference runs on the policy's plan, so that the two start out equal.
            runner = runners[POLICY].of(module, runners[POLICY].plan, runtime, kernels)
            if (of_policy := runners[POLICY].vision) is not None:
                runner = replace(runner, vision=(vision := Vision(module, of_policy.processor)))
                vision.probe = of_policy.probe
        elif source.needs.model_class is not None:
            if fastest is not Layout.TREE or runtime.checkpointing == "on":
                warn(
                    f"The objective runs the {role} itself, so --layout and "
                    "--gradient-checkpointing have no effect on it."
                )
            plan = ExecutionPlan(Layout.SINGLE, None)
            runner = CustomModelRunner.of(module, plan, runtime, kernels)
        else:
            runner_class = ScoreRunner if source.needs.score_head else Runner
            runner = runner_class.of(module, ExecutionPlan(fastest, None), runtime, kernels)
            plan, reasons = choose_plan(runner, source.label)
            if processor := _image_processor(spec):
                runner = replace(runner, plan=plan, vision=(vision := Vision(module, processor)))
                vision.probe = ImageProbe(vision)
                plan, for_images = choose_image_plan(runner, vision.probe, source.label)
                reasons += for_images
            if reasons:
                how = "; ".join([plan.layout, *reasons])
                warn(f"The {role} ({module.config.model_type}) runs on layout {how}.")
            runner = replace(runner, plan=plan)
        runners[role] = runner
    return runners


def _image_processor(spec: Spec) -> ImageProcessor | None:
    return spec.processor if spec.models[POLICY].needs.images else None


def _vocabularies(spec: Spec, modules: dict[str, Any]) -> dict[str, Vocabulary]:
    def vocabulary(tokenizer: Any, readers: list[Any], is_shared: bool) -> Vocabulary:
        configs = [module.config.get_text_config() for module in readers]
        generation_configs = [getattr(module, "generation_config", None) for module in readers]
        stops = stop_ids(tokenizer, *configs, *generation_configs)
        # --max-length counts the policy's tokens. Its default bounds rows, but not rollouts.
        limit = min(position_limit(config) or sys.maxsize for config in configs)
        for_rows = spec.max_length if is_shared else limit
        limit = (is_shared and spec.settings.max_length) or limit
        size, media = min(config.vocab_size for config in configs), list[int]()
        if processor := _image_processor(spec):
            ids = processor.image_token_id, getattr(readers[0].config, "video_token_id", None)
            media = [token for token in ids if token is not None and token < size]
        return Vocabulary(tokenizer, for_rows, stops, size, limit, tuple(media))

    sharing = [module for role, module in modules.items() if role not in spec.own_tokenizers]
    by_role = dict.fromkeys(modules, vocabulary(spec.tokenizer, sharing, True))
    for role, tokenizer in spec.own_tokenizers.items():
        by_role[role] = vocabulary(tokenizer, [modules[role]], False)
    return by_role


def _quantize_int8(model: LanguageModel, sampler: NativeSampler) -> None:
    if type(model.runner) is Runner:  # Probe now: int8 kernels round by more than a probe allows.
        sampler.kv_cache_decoder(model)
        _ = model.validator.custom_mask_problem
    quantized.quantize_int8(model.runner.module)


def _objective_parameters(spec: Spec, policy: LanguageModel) -> torch.nn.Module | None:
    view = ModelView(policy, StepContext(policy.runner.runtime.token_budget, spec.process.dist))
    parameters = method(spec.objective, "build_parameters")(view)
    view.close()
    hooks_ask = PARAMETERS in roles(spec.objective) and PARAMETERS not in spec.models
    if parameters is None and not hooks_ask:
        return None
    if not isinstance(parameters, torch.nn.Module):
        raise UsageError(
            f"{spec.objective.name}: `build_parameters` must return the torch.nn.Module that "
            "hooks get as `parameters`."
        )
    return parameters.to(spec.process.device, torch.float32).eval()
