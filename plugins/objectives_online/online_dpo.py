from objectives_core import Loss, Model, Rewards
from objectives_online.common import Prompts
from objectives_online.duels import Duels, Ranking
from objectives_online.groups import sample_groups


class OnlineDPO(Ranking):
    """DPO on two fresh completions of each prompt, of which the reward picks the chosen one.

    With h = log(policy / reference), each pair costs -log sigmoid(β·(h_chosen - h_rejected)).
    In a tie the first is chosen. arXiv:2402.04792.
    """

    name = "online-dpo"

    def prepare(self, batch: Prompts, policy: Model, rewards: Rewards) -> Duels:
        both, _ = sample_groups(self, batch, policy, 2)
        return self.duel(batch, both[0::2], both[1::2], policy, rewards)

    def loss(self, batch: Duels, policy: Model, reference: Model) -> Loss:
        return self.ranked(batch, policy, reference)[0]
