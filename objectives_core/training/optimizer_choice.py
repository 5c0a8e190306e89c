"""The optimizer that the user named, or gave a factory for."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from objectives_core.errors import UsageError, described_error, suggest
from objectives_core.models.shards import is_sharded
from objectives_core.settings import TrainSettings

# These need a closure, sparse gradients, or matrices alone.
_UNFIT = ("Optimizer", "LBFGS", "SparseAdam", "Muon")
_BY_NAME = {
    name.lower(): value
    for name, value in vars(torch.optim).items()
    if isinstance(value, type) and issubclass(value, torch.optim.Optimizer) and name not in _UNFIT
}


def build_optimizer(
    parameters: list[nn.Parameter], settings: TrainSettings, rate: float
) -> torch.optim.Optimizer:
    factory, options = settings.optimizer, dict(settings.optimizer_option)
    named = isinstance(factory, str)
    if named and factory.lower() not in _BY_NAME:
        raise UsageError(f"--optimizer {factory} is unknown. {suggest(factory, _BY_NAME)}")
    if taken := options.keys() & {"lr", "weight_decay"}:
        raise UsageError(f"--optimizer-option {min(taken)}: use --learning-rate or --weight-decay.")
    factory = _BY_NAME[factory.lower()] if named else factory
    if factory is torch.optim.AdamW and "foreach" not in options:
        options.setdefault("fused", True)
    if not callable(factory):
        raise UsageError(
            "--optimizer takes a name, or a factory such as `lambda parameters: SGD(parameters, "
            "lr=0.1)`. An optimizer that is built already cannot know an adapter's parameters."
        )
    own_rate = inspect.signature(factory).parameters.get("lr")
    if isinstance(factory, type) or (own_rate and own_rate.default is own_rate.empty):
        options["lr"] = rate
    try:
        built = factory(
            _groups(parameters, settings.weight_decay) if named else parameters, **options
        )
    except Exception as error:
        raise UsageError(f"The optimizer cannot be built: {described_error(error)}.") from error
    if not isinstance(built, torch.optim.Optimizer):
        raise UsageError("`optimizer` takes the parameters, and must return a torch optimizer.")
    # A factory's own rate and decay stand, unless the run names one.
    for group in [] if named else built.param_groups:
        group |= {} if settings.learning_rate is None else {"lr": rate}
        if "weight_decay" in settings.model_fields_set:
            group["weight_decay"] = settings.weight_decay
    return built


def check_covers(
    optimizer: Any, trained: Mapping[str, nn.Parameter], warn: Callable[[str], None]
) -> None:
    held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    left_out = [name for name, parameter in trained.items() if id(parameter) not in held]
    if len(left_out) == len(trained):
        raise UsageError(
            "The optimizer holds none of the weights that are trained. A factory must use the "
            "parameters that it is given, which with --lora are the new adapter's."
        )
    if left_out:
        warn(f"The optimizer leaves out {len(left_out)} trained tensors, such as {left_out[0]}.")


def _groups(parameters: list[nn.Parameter], decay: float) -> list[dict[str, Any]]:
    """Vectors do not decay, and a fused step takes sharded tensors apart from others."""
    kinds: dict[tuple[bool, bool], list[nn.Parameter]] = {}
    for parameter in parameters:
        kinds.setdefault((parameter.ndim > 1, is_sharded(parameter)), []).append(parameter)
    return [
        {"params": members, "weight_decay": decay if matrix else 0.0}
        for (matrix, _), members in kinds.items()
    ]
