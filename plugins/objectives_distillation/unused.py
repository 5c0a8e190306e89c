"""Refuse a hyperparameter that the others leave with nothing to do."""

from objectives_core import Objective


def refuse_changed(objective: Objective, *names: str, when: str) -> None:
    # By value and not by whether it was given, as a saved run gives every one.
    for name in names:
        if getattr(objective, name) != type(objective).model_fields[name].default:
            raise ValueError(f"{name} has no effect {when}")
