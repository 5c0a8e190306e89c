"""Patterns that follow each other while sampling run only the tokens that changed."""

import numpy as np
import torch

from objectives_core.contract.pattern import CustomAttentionMask
from objectives_core.contract.tokens import TokenSequence
from objectives_core.models.pattern_cache import PatternCache, reusable_tokens
from support import assert_close, policy_and_prompts


def blocks(ids, size=4, positions=None):
    ids, index = np.array(ids), np.arange(len(ids))
    positions = index if positions is None else np.array(positions)
    mask = CustomAttentionMask(positions, index[:, None] // size >= index // size, ids)
    return TokenSequence(ids, index, mask)


def test_only_tokens_that_see_no_change_are_kept():
    ids = list(range(10, 22))
    patterns = [
        (blocks(ids[:8]), None),
        (blocks([*ids[:7], 9]), 4),  # Its block sees the changed token.
        (blocks([*ids[:7], 9, *ids[8:]]), 8),
        (blocks([*ids[:7], 9, *ids[8:]]), 8),
        (blocks(ids[:6]), 4),  # The second block saw two more.
        (blocks(ids[:8], size=2), 0),
        (blocks(ids[:8], size=2, positions=[0, 1, 2, 5, 6, 7, 8, 9]), 2),
        (blocks(ids[:1]), 0),
    ]
    runner, last = policy_and_prompts()[0].runner, None
    cache = PatternCache(runner)
    assert cache.is_exact
    for sequence, kept in patterns:
        assert (last and reusable_tokens(last, sequence)) == kept
        with torch.no_grad():
            actual = runner.logprobs({sequence: cache.forward_backbone(sequence)}, 1.0)[sequence]
            assert_close(actual, runner([sequence])[0])
        last = sequence
