"""What the DPO variants share: implicit rewards and their metrics."""

from abc import abstractmethod

from pydantic import Field
from torch import Tensor

from objectives_core import Loss, Model, Objective, Pairs


class DPO(Objective):
    """A reply's implicit reward is β · log(π(reply) / π_ref(reply)). arXiv:2305.18290."""

    schema = Pairs
    beta: float = Field(default=0.1, gt=0, description="Strength of the pull to the reference.")

    @abstractmethod
    def pair_loss(self, margin: Tensor) -> Tensor:
        """Each pair's loss, from the chosen reward minus the rejected one."""

    def loss(self, batch: Pairs, policy: Model, reference: Model) -> Loss:
        ref_chosen, ref_rejected = reference.logprobs(batch.chosen, batch.rejected)
        chosen, rejected = policy.logprobs(batch.chosen, batch.rejected)  # [rows, tokens]
        chosen_reward = self.beta * (chosen - ref_chosen).sum(-1)  # [rows]
        rejected_reward = self.beta * (rejected - ref_rejected).sum(-1)
        margin = chosen_reward - rejected_reward
        metrics = {
            "rewards/chosen": chosen_reward,
            "rewards/rejected": rejected_reward,
            "rewards/margins": margin,
            "rewards/accuracies": margin > 0,
            "logps/chosen": chosen.sum(-1),
            "logps/rejected": rejected.sum(-1),
        }
        return Loss.per_row(self.pair_loss(margin), **metrics)
