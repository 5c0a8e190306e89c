"""Arithmetic, metrics and checks that several families of objectives share."""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from objectives_core import Objective

SMOOTHING = "Share of the pairs whose preference is taken to be the wrong way round."
LARGEST_EXPONENT = 80.0  # float32 ends near e^88.7


def logistic(margin: Tensor, smoothing: float = 0.0) -> Tensor:
    """Cross-entropy of sigmoid(margin) against a target of 1 - smoothing."""
    return -(1 - smoothing) * logsigmoid(margin) - smoothing * logsigmoid(-margin)


def pair_metrics(
    chosen_reward: Tensor, rejected_reward: Tensor, chosen_logps: Tensor, rejected_logps: Tensor
) -> dict[str, Tensor]:
    """What every objective on pairs logs. Rewards are `[rows]`, and logps `[rows, tokens]`."""
    return {
        "rewards/chosen": chosen_reward,
        "rewards/rejected": rejected_reward,
        "rewards/margins": chosen_reward - rejected_reward,
        "rewards/accuracies": chosen_reward > rejected_reward,
        "logps/chosen": chosen_logps.sum(-1),
        "logps/rejected": rejected_logps.sum(-1),
    }


def same_rank(values: Tensor, others: Tensor, index: Tensor) -> Tensor:
    """For each row: the one of `others` that ranks among them as the row does among `values`.

    Equal values rank by `index`, so the order of the rows does not matter.
    """
    by_index = index.argsort()
    ascending = by_index[values[by_index].argsort(stable=True)]
    return torch.empty_like(others).scatter(0, ascending, others.sort().values)


def only_with(objective: Objective, option: str, switch: str, needed: str) -> None:
    """Refuse an option that is off its default while the switch keeps it out of the loss."""
    # Not `model_fields_set`: an objective may be rebuilt from all of its values.
    moved = getattr(objective, option) != type(objective).model_fields[option].default
    if moved and (found := getattr(objective, switch)) != needed:
        raise ValueError(
            f"{option} has no effect with {switch}={found}. Leave it out, or set {switch}={needed}"
        )
