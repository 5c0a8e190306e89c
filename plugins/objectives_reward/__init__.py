"""Objectives that train a model to score replies."""

from objectives_core import Objective, hookimpl
from objectives_reward.bradley_terry import BradleyTerry


@hookimpl
def objectives() -> list[type[Objective]]:
    return [BradleyTerry]
