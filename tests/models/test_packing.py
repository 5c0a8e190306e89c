"""Packing: the prefix tree, isolation between sequences, and splitting by token budget."""

import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st

import plain
from objectives_core.contract.tokens import TokenSequence
from objectives_core.models.fused_ops import FusedOps
from objectives_core.models.lm_head import LogitTransform
from objectives_core.models.packing import (
    Layout,
    count_tokens,
    pack,
    split_across_ranks,
    split_by_budget,
)
from objectives_core.models.runner import ExecutionPlan, Runner, RuntimeConfig
from support import assert_close, assert_matches, start
from tiny import make_model, nudged

MODEL = make_model("mistral", sliding_window=5)
LONG_GROUP = [{"prompt": "Tell me. " * 7, "completion": letter * 14} for letter in "abcd"]


@st.composite
def token_sequence(draw):
    """Few distinct ids, so that prefixes, nested prefixes and duplicates are common."""
    ids = draw(st.lists(st.sampled_from([3, 4, 259]), min_size=2, max_size=10))
    scored = draw(st.sets(st.integers(1, len(ids) - 1), min_size=1))
    return TokenSequence.of(ids, sorted(scored))


sequence_lists = st.lists(token_sequence(), min_size=1, max_size=6)


@given(sequence_lists)
def test_the_tree_holds_each_prefix_once(sequences):
    row = pack(sequences, share=True)
    prefixes = {tuple(s.ids[: n + 1]) for s in sequences for n in range(s.scored[-1])}
    assert len(row.ids) == len(prefixes) == count_tokens(sequences, Layout.TREE)
    for sequence, path in zip(sequences, row.paths, strict=True):
        assert np.array_equal(row.ids[path], sequence.ids[: sequence.scored[-1]])
        assert np.array_equal(row.positions[path], np.arange(len(path)))


@pytest.mark.parametrize("layout", Layout)
@given(sequence_lists, st.sampled_from([0.5, 1.0]))
def test_every_layout_scores_a_sequence_as_if_it_were_alone(layout, sequences, temperature):
    runner = Runner.of(
        MODEL,
        ExecutionPlan(layout, LogitTransform()),
        RuntimeConfig(torch.float32, 999, "off"),
        FusedOps(torch.device("cpu")),
    )
    with torch.no_grad():
        logprobs = runner.logprobs(runner.forward_backbone(sequences), temperature)
        for sequence in sequences:
            actual = logprobs[sequence]
            logits = MODEL(torch.tensor(sequence.ids)[None]).logits[0] / temperature
            assert_close(
                actual, logits.log_softmax(-1)[sequence.scored - 1, sequence.ids[sequence.scored]]
            )


@pytest.mark.parametrize("layout", Layout)
@given(st.lists(sequence_lists, min_size=1, max_size=8), st.integers(1, 80))
def test_micro_batches_hold_every_row_once_and_fit_the_token_budget(layout, rows, budget):
    groups = split_by_budget(rows, layout, budget)
    assert sorted(row for group in groups for row in group) == list(range(len(rows)))
    for group in groups:
        sequences = [sequence for row in group for sequence in rows[row]]
        assert len(group) == 1 or count_tokens(sequences, layout) <= budget


@pytest.mark.parametrize("layout", ["tree", "packed"])
@pytest.mark.parametrize("backend", ["eager", "sdpa"])
def test_a_packed_sequence_never_attends_to_its_neighbour(backend, layout, tokenizer):
    model, ids = make_model(attn_implementation=backend), tokenizer.encode("Own row")
    expected = model(torch.tensor([ids])).logits[0, :-1].log_softmax(-1)[range(6), ids[1:]]
    rows = []
    for other in map(tokenizer.encode, ("One", "Own other neighbour")):
        row = {"input_ids": other + ids, "position_ids": [*range(len(other)), *range(len(ids))]}
        rows += [row, row | {"attention_mask": [1] * len(row["input_ids"])}]
    engine, batch = start("sft", model, rows, layout=layout)
    assert engine.policy.runner.plan.layout == layout
    actual = engine.policy.logprobs(batch.completion).detach()
    assert_close(actual[1::2, :6], expected.expand(4, 6))


