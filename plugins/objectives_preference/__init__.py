"""Objectives that learn from a better and a worse reply."""

from objectives_core import Objective, hookimpl
from objectives_preference.dpo_hinge import DPOHinge
from objectives_preference.dpo_sigmoid import DPOSigmoid


@hookimpl
def objectives() -> list[type[Objective]]:
    return [DPOSigmoid, DPOHinge]
