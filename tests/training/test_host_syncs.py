"""Calls that would make the host wait for a GPU. They are counted on the CPU, by their form."""

import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

import objectives_core as oc
from support import policy_and_prompts
from tiny import PAIRS, make_model

READS = {"item", "tolist", "cpu", "equal", "nonzero", "__bool__", "__float__", "__int__"}
INDEXING = {"__getitem__", "__setitem__", "index_put"}


def blocks(name, args, kwargs):
    """Whether the call reads a tensor, copies from the host and waits, or indexes by a mask."""
    if name in INDEXING:
        indices = args[1] if isinstance(args[1], tuple) else (args[1],)
        on_host = (isinstance(x, list | range | np.ndarray) for x in indices)
        return any(on_host) or any(getattr(x, "dtype", None) is torch.bool for x in indices)
    to_host = name == "to" and "cpu" in [x for x in args if isinstance(x, str)]
    from_host = name == "new_tensor" or (name == "tensor" and "device" in kwargs)
    return name in READS or to_host or from_host


class Syncs(TorchFunctionMode):
    """Counts the package's blocking calls, by file."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        caller = Path(sys._getframe(1).f_code.co_filename)
        if "objectives_core" in caller.parts and blocks(function.__name__, args, kwargs or {}):
            self.counts[caller.name] += 1
        return function(*args, **kwargs or {})


@pytest.mark.parametrize(("rows", "budget"), [(2, 999), (8, 999), (8, 1)])
def test_a_dpo_step_waits_four_times_however_many_rows_and_micro_batches(rows, budget, train):
    syncs, steps = Syncs(), []

    class Note(oc.Callback):
        def record(self, step):
            steps.append(syncs.counts.copy())

    data = [PAIRS[n % 5] | {"prompt": f"Question {n}, {budget}:"} for n in range(2 * rows)]
    with syncs:
        train(data=data, batch_size=rows, token_budget=budget, epochs=2, lora=True, callback=Note)
    once = dict.fromkeys(["fingerprint.py", "metrics.py", "optimizer.py"], 1)
    assert steps[1] - steps[0] == once | {"host_copies.py": 1}
    assert steps[3] - steps[2] == once  # The reference's log-probs are cached by now.


@pytest.mark.parametrize("layout", ["tree", "plain"])
def test_sampling_waits_once_for_each_token(layout):
    policy, prompts = policy_and_prompts(make_model(num_hidden_layers=4), layout=layout)
    policy.sample(prompts, max_new_tokens=1)  # The first call also probes the decoder.
    with Syncs() as syncs:
        completions = policy.sample(prompts, max_new_tokens=6)
    del syncs.counts["randomness.py"]  # Seeds are drawn on the host.
    assert syncs.counts == {"sampling.py": max(map(len, completions.tolist()))}
