"""Decoding with a KV cache equals a full forward pass, or the cache is not used."""

import pytest
import torch

from objectives_core.contract.randomness import seed_streams
from objectives_core.contract.tokens import TokenSequence, sequences_of
from objectives_core.generation import sampler
from objectives_core.generation.kv_cache import StaticKVCacheDecoder
from support import assert_close, greedy_decode, policy_and_prompts
from tiny import make_model, soon_stopping


@pytest.mark.parametrize("budget", [1, 999])
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {}),
        ("mistral", {"sliding_window": 20}),
        ("gemma2", {"sliding_window": 5, "attn_logit_softcapping": 0.05}),
    ],
)
def test_the_static_kv_cache_gives_exact_logits_as_sequences_finish(family, changes, budget):
    policy, prompts = policy_and_prompts(make_model(family, **changes), token_budget=budget)
    decoder, sequences = StaticKVCacheDecoder(policy.runner, 48), prompts.tolist()
    with torch.no_grad():
        actual = decoder.start([TokenSequence.of(ids, ()) for ids in sequences])
        for rows in ([0, 1, 2, 3, 4], [1, 2, 3, 4], [0, 1, 2, 3], [0, 2, 3], [2], [0]):
            expected = [policy.module(torch.tensor([ids])).logits[0, -1] for ids in sequences]
            assert_close(actual, torch.stack(expected))
            sequences = [[*sequences[row], 50 + row] for row in rows]
            actual = decoder.extend(rows, [50 + row for row in rows])
    assert isinstance(policy.model.rollouts.native.decoder(policy, 48), StaticKVCacheDecoder)


def test_a_kv_cache_that_changes_the_logits_is_not_used(capsys):
    model = make_model()
    model.model.norm.register_forward_hook(lambda _, __, out: -out if out.shape[1] == 1 else out)
    policy, prompts = policy_and_prompts(model)
    actual = policy.sample(prompts[:2], max_new_tokens=4, temperature=0)
    assert actual.tolist() == [greedy_decode(model, ids, 4) for ids in prompts[:2].tolist()]
    assert "samples slowly, with no cache" in capsys.readouterr().err


def test_a_groups_prompt_is_stored_once():
    policy, prompts = policy_and_prompts()
    [prompt] = sequences_of(prompts[3:4])
    decoder = StaticKVCacheDecoder(policy.runner, len(prompt.ids) + 4)
    with torch.no_grad():
        decoder.start([prompt] * 8)
    tokens = sum(cache.slots * cache.length for cache in (decoder._prompts, decoder._own))
    assert tokens == len(prompt.ids) + 8 * 4


def test_finished_rows_make_room_for_waiting_ones_and_change_no_sample(monkeypatch):
    policy, prompts = policy_and_prompts(soon_stopping())
    prompts, starts, start = prompts[sorted([*range(4)] * 4)], [], StaticKVCacheDecoder.start

    def sample():
        with seed_streams(0):
            return policy.sample(prompts, max_new_tokens=12, stop="ab").tolist()

    def noting(decoder, rows, pasts):
        starts.append({past is None for past in pasts})
        return start(decoder, rows, pasts)

    expected = sample()
    monkeypatch.setattr(sampler, "kv_cache_tokens", lambda *_: 170)
    monkeypatch.setattr(StaticKVCacheDecoder, "start", noting)
    assert sample() == expected
    assert {True, False} in starts
