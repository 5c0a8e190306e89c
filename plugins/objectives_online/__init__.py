"""Online RL objectives and built-in rewards. `__all__` is the API for writing other objectives."""

from collections.abc import Callable
from typing import Any

from objectives_core import Objective, giving_way, hookimpl
from objectives_online.common import Online, Prompts, clipped_surrogate, k3, log_ratio, row_mean
from objectives_online.correction import sampler_weights
from objectives_online.gmpo import GMPO
from objectives_online.groups import Rollouts, group_advantages, with_entropy_bonus
from objectives_online.grpo import GRPO
from objectives_online.grpo_replay import GRPOReplay
from objectives_online.nash_md import NashMD
from objectives_online.online_dpo import OnlineDPO
from objectives_online.options import new_default
from objectives_online.policy_gradient import PolicyGradient
from objectives_online.ppo import PPO
from objectives_online.rloo import RLOO
from objectives_online.sapo import SAPO
from objectives_online.scoring import final_answer, length_penalty, regex, soft_overlong_punishment
from objectives_online.vespo import VESPO
from objectives_online.xpo import XPO

__all__ = [
    "Online",
    "PolicyGradient",
    "Prompts",
    "Rollouts",
    "clipped_surrogate",
    "group_advantages",
    "k3",
    "log_ratio",
    "new_default",
    "row_mean",
    "sampler_weights",
    "with_entropy_bonus",
]
# `import *` gives these built-ins too.
__all__ += [
    "GMPO",
    "GRPO",
    "PPO",
    "RLOO",
    "XPO",
    "GRPOReplay",
    "NashMD",
    "OnlineDPO",
    "final_answer",
    "length_penalty",
    "regex",
]


@hookimpl
def objectives() -> list[type[Objective]]:
    return giving_way(GMPO, GRPO, GRPOReplay, NashMD, OnlineDPO, PPO, RLOO, SAPO, VESPO, XPO)


@hookimpl
def rewards() -> list[Callable[..., Any]]:
    return giving_way(final_answer, length_penalty, regex, soft_overlong_punishment)
