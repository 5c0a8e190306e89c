"""Models with recurrent layers, attention sinks or fused experts, on a prefix tree."""

import copy
import re
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from peft import AutoPeftModelForCausalLM
from test_families import FAMILIES, LINEAR_ATTENTION
from test_vision import check_dpo as check_dpo_on_images
from transformers import AutoModelForCausalLM

import objectives_core as oc
from objectives_core.contract.tokens import TokenSequence, sequences_of
from objectives_core.kernels import delta_net
from objectives_core.models import mixers
from objectives_core.models.vision import ImagePlan
from objectives_core.tools.merge import merge_run
from support import assert_close, check_sft, flat_gradient, greedy_decode, start
from tiny import COMPLETIONS, make_model, nudged
from tiny_vlm import make_vlm

RECURRENT = ["qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "lfm2"]
RECURRENT += ["granitemoehybrid", "nemotron_h"]
DENSE = ("qwen3_5_text", "lfm2")


def remembering(family):
    """As initialised, a recurrent state fades within a few tokens, which would hide its loss."""
    grouped = {"linear_num_value_heads": 4} if family == "qwen3_5_moe_text" else {}
    model = make_model(family, **FAMILIES[family][1] | grouped)
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.data.fill_(-3)
    return model


@cache
def started(family):
    options = {"lora_experts": family not in DENSE, "lora_r": 3}
    engine, batch = start("sft", remembering(family), COMPLETIONS, lora=True, **options)
    nudged(engine.policy.module)
    return engine, batch


def branching(*forks):
    """Each sequence keeps some tokens of the one before it, and adds some of its own."""
    rng, ids, sequences = np.random.default_rng(0), [], []
    for kept, added in forks:
        ids = [*ids[:kept], *rng.integers(3, 250, added)]
        sequences.append(TokenSequence.of(ids, range(1, len(ids))))
    return sequences


# Forks of forks, forks a token apart, a branch of one token, a whole prefix, and other roots.
TREE = branching((0, 90), (70, 20), (80, 9), (81, 2), (70, 19), (75, 0), (2, 9), (0, 2), (0, 12))


@pytest.mark.parametrize("family", [*RECURRENT, "gpt_oss"])
def test_a_tree_with_many_forks_equals_the_models_own_forward(family):
    runner = started(family)[0].policy.runner
    assert runner.plan.layout == "tree"
    assert runner.plan.fused_layers
    assert runner.plan.carries_state == (family in RECURRENT)

    def with_gradient(logprobs):
        values = torch.cat(logprobs)
        (values @ torch.linspace(0, 0.1, len(values))).backward()
        return values.detach(), flat_gradient(runner.module)

    def own(sequence):
        ids = torch.tensor(sequence.ids)
        logits = runner.module(ids[None], use_cache=False).logits[0, :-1]
        return logits.log_softmax(-1).gather(1, ids[1:, None])[:, 0]

    expected = with_gradient(list(map(own, TREE)))
    for carries_state, checkpointing in [(True, "off"), (True, "on"), (False, "on")]:
        plan = replace(runner.plan, carries_state=carries_state)
        runtime = replace(runner.runtime, checkpointing=checkpointing)
        actual = with_gradient(replace(runner, plan=plan, runtime=runtime)(TREE))
        for pair in zip(actual, expected, strict=True):
            assert_close(*pair)


@pytest.mark.parametrize("family", [*RECURRENT, "gpt_oss"])
def test_sampling_equals_decoding_without_a_cache(family):
    engine, batch = started(family)
    policy = engine.policy
    assert policy.model.rollouts.native.kv_cache_decoder(policy.model)
    samples = policy.sample(batch.prompt, max_new_tokens=4, temperature=0)
    for sequence in sequences_of(samples):
        prompt = sequence.ids[: sequence.scored[0]].tolist()
        with torch.no_grad():
            assert sequence.targets.tolist() == greedy_decode(policy.module, prompt, 4)


@pytest.mark.parametrize("carries_state", [False, True])
def test_saved_activations_follow_the_rows_tokens_however_many_paths_it_has(carries_state):
    runner = started("qwen3_5_text")[0].policy.runner
    runner = replace(runner, plan=replace(runner.plan, carries_state=carries_state))

    def saved_bytes(sequences):
        sizes = {}

        def note(tensor):
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            kept = runner.forward_backbone(sequences)
        return sum(sizes.values()), len(kept[sequences[0]].states)

    wide, tokens = saved_bytes(branching((0, 153), *[(150, 3)] * 30))
    assert wide <= saved_bytes(branching((0, tokens + 1)))[0]


def test_a_delta_net_kernel_that_is_wrong_past_its_first_chunk_is_not_used(
    monkeypatch, capsys, tokenizer
):
    rule = delta_net._delta_rule

    def forgetting(*inputs):
        output, state = rule(*inputs)
        return output, state * (output.shape[2] < mixers.CHUNK)

    monkeypatch.setattr(delta_net, "_delta_rule", forgetting)
    engine, batch = start("sft", remembering("qwen3_5_text"), COMPLETIONS)
    assert "starting from a state changes their results" in capsys.readouterr().err
    monkeypatch.delattr(delta_net, "_delta_rule")
    check_sft(engine, batch, tokenizer)


def test_a_state_that_passes_no_gradient_is_not_carried(monkeypatch, capsys, tokenizer):
    update = mixers.ForkCache.update_recurrent_state
    monkeypatch.setattr(
        mixers.ForkCache, "update_recurrent_state", lambda c, x, *a: update(c, x.detach(), *a)
    )
    engine, batch = start("sft", remembering("qwen3_5_text"), COMPLETIONS)
    assert engine.policy.runner.plan.layout == "tree"
    assert "read a shared prefix for each branch" in capsys.readouterr().err
    check_sft(engine, batch, tokenizer)


def test_qwen3_5_takes_images_on_the_tree(tmp_path):
    engine, _ = check_dpo_on_images(make_vlm("qwen3_5", tmp_path, **LINEAR_ATTENTION))
    plan = engine.policy.runner.plan
    assert (plan.layout, plan.images, plan.carries_state) == ("tree", ImagePlan(), True)


@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_5_text"])
def test_bf16_on_a_bf16_base_is_near_float32(family):
    model, gradients = remembering(family).bfloat16(), []
    for precision in ("fp32", "bf16"):
        options = {"precision": precision, "lora": True, "lora_experts": family not in DENSE}
        engine, batch = start("sft", copy.deepcopy(model), COMPLETIONS, **options)
        nudged(engine.policy.module)
        engine.accumulate(batch, step=1)
        gradients.append(flat_gradient(engine.policy.module))
    assert torch.cosine_similarity(*gradients, 0) > 0.98


@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_5_moe_text", "nemotron_h"])
def test_an_adapter_on_experts_loads_in_peft_and_merges(family, tmp_path, tokenizer):
    for part in (remembering(family), tokenizer):
        part.save_pretrained(tmp_path / "base")
    options = {"data": COMPLETIONS, "steps": 1, "learning_rate": 0.02, "precision": "fp32"}
    run = oc.train(
        "sft", model=tmp_path / "base", output=tmp_path / "run", lora_experts=True, **options
    )
    trained = [p for name, p in run.model.named_parameters() if re.search(r"\.experts.*_B", name)]
    assert trained
    assert all(weight.any() for weight in trained)
    merge_run(str(run.output), str(tmp_path / "merged"))
    ids = torch.tensor(TREE[-1].ids)[None]
    for loaded in (
        AutoPeftModelForCausalLM.from_pretrained(run.output),
        AutoModelForCausalLM.from_pretrained(tmp_path / "merged"),
    ):
        assert_close(loaded(ids).logits, run.model(ids).logits)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({}, "no fused experts"),
        ({"lora": False}, "no effect without --lora"),
        ({"peft_config": "adapter_config.json"}, "all-experts"),
    ],
)
def test_lora_experts_is_refused_where_it_would_do_nothing(options, said):
    with pytest.raises(oc.UsageError, match=said):
        start("sft", make_model(), COMPLETIONS, lora_experts=True, **options)
