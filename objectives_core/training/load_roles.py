"""Load the model of each role: the policy with its adapter, and the frozen models beside it."""

from collections.abc import Callable
from functools import partial
from typing import Any

from objectives_core.config.settings import EvalSettings, TrainSettings, as_literal
from objectives_core.contract.objective import POLICY, REFERENCE
from objectives_core.contract.randomness import seed_torch
from objectives_core.distributed.dtensor import is_sharded
from objectives_core.distributed.fsdp import FSDP
from objectives_core.errors import UsageError
from objectives_core.hf_utils import is_peft_model
from objectives_core.models import freezing, loading, lora, quantized, weights
from objectives_core.models.source import ModelSource
from objectives_core.models.storage import Storage
from objectives_core.rewards.reward_model import RewardModel
from objectives_core.training.run_spec import RunSpec

Spec = RunSpec[EvalSettings]


def check_precisions(spec: Spec, *, sharded: bool) -> None:
    """Refuse, before any weights load, a way of holding them that cannot work."""
    settings, source = spec.settings, spec.models[POLICY]
    base, frozen = settings.base_precision, settings.frozen_precision
    for flag, precision in (("--base-precision", base), ("--frozen-precision", frozen)):
        quantized.check_installed(flag, precision)
        if sharded and precision in ("nf4", "int8"):
            raise UsageError(f"{flag} {precision} cannot be sharded. Use bf16, or --parallel ddp.")
    has_reward_model = any(isinstance(reward.source, RewardModel) for reward in spec.rewards)
    has_frozen = len(spec.roles) > 1 or has_reward_model
    if frozen not in ("auto", "fp32") and not has_frozen:
        raise UsageError("--frozen-precision has no effect, as this objective has no other model.")
    if quantized.comes_quantized(source) and base in ("fp32", "bf16"):
        raise UsageError(f"{source.label} is quantised already. Leave out --base-precision {base}.")
    if isinstance(settings, TrainSettings) and not (settings.lora or is_peft_model(source.loaded)):
        if quantized.comes_quantized(source):
            raise UsageError(
                f"{source.label} is quantised, so only an adapter can train. Add --lora."
            )
        if base in ("bf16", "nf4"):
            raise UsageError(
                f"--base-precision {base} is for the frozen base under an adapter. Add --lora, or "
                "use --precision bf16 to train all weights with bf16 matmuls."
            )


