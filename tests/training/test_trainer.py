"""The training loop: it equals a plain loop, evaluates, and survives a step that fails."""

import json
import math
from contextlib import contextmanager

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer

import objectives_core as oc
import plain
from objectives_core.models.runner import Runner
from support import (
    assert_close,
    metric_values,
    reward_with_flat_groups,
)
from tiny import COMPLETIONS, PAIRS, PROMPTS, make_model

IDS = torch.tensor([[5, 6, 7, 8]])


def test_steps_equal_a_plain_loop_with_a_short_last_batch(train, tokenizer):
    options = {"epochs": 2, "batch_size": 2, "shuffle": False, "token_budget": 30}
    options |= {"weight_decay": 0.5, "max_grad_norm": 0.3, "warmup_steps": 1}
    run = train("sft", model=make_model(), tokenizer=tokenizer, data=COMPLETIONS, **options)

    model, losses = make_model(), []
    matrices = [p for p in model.parameters() if p.ndim > 1]
    vectors = [p for p in model.parameters() if p.ndim == 1]
    adamw = torch.optim.AdamW(
        [{"params": matrices, "weight_decay": 0.5}, {"params": vectors, "weight_decay": 0}]
    )
    for offset, lr_factor in zip([0, 2, 4] * 2, [0.5, 1, 0.8, 0.6, 0.4, 0.2], strict=True):
        loss = plain.loss("sft", model, None, tokenizer, COMPLETIONS[offset : offset + 2])
        loss.backward()
        assert torch.nn.utils.clip_grad_norm_(model.parameters(), 0.3) > 0.3
        for group in adamw.param_groups:
            group["lr"] = 1e-2 * lr_factor
        adamw.step()
        adamw.zero_grad()
        losses.append(loss.item())

    assert_close(metric_values(run, "loss"), losses)
    assert_close(run.model(IDS).logits.detach(), model(IDS).logits, 1e-3)
    assert metric_values(run, "step") == [1, 2, 3, 4, 5, 6]
    assert metric_values(run, "epoch") == [0.4, 0.8, 1, 1.4, 1.8, 2]


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_the_loss_falls_and_the_saved_model_loads(train, lora, model_folder):
    run = train(steps=8, lora=lora)
    assert run.metrics[0]["loss"] == pytest.approx(math.log(2))
    assert run.metrics[-1]["loss"] < 0.3
    lines = (run.output / "metrics.jsonl").read_text().splitlines()
    assert [json.loads(line) for line in lines] == run.metrics

    loader = AutoPeftModelForCausalLM if lora else AutoModelForCausalLM
    loaded = loader.from_pretrained(run.output)
    assert torch.equal(loaded(IDS).logits, run.model(IDS).logits)
    assert loaded.get_output_embeddings().weight is loaded.get_input_embeddings().weight
    assert AutoTokenizer.from_pretrained(run.output).chat_template
    assert list(run.output.glob("*.safetensors"))

    # By default a run is evaluated against the model that it started from.
    by_default = oc.evaluate("dpo-sigmoid", model=run.output, data=PAIRS)
    explicit = oc.evaluate("dpo-sigmoid", model=run.output, data=PAIRS, reference=model_folder)
    assert by_default == explicit
    assert by_default["rewards/accuracies"] == 1


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_held_out_rows_are_evaluated_against_the_starting_model(
    train, lora, model_folder, tokenizer
):
    run = train(data=PAIRS[:3], eval_data=PAIRS[3:], steps=5, eval_every=2, lora=lora)
    assert [line["step"] for line in run.metrics if "eval_loss" in line] == [2, 4, 5]
    initial = AutoModelForCausalLM.from_pretrained(model_folder)
    expected = plain.loss("dpo-sigmoid", run.model, initial, tokenizer, PAIRS[3:])
    assert_close(run.metrics[-1]["eval_loss"], expected)


def test_a_run_is_reproducible_and_leaves_the_callers_model_and_rng_alone(train, tokenizer):
    model = make_model().train()
    before = {name: value.clone() for name, value in model.state_dict().items()}
    random_state = torch.get_rng_state()
    options = {"model": model, "tokenizer": tokenizer, "lora": True, "steps": 3}
    assert metric_values(train(folder="a", **options), "loss") == metric_values(
        train(folder="b", **options), "loss"
    )
    oc.evaluate("sft", model=model, tokenizer=tokenizer, data=COMPLETIONS)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert model.training
    assert all(parameter.requires_grad for parameter in model.parameters())
    assert model.state_dict().keys() == before.keys()
    assert all(torch.equal(value, before[name]) for name, value in model.state_dict().items())


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda total, bad: total / ~bad, "The loss is not finite on row 3"),
        (lambda total, bad: (total * ~bad).abs().sqrt(), "The gradient is not finite"),
    ],
)
def test_a_loss_or_gradient_that_is_not_finite_never_reaches_the_weights(
    train, spoil, message, tokenizer, tmp_path
):
    class NotFinite(type(oc.get("sft"))):
        def loss(self, batch, policy):
            total = policy.logprobs(batch.completion).sum(-1)
            return oc.Loss.per_row(spoil(total, batch.index == 2))

    model = make_model()
    with pytest.raises(oc.TrainingError, match=message):
        train(NotFinite, model=model, tokenizer=tokenizer, data=COMPLETIONS)
    assert torch.equal(model.lm_head.weight, make_model().lm_head.weight)
    assert not list((tmp_path / "run").iterdir())


def test_a_held_out_loss_that_is_not_finite_does_not_stop_the_run(train, capsys):
    class NotFinite(type(oc.get("sft"))):
        def loss(self, batch, policy):
            return oc.Loss.per_row(policy.logprobs(batch.completion).sum(-1) / (batch.index < 4))

    run = train(NotFinite, data=COMPLETIONS[:2], eval_data=COMPLETIONS)
    assert "Held-out data: The loss is not finite on row 5" in capsys.readouterr().err
    assert json.loads((run.output / "metrics.jsonl").read_text())["eval_loss"] is None
    assert (run.output / "model.safetensors").exists()


@contextmanager
def out_of_memory_above(max_tokens, monkeypatch):
    original = Runner.forward_packed

    def limited(self, ids, *rest, **options):
        if torch.is_grad_enabled() and len(ids) > max_tokens:
            raise torch.OutOfMemoryError
        return original(self, ids, *rest, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Runner, "forward_packed", limited)
        yield


@pytest.mark.parametrize("objective", ["dpo-sigmoid", "grpo-replay"])
def test_out_of_memory_halves_the_token_budget_and_retries_the_step(
    objective, train, monkeypatch, capsys
):
    options = {"optimizer": "sgd", "batch_size": 5, "steps": 3}
    if objective == "dpo-sigmoid":
        options |= {"eval_data": PAIRS[:2]}
    else:
        options |= {"data": PROMPTS, "reward": reward_with_flat_groups}
        options |= {"set": {"max_new_tokens": 3, "num_generations": 3, "beta": 0.1}}
    expected = train(objective, "expected", **options)
    with out_of_memory_above(60, monkeypatch):
        run = train(objective, **options)
    assert "made again with a token budget of 256" in capsys.readouterr().err
    for key in ("loss", "grad_norm"):
        assert_close(metric_values(run, key), metric_values(expected, key))
    assert_close(run.model.lm_head.weight.detach(), expected.model.lm_head.weight)
    if objective == "dpo-sigmoid":
        with (
            out_of_memory_above(45, monkeypatch),
            pytest.raises(oc.TrainingError, match="at any token budget"),
        ):
            train(objective, "never", **options)
