"""Top-p, top-k, min-p and stop strings."""

import pytest
import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

import objectives_core as oc
from objectives_core.contract.randomness import seed_streams
from objectives_core.generation.sampling import SamplingOptions, _cut_tail
from objectives_core.testing.tiny import tiny_reward
from support import policy_and_prompts, start
from tiny import PROMPTS, make_model


@pytest.mark.parametrize(
    ("top_p", "top_k", "min_p"),
    [(0.3, 0, 0), (0.99, 0, 0), (1, 5, 0), (1, 0, 0.2), (0.8, 40, 0.1), (1e-9, 9999, 0)],
)
def test_the_tokens_that_stay_are_those_that_transformers_keeps(top_p, top_k, min_p):
    logits = torch.randn(6, 3000, generator=torch.Generator().manual_seed(0))
    expected = logits / 0.7
    for warp in (TopKLogitsWarper(top_k or 3000), TopPLogitsWarper(top_p), MinPLogitsWarper(min_p)):
        expected = warp(None, expected)
    options = SamplingOptions(0.7, top_p, top_k, min_p, (), frozenset(), None, 3000)
    assert _cut_tail(logits, options).isfinite().equal(expected.isfinite())


def test_a_call_overrides_the_runs_flag():
    engine, batch = start("grpo", make_model(), PROMPTS, reward=tiny_reward, top_k=1)
    policy, prompts = engine.policy, batch.prompt
    greedy = policy.sample(prompts, max_new_tokens=6, temperature=0).tolist()
    assert policy.sample(prompts, max_new_tokens=6).tolist() == greedy
    assert policy.sample(prompts, max_new_tokens=6, top_k=0).tolist() != greedy
    assert policy.sample(prompts, max_new_tokens=6, top_k=0, min_p=1).tolist() == greedy


def test_a_stop_string_of_several_tokens_ends_a_completion_that_is_not_truncated():
    policy, prompts = policy_and_prompts()

    def sample(**options):
        with seed_streams(0):
            return policy.sample(prompts[:2], max_new_tokens=30, **options)

    first, second = sample().tolist()
    pieces = [policy.tokenizer.decode([token]) for token in first]
    end = next(n for n in range(3, 30) if "".join(pieces[n - 2 : n]).isascii())
    stopped = sample(stop=["never there", "".join(pieces[end - 2 : end])])
    assert stopped.tolist() == [first[:end], second]
    for field in (stopped, prompts[:2].followed_by(stopped.tolist())):
        assert policy.truncated(field).tolist() == [False, True]


@pytest.mark.parametrize("bad", [{"top_p": 0}, {"top_k": -1}, {"min_p": 2}, {"stop": [""]}])
def test_options_out_of_range_are_refused(bad):
    policy, prompts = policy_and_prompts()
    with pytest.raises(oc.UsageError, match=next(iter(bad))):
        policy.sample(prompts, max_new_tokens=2, **bad)
