"""Buckets leave during the last backward. Here the other rank has the same gradients."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

from objectives_core.distributed import grad_reducer
from objectives_core.distributed.context import DistContext
from support import assert_close


@pytest.mark.parametrize("late", [False, True])
def test_buckets_leave_during_backward_and_no_later_gradient_is_lost(late, monkeypatch):
    model, unused, events = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)), nn.Linear(1, 1), []

    def all_reduce(tensor, async_op=False):
        events.append("sent")
        tensor.mul_(2)
        return SimpleNamespace(wait=lambda: None)

    def backward():
        hidden = model[0](torch.ones(3))
        hidden.register_hook(lambda _: events.append("first layer"))
        model[1](hidden).square().sum().backward()

    backward()
    once = [parameter.grad.clone() for parameter in model.parameters()]
    monkeypatch.setattr(torch.distributed, "all_reduce", all_reduce)
    monkeypatch.setattr(grad_reducer, "_BUCKET_ELEMENTS", 12)
    reducer = grad_reducer.GradReducer(DistContext(2), [*unused.parameters(), *model.parameters()])
    events.clear()
    with reducer.last_micro_batches():
        reducer.expect_last_backward()
        for _ in range(1 + late):
            backward()
    reducer.finish()
    assert events[:3] == ["sent", "first layer", "sent"]
    assert unused.weight.grad is None
    for parameter, grad in zip(model.parameters(), once, strict=True):
        assert_close(parameter.grad, 2 * (2 + late) * grad)
