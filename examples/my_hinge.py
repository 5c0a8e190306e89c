import torch
from pydantic import Field

from objectives_core import Loss, Model, Objective, Pairs, hookimpl


class MyHinge(Objective):
    """DPO with a hinge: no gradient once the margin passes 1 / beta."""

    name = "my-hinge"
    schema = Pairs
    beta: float = Field(default=0.1, gt=0, description="Strength of the pull to the reference.")

    def loss(self, batch: Pairs, policy: Model, reference: Model) -> Loss:
        chosen, rejected = policy.logprobs(batch.chosen, batch.rejected)
        ref_chosen, ref_rejected = reference.logprobs(batch.chosen, batch.rejected)
        margin = (chosen - ref_chosen).sum(-1) - (rejected - ref_rejected).sum(-1)
        return Loss.per_row(torch.relu(1 - self.beta * margin), accuracy=margin > 0)


@hookimpl
def objectives() -> list[type[Objective]]:
    return [MyHinge]
