"""oneDNN's matmuls equal torch's, on any strides, and in a whole step."""

import os
from itertools import product

import pytest
import torch

from objectives_core.kernels import cpu_matmul
from support import check_sft, start
from tiny import COMPLETIONS, make_model, nudged

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")

LAYOUTS = {
    "rows": lambda x: x,
    "columns": lambda x: x.T.contiguous().T,
    "slice": lambda x: torch.cat([x, x], 1)[:, : x.shape[1]],
    "broadcast": lambda x: x[:1].expand_as(x),
}


@pytest.fixture
def calls(monkeypatch):
    """Send every float32 matmul to oneDNN, whatever the CPU, and note its right operand."""
    seen, linear = [], torch.ops.mkldnn._linear_pointwise
    monkeypatch.setattr(cpu_matmul, "prefers_onednn", lambda: True)
    monkeypatch.setattr(cpu_matmul, "_MIN_PRODUCTS", 1)
    monkeypatch.setattr(
        torch.ops.mkldnn, "_linear_pointwise", lambda *args: seen.append(args[1]) or linear(*args)
    )
    return seen


@pytest.mark.parametrize("sizes", [(70, 33, 9), (9, 33, 70), (1, 40, 1), (20, 1, 30)], ids=str)
def test_any_layout_gives_the_float32_product_from_a_dense_weight(sizes, calls):
    torch.manual_seed(0)
    for lay_left, lay_right in product(LAYOUTS.values(), repeat=2):
        left, right = lay_left(torch.randn(sizes[:2])), lay_right(torch.randn(sizes[1:]))
        expected = (left.double() @ right.double()).float()
        torch.testing.assert_close(cpu_matmul.matmul(left, right), expected)
        wider = torch.ones(sizes[0], sizes[2] + 1)
        cpu_matmul.matmul(left, right, wider[:, 1:])
        cpu_matmul.add_matmul_(wider[:, 1:], left, right)
        torch.testing.assert_close(wider, torch.cat([torch.ones(sizes[0], 1), 2 * expected], 1))
    assert calls
    assert all(weight.is_contiguous() or weight.T.is_contiguous() for weight in calls)


def test_bf16_and_empty_operands_stay_with_torch_as_does_all_when_onednn_is_off(calls):
    x = torch.ones(4, 4)
    assert cpu_matmul.matmul(x.bfloat16(), x.bfloat16()).eq(4).all()
    assert cpu_matmul.matmul(x[:, :0], x[:0]).equal(0 * x)
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        assert cpu_matmul.matmul(x, x).eq(4).all()
    assert not calls


@pytest.mark.parametrize("lora", [True, False])
def test_a_step_and_sampling_equal_the_plain_model(lora, calls, tokenizer):
    engine, batch = start("sft", make_model(), COMPLETIONS, lora=lora)
    model = nudged(engine.policy.module, 1)
    assert engine.policy.runner.plan.fused_layers
    calls.clear()
    check_sft(engine, batch, tokenizer)
    assert calls
    sampled = engine.policy.sample(batch.prompt, max_new_tokens=6, temperature=0)
    for sequence, completion in zip(sampled.tolist(context=True), sampled.tolist(), strict=True):
        argmax = model(torch.tensor([sequence])).logits[0].argmax(-1).tolist()
        assert completion == argmax[-len(completion) - 1 : -1]


def test_a_run_limits_the_caches_unless_the_user_has(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy() | {"LRU_CACHE_CAPACITY": "7"})
    os.environ.pop("ONEDNN_PRIMITIVE_CACHE_CAPACITY", None)
    start("sft", make_model(), COMPLETIONS, device="cpu")
    assert os.environ["ONEDNN_PRIMITIVE_CACHE_CAPACITY"] == "128"
    assert os.environ["LRU_CACHE_CAPACITY"] == "7"
