"""Objectives that learn from a teacher's distribution."""

from objectives_core import Objective, hookimpl
from objectives_distillation.gkd import GKD


@hookimpl
def objectives() -> list[type[Objective]]:
    return [GKD]
