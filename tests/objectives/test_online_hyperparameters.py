"""No hyperparameter of an online objective is ignored."""

import pytest
import torch

import objectives_core as oc
from objectives_core.registry.precedence import is_inherited_option
from objectives_core.testing.tiny import tiny_reward
from support import start, take_gradients
from tiny import PROMPTS, nudged, soon_stopping

CHANGED_VALUES = {
    "max_new_tokens": 2,
    "temperature": 0.5,
    "num_generations": 4,
    "beta": 0.7,
    "epsilon": 0.01,
    "epsilon_high": 0.01,
    "delta": 1.01,
    "scale_rewards": "none",
    "mask_truncated_completions": True,
    "importance_sampling_level": "sequence",
    "use_bias_correction_kl": False,
    "reward_clip_range": (0.45, 0.5),
    "normalize_advantages": True,
    "kl_coef": 0.5,
    "kl_estimator": "k3",
    "gamma": 0.5,
    "lam": 0.5,
    "cliprange": 0.01,
    "cliprange_value": 0.01,
    "vf_coef": 2,
    "whiten_rewards": True,
    "missing_eos_penalty": 5,
    "alpha": 0.5,
    "mixture_coef": 1,
    **dict.fromkeys(["sapo_temperature_pos", "sapo_temperature_neg"], 5),
    **dict.fromkeys(["vespo_k_pos", "vespo_k_neg", "vespo_lambda_pos", "vespo_lambda_neg"], 1),
}


@pytest.mark.parametrize(
    "name", ["grpo", "gmpo", "sapo", "vespo", "rloo", "ppo", "online-dpo", "xpo", "nash-md"]
)
def test_each_online_hyperparameter_changes_the_loss(name):
    # test_recipes.py covers the options that subclasses inherit.
    fields = type(oc.get(name)).model_fields
    names = {key for key, field in fields.items() if not is_inherited_option(field)}
    base = {"max_new_tokens": 4, "passes": 2, "num_generations": 3, "beta": 0.1}
    base = {key: value for key, value in base.items() if key in names}
    engine, batch = start(oc.get(name, **base), soon_stopping(), PROMPTS, reward=tiny_reward)
    trained = torch.nn.ModuleList(filter(None, [engine.policy.module, engine.parameters]))
    rollout_weights = {key: x.clone() for key, x in nudged(trained).state_dict().items()}

    def off_policy_loss(**changes):
        changed = engine.with_objective(oc.get(name, **base | changes))
        trained.load_state_dict(rollout_weights)
        prepared = changed.prepare(batch)
        nudged(trained, seed=2)
        loss = changed.accumulate(prepared, 1, prepared=True)["loss"]
        take_gradients(trained)
        return loss

    baseline = off_policy_loss()
    assert off_policy_loss() == baseline
    values = CHANGED_VALUES | {"loss_type": "dr_grpo" if name == "grpo" else "ipo"}
    # `passes` counts steps, and is no part of one step's loss.
    ignored = [
        n for n in names - {"passes"} if abs(off_policy_loss(**{n: values[n]}) - baseline) < 1e-6
    ]
    assert not ignored
