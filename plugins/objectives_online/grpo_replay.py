"""GRPO with a replay buffer.

The buffer holds whole groups, as TRL documents it. TRL's code mixes up rows and groups.
"""

from typing import Any, Self, cast

import torch
from pydantic import Field, model_validator
from torch import Tensor
from torch.nn.functional import pad

from objectives_core import Model, Rewards, Tokens
from objectives_online.common import Prompts
from objectives_online.groups import Rollouts, with_entropy_mask
from objectives_online.grpo import GRPO
from objectives_online.options import options

Group = dict[str, Any]
"""One prompt's rollouts, as the replay buffer stores them in checkpoints."""


class GRPOReplay(GRPO):
    """GRPO with a replay buffer: a stored group replaces one whose rewards are all equal.

    A group with unequal rewards is stored with priority std·Σ|A|, and sampled in proportion to it.
    It keeps its advantages and old log-probs. Logged rewards are those of the fresh rollouts.
    """

    name = "grpo-replay"
    replay_buffer_size: int = Field(default=64, ge=1, description="Groups in the replay buffer.")

    @model_validator(mode="after")
    def _replay_is_used(self) -> Self:
        if options(self).dynamic_sampling:
            raise ValueError("dynamic_sampling would leave no group to replace. Use grpo")
        return self

    def old_logprobs(self, policy: Model, completion: Tokens) -> Tensor | None:
        """Compute old log-probs whenever training, because a replayed group is off-policy."""
        return self.logprobs(policy, completion) if policy.updates else None

    def prepare(  # type: ignore[override]
        self,
        batch: Prompts,
        policy: Model,
        reference: Model | None,
        rewards: Rewards,
        state: dict[str, Any],
    ) -> Rollouts:
        fresh = super().prepare(batch, policy, reference, rewards)
        if not policy.updates:
            return fresh
        groups = [
            _extract_group(fresh, rows) for rows in torch.arange(len(fresh)).view(len(batch), -1)
        ]
        order = batch.index.argsort().tolist()
        candidates = state.get("buffer", []) + [groups[n] for n in order if groups[n]["priority"]]
        # The sort is stable, so only a higher priority evicts a stored group.
        buffer = state["buffer"] = sorted(candidates, key=lambda group: -group["priority"])
        del buffer[self.replay_buffer_size :]

        zero_std = [n for n in order if not groups[n]["priority"]]
        if not (zero_std and buffer):
            return fresh
        priorities = torch.tensor([group["priority"] for group in buffer])
        sampled = priorities.multinomial(len(zero_std), replacement=len(zero_std) > len(buffer))
        for group_index, buffer_index in zip(zero_std, sampled.tolist(), strict=True):
            groups[group_index] = buffer[buffer_index]
        return with_entropy_mask(self, _replace_groups(fresh, groups), policy)


def _extract_group(batch: Rollouts, rows: Tensor) -> Group:
    completion = batch.completion[rows]
    width = int(completion.lengths.max())
    per_token = {"old": batch.old, "reference": batch.reference}
    return {
        "priority": float(batch.spread[rows[0]] * batch.advantage[rows].abs().sum()),
        "completion": completion,
        "index": batch.index[rows],
        "advantage": batch.advantage[rows],
        **{name: values[rows, :width] for name, values in per_token.items() if values is not None},
    }


def _replace_groups(batch: Rollouts, groups: list[Group]) -> Rollouts:
    """Rebuild `batch` from `groups`, padding per-token tensors to the longest completion."""
    completion = Tokens.concat(list(map(_completion_of, groups)))
    width = completion.mask.shape[1]
    fields = {name: torch.cat([g[name] for g in groups]) for name in ("index", "advantage")}
    for name in groups[0].keys() & {"old", "reference"}:
        fields[name] = torch.cat([pad(g[name], (0, width - g[name].shape[1])) for g in groups])
    return batch.replace(completion=completion, **fields)


def _completion_of(group: Group) -> Tokens:
    if "completion" in group:
        return cast(Tokens, group["completion"])
    # Up to 0.4.2, a group held each row's ids and the length of its scored suffix.
    sequences = [ids.tolist() for ids in group["ids"]]
    pairs = zip(sequences, group["scored"].tolist(), strict=True)
    loss_mask = [[False] * (len(ids) - length) + [True] * length for ids, length in pairs]
    return Tokens(sequences, loss_mask, device=group["index"].device)
