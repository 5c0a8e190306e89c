import torch
from pydantic import Field

import objectives_core as oc


class Rankings(oc.Schema):
    prompt: oc.Prompt
    ranked: oc.CompletionList  # Best first; rows may have different numbers.


class Listwise(oc.Objective):
    """Plackett-Luce: each completion should beat all those that are ranked below it.

    loss = -Σ_k log softmax(reward[k:])[0], reward = β · log(π(completion) / π_ref(completion))
    """

    name = "listwise"
    schema = Rankings
    beta: float = Field(default=0.1, gt=0, description="Strength of the pull to the reference.")

    def loss(self, batch: Rankings, policy: oc.Model, reference: oc.Model) -> oc.Loss:
        anchor = reference.logprobs(batch.ranked)  # [rows, completions, tokens]
        reward = self.beta * (policy.logprobs(batch.ranked) - anchor).sum(-1)
        present = batch.ranked.lengths > 0  # [rows, completions]
        reward = reward.masked_fill(~present, torch.finfo(reward.dtype).min)
        from_here_on = reward.flip(-1).logcumsumexp(-1).flip(-1)
        values = torch.where(present, from_here_on - reward, 0).sum(-1)
        return oc.Loss.per_row(values, top_reward=reward[:, 0])
