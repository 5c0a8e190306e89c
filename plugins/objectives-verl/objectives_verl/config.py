"""A `_target_` for `actor.policy_loss`. It takes the hyperparameters to every worker."""

from dataclasses import dataclass, field
from typing import Any

from verl.workers import config

import objectives_verl.plugin  # noqa: F401  # Here, a failure to register stops the run.
from objectives_core import UsageError
from objectives_verl.algorithms import PREFIX, bridge_for


@dataclass
class PolicyLossConfig(config.PolicyLossConfig):  # type: ignore[misc]
    objective: str | None = None
    """With `loss_mode=objectives`: anything that `objectives train` takes, such as a file."""
    hyperparameters: dict[str, Any] = field(default_factory=dict)
    sampler_ratios: bool = False
    """Says that `rollout_is_weights` are each token's π_old / π_sampler, and not truncated."""

    def __post_init__(self) -> None:
        """Refuse what does not fit. verl builds this config before it starts any worker."""
        prefix, _, name = self.loss_mode.partition("/")
        if prefix != PREFIX:
            raise UsageError(f"loss_mode must be {PREFIX}/NAME here, not {self.loss_mode}.")
        bridge_for(name, self)
