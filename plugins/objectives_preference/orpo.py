import torch
from pydantic import Field
from torch import Tensor

from objectives_core import Loss, Model, Objective, Pairs, Tokens
from objectives_preference.common import logistic, pair_metrics


class PairsWithText(Pairs):
    text: Tokens
    """The prompt and the chosen reply, scored from the second token on."""


class ORPO(Objective):
    """Odds ratio preference optimisation: fine-tuning with a penalty on the rejected reply's odds.

    loss = NLL - β log sigmoid(log odds(chosen) - log odds(rejected)), odds = p / (1 - p), where
    log p is a reply's mean log-probability. The NLL is a mean over the tokens of the prompt and
    the chosen reply. arXiv:2403.07691.
    """

    name = "orpo"
    schema = Pairs
    beta: float = Field(default=0.1, gt=0, description="Weight of the odds ratio term.")

    def prepare(self, batch: Pairs) -> PairsWithText:
        sequences = batch.chosen.tolist(context=True)
        scored = [[False] + [True] * (len(ids) - 1) for ids in sequences]
        text = Tokens(sequences, scored, device=batch.index.device)
        return PairsWithText(**vars(batch), text=text)

    def loss(self, batch: PairsWithText, policy: Model) -> Loss:
        chosen, rejected, text = policy.logprobs(batch.chosen, batch.rejected, batch.text)
        better = chosen.sum(-1) / batch.chosen.lengths
        worse = rejected.sum(-1) / batch.rejected.lengths
        log_odds_ratio = _log_odds(better) - _log_odds(worse)
        metrics = pair_metrics(self.beta * better, self.beta * worse, chosen, rejected)
        penalty = Loss.per_row(logistic(log_odds_ratio), log_odds_ratio=log_odds_ratio, **metrics)
        return Loss.per_token(-text, batch.text, nll=-text) + self.beta * penalty


def _log_odds(logprob: Tensor) -> Tensor:
    # A certain reply has infinite odds, so 1 - p stops at the precision of the type.
    short_of_certain = logprob.clamp(max=-torch.finfo(logprob.dtype).eps)
    return logprob - (-short_of_certain.expm1()).log()
