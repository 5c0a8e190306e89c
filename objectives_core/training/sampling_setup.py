"""Set up what `Model.sample` runs on: episodes, and a `--sampler`."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from objectives_core import registry
from objectives_core.config.settings import EvalSettings, TrainSettings, flag
from objectives_core.contract.objective import POLICY
from objectives_core.contract.sampler import Sampler, SamplerSetup
from objectives_core.data.encoder import Encoder
from objectives_core.data.images.reader import ImageReader
from objectives_core.distributed.context import DistContext
from objectives_core.distributed.gather import on_main_with_weights
from objectives_core.episodes.chat import EpisodeChat
from objectives_core.episodes.play import EpisodePlayer
from objectives_core.episodes.session import Limits
from objectives_core.errors import UsageError, as_usage_error, plain_os_errors
from objectives_core.generation.rollouts import RolloutRunner
from objectives_core.generation.sampler import NativeSampler
from objectives_core.generation.served import NO_MIXTURES, ServedPolicy, naming_sampler
from objectives_core.models import adapter_files, saving
from objectives_core.models.sample_options import SampleOptions
from objectives_core.training.load_roles import adapter_options
from objectives_core.training.run_spec import RunSpec, may_sample

Spec = RunSpec[EvalSettings]
_FOR_SAMPLING = ("environment", "top_p", "top_k", "min_p", "stop")


def episode_player(spec: Spec) -> EpisodePlayer | None:
    settings = spec.settings
    if not (spec.episodes and may_sample(spec.objective)):
        return None
    if spec.own_tokenizers:
        raise UsageError(
            f"{spec.objective.name} gives its samples to a model with another tokenizer, which "
            "would not see an episode's observations. Leave out --environment and --tool."
        )
    warn_once, environment = spec.process.console.warn_once, spec.episodes.environment
    if environment and "step" in environment.methods and not environment.has_reward:
        warn_once(
            "step is a tool",
            f"{environment.name} does not subclass objectives_core.Environment, so its `step` is a "
            "tool, which answers no turn and gives no reward.",
        )
    template = settings.response_template
    if isinstance(template, str):
        with as_usage_error(f"--response-template {template} cannot be read", OSError, ValueError):
            template = json.loads(Path(template).expanduser().read_bytes())
    chat = EpisodeChat(spec.tokenizer, list(spec.episodes.schemas), template)
    sizes = settings.max_turns, settings.max_turn_tokens, settings.max_observation_chars
    images = ImageReader(spec.processor, columns=()) if spec.processor else None
    encoder = Encoder(spec.tokenizer, chat=spec.chat, images=images)
    limits = Limits(*sizes, settings.tool_timeout)
    return EpisodePlayer(spec.episodes, limits, chat, encoder, warn_once)


@contextmanager
def started_sampler(spec: RunSpec[Any]) -> Iterator[RunSpec[Any]]:
    """Check all that sampling needs before any weights load, and yield a spec with the sampler."""
    settings, dist = spec.settings, spec.process.dist
    given = [name for name in _FOR_SAMPLING if getattr(settings, name) not in (None, [])]
    for name in given + ["sampler"] * settings.has_sampler:
        if not may_sample(spec.objective):
            raise UsageError(
                f"{spec.objective.name} does not sample, so it has no use for {flag(name)}."
            )
    episode_player(spec)
    if not settings.has_sampler:
        yield spec
        return
    if any(model.needs.mixes_samples for model in spec.models.values()):
        raise UsageError(NO_MIXTURES)
    started: list[Sampler] = []
    try:
        dist.on_main(partial(_start, spec, started))
        yield replace(spec, sampler=started[0] if started else None)
    finally:
        for sampler in started:
            sampler.close()


def build_rollout_runner(
    spec: Spec, dist: DistContext, policy: Any, dtype: torch.dtype, vocab_size: int
) -> RolloutRunner:
    settings, warn_once, served = spec.settings, spec.process.console.warn_once, None
    if settings.has_sampler and may_sample(spec.objective):  # `compare` measures with none.
        is_run = isinstance(settings, TrainSettings) and not settings.dry_run
        parent = settings.sampler_folder or (getattr(settings, "output", None) if is_run else None)
        folder = Path(parent).expanduser() if parent else None
        save = partial(_save_weights, dist, policy, dtype)
        served = ServedPolicy(spec.sampler, dist, save, folder, vocab_size, warn_once)
    cuts = {name: getattr(settings, name) for name in ("top_p", "top_k", "min_p")}
    defaults = SampleOptions(**cuts, stop=tuple(settings.stop))
    return RolloutRunner(
        NativeSampler(warn_once), warn_once, defaults, episode_player(spec), served
    )


def _start(spec: Spec, started: list[Sampler]) -> None:
    settings, policy = spec.settings, spec.models[POLICY]
    sampler, arguments = settings.sampler, []
    if isinstance(sampler, str):
        if sampler.startswith(("http://", "https://")):
            raise UsageError("--sampler needs the kind of server first, as in vllm:URL.")
        entry, text = registry.find_with_text(sampler, "sampler")
        sampler, arguments = entry.value, [] if text is None else [text]
    with naming_sampler(UsageError):
        if callable(sampler):
            sampler = sampler(*arguments, **settings.sampler_option)
        elif settings.sampler_option:
            raise UsageError("--sampler-option has no effect on a sampler that is made already.")
        if not isinstance(sampler, Sampler):
            raise UsageError("--sampler takes a name, or a subclass of objectives_core.Sampler.")
        started.append(sampler)
        setup = SamplerSetup(
            model=policy.adapter_base or policy.name,
            revision=policy.commit,
            lora_rank=_lora_rank(spec),
            tokenizer=spec.tokenizer,
            warn=spec.process.console.warn,
        )
        sampler.start(setup)


def _lora_rank(spec: Spec) -> int | None:
    """Return the largest rank of the adapter that the policy has or will get."""
    from peft import PeftConfig

    settings, policy = spec.settings, spec.models[POLICY]
    wants_lora = getattr(settings, "lora", True)
    if policy.has_adapter and policy.loaded is not None:
        config = policy.loaded.active_peft_config
    elif policy.has_adapter and wants_lora:
        config = PeftConfig.from_pretrained(policy.name, **policy.adapter_hub_options)
    elif isinstance(settings, TrainSettings) and settings.lora:
        config = adapter_options(settings)
    else:
        return None
    options = config if isinstance(config, dict) else vars(config)
    return int(max([options.get("r", 0), *(options.get("rank_pattern") or {}).values()]))


def _save_weights(dist: DistContext, module: Any, dtype: torch.dtype, folder: Path) -> None:
    @plain_os_errors()
    def save(gather: Callable[[torch.Tensor], torch.Tensor]) -> None:
        def read(weight: torch.Tensor) -> torch.Tensor:
            return saving.read_weight(gather(weight))

        if adapter_files.has_adapter(module):
            # The sampler has the base. Otherwise peft would ask the hub about it, at every step.
            adapter_files.save_adapter(module, folder, torch.float32, read, beside_base=True)
        else:
            saving.save_model(module, folder, dtype, read)

    on_main_with_weights(dist, module, save)