def load_roles(spec: Spec, fsdp: FSDP | None) -> tuple[dict[str, Any], list[str]]:
    """Return each role's model, the policy first, and the roles that --frozen-precision lowers.

    int8 is left for the caller to apply after the self-check.
    """
    settings, source, dist = spec.settings, spec.models[POLICY], spec.process.dist
    device, warn = spec.process.device, spec.process.console.warn
    passed_in = [model.loaded for model in spec.models.values() if model.loaded is not None]
    if any(dist.all_gather(any(is_sharded(p) for m in passed_in for p in m.parameters()))):
        raise UsageError("A model that was given is sharded. Pass its folder, as `run.output` is.")
    followers = spec.followers if isinstance(settings, TrainSettings) else {}
    derived = [role for role in spec.roles if role not in spec.models]
    derive_reference = REFERENCE in derived and REFERENCE not in followers
    precision = settings.frozen_precision

    def load(model: ModelSource, precision: str, frozen: bool) -> Any:
        with seed_torch(settings.seed, device):
            return loading.load(
                model, spec.tokenizer, device, warn, frozen=frozen, precision=precision, fsdp=fsdp
            )

    others = {}
    for role, model in spec.models.items():
        # A loaded model is rounded below, if it turns out not to share the policy's weights.
        as_it_is = role in followers or (model.loaded and precision == "bf16")
        if role != POLICY:
            others[role] = load(model, "auto" if as_it_is else precision, True)
    load_policy = partial(load, source, settings.base_precision)
    if isinstance(settings, TrainSettings):
        with seed_torch(settings.seed, device):
            policy, start = _trainable_policy(source, load_policy, settings, derive_reference)
        freezing.check_patterns(policy, source.needs, source.label, warn)
        if not any(parameter.requires_grad for parameter in policy.parameters()):
            raise UsageError(
                f"{source.label} has no parameter with requires_grad, so none can train."
            )
    else:
        policy = start = load_policy(True)
        if derive_reference and source.has_adapter:
            start = weights.without_adapter(policy)
        elif derive_reference:
            warn("With no --reference, the model is compared with itself.")
    if is_peft_model(source.loaded):
        # Each process initialised this adapter at random. Views of its weights follow the copy.
        dist.broadcast_from_main(p for name, p in policy.named_parameters() if "lora_" in name)
    if derive_reference:
        others[REFERENCE] = start
    others |= {role: weights.frozen_view(policy) for role in derived if role not in others}
    for role in followers:
        weights.copy_trained_weights(policy, others[role], role)

    lowered = []
    for role, module in others.items() if precision not in ("auto", "fp32") else ():
        if role in followers:
            warn(f"The {role} follows the policy, so it is held as the policy is.")
        elif quantized.comes_quantized(spec.models.get(role, source)):
            warn(f"The {role} is quantised already, and stays as it is.")
        elif weights.shares_frozen_weights(policy, module):
            warn(
                f"The {role} shares the policy's weights, so --base-precision says how it is held."
            )
        else:
            lowered.append(role)
            if precision == "bf16":
                Storage(device, precision).apply(module)
            elif precision == "nf4" and role not in spec.models:
                others[role] = load(source, precision, True)
    for module in others.values():
        weights.unshare_trained_weights(policy, module, shrink=precision != "fp32")
    return {POLICY: policy} | others, lowered


def _trainable_policy(
    source: ModelSource, load: Callable[[bool], Any], settings: TrainSettings, with_reference: bool
) -> tuple[Any, Any]:
    """Return the policy and, if wanted, a frozen view of it as it starts."""
    if settings.lora and not source.has_adapter:
        base = load(True)
        reference = weights.frozen_view(base) if with_reference else None
        try:
            policy = lora.add_adapter(base, adapter_options(settings), source)
        except UsageError:  # A pattern that matches nothing leaves peft no layer to adapt.
            freezing.check_patterns(base, source.needs, source.label, lambda _: None)
            raise
        freezing.freeze(policy, source.needs)  # A peft config may name frozen layers.
        if with_reference and getattr(policy.active_peft_config, "layer_replication", None):
            reference = weights.without_adapter(policy)  # It must have the replicated layers too.
        return policy, reference
    if settings.lora_sizes_given or settings.peft_config:
        raise UsageError(
            f"{source.label} has an adapter, whose rank and alpha stay as they are, as do its "
            "target layers. For a new adapter, as with --lora-experts, merge this one first."
        )
    if source.loaded is not None:
        freezing.thaw(source.loaded)
    policy = load(False)
    if source.adapter_base is not None and source.has_adapter and not settings.lora:
        policy = weights.merge_adapter(policy)
        freezing.freeze(policy, source.needs)
    return policy, weights.frozen_view(policy) if with_reference else None


def adapter_options(settings: TrainSettings) -> Any:
    """Return a dict of LoRA options, or the user's whole peft config."""
    config = settings.peft_config
    if isinstance(config, str):
        config = lora.read_peft_config(config)
    if not isinstance(config, dict | None):
        if settings.lora_sizes_given:
            raise UsageError("Set the rank and alpha in `peft_config`, not beside it.")
        return config
    options = {name: as_literal(value) for name, value in (config or {}).items()}
    for setting, option in (("lora_r", "r"), ("lora_alpha", "lora_alpha")):
        if setting in settings.lora_sizes_given:
            options[option] = getattr(settings, setting)
        elif options.get("peft_type", "LORA") == "LORA":
            options.setdefault(option, getattr(settings, setting))
    return options
