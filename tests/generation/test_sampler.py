"""`Model.sample`: its distribution, seeds, stop tokens and length limits."""

import pytest
import torch

import objectives_core as oc
from objectives_core.contract.randomness import seed_streams
from objectives_core.contract.tokens import TokenSequence
from objectives_core.generation.decoders import NoCacheDecoder
from objectives_core.testing.tiny import tiny_reward
from support import assert_close, greedy_decode, policy_and_prompts, start
from tiny import COMPLETIONS, PROMPTS, make_model


@pytest.mark.parametrize(
    ("family", "changes", "kv_cache"),
    [
        ("llama", {}, True),
        ("gpt2", {}, True),
        ("mistral", {"sliding_window": 5}, True),
        ("gemma2", {"sliding_window": 5, "final_logit_softcapping": 2.0}, True),
        ("mamba", {}, None),
    ],
)
def test_greedy_equals_the_models_own_forward(family, changes, kv_cache, capsys):
    policy, prompts = policy_and_prompts(make_model(family, **changes))
    actual = policy.sample(prompts, max_new_tokens=8, temperature=0)
    assert actual.tolist() == [greedy_decode(policy.module, ids, 8) for ids in prompts.tolist()]
    assert not (kv_cache and "samples slowly" in capsys.readouterr().err)


@pytest.mark.parametrize("temperature", [1.0, 0.3])
def test_samples_follow_the_softmax_at_the_temperature_whatever_the_generation_config(temperature):
    model = make_model(initializer_range=0.3)
    model.generation_config.update(do_sample=True, top_k=1, top_p=0.1, repetition_penalty=9.0)
    policy, prompts = policy_and_prompts(model, token_budget=9999)
    with seed_streams(0):
        drawn = policy.sample(prompts[[2] * 4000], max_new_tokens=1, temperature=temperature)
    expected = (model(torch.tensor(prompts[2:3].tolist())).logits[0, -1] / temperature).softmax(-1)
    frequencies = drawn.ids[:, 0].bincount(minlength=len(expected)) / 4000
    assert expected.max() < 0.9
    assert ((frequencies - expected).abs() < 4 * (expected / 4000).sqrt() + 1e-3).all()


def test_rollouts_ignore_the_models_generation_config():
    def rollouts(**sampling_settings):
        model = make_model()
        model.generation_config.update(**sampling_settings)
        objective = oc.get("grpo", max_new_tokens=6)
        engine, batch = start(objective, model, PROMPTS[:2], reward=tiny_reward)
        return engine.prepare(batch).completion.tolist()

    sampling_settings = {"do_sample": True, "temperature": 0.1, "top_p": 0.1, "top_k": 1}
    assert rollouts(**sampling_settings, repetition_penalty=9.0) == rollouts()


def test_a_mixture_draws_from_the_weighted_mean_of_the_logits():
    first, second = (make_model(seed=seed, initializer_range=0.3) for seed in (0, 1))
    engine, batch = start("gkd", first, COMPLETIONS, teacher=second, token_budget=9999)
    mixed = {"mixed_with": {engine.models["teacher"]: 0.3}}

    def logits(ids):
        return sum(
            w * m(torch.tensor([ids])).logits[0, -1] for w, m in ((0.7, first), (0.3, second))
        )

    with seed_streams(0):
        drawn = engine.policy.sample(
            batch.prompt[[2] * 4000], max_new_tokens=1, temperature=0.5, **mixed
        )
    expected = (logits(batch.prompt.tolist()[2]) / 0.5).softmax(-1)
    frequencies = drawn.ids[:, 0].bincount(minlength=len(expected)) / 4000
    assert ((frequencies - expected).abs() < 4 * (expected / 4000).sqrt() + 1e-3).all()
    samples = engine.policy.sample(batch.prompt, max_new_tokens=4, temperature=0, **mixed)
    for ids in samples.tolist(context=True):
        assert ids[-1] == logits(ids[:-1]).argmax()


def test_every_stop_id_ends_a_completion_and_is_scored():
    policy, prompts = policy_and_prompts()
    unstopped = policy.sample(prompts, max_new_tokens=6, temperature=0).tolist()
    model, stop = make_model(), unstopped[0][2]
    model.generation_config.eos_token_id = [1, stop]
    actual = policy_and_prompts(model)[0].sample(prompts, max_new_tokens=6, temperature=0).tolist()
    assert actual == [ids[: ids.index(stop) + 1] if stop in ids else ids for ids in unstopped]
    assert len(actual[0]) < max(map(len, actual))


def test_a_completion_that_ends_on_the_second_stop_id_is_not_truncated():
    model = make_model()
    model.generation_config.eos_token_id = [1, 50]
    engine, batch = start("sft", model, COMPLETIONS[:3])
    completions = batch.prompt.followed_by([[40, 1], [40, 50], [40, 41]])
    assert engine.policy.truncated(completions).tolist() == [False, False, True]


def test_samples_depend_on_the_seed_alone():
    def draw(seed, rows, **options):
        policy, prompts = policy_and_prompts(**options)
        with seed_streams(seed):
            return policy.sample(prompts[rows], max_new_tokens=12).tolist()

    first = draw(0, [0, 1, 2, 3])
    assert draw(0, [3, 2, 1, 0], token_budget=1, layout="plain") == first[::-1]
    assert draw(1, [0, 1, 2, 3]) != first
    once, twice = draw(0, [0, 0])
    assert first[0] == once != twice


def test_a_completion_ends_at_max_length():
    policy, prompts = policy_and_prompts(max_length=40)
    samples = policy.sample(prompts, max_new_tokens=99, temperature=0)
    assert max(map(len, samples.tolist(context=True))) == 40


def test_padding_never_takes_a_batch_past_the_models_positions():
    changes = {"max_position_embeddings": 48, "attention_types": [[["global"], 2]], "num_layers": 2}
    policy, prompts = policy_and_prompts(make_model("gpt_neo", **changes))
    actual = policy.sample(prompts[2:4], max_new_tokens=30, temperature=0)
    expected = [
        greedy_decode(policy.module, ids, min(30, 48 - len(ids))) for ids in prompts[2:4].tolist()
    ]
    assert actual.tolist() == expected


def test_rope_that_depends_on_length_is_sampled_exactly():
    rope = {"rope_type": "dynamic", "factor": 8.0, "rope_theta": 100.0}
    model = make_model(max_position_embeddings=13, rope_parameters=rope)
    policy, prompts = policy_and_prompts(model, max_length=99)
    (ids,) = prompts[:1].tolist()
    actual = NoCacheDecoder(policy.runner).start([TokenSequence.of(ids, ())])
    model(torch.tensor([[5]]))  # A short input resets its scale.
    assert_close(actual, model(torch.tensor([ids])).logits[:, -1])


@pytest.mark.parametrize(
    ("positions", "max_length", "expected"), [(2048, None, 30), (1030, None, 20), (2048, 1024, 14)]
)
def test_only_the_users_or_the_models_limit_shortens_a_rollout(
    positions, max_length, expected, capsys
):
    model = make_model(max_position_embeddings=positions)
    policy, _ = policy_and_prompts(model, max_length=max_length)
    prompts = oc.Tokens([[5] * 1010], [[True] * 1010])
    for _ in range(2):
        assert policy.sample(prompts, max_new_tokens=30, temperature=0).lengths == expected
    warning = f"max_new_tokens is 30, but a prompt leaves room for only {expected}"
    assert capsys.readouterr().err.count(warning) == (expected < 30)
