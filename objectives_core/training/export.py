"""Save what a run has trained: the model, and the objective's state and parameters."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_model, save_model
from torch import Tensor

from objectives_core.checkpoint.drafts import drafting
from objectives_core.checkpoint.serialization import load_state, save_state
from objectives_core.config.settings import TrainSettings
from objectives_core.contract.objective import POLICY
from objectives_core.errors import UsageError, as_usage_error
from objectives_core.hf_utils import is_peft_model
from objectives_core.models import adapter_files, named_base, quantized, saving, weights
from objectives_core.models.hardware import DTYPES
from objectives_core.models.processor_files import copy_processor_files
from objectives_core.models.scorer import SCORES_AFTER_EOS, ScoreRunner
from objectives_core.models.source import ModelSource
from objectives_core.training.engine import Engine
from objectives_core.training.original_weights import reading_originals
from objectives_core.training.run_spec import RunSpec
from objectives_core.training.state import TrainState

_PARAMETERS = "parameters.safetensors"
_LARGE = 2**22  # In a rehearsal, a weight with more elements is counted but not written.


def save_result(
    engine: Engine,
    state: TrainState,
    spec: RunSpec[TrainSettings],
    folder: Path,
    gather: Callable[[Tensor], Tensor] = lambda weight: weight,
    *,
    replaces_model: bool = True,
) -> None:
    """Save the policy and the extras, on the main rank. `gather` fetches a sharded weight."""
    module, name = engine.policy.runner.module, str(folder.resolve())
    with drafting(folder, engine.console.warn, replaces_model=replaces_model) as draft:
        save_policy(engine, spec, draft, name, lambda weight: saving.read_weight(gather(weight)))
        save_extras(engine, state, draft)
    if not adapter_files.has_adapter(module):
        # An adapter that is trained on this object next must name these weights as its base.
        module.name_or_path = module.config.name_or_path = name


def save_policy(
    engine: Engine,
    spec: RunSpec[TrainSettings],
    folder: Path,
    name: str,
    read: saving.Read,
    *,
    rehearse: bool = False,
) -> int:
    """Write the model or adapter that `name` will hold. Returns the bytes that `rehearse` skips."""
    module, settings, source = engine.policy.runner.module, spec.settings, spec.models[POLICY]
    dtype, skipped = DTYPES[settings.save_precision], []
    if isinstance(engine.policy.runner, ScoreRunner):
        setattr(module.config, SCORES_AFTER_EOS, True)

    def read_small(weight: Tensor) -> Tensor:
        if weight.numel() <= _LARGE:
            return read(weight)
        skipped.append(weight.numel() * dtype.itemsize)
        return Tensor()

    def save_dense(*, merge: bool) -> None:
        if rehearse:
            skipped.append(saving.save_model(module, folder, dtype, None, merge=merge))
        else:
            originals = reading_originals(module, spec, read)
            saving.save_model(module, folder, dtype, originals, merge=merge)

    copy_processor_files(module, source, folder)
    if spec.processor and (source.needs.images or settings.processor_option):
        spec.processor.save(folder)
    if settings.merge or not adapter_files.has_adapter(module):
        save_dense(merge=True)
        return sum(skipped)

    with_base = _base_differs(module, spec, read)
    if with_base and not quantized.comes_quantized(source):
        save_dense(merge=False)
    elif with_base and rehearse:
        skipped += [weight.nbytes for weight in saving.base_weights(module).values()]
    elif with_base:
        saving.save_quantized_base(module, folder, read)
    adapter_files.save_adapter(
        module, folder, dtype, read_small if rehearse else read, beside_base=with_base
    )
    if with_base:
        adapter_files.name_base(folder, name, None, as_trained=True)
    elif source.loaded is not None:
        adapter_files.name_base(folder, *named_base.name_of(module), as_trained=False)
    return sum(skipped)


def _base_differs(module: Any, spec: RunSpec[TrainSettings], read: saving.Read) -> bool:
    """Whether the adapter would be on other weights, if it named the model that it started on."""
    if weights.is_base_modified(module):
        return True
    source, rounded = spec.models[POLICY], spec.settings.base_precision == "bf16"
    if trained := [n for n, weight in saving.base_weights(module).items() if weight.requires_grad]:
        reason = f"some of its weights train too, such as {trained[0]}"
    elif source.loaded is None or named_base.equals_its_files(
        module, read, rounded_to_bf16=rounded
    ):
        return False
    else:
        reason = f"it is not what {source.name} holds" if source.name else "it has no name"
    spec.process.console.warn(f"The base model is saved beside the adapter, as {reason}.")
    weights.mark_base_modified(module)
    return True


def save_extras(engine: Engine, state: TrainState, folder: Path) -> None:
    """Save the tokenizer, and the objective's state and parameters."""
    saving.save_tokenizer(engine.policy.vocabulary.tokenizer, folder)
    save_state(state.objective_state, folder)
    if engine.parameters is not None:
        save_model(engine.parameters, str(folder / _PARAMETERS))


def load_extras(engine: Engine, state: TrainState, folder: Path) -> None:
    state.objective_state = load_state(folder, engine.device)
    if engine.parameters is not None:
        path = folder / _PARAMETERS
        with as_usage_error(f"{path} cannot be read", OSError, RuntimeError, SafetensorError):
            load_model(engine.parameters, path)


def check_saveable(policy: ModelSource, as_adapter: bool, warn: Callable[[str], None]) -> None:
    """Report before training what would go wrong with saving a model that was passed in loaded."""
    if policy.loaded is None:
        return
    if quantized.is_quantized(policy.loaded):
        warn(
            f"The adapter will name {policy.label} as its base. If that was quantised while it "
            "loaded, quantise it in the same way to get the trained model back."
        )
    if as_adapter or is_peft_model(policy.loaded) or policy.needs.score_head:
        return
    try:
        policy.loaded.generation_config.validate(strict=True)
    except ValueError as error:
        reason = " ".join(str(error).split())
        raise UsageError(f"The model could not be saved after training. {reason}") from error