@pytest.mark.parametrize("layout", ["tree", "packed", "plain"])
def test_left_padding_moves_no_absolute_position(layout, tokenizer):
    model, ids = make_model("gpt2"), tokenizer.encode("Hi you")
    rows = [{"input_ids": [1] * n + ids, "attention_mask": [0] * n + [1] * 6} for n in (0, 9)]
    rows.append({"input_ids": tokenizer.encode("A much longer neighbour")})
    engine, batch = start("sft", model, rows, layout=layout)
    expected = model(torch.tensor([ids])).logits[0, :-1].log_softmax(-1)[range(5), ids[1:]]
    assert_close(engine.policy.logprobs(batch.completion).detach()[:2, :5], expected.expand(2, 5))


def test_ranks_are_balanced_by_tokens_not_rows():
    rows = [[TokenSequence.of([n] * (size + 1), [size])] for n, size in enumerate([90, *[10] * 9])]
    tokens_by_rank = []
    for micro_batches in split_across_ranks(2, rows, Layout.TREE, 999):
        sequences = [rows[row][0] for micro_batch in micro_batches for row in micro_batch]
        tokens_by_rank.append(count_tokens(sequences, Layout.TREE))
    assert tokens_by_rank == [90, 90]


def group_of_four(prompt, completion):
    """Each completion adds that many tokens to a forward pass."""
    scored = range(prompt, prompt + completion + 1)
    return [[TokenSequence.of([1] * prompt + [n] * len(scored), scored)] for n in range(2, 6)]


@pytest.mark.parametrize(
    ("prompt", "completion", "ranks", "recomputes", "sizes"),
    [
        (60, 25, 1, True, [4]),
        (300, 25, 1, True, [4]),
        (801, 25, 1, True, [1, 1, 1, 1]),
        (90, 25, 2, True, [1, 1, 1, 1]),
        (60, 26, 1, True, [3, 1]),
        (50, 25, 1, True, [2, 2]),
        (60, 25, 1, False, [1, 1, 1, 1]),
    ],
)
def test_a_long_shared_prompt_is_not_counted(prompt, completion, ranks, recomputes, sizes):
    rows = group_of_four(prompt, completion)
    by_rank = split_across_ranks(ranks, rows, Layout.TREE, 100, recomputes=recomputes)
    assert [len(group) for groups in by_rank for group in groups] == sizes


@pytest.mark.parametrize("kernels", ["on", "off"])
def test_a_group_over_the_budget_is_exact_and_keeps_less(kernels, tokenizer):
    rows = LONG_GROUP

    def saved_bytes(**options):
        model, sizes = make_model(num_hidden_layers=8), []
        engine, batch = start("sft", model, rows, lora=True, kernels=kernels, **options)
        assert engine.engine.split_batch(batch, options["token_budget"]) == [[[0, 1, 2, 3]]]
        nudged(engine.policy.module)
        assert_matches(engine, batch, lambda m: plain.loss("sft", m, None, tokenizer, rows))
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x: sizes.append(x.nbytes) or x, lambda x: x
        ):
            engine.accumulate(batch, step=1)
        return sum(sizes)

    assert saved_bytes(token_budget=64) < 0.8 * saved_bytes(token_budget=999)


@pytest.mark.parametrize("obstacle", ["no checkpointing", "dynamic RoPE", "padded teacher"])
def test_a_group_is_split_if_its_memory_would_not_follow_the_budget(obstacle):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    model = make_model(**{"rope_parameters": rope} if obstacle == "dynamic RoPE" else {})
    teacher = make_model("bloom" if obstacle == "padded teacher" else "llama")
    mode = "off" if obstacle == "no checkpointing" else "auto"
    engine, _ = start("gkd", model, LONG_GROUP, teacher=teacher, gradient_checkpointing=mode)
    _, batch = start("sft", make_model(), LONG_GROUP)
    assert engine.policy.runner.plan.layout == "tree"
    assert len(engine.engine.split_batch(batch, 64)[0]) == 4


@pytest.mark.parametrize(("budget", "sizes"), [(100, [4, 4]), (99, [3, 3, 1, 1]), (200, [8])])
def test_questions_on_one_document_share_a_micro_batch(budget, sizes):
    ids = ([document] * 60 + [question] * 11 for question in range(3, 7) for document in (1, 2))
    rows = [[TokenSequence.of(each, [69, 70])] for each in ids]
    assert [len(group) for group in split_by_budget(rows, Layout.TREE, budget)] == sizes
