from torch import Tensor
from torch.nn.functional import logsigmoid

from objectives_preference.dpo import NormalisedDPO


class DPOSigmoidNorm(NormalisedDPO):
    """DPO's logistic loss on rewards per token, so that length alone earns nothing.

    loss = -log sigmoid(chosen reward / its length - rejected reward / its length).
    A length-normalised form of arXiv:2305.18290.
    """

    name = "dpo-sigmoid-norm"

    def pair_loss(self, margin: Tensor) -> Tensor:
        return -logsigmoid(margin)
