import torch
from torch import Tensor

from objectives_preference.dpo import DPO


class DPOHinge(DPO):
    """DPO with SLiC's hinge loss: a pair gives no gradient once its reward margin passes 1.

    loss = max(0, 1 - (chosen reward - rejected reward)). arXiv:2309.06657.
    """

    name = "dpo-hinge"

    def pair_loss(self, margin: Tensor) -> Tensor:
        return torch.relu(1 - margin)

    def may_have_zero_gradient(self, batch: object) -> bool:
        return True
