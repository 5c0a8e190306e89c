"""Blockwise causal attention on a CPU equals SDPA with an explicit mask."""

import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers.masking_utils import sliding_window_causal_mask_function

from objectives_core.kernels import FusedAttention, cpu_allocator, cpu_attention
from objectives_core.models.attention import AttentionInputs, MaskRule, SegmentAttention
from objectives_core.models.packing import Segment
from support import assert_close


@pytest.mark.parametrize("threads", [1, 2, 6])
@pytest.mark.parametrize(("heads", "kv_heads"), [(9, 3), (2, 2), (5, 1)])
def test_blockwise_attention_equals_sdpa(heads, kv_heads, threads, monkeypatch):
    """Two segments of odd lengths, which share a prefix of ten tokens."""
    monkeypatch.setattr(cpu_allocator, "_LARGE", 1)
    monkeypatch.setattr(cpu_attention, "BLOCK", 7)
    monkeypatch.setattr(cpu_attention, "_MIN_PART_ROWS", 2)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    generator, paths = torch.Generator().manual_seed(0), [range(19), [*range(10), *range(19, 30)]]
    *inputs, grad_output = (
        torch.randn(30, n, 8, generator=generator).requires_grad_()
        for n in (heads, kv_heads, kv_heads, heads)
    )
    mask = torch.ones(30, 30, dtype=torch.bool).tril()
    mask[19:, 10:19] = False
    expected = scaled_dot_product_attention(
        *(x.transpose(0, 1) for x in inputs), mask, enable_gqa=True
    ).transpose(0, 1)
    blocks = cpu_attention.BlockwiseAttention(
        [19, 11], [19, 21], torch.tensor([*paths[0], *paths[1]])
    )
    actual, grad_copy = blocks.attend(*inputs, None), grad_output.detach().clone()
    assert_close(actual, expected)
    gradients = (torch.autograd.grad(x, inputs, grad_copy) for x in (actual, expected))
    for gradient, expected_gradient in zip(*gradients, strict=True):
        assert_close(gradient, expected_gradient)
    assert grad_copy.equal(grad_output)


@pytest.mark.parametrize("window", [1, 5, 140, 600, 9999])
@pytest.mark.parametrize("blockwise", [False, True])
def test_sinks_and_windows_equal_an_explicit_softmax(blockwise, window):
    segments = [Segment(700, np.arange(700)), Segment(30, np.r_[:650, 700:730])]
    generator, cpu = torch.Generator().manual_seed(0), torch.device("cpu")
    shapes = [(1, n, 730, 8) for n in (4, 2, 2)] + [(4,), (1, 730, 4, 8)]
    *inputs, grad_output = (torch.randn(x, generator=generator).requires_grad_() for x in shapes)
    query, key, value, sinks = inputs
    positions = torch.tensor([*range(700), *range(650, 680)])
    distance = positions[:, None] - positions
    sees = (distance < window).tril()
    sees[700:, 650:700] = False
    scores = (0.3 * query @ key.repeat_interleave(2, 1).mT).masked_fill(~sees, -torch.inf)
    scores = torch.cat([scores, sinks[:, None, None].expand(1, 4, 730, 1)], 3)
    expected = (scores.softmax(3)[..., :-1] @ value.repeat_interleave(2, 1)).transpose(1, 2)
    backend = (
        FusedAttention(segments, cpu, (), True) if blockwise else SegmentAttention(segments, cpu)
    )
    rule = MaskRule(sliding_window_causal_mask_function(window), window)
    actual = backend.attend(AttentionInputs(query, key, value, rule, 0.3, None, sinks))
    assert_close(actual, expected)
    gradients = (torch.autograd.grad(x, inputs, grad_output) for x in (actual, expected))
    for gradient, expected_gradient in zip(*gradients, strict=True):
        assert_close(gradient, expected_gradient)
