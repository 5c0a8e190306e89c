"""The buffer holds whole groups as TRL documents it; TRL's code mixes up rows and groups."""

from typing import Any

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import pad

from objectives_core import Model, Rewards, Tokens
from objectives_online.common import Prompts
from objectives_online.groups import Rollouts
from objectives_online.grpo import GRPO

Group = dict[str, Any]


class GRPOReplay(GRPO):
    """GRPO that trains on a stored group in place of one whose rewards are all equal.

    A group with unequal rewards is stored with the priority std·Σ|A|, and drawn in proportion to
    it. It keeps its advantages and old log-probabilities. Rewards are logged for fresh groups.
    """

    name = "grpo-replay"
    replay_buffer_size: int = Field(default=64, ge=1, description="How many groups to keep.")

    def old_logprobs(self, policy: Model, completion: Tokens) -> Tensor | None:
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
        groups = [_group(fresh, rows) for rows in torch.arange(len(fresh)).view(len(batch), -1)]
        in_order = batch.index.argsort().tolist()
        offered = state.get("buffer", []) + [groups[n] for n in in_order if groups[n]["priority"]]
        # The sort is stable, so a stored group yields only to a higher priority.
        buffer = state["buffer"] = sorted(offered, key=lambda group: -group["priority"])
        del buffer[self.replay_buffer_size :]

        flat = [number for number in in_order if not groups[number]["priority"]]
        if not (flat and buffer):
            return fresh
        priorities = torch.tensor([group["priority"] for group in buffer])
        drawn = priorities.multinomial(len(flat), replacement=len(flat) > len(buffer))
        for number, stored in zip(flat, drawn.tolist(), strict=True):
            groups[number] = buffer[stored]
        return _with_groups(fresh, groups)


def _group(batch: Rollouts, rows: Tensor) -> Group:
    field = batch.completion[rows]
    width = int(field.lengths.max())
    per_token = {"old": batch.old, "reference": batch.reference}
    return {
        "priority": float(batch.spread[rows[0]] * batch.advantage[rows].abs().sum()),
        "ids": [torch.tensor(ids) for ids in field.tolist(context=True)],
        "scored": field.lengths,
        "index": batch.index[rows],
        "advantage": batch.advantage[rows],
        **{name: x[rows, :width] for name, x in per_token.items() if x is not None},
    }


def _with_groups(batch: Rollouts, groups: list[Group]) -> Rollouts:
    sequences = [ids.tolist() for group in groups for ids in group["ids"]]
    counts = [count for group in groups for count in group["scored"].tolist()]
    pairs = zip(sequences, counts, strict=True)
    flags = [[False] * (len(ids) - count) + [True] * count for ids, count in pairs]
    fields = {name: torch.cat([g[name] for g in groups]) for name in ("index", "advantage")}
    for name in groups[0].keys() & {"old", "reference"}:
        fields[name] = torch.cat(
            [pad(g[name], (0, max(counts) - g[name].shape[1])) for g in groups]
        )
    return batch.replace(completion=Tokens(sequences, flags, device=batch.index.device), **fields)
