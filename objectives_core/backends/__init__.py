"""The built-in backends and sampler, registered through the same hooks as a plugin's."""

from collections.abc import Callable
from typing import Any

from objectives_core.config.settings import TrainSettings
from objectives_core.contract.hooks import hookimpl


def native(objective: Any, **options: Any) -> Any:
    """This project's own loop."""
    from objectives_core.api import run_training  # Listing the plugins should not wait for it.

    return run_training(objective, TrainSettings.of(**options))


def transformers(objective: Any, **options: Any) -> Any:
    """The loop of transformers' Trainer, for offline objectives."""
    from objectives_core.api import run_training
    from objectives_core.backends.hf_backend import HFBackend

    return run_training(objective, TrainSettings.of(**options), trainer_class=HFBackend)


@hookimpl
def backends() -> list[Callable[..., Any]]:
    return [native, transformers]


def _native_sampler() -> Any:
    """Samples from the run's own models, in its own processes."""
    from objectives_core.generation.sampler import NativeSampler

    return NativeSampler()


@hookimpl
def samplers() -> list[Callable[..., Any]]:
    vars(_native_sampler)["name"] = "native"
    return [_native_sampler]
