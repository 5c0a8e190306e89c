"""`Sampler`: turns requests of token ids into completions, here or on a server."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from objectives_core.contract.images import PlacedImage
from objectives_core.contract.model import Model


@dataclass(frozen=True, kw_only=True)
class SampleRequest:
    """Asks for one completion. The same request on the same weights should give the same one."""

    prompt: list[int]
    max_new_tokens: int
    seed: int
    temperature: float = 1.0
    """0 is greedy."""
    top_p: float = 1.0
    top_k: int = 0
    """0 is no limit."""
    min_p: float = 0.0
    stop: tuple[str, ...] = ()
    """End with the token that completes one of these strings."""
    stop_ids: frozenset[int] = frozenset()
    images: tuple[PlacedImage, ...] = ()
    """The prompt's images. A sampler that cannot read them must raise `UsageError`."""
    episode: object | None = None
    """The same object in all of an episode's requests, each of which continues the one before."""
    models: tuple[tuple[Model, float], ...] = ()
    """For the built-in sampler: the models to mix, with weights. Any other serves the policy."""


@dataclass(frozen=True)
class Sample:
    """One completion, with its stop token or the tokens of its stop string."""

    ids: Sequence[int]
    logprobs: Sequence[float] | None = None
    """Of each id in the distribution that it was drawn from, so after temperature and top-p. With
    None, objectives take that to be the policy's own, and nothing is checked or corrected."""
    finish_reason: Literal["stop", "length"] = "stop"


@dataclass(frozen=True, kw_only=True)
class SamplerSetup:
    """What a sampler is told of the run, before any weights load."""

    model: str
    """The hub name or folder of the policy, or of its base if it has an adapter."""
    revision: str | None
    lora_rank: int | None
    """None if the policy has no adapter."""
    tokenizer: Any
    warn: Callable[[str], None]


class Sampler(ABC):
    """Draws the policy's completions. `--sampler NAME:TEXT` calls the class with the text.

    With several ranks, only the main one has a sampler. Calls before `close` never overlap, but may
    come from different threads. Raise `TrainingError` to stop the run after a checkpoint.
    """

    def start(self, setup: SamplerSetup) -> None:  # noqa: B027
        """Connect, and raise `UsageError` for whatever can be seen to be wrong already."""

    @abstractmethod
    def generate(self, requests: Sequence[SampleRequest]) -> Sequence[Sample]:
        """Return one sample for each request, in order."""

    def update_weights(self, folder: Path, version: int) -> None:  # noqa: B027
        """Sample from these weights from now on: a peft adapter, or else a whole model.

        `version` counts optimizer steps. The folder lasts until the next call has returned. If a
        sampler does not define this method, no weights are written.
        """

    def advice(self) -> str:
        """Say how to set the sampler up, for the error that its log-probs are not the policy's."""
        return ""

    def close(self) -> None:  # noqa: B027
        """Clean up. It is called however the run ends, even during a background `generate`."""
