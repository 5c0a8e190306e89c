from pydantic import Field

from objectives_core import Loss, Model, Rewards
from objectives_online.common import Prompts, logged
from objectives_online.duels import Duelling, Duels


class NashMD(Duelling):
    """Nash mirror descent: beat a completion from a mixture of the policy and the reference.

    With P = sigmoid(own reward - the mixture's) and l the log-probabilities of the policy's own
    completion, each costs -(P - ½)·Σl + β·Σ sg(l - l_ref)·l. arXiv:2312.00886.
    """

    name = "nash-md"
    mixture_coef: float = Field(
        default=0.5, ge=0, le=1, description="The reference's share in the geometric mixture."
    )

    def prepare(self, batch: Prompts, policy: Model, reference: Model, rewards: Rewards) -> Duels:
        own = self.roll_out(policy, batch.prompt)
        rival = self.roll_out(policy, batch.prompt, mixed_with={reference: self.mixture_coef})
        duels = self.duel(batch, own, rival, policy, rewards)
        return duels.replace(second=None, old=self.old_logprobs(policy, own))

    def loss(self, batch: Duels, policy: Model, reference: Model) -> Loss:
        frozen, logprobs = (self.logprobs(model, batch.first) for model in (reference, policy))
        win = batch.lead.sigmoid()
        kl = (logprobs.detach() if batch.old is None else batch.old) - frozen
        cost = ((self.beta * kl - (win[:, None] - 0.5)) * logprobs).sum(-1)
        return Loss.per_row(cost) + logged(
            batch.first, **batch.metrics(), kl=kl, win_probability=win
        )
