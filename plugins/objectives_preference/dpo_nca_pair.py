from torch import Tensor
from torch.nn.functional import logsigmoid

from objectives_core import Pairs
from objectives_preference.ratios import RatioDPO


class DPONCAPair(RatioDPO):
    """Noise contrastive alignment: fit each reward itself, not only the gap between the two.

    loss = -log sigmoid(c) - (log sigmoid(-c) + log sigmoid(-r)) / 2, for the chosen reward c and
    the rejected reward r. arXiv:2402.05369.
    """

    name = "dpo-nca-pair"

    def ratio_loss(self, batch: Pairs, chosen: Tensor, rejected: Tensor) -> Tensor:
        better, worse = self.beta * chosen, self.beta * rejected
        return -logsigmoid(better) - (logsigmoid(-better) + logsigmoid(-worse)) / 2
