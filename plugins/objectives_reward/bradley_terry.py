from pydantic import Field
from torch.nn.functional import softplus

from objectives_core import Loss, Model, Number, Objective, Pairs, Setup, column


class PairsWithMargin(Pairs):
    margin: Number = column(default=0.0)


class BradleyTerry(Objective):
    """A reward model: a score head learns to rank the chosen reply above the rejected one.

    loss = -log sigmoid(chosen - rejected - margin) + c · (chosen + rejected)²
    """

    name = "reward"
    schema = PairsWithMargin
    center_rewards_coefficient: float = Field(
        default=0.0, ge=0, description="c: the pull of a pair's mean score to 0. Try 0.01."
    )

    def setup(self, policy: Setup) -> None:
        policy.use_score_head()

    def loss(self, batch: PairsWithMargin, policy: Model) -> Loss:
        chosen, rejected = policy.scores(batch.chosen, batch.rejected)  # [rows]
        ranking = softplus(rejected + batch.margin - chosen)
        centring = self.center_rewards_coefficient * (chosen + rejected) ** 2
        metrics = {
            "accuracy": chosen > rejected,
            "margin": chosen - rejected,
            "mean_reward": (chosen + rejected) / 2,
        }
        return Loss.per_row(ranking + centring, **metrics)
