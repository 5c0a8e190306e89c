from typing import Any

from pydantic import Field

from objectives_core import Loss, Model, Rewards, Setup
from objectives_online.common import Prompts, token_metrics
from objectives_online.duels import Duelling, Duels


class NashMD(Duelling):
    """Nash mirror descent: beat a completion from a mixture of the policy and the reference.

    loss = -(P - ½)·Σl + β·Σ stop_grad(l - l_ref)·l, where l are the token log-probs of the policy's
    completion and P = sigmoid(its reward - the mixture completion's reward). arXiv:2312.00886.
    """

    name = "nash-md"
    mixture_coef: float = Field(
        default=0.5, ge=0, le=1, description="Weight of the reference in the geometric mixture."
    )

    def setup(self, *args: Any, policy: Setup | None = None, **kwargs: Any) -> None:
        if policy is not None:  # A subclass may call this with no arguments.
            policy.mix_when_sampling()

    def prepare(self, batch: Prompts, policy: Model, reference: Model, rewards: Rewards) -> Duels:
        completion = self.roll_out(policy, batch.prompt)
        opponent = self.roll_out(policy, batch.prompt, mixed_with={reference: self.mixture_coef})
        pairs = self.duel(batch, completion, opponent, policy, rewards)
        return pairs.replace(second=None, old=self.old_logprobs(policy, completion))

    def loss(self, batch: Duels, policy: Model, reference: Model) -> Loss:
        ref_logprobs = self.logprobs(reference, batch.first)  # [rows, tokens]
        logprobs = self.logprobs(policy, batch.first)
        win_prob = batch.lead.sigmoid()
        kl = (logprobs.detach() if batch.old is None else batch.old) - ref_logprobs
        losses = ((self.beta * kl - (win_prob[:, None] - 0.5)) * logprobs).sum(-1)
        return Loss.per_row(losses) + token_metrics(
            batch.first, **batch.metrics(), kl=kl, win_probability=win_prob
        )
