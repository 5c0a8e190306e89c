"""`Environment`: the other side of a multi-turn episode."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable
from typing import Any

Outcome = tuple[str, float, bool]


class Environment(ABC):
    """Answers the policy's turns. Each episode has its own instance, and any method may be async.

    Episodes run side by side in threads. To make a run repeatable, take all randomness from the
    row, and none from the global `random`.
    """

    def reset(self, *args: Any, **row: Any) -> str | Awaitable[str | None] | None:
        """Begin an episode on a row's columns. Any text is appended to the prompt's user turn."""
        return None

    @abstractmethod
    def step(self, action: str) -> Outcome | Awaitable[Outcome]:
        """Answer the text of one turn with the next user turn, a reward, and whether it is over."""

    def close(self) -> Awaitable[None] | None:
        """Free what the episode held. It is called however the episode ends."""
        return None
