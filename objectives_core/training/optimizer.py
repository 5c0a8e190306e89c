"""The optimizer and its learning rate schedule: building, clipping, saving and loading."""

import inspect
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau

from objectives_core.checkpoint.shards import read_shapes, read_shards
from objectives_core.config.settings import TrainSettings
from objectives_core.config.switches import check_switches
from objectives_core.distributed.context import DistContext
from objectives_core.distributed.dtensor import is_sharded, local_tensor
from objectives_core.errors import NotFiniteError, UsageError, describe_error, suggest
from objectives_core.training import sharded_step

# Unlike transformers' schedules of these names, they waste no first step on a rate of 0.
_DECAYS: dict[str, Callable[[float], float]] = {
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
    "constant": lambda progress: 1,
}


@dataclass(frozen=True)
class ScheduleConfig:
    steps: int
    warmup_steps: int
    learning_rate: float

    @classmethod
    def of(cls, settings: TrainSettings, steps: int, has_adapter: bool) -> "ScheduleConfig":
        """Fill in the defaults."""
        rate, warmup, ratio = settings.learning_rate, settings.warmup_steps, settings.warmup_share
        if rate is None:
            rate = 1e-4 if has_adapter else 1e-5
        if warmup is None:
            warmup = steps // 10 if ratio is None else min(math.ceil(ratio * steps), steps - 1)
        return cls(steps, warmup, rate)


def _build_scheduler(
    optimizer: torch.optim.Optimizer, settings: TrainSettings, steps: int, warmup: int
) -> LRScheduler:
    schedule: Any = settings.schedule
    options = settings.schedule_option
    if isinstance(schedule, str) and schedule in _DECAYS:
        if options:
            raise UsageError(f"--schedule {schedule} takes no --schedule-option.")

        def factor(steps_done: int) -> float:
            if steps_done < warmup:
                return (steps_done + 1) / (warmup + 1)
            return _DECAYS[schedule]((steps_done - warmup) / (steps - warmup))

        # A factory's optimizer may come with another scheduler's rate, or with a wrapped `step`.
        for group in optimizer.param_groups:
            group["initial_lr"] = group["lr"]
        if not inspect.ismethod(step := optimizer.step):
            vars(optimizer)["step"] = MethodType(lambda _, *args: step(*args), optimizer)
        return LambdaLR(optimizer, factor)

    from transformers import SchedulerType, get_scheduler
    from transformers.optimization import TYPE_TO_SCHEDULER_FUNCTION

    names = {*_DECAYS, *(kind.value for kind in SchedulerType)}
    if isinstance(schedule, str) and schedule not in names:
        raise UsageError(f"--schedule {schedule} is unknown. {suggest(schedule, names)}")
    try:
        if isinstance(schedule, str):
            # For some names, `get_scheduler` would silently drop unknown options.
            function = TYPE_TO_SCHEDULER_FUNCTION[SchedulerType(schedule)]
            inspect.signature(function).bind_partial(**options)
            scheduler = get_scheduler(schedule, optimizer, warmup, steps, options)
        else:
            accepted = inspect.signature(schedule).parameters
            if (settings.warmup_steps or settings.warmup_share) and "warmup_steps" not in accepted:
                raise TypeError("for a warm-up, the function needs a parameter `warmup_steps`")
            known = {"steps": steps, "warmup_steps": warmup}
            requested = {name: value for name, value in known.items() if name in accepted}
            scheduler = schedule(optimizer, **requested, **options)
    except Exception as error:
        raise UsageError(f"The schedule cannot be built: {describe_error(error)}.") from error
    if not isinstance(scheduler, LRScheduler) or isinstance(scheduler, ReduceLROnPlateau):
        raise UsageError("A schedule must be a torch scheduler that depends on the step alone.")
    return scheduler


# These need a closure, sparse gradients, or matrices alone.
_UNSUPPORTED = ("Optimizer", "LBFGS", "SparseAdam", "Muon")
_BY_NAME = {
    name.lower(): cls
    for name, cls in vars(torch.optim).items()
    if isinstance(cls, type) and issubclass(cls, torch.optim.Optimizer) and name not in _UNSUPPORTED
}
# transformers' names for bitsandbytes' optimizers, by class. A name says its bits and paging.
_BITSANDBYTES = {
    name: cls
    for cls, names in {
        "AdamW": "adamw_8bit adamw_bnb_8bit paged_adamw_8bit paged_adamw_32bit",
        "Lion": "lion_8bit lion_32bit paged_lion_8bit paged_lion_32bit",
        "AdEMAMix": "ademamix ademamix_8bit paged_ademamix_8bit paged_ademamix_32bit",
        "RMSprop": "rmsprop_bnb rmsprop_bnb_8bit rmsprop_bnb_32bit",
    }.items()
    for name in names.split()
}


