"""Rows with no gradient cost no backward pass, and change no result."""

import pytest
import torch

import objectives_core as oc
from objectives_core.models import lm_head
from support import assert_close
from tiny import COMPLETIONS, PAIRS, make_model, make_tokenizer

ROWS = [row | {"scale": scale} for row, scale in zip(COMPLETIONS, [0, 1, 0, 0, 2], strict=True)]


class Scaled(oc.Objective):
    name = "scaled"
    hint: str = "right"
    decay: float = 0

    class schema(oc.Demonstrations):
        scale: oc.Number

    def may_have_zero_gradient(self, batch):
        return {"right": batch.scale == 0, "wrong": batch.scale != 1, "none": False}[self.hint]

    def loss(self, batch, policy):
        logprobs = policy.logprobs(batch.completion)
        losses = -batch.scale[:, None] * logprobs
        if self.decay:
            losses = losses + self.decay * policy.module.model.norm.weight.square().sum()
        return oc.Loss.per_token(losses, batch.completion, logprobs=logprobs)


@pytest.fixture
def backward_tokens(monkeypatch):
    seen, backward = [], lm_head._ChunkedLogprobs.backward

    def counting(ctx, grad_output):
        seen.append(len(grad_output))
        return backward(ctx, grad_output)

    monkeypatch.setattr(lm_head._ChunkedLogprobs, "backward", staticmethod(counting))
    return seen


def assert_same(first, second):
    for a, b in zip(first.metrics, second.metrics, strict=True):
        for key in a.keys() - {"seconds"}:
            assert_close(a[key], b[key], name=key)
    for a, b in zip(first.model.parameters(), second.model.parameters(), strict=True):
        assert_close(a, b, 1e-4)


@pytest.mark.parametrize("batch_size", [1, 5])
@pytest.mark.parametrize("options", [{}, {"hint": "wrong"}, {"decay": 0.1}], ids=str)
def test_a_hint_changes_no_weight_or_metric(options, batch_size, train):
    """With one row a step, a whole step has no gradient, and momentum must still act."""
    settings = {"data": ROWS, "batch_size": batch_size, "epochs": 2, "optimizer": "sgd"}
    settings |= {"optimizer_option": {"momentum": 0.9}}
    plain = train(Scaled(**options | {"hint": "none"}), "plain", **settings)
    assert_same(train(Scaled(**options), **settings), plain)


def test_only_rows_with_a_gradient_run_backward(train, backward_tokens):
    def tokens(objective, folder, rows):
        train(objective, folder, data=rows, steps=1)
        return backward_tokens[-1]

    needed = tokens(Scaled(hint="none"), "needed", [ROWS[1], ROWS[4]])
    assert tokens(Scaled() + Scaled(), "hinted", ROWS) == needed
    assert tokens(Scaled() + Scaled(hint="none"), "mixed", ROWS) > needed


def test_pairs_past_the_hinge_run_no_backward(train, backward_tokens):
    class Mark(oc.Callback):
        def record(self, step):
            backward_tokens.append(step.metrics["loss"])

    train("dpo-hinge", data=PAIRS[:2], steps=8, set={"beta": 1}, callback=Mark)
    assert backward_tokens[-2:] == [0.0, 0.0]


def test_a_hint_of_another_shape_is_refused(train):
    class Wrong(Scaled):
        def may_have_zero_gradient(self, batch):
            return torch.zeros(1, 1)

    with pytest.raises(oc.UsageError, match="a bool per row"):
        train(Wrong, data=ROWS)


def test_a_hint_changes_no_router_loss(train):
    def run(hint):
        model = make_model("mixtral", num_local_experts=4, router_aux_loss_coef=0.5)
        options = {"model": model, "tokenizer": make_tokenizer(), "optimizer": "sgd"}
        return train(Scaled(hint=hint), hint, data=ROWS, steps=1, **options)

    assert_same(run("right"), run("none"))
