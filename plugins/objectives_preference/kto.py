import torch
from pydantic import Field

from objectives_core import Completion, Flag, Loss, Model, Objective, Prompt, Schema, Tokens, column


class Labelled(Schema):
    """A prompt with one reply, and whether that reply is desirable."""

    prompt: Prompt = column("conversations", "messages")
    completion: Completion = column("messages", "conversations")
    label: Flag
    baseline: float = 0.0


class KTO(Objective):
    """Kahneman-Tversky optimisation: learn from single replies that are labelled good or bad.

    loss = desirable_weight · sigmoid(-β (h - kl)) or undesirable_weight · sigmoid(β (h - kl)),
    h = log(π(reply) / π_ref(reply)). The baseline kl is a constant: the batch's mean h, or 0 if
    that is negative, when each prompt gets another row's reply. arXiv:2402.01306.
    """

    name = "kto"
    schema = Labelled
    beta: float = Field(default=0.1, gt=0, description="Strength of the pull to the reference.")
    desirable_weight: float = Field(default=1.0, gt=0, description="Weight of the good replies.")
    undesirable_weight: float = Field(default=1.0, gt=0, description="Weight of the bad replies.")

    def prepare(self, batch: Labelled, policy: Model, reference: Model) -> Labelled:
        if len(batch) == 1:  # There is no other reply to borrow.
            return batch
        borrowed = mismatched(batch, policy.max_length)
        anchor = reference.logprobs(borrowed)
        ratio = (policy.logprobs(borrowed) - anchor).sum(-1)
        return batch.replace(baseline=ratio.mean().clamp(min=0).item())

    def loss(self, batch: Labelled, policy: Model, reference: Model) -> Loss:
        anchor = reference.logprobs(batch.completion)
        logprobs = policy.logprobs(batch.completion)
        reward = self.beta * (logprobs - anchor).sum(-1)
        # How far the reward lies from the baseline, on the side that the label asks for.
        margin = torch.where(batch.label, 1, -1) * (reward - self.beta * batch.baseline)
        weight = torch.where(batch.label, self.desirable_weight, self.undesirable_weight)
        metrics = {
            "rewards/completion": reward,
            "rewards/margins": margin,
            "rewards/accuracies": margin > 0,
            "logps/completion": logprobs.sum(-1),
            "kl": torch.full_like(reward, batch.baseline),
        }
        return Loss.per_row(weight * (-margin).sigmoid(), **metrics)


def mismatched(batch: Labelled, max_length: int) -> Tokens:
    """Each prompt with the reply of the batch's previous row in the data, cut to fit."""
    order = batch.index.argsort()
    previous = order.roll(1)[order.argsort()]
    pairs = zip(batch.prompt.tolist(context=True), batch.completion[previous].tolist(), strict=True)
    return batch.prompt.followed_by([reply[: max_length - len(prompt)] for prompt, reply in pairs])