class Optimizer:
    """A torch optimizer with its schedule, over named parameters of which some may be sharded."""

    def __init__(
        self,
        parameters: Mapping[str, nn.Parameter],
        settings: TrainSettings,
        config: ScheduleConfig,
        dist: DistContext,
    ) -> None:
        self.parameters, self.config = parameters, config
        self._max_grad_norm, self._dist = settings.max_grad_norm, dist
        self.inner = _build(list(parameters.values()), settings, config.learning_rate)
        self.peak_lr = float(self.inner.param_groups[0]["lr"])  # A factory may choose its own.
        self._scheduler = _build_scheduler(self.inner, settings, config.steps, config.warmup_steps)
        self._scheduler_step = 1
        sharded = any(map(is_sharded, parameters.values()))
        # Adafactor averages over rows and columns, and bitsandbytes' kernels take no DTensor.
        self.steps_whole_tensors = sharded and (
            isinstance(self.inner, torch.optim.Adafactor) or _is_bitsandbytes(self.inner)
        )
        if sharded and not self.steps_whole_tensors:
            build = partial(_build, settings=settings, lr=config.learning_rate)
            sharded_step.check_takes_shards(build, list(parameters.values()), dist)
        self.zero_grad()

    def clip_grad_norm(self) -> float:
        """Clip the gradient by its global norm, and return the norm before clipping."""
        with_grad = [p for p in self.parameters.values() if p.grad is not None]
        replicated = [p for p in with_grad if not is_sharded(p)]
        sharded = [p for p in with_grad if is_sharded(p)]
        norm = nn.utils.get_total_norm([local_tensor(p.grad) for p in replicated])
        if sharded:
            local_norm = nn.utils.get_total_norm([local_tensor(p.grad) for p in sharded])
            norm = (norm.square() + self._dist.all_reduce(local_norm.square())).sqrt()
        if not math.isfinite(value := norm.item()):
            raise NotFiniteError("The gradient is not finite.")
        if 0 < self._max_grad_norm < value + 1e-6:
            for group in (replicated, sharded):  # A foreach op cannot mix the two.
                nn.utils.clip_grads_with_norm_(group, self._max_grad_norm, norm)
        return value

    def schedule_lr(self, step: int) -> float:
        """Set and return the learning rate of `step`. A resumed run counts up to it from 1."""
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            for _ in range(self._scheduler_step, step):  # On resume, with no update between.
                self._scheduler.step()
        self._scheduler_step = step
        return float(self.inner.param_groups[0]["lr"])

    def step(self) -> None:
        if self.steps_whole_tensors:
            sharded_step.step_whole_tensors(self.inner)
        else:
            self.inner.step()

    def zero_grad(self) -> None:
        for parameter in self.parameters.values():
            parameter.grad = None

    def tensors(self) -> dict[str, Tensor]:
        """Return each trained weight as `name`, and its optimizer state as `name:key`."""
        tensors, seen = {}, set()
        for name, parameter in self.parameters.items():
            tensors[name] = parameter.detach()
            for key, value in sorted(self.inner.state.get(parameter, {}).items()):
                if isinstance(value, Tensor):
                    # safetensors refuses aliases, such as an 8-bit optimizer's code book.
                    tensors[f"{name}:{key}"] = value.clone() if id(value) in seen else value
                    seen.add(id(value))
        return {name: tensor.contiguous() for name, tensor in tensors.items()}

    def non_tensor_state(self) -> dict[str, dict[str, Any]]:
        states = ((name, self.inner.state.get(p, {})) for name, p in self.parameters.items())
        plain = {n: {k: v for k, v in s.items() if not isinstance(v, Tensor)} for n, s in states}
        return {name: state for name, state in plain.items() if state}

    def load(self, files: Sequence[Path], states: dict[str, dict[str, Any]]) -> None:
        """Restore from files of `tensors()`, and from `non_tensor_state()`."""
        targets = {name: parameter.detach() for name, parameter in self.parameters.items()}
        for full_name, saved in read_shapes(files).items():
            name, _, key = full_name.partition(":")
            if key:
                if name not in self.parameters:
                    raise UsageError(f"--resume: the run trained {name}, and this one does not.")
                parameter = self.parameters[name]
                targets[full_name] = self._empty_state(parameter, key, saved)
                states.setdefault(name, {})[key] = targets[full_name]
        read_shards(files, targets)
        if _is_bitsandbytes(self.inner):  # Its `load_state_dict` would copy out of paged memory.
            self.inner.state.update({self.parameters[name]: s for name, s in states.items()})
            return
        in_order = (p for group in self.inner.param_groups for p in group["params"])
        indices = {id(parameter): index for index, parameter in enumerate(in_order)}
        by_index = {indices[id(self.parameters[name])]: state for name, state in states.items()}
        self.inner.load_state_dict(self.inner.state_dict() | {"state": by_index})

    def _empty_state(self, parameter: Tensor, key: str, saved: Tensor) -> Tensor:
        """Allocate a state tensor where this optimizer keeps it: sharded, paged or on the host."""
        inner: Any = self.inner
        if _is_bitsandbytes(inner):
            empty = torch.empty_like(saved, device=parameter.device)
            return inner.get_state_buffer(empty, saved.dtype) if key.startswith("state") else empty
        if key != "step" and saved.shape == parameter.shape and not self.steps_whole_tensors:
            return torch.empty_like(parameter, dtype=saved.dtype)
        return torch.empty_like(saved, device="cpu")  # `load_state_dict` moves it.


