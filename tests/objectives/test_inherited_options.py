"""Options that the online base classes gained leave older subclasses as they were."""

import warnings
from typing import ClassVar

import pytest
from pydantic import BaseModel

import objectives_core as oc
from objectives_core.registry import resolve
from objectives_core.testing.tiny import tiny_reward
from objectives_distillation import GKD
from objectives_online import GRPO, Online, PolicyGradient, new_default
from objectives_online.sampling import sampling_options
from support import start
from tiny import PROMPTS, soon_stopping


def test_own_attributes_win_and_leave_the_loss_as_it_was():
    with pytest.warns(UserWarning, match="is the class's own field") as caught:  # noqa: PT031

        class Mine(GRPO):
            top_k: int = 1
            entropy_coef: float = 5.0
            top_p: ClassVar[str] = "mine"

            def stop(self):
                return "method"

            @property
            def dynamic_sampling(self):
                return True

            def prepare(self, batch, policy, reference, rewards):
                return super().prepare(batch, policy, reference, rewards)

        class Child(Mine):
            top_k: int = 2

    assert len(caught) == 2
    assert {warning.filename for warning in caught} == {__file__}
    options = {"max_new_tokens": 4, "num_generations": 3}
    engine, batch = start(GRPO(**options), soon_stopping(), PROMPTS, reward=tiny_reward)
    expected = engine.accumulate(batch, 1)
    for objective in (Mine(**options), Child(**options)):
        assert (objective.top_p, objective.stop(), objective.entropy_coef) == ("mine", "method", 5)
        assert engine.with_objective(objective).accumulate(batch, 1) == expected


class FieldMixin(BaseModel):
    top_k: int = 7


class PlainMixin:
    min_p: float = 3.0

    def stop(self):
        return "method"


@pytest.mark.parametrize("base", [GRPO, GKD])
@pytest.mark.parametrize("order", [1, -1])
def test_a_mixins_attributes_win_wherever_it_stands(base, order):
    with warnings.catch_warnings(action="ignore"):
        mixed = type("Mixed", (base, FieldMixin, PlainMixin)[::order], {"__module__": __name__})
        child = type("Child", (mixed,), {"__module__": __name__})
    for objective in (mixed(top_p=0.5), child(top_p=0.5)):
        assert (objective.top_k, objective.min_p, objective.stop()) == (7, 3, "method")
        assert sampling_options(objective) == {"top_p": 0.5}


def test_new_default_keeps_the_option_and_its_bounds():
    class Narrow(GRPO):
        top_p: float | None = new_default(0.9)

    assert sampling_options(Narrow()) == {"top_p": 0.9}
    assert sampling_options(GRPO()) == {}
    with pytest.raises(ValueError, match="less than or equal to 1"):
        Narrow(top_p=2)


def test_in_a_sum_a_bare_name_means_the_term_that_has_its_own():
    class Mine(oc.Objective):
        name, schema = "mine", GRPO.schema
        top_k: int = 1

        def loss(self, batch, policy): ...

    for changes, expected in [({"top_k": 5}, [None, 5]), ({"grpo.top_k": 5}, [5, 1])]:
        assert [term.top_k for _, term in resolve(GRPO() + Mine(), changes).terms] == expected


class OwnPrepare(GRPO):
    def prepare(self, batch, policy):
        return policy.sample(batch.prompt, max_new_tokens=1)


class ThroughHelper(Online):
    def draw(self, batch, policy):
        return self.roll_out(policy, batch.prompt)

    def prepare(self, batch, policy):
        return self.draw(batch, policy)


class OwnAdvantages(PolicyGradient):
    name = "own-advantages"

    def advantages(self, rewards):
        return rewards

    def prepare(self, batch, policy, reference, rewards):
        return super().prepare(batch, policy, reference, rewards)

    def loss(self, batch, policy):
        logprobs = self.logprobs(policy, batch.completion)
        return self.make_loss(batch, logprobs, -logprobs)


@pytest.mark.parametrize(
    ("cls", "changes"),
    [
        (OwnPrepare, {"top_p": 0.5}),
        (OwnPrepare, {"dynamic_sampling": True}),
        (OwnPrepare, {"top_entropy_quantile": 0.5}),
        (OwnAdvantages, {"entropy_coef": 0.1}),
        (OwnAdvantages, {"multi_objective_aggregation": "normalize_then_sum"}),
        (GRPO, {"max_refills": 2}),
        (GRPO, {"multi_objective_aggregation": "normalize_then_sum", "scale_rewards": "none"}),
        (
            GRPO,
            {"vllm_importance_sampling_correction": False, "vllm_importance_sampling_clip_max": 2},
        ),
        (GKD, {"lmbda": 0, "stop": "x"}),
    ],
)
def test_an_option_that_cannot_act_is_refused(cls, changes):
    with pytest.raises(ValueError, match=r"no effect|unused"):
        cls(**changes)


def test_an_option_acts_through_super_and_helpers():
    assert sampling_options(ThroughHelper(top_k=3)) == {"top_k": 3}
    objective = OwnAdvantages(top_entropy_quantile=0.5, dynamic_sampling=True, max_new_tokens=2)
    engine, batch = start(objective, soon_stopping(), PROMPTS, reward=tiny_reward)
    with pytest.raises(oc.UsageError, match="must take `more: MoreRows`"):
        engine.prepare(batch)
