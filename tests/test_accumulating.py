"""Gradients that are added straight into `grad`, and the cases in which they must not be."""

import pytest
import torch
from torch import nn

import plain
from objectives_core.models.accumulating import look_up
from support import assert_close, assert_matches, start, take_gradients
from tiny import COMPLETIONS, PAIRS, make_model, nudged


def total_logprob(engine, batch):
    engine.policy.forget()
    return engine.policy.logprobs(batch.completion).sum()


def after_one_pass(**options):
    engine, batch = start("sft", make_model(), COMPLETIONS, **options)
    model = nudged(engine.policy.runner.module)
    total_logprob(engine, batch).backward()
    return engine, batch, {n: p for n, p in model.named_parameters() if p.requires_grad}


@pytest.mark.parametrize("tied", [False, True])
def test_micro_batches_add_up_to_the_plain_gradient(tied, tokenizer):
    used = tokenizer.encode(PAIRS[0]["chosen"], add_special_tokens=False)[0]
    options = {"tie_word_embeddings": tied, "pad_token_id": used}  # A lookup leaves that row alone.
    model, reference = (nudged(make_model(**options), seed=5) for _ in range(2))
    engine, batch = start("dpo-sigmoid", model, PAIRS * 2, token_budget=40)
    assert len(engine.split(batch)) > 2
    nudged(engine.policy.module)
    assert_matches(
        engine, batch, lambda m: plain.loss("dpo-sigmoid", m, reference, tokenizer, PAIRS * 2)
    )


def test_a_later_pass_makes_no_gradient_of_a_matrix():
    engine, batch, weights = after_one_pass()
    matrices, handed = [p for p in weights.values() if p.ndim == 2], []
    loss = total_logprob(engine, batch)
    for weight in matrices:
        torch.autograd.graph.get_gradient_edge(weight).node.register_prehook(handed.extend)
    loss.backward()
    assert len(handed) == len(matrices)
    assert all(gradient is None for gradient in handed)


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_asking_for_a_gradient_leaves_grad_alone(lora):
    engine, batch, weights = after_one_pass(lora=lora)
    before = {name: weight.grad.clone() for name, weight in weights.items()}
    found = torch.autograd.grad(total_logprob(engine, batch), list(weights.values()))
    first = next(iter(weights))
    total_logprob(engine, batch).backward(inputs=[weights[first]])
    for (name, weight), gradient in zip(weights.items(), found, strict=True):
        assert_close(gradient, before[name], name=name)
        assert_close(weight.grad, before[name] * (1 + (name == first)), name=name)


def test_a_hook_on_a_weight_gets_every_gradient():
    engine, batch, weights = after_one_pass()
    before = {name: weight.grad.clone() for name, weight in weights.items()}
    for weight in weights.values():
        weight.register_hook(lambda gradient: gradient * 2)
    total_logprob(engine, batch).backward()
    for name, gradient in take_gradients(engine.policy.module).items():
        assert_close(gradient, 3 * before[name], name=name)


def test_a_hook_after_accumulation_sees_the_whole_sum():
    engine, batch, weights = after_one_pass()
    before, seen = {weight: weight.grad.clone() for weight in weights.values()}, {}
    for weight in before:
        weight.register_post_accumulate_grad_hook(lambda p: seen.update({p: p.grad.clone()}))
    total_logprob(engine, batch).backward()
    for weight, gradient in before.items():
        assert_close(seen[weight], 2 * gradient)


def test_a_weight_that_is_frozen_before_backward_gets_no_more():
    engine, batch, weights = after_one_pass()
    before = {weight: weight.grad.clone() for weight in weights.values()}
    loss = total_logprob(engine, batch)
    engine.policy.runner.requires_grad_(False)
    loss.backward()
    assert all(weight.grad.equal(gradient) for weight, gradient in before.items())


def test_a_lookup_can_be_differentiated_twice():
    table, ids = nn.Embedding(5, 3), torch.tensor([[1, 4, 1, 0]])
    gradients = []
    for _ in range(2):
        loss = look_up(table, ids).pow(3).sum()
        (slope,) = torch.autograd.grad(loss, table.weight, create_graph=True)
        slope.square().sum().backward()
        gradients.append(table.weight.grad.clone())
    assert_close(gradients[1], 2 * gradients[0])


class Doubled(nn.Embedding):
    def forward(self, ids):
        return super().forward(ids) * 2


@pytest.mark.parametrize(
    "change",
    [
        lambda table: setattr(table, "scale_grad_by_freq", True),
        lambda table: setattr(table, "max_norm", 0.01),
        lambda table: setattr(table, "__class__", Doubled),
        lambda table: setattr(table, "forward", lambda ids: 2 * table.weight[ids]),
    ],
    ids=["by frequency", "max_norm", "subclass", "patched"],
)
def test_a_table_that_does_more_keeps_its_forward(change):
    engine, _ = start("sft", make_model(), COMPLETIONS)
    runner = engine.policy.runner
    (table,) = runner.shortcuts().tables
    change(table)
    assert table not in runner.shortcuts().forwards(None, ())


def test_grad_can_be_cleared_between_a_lookup_and_its_backward():
    table, ids = nn.Embedding(5, 3, padding_idx=-1), torch.tensor([[1, 4, 1, 0]])
    table(ids).square().sum().backward()
    found = look_up(table, ids)
    expected = take_gradients(table)["weight"]
    found.square().sum().backward()
    assert_close(table.weight.grad, expected)
