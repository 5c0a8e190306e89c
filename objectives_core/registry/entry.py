"""One thing that a plugin offers, and where it came from."""

from dataclasses import dataclass
from typing import Any, Literal

from objectives_core.contract.callback import check_callback
from objectives_core.contract.objective import check_objective
from objectives_core.contract.rewards import reward_name

Kind = Literal["objective", "reward", "callback"]
KINDS: tuple[Kind, ...] = ("objective", "reward", "callback")


@dataclass(frozen=True)
class Entry:
    kind: Kind
    name: str
    value: Any
    """The class, or for a reward the function."""
    distribution: str | None = None
    version: str | None = None
    file: str | None = None
    """With `sha256`, in place of a distribution."""
    sha256: str | None = None

    @classmethod
    def checked(cls, kind: Kind, value: Any, **source: str) -> "Entry":
        if kind == "reward":
            return cls(kind, reward_name(value), value, **source)
        check = check_objective if kind == "objective" else check_callback
        return cls(kind, check(value).name, value, **source)