def check_optimizer_settings(settings: TrainSettings, steps: int) -> None:
    """Build the optimizer and schedule on a dummy weight, to fail before any model loads."""
    config = ScheduleConfig.of(settings, steps, has_adapter=False)
    Optimizer({"": nn.Parameter(torch.ones(2, 2))}, settings, config, DistContext())


def check_covers(
    optimizer: Any, trained: Mapping[str, nn.Parameter], warn: Callable[[str], None]
) -> None:
    """Check that a torch optimizer, which may be the user's own, holds the trained weights."""
    held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    left_out = [name for name, parameter in trained.items() if id(parameter) not in held]
    if len(left_out) == len(trained):
        raise UsageError(
            "The optimizer holds none of the weights that are trained. A factory must use the "
            "parameters that it is given, which with --lora are the new adapter's."
        )
    if left_out:
        warn(f"The optimizer leaves out {len(left_out)} trained tensors, such as {left_out[0]}.")


def _build(
    parameters: list[nn.Parameter], settings: TrainSettings, lr: float
) -> torch.optim.Optimizer:
    """Build the optimizer that the user named, or gave a class or factory for."""
    factory, options = settings.optimizer, dict(settings.optimizer_option)
    by_name = isinstance(factory, str)
    if taken := options.keys() & {"lr", "weight_decay"}:
        raise UsageError(f"--optimizer-option {min(taken)}: use --learning-rate or --weight-decay.")
    if by_name:
        factory, implied = _find_class(factory)
        options = implied | options
    if factory is torch.optim.AdamW and "foreach" not in options:
        options.setdefault("fused", True)
    if not callable(factory):
        raise UsageError(
            "--optimizer takes a name, or a factory such as `lambda parameters: SGD(parameters, "
            "lr=0.1)`. An optimizer that is built already cannot know an adapter's parameters."
        )
    check_switches(factory, options, "--optimizer-option")
    lr_parameter = inspect.signature(factory).parameters.get("lr")
    if isinstance(factory, type) or (lr_parameter and lr_parameter.default is lr_parameter.empty):
        options["lr"] = lr
    groups = _param_groups(parameters, settings.weight_decay) if by_name else parameters
    try:
        optimizer = factory(groups, **options)
    except Exception as error:
        raise UsageError(f"The optimizer cannot be built: {describe_error(error)}.") from error
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise UsageError("`optimizer` takes the parameters, and must return a torch optimizer.")
    # A factory's own learning rate and weight decay stand, unless the run sets one.
    for group in [] if by_name else optimizer.param_groups:
        if settings.learning_rate is not None:
            group["lr"] = lr
        if "weight_decay" in settings.model_fields_set:
            group["weight_decay"] = settings.weight_decay
    return optimizer


def _find_class(given: str) -> tuple[type, dict[str, Any]]:
    """Return the optimizer class of this name, and the options that the name implies."""
    name = given.lower()
    if name in _BY_NAME:
        return _BY_NAME[name], {}
    if name not in _BITSANDBYTES:
        known = [*_BY_NAME, *_BITSANDBYTES]
        raise UsageError(f"--optimizer {given} is unknown. {suggest(given, known)}")
    if find_spec("bitsandbytes") is None:
        raise UsageError(
            f'--optimizer {given} needs bitsandbytes. Run: pip install "objectives-core[qlora]"'
        )
    from bitsandbytes import optim

    options = {"optim_bits": 8 if "8bit" in name else 32}
    paging = {"is_paged": True} if "paged" in name else {}
    return getattr(optim, _BITSANDBYTES[name]), options | paging


def _is_bitsandbytes(optimizer: torch.optim.Optimizer) -> bool:
    return hasattr(optimizer, "get_state_buffer")  # Not isinstance: the package is optional.


def _param_groups(parameters: list[nn.Parameter], weight_decay: float) -> list[dict[str, Any]]:
    """Only matrices decay, and a fused step needs sharded tensors in groups of their own."""
    groups: dict[tuple[bool, bool], list[nn.Parameter]] = {}
    for parameter in parameters:
        groups.setdefault((parameter.ndim > 1, is_sharded(parameter)), []).append(parameter)
    return [
        {"params": params, "weight_decay": weight_decay if is_matrix else 0.0}
        for (is_matrix, _), params in groups.items()
    ]
