"""Streams are read a window at a time, while the run goes on."""

import tempfile
from itertools import count, islice

import datasets
import numpy as np
import pytest
import torch

import objectives_core as oc
from objectives_core.data import part, preprocess
from objectives_core.data.dataset import TokenDataset
from objectives_core.data.loader import Loader, Split
from objectives_core.data.mixture import open_sources
from objectives_core.distributed.context import DistContext
from support import metric_values
from tiny import make_tokenizer


def stream(row, length=None):
    return datasets.IterableDataset.from_generator(lambda: map(row, islice(count(), length)))


def text(n):
    return {"text": f"row {n}"}


def load(data, seed=0):
    sources, options = open_sources(data, {}), preprocess.Options(64)
    dataset = TokenDataset(
        sources, oc.Demonstrations, make_tokenizer(), options, window=8, rows_needed=10**9
    )
    return Loader(Split.whole(dataset), 4, torch.device("cpu"), seed)


def indices(loader, batches, start=0):
    return [i for _, b in islice(loader.from_step(start), batches) for i in b.index.tolist()]


def test_an_endless_stream_is_read_as_needed_and_old_windows_are_deleted(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    loader = load(stream(lambda n: text(n) if n < 80 else {"text": 5}))
    assert len(list(loader.first(100))) == 2
    order = indices(loader, 20)
    assert [sorted(order[n : n + 8]) for n in range(0, 80, 8)] == np.arange(80).reshape(
        -1, 8
    ).tolist()
    assert order[:8] == np.random.default_rng([0, 0]).permutation(8).tolist()
    assert len(list(tmp_path.iterdir())) == 3
    assert indices(loader, 5, start=15) == order[60:]
    with pytest.raises(oc.UsageError, match="row 81"):
        indices(loader, 1, start=20)


@pytest.mark.parametrize("length", [8, 16, 19])
def test_a_stream_that_ends_starts_again(length):
    order = indices(load(stream(text, length)), 10)
    assert sorted(order[:length]) == sorted(order[length : 2 * length]) == list(range(length))


def test_streams_mix_with_other_sources():
    rows = [text(n) for n in range(3)]
    order = indices(load([(1, rows), (3, stream(text))], seed=None), 8)
    assert [i for i in order if i < 3] == [0, 1, 2, 0, 1, 2, 0, 1]
    assert [i - 3 for i in order if i >= 3] == list(range(24))
    order = indices(load([stream(text, 13), rows]), 4)
    assert sorted(order) == [*range(13), 10**10, 10**10 + 1, 10**10 + 2]


def test_a_stream_with_no_usable_row_is_refused(monkeypatch):
    monkeypatch.setattr(preprocess, "_MAX_DROPPED_IN_A_ROW", 20)
    with pytest.raises(oc.UsageError, match=r"20 rows in a row were dropped.*prompt alone"):
        load(stream(lambda _: {"prompt": "a" * 99, "completion": "b"}))


def test_later_windows_train_as_a_list_does_and_resume_exactly(train_sft, monkeypatch):
    def row(n):
        return text(n) | ({"weight": n} if n > 5 else {})

    monkeypatch.setattr(part, "_WINDOW_ROWS", 4)
    options = {"batch_size": 2, "schedule": "constant", "warmup_steps": 0, "shuffle": False}
    listed = train_sft("list", data=[row(n) for n in range(14)], steps=7, **options)
    train_sft(data=stream(row), steps=3, save_every=3, **options)
    resumed = train_sft(data=stream(row), steps=7, resume=True, **options)
    assert metric_values(resumed, "loss") == metric_values(listed, "loss")


def test_rewards_get_the_columns_of_later_windows_and_never_held_out_rows(train, monkeypatch):
    seen = []

    def reward(prompts, number):
        assert prompts == [f"row {n}" for n in number]
        seen.append(set(number))
        return list(range(len(number)))

    monkeypatch.setattr(part, "_WINDOW_ROWS", 2)
    data = stream(lambda n: {"prompt": f"row {n}", "number": n}, 8)
    options = {"set": {"max_new_tokens": 1, "num_generations": 2}, "batch_size": 2, "steps": 6}
    train("grpo", data=data, reward=reward, eval_split=2, **options)
    *trained, held_out = seen
    assert set.union(*trained[:3]) == set.union(*trained[3:]) == set(range(8)) - held_out


def test_a_stream_is_read_between_steps_only(train_sft, monkeypatch):
    """Reading on is a collective, which a rank whose `loss` has raised would never join."""
    events = []

    class Note(oc.Callback):
        def record(self, step):
            events.append("step")

    monkeypatch.setattr(part, "_WINDOW_ROWS", 2)
    monkeypatch.setattr(DistContext, "require_same", lambda _, __, what: events.append(what))
    train_sft(data=stream(text), batch_size=2, steps=3, callback=Note)
    assert events[events.index("step") :] == ["step", "data", "step", "data", "step"]
