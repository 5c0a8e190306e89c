"""A decode step replays from its input buffers alone. On a CPU, a trace stands in for the graph."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from objectives_core.contract.randomness import seed_streams
from objectives_core.generation import cuda_graph, kv_cache
from support import policy_and_prompts
from tiny import soon_stopping


def traced(forward, inputs):
    """Like a graph, a trace repeats the same operations, and bakes in every Python value."""
    graph = make_fx(forward)(*inputs)
    return lambda: graph(*inputs)


def stale(forward, inputs):
    output = forward(*inputs)
    return lambda: output


def failing(forward, inputs):
    raise RuntimeError("called a synchronizing CUDA operation")


@pytest.mark.parametrize(
    ("capture", "problem"),
    [(traced, ""), (stale, "a replay gives other results"), (failing, "capturing it failed")],
)
def test_graphs_change_no_sample(capture, problem, monkeypatch, capsys):
    policy, prompts = policy_and_prompts(soon_stopping(), kernels="off")
    prompts, shapes = prompts[sorted([*range(3)] * 4)], []

    def sample():
        with seed_streams(0), torch.no_grad():
            return policy.sample(prompts, max_new_tokens=12).tolist()

    expected = sample()
    monkeypatch.setattr(kv_cache, "_FEWEST_GRAPH_ROWS", 6)
    monkeypatch.setattr(kv_cache, "_GRAPH_LENGTH_STEP", 8)
    monkeypatch.setattr(cuda_graph, "can_capture", lambda view: True)
    monkeypatch.setattr(
        cuda_graph, "capture", lambda f, x: shapes.append(x[0].shape[1]) or capture(f, x)
    )
    assert sample() == expected
    printed = capsys.readouterr().err
    if problem:
        assert f"no CUDA graph, as {problem}" in printed
    else:
        assert "no CUDA graph" not in printed
        assert set(shapes) == {12, 6}
        assert len(shapes) <= 3
