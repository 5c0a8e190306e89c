"""The policy loss and the advantage estimator, with the signatures that verl calls."""

import json
import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

import objectives_core as oc
from objectives_verl.bridge import Bridge, MicroBatch

PREFIX = "objectives"
# rollout_is_weights are then π_old / π_sampler. verl bounds its logarithm by ±20, below this limit.
PLAIN_RATIOS = {"rollout_is": "token", "rollout_is_threshold": 1e9}


def bridge_for(name: str | None, config: Any, group_size: int | None = None) -> Bridge:
    """Build the objective `name`, or else `config.objective`, with `config.hyperparameters`."""
    config = {} if config is None else config
    if not (name := name or config.get("objective")):
        raise oc.UsageError(f"Select {PREFIX}/NAME, or set `objective` to an objective's file.")
    values = json.dumps(config.get("hyperparameters") or {}, default=_plain)
    return _bridge(name, values, bool(config.get("sampler_ratios")), group_size)


@cache
def _bridge(
    name: str, hyperparameters: str, sampler_ratios: bool, group_size: int | None
) -> Bridge:
    values = json.loads(hyperparameters)
    objective = oc.get(name, **values)
    if group_size and "num_generations" in type(objective).model_fields:
        objective = oc.get(name, **{"num_generations": group_size} | values)
    return Bridge(objective, sampler_ratios)


def _plain(container: Any) -> Any:
    """Convert OmegaConf's containers for JSON."""
    return dict(container) if isinstance(container, Mapping) else list(container)


def policy_loss(
    name: str | None,
    /,
    old_log_prob: Tensor,
    log_prob: Tensor,
    advantages: Tensor,
    response_mask: Tensor,
    loss_agg_mode: str = "token-mean",
    config: Any = None,
    rollout_is_weights: Tensor | None = None,
) -> tuple[Tensor, dict[str, float]]:
    """Tensors are `[rows, response_length]`. The objective averages, not `loss_agg_mode`."""
    bridge = bridge_for(name, getattr(config, "policy_loss", None))
    refusal = f"{bridge.objective.name} cannot run in verl with"
    if (rollout_is_weights is not None) != bridge.sampler_ratios:
        raise oc.UsageError(
            f"{refusal} these rollout_is_weights. It weights its loss itself, from the plain "
            f"ratios: set algorithm.rollout_correction to {PLAIN_RATIOS}, and `sampler_ratios` to "
            "true beside `hyperparameters`. Or set neither."
        )
    sampled = None if rollout_is_weights is None else old_log_prob - rollout_is_weights.log()
    mask = response_mask.bool()
    first = mask.int().argmax(-1, keepdim=True)
    advantage = torch.where(mask, advantages, 0).gather(-1, first)
    if (mask & (advantages != advantage)).any():
        raise oc.UsageError(
            f"{refusal} advantages that vary within a response, or are NaN. "
            f"Set algorithm.adv_estimator={PREFIX}/{bridge.objective.name}."
        )
    whole = getattr(config, "global_batch_info", {})
    ranks = whole.get("dp_size", 1)
    rows, tokens = whole.get("global_batch_size"), whole.get("batch_num_tokens")
    if ranks > 1 and (rows is None or tokens is None):
        raise oc.UsageError(
            f"{refusal} several ranks but no global_batch_size or batch_num_tokens."
        )
    rows, tokens = int(rows or len(mask)), int(tokens or mask.sum())
    part = MicroBatch(mask, log_prob, old_log_prob, sampled, advantage[:, 0])
    loss, metrics = bridge.loss(part, rows, tokens)
    # verl averages the ranks' gradients, and each holds a share of the sum.
    return loss * ranks, {f"actor/{key}": value.item() for key, value in metrics.items()}


def advantages(
    name: str | None,
    /,
    token_level_rewards: Tensor,
    response_mask: Tensor,
    index: Sequence[Any],
    config: Any = None,
    **_: Any,
) -> tuple[Tensor, Tensor]:
    """Return advantages and returns, `[rows, response_length]`. `index` names each row's group."""
    groups = defaultdict(list)
    for row, key in enumerate(index):
        groups[key].append(row)
    lengths, sizes = response_mask.bool().sum(-1), {len(rows) for rows in groups.values()}
    # verl logs a rollout's exception, such as a reward's, and goes on with an empty row instead.
    if len(sizes) > 1 or not lengths.all():
        raise oc.TrainingError(
            "Some rollouts of this batch are missing or empty. If one failed, or its reward did, "
            "the cause is in the log above."
        )
    order = torch.tensor(list(groups.values()), device=lengths.device)  # [groups, group_size]
    bridge = bridge_for(name, config, size := sizes.pop())
    if bridge.group_size != size:
        raise oc.UsageError(
            f"{bridge.objective.name} samples {bridge.group_size} completions for each prompt, "
            f"but actor_rollout_ref.rollout.n is {size}."
        )
    rewards = token_level_rewards.float().sum(-1)
    if rewards.isnan().all():
        logging.getLogger(__name__).warning("No reward applies to this batch: all gave None.")
    by_row = torch.empty_like(rewards)
    by_row[order] = bridge.advantages(rewards[order], lengths[order])
    by_token = by_row[:, None] * response_mask
    return by_token, by_token
