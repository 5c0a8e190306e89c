"""What a sampled sequence remembers beside its tokens."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from objectives_core.contract.pattern import Ints


@dataclass(frozen=True)
class Episode:
    """A multi-turn rollout as a conversation, for rewards and logs. Training reads only tokens."""

    prompt: list[dict[str, Any]]
    """With any text from the environment's `reset`."""
    messages: list[dict[str, Any]]
    """The policy's parsed turns and the observations between them."""
    texts: list[str]
    """Each of the policy's turns, unparsed."""
    reward: float | None
    counts: dict[str, int]
    """By the name of their metric."""
    environment: Any = None
    """The instance, in the process that ran it. It is never saved."""

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"environment": None}


@dataclass(frozen=True, eq=False)
class Rollout:
    prompt: Ints
    """The ids that `sample` was given."""
    finished: bool
    logprobs: NDArray[np.float32] | None = None
    """The sampler's, for each scored token."""
    episode: Episode | None = None
