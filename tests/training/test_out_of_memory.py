"""Wherever an allocation fails, the error says where, and what to lower."""

import weakref

import pytest
import torch
from transformers import AutoModelForCausalLM, PreTrainedModel

import objectives_core as oc
from objectives_core.checkpoint.manager import CheckpointManager
from objectives_core.data.dataset import TokenDataset
from objectives_core.distributed.context import DistContext
from objectives_core.generation.sampler import NativeSampler
from objectives_core.training import trainer
from objectives_core.training.out_of_memory import Phase, during
from tiny import PAIRS, PROMPTS


def on_a_gpu(*_, **__):
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")


def on_a_cpu(*_, **__):
    torch.empty(2**60, dtype=torch.uint8)  # More than any address space, so nothing is touched.


GRPO = {"objective": "grpo", "data": PROMPTS, "reward": lambda prompts: [0] * len(prompts)}
STEP = "in a forward or backward pass"


@pytest.mark.parametrize("fail", [on_a_gpu, on_a_cpu])
@pytest.mark.parametrize(
    ("owner", "name", "options", "message"),
    [
        (TokenDataset, "__init__", {}, "reading the data.*--stream"),
        (AutoModelForCausalLM, "from_pretrained", {}, "loading.*--lora.*--frozen-precision nf4"),
        (AutoModelForCausalLM, "from_pretrained", {"lora": True}, "loading.*Try --base-precision"),
        (NativeSampler, "generate", GRPO, "sampling.*--set max_new_tokens.*--batch-size"),
        (trainer, "check_loss", {}, f"{STEP}, at any token budget. Try a lower --max-length"),
        (torch.optim.AdamW, "step", {}, "optimizer step. Try --optimizer"),
        (CheckpointManager, "save", {"save_every": 1}, "saving.*--lora"),
        (PreTrainedModel, "save_pretrained", {}, "saving.*--lora"),
    ],
)
def test_train_names_the_phase_and_its_remedies(
    owner, name, options, message, fail, train, monkeypatch
):
    monkeypatch.setattr(owner, name, fail)
    with pytest.raises(oc.TrainingError, match=f"^Out of memory.*{message}") as raised:
        train(token_budget=32, **options)
    assert "alloc" in str(raised.value.__cause__)


def test_a_step_whose_evaluation_runs_out_of_memory_is_kept(train, monkeypatch, tmp_path):
    original = trainer.check_loss
    with monkeypatch.context() as patch:
        patch.setattr(
            trainer,
            "check_loss",
            lambda *a: original(*a) if torch.is_grad_enabled() else on_a_cpu(),
        )
        with pytest.raises(oc.TrainingError, match=r"while evaluating.*--max-length"):
            train(eval_data=PAIRS)
    assert (tmp_path / "run" / "checkpoints" / "step-000001").is_dir()
    assert "eval_loss" in train(eval_data=PAIRS, resume=True).metrics[0]


def test_eval_and_generate_name_only_their_own_flags(model_folder, monkeypatch):
    monkeypatch.setattr(NativeSampler, "generate", on_a_gpu)
    with pytest.raises(oc.TrainingError, match=r"sampling.*--max-new-tokens") as raised:
        oc.generate(model=model_folder, prompt="Hi")
    assert not any(f in str(raised.value) for f in ("--token-budget", "--lora", "--parallel"))
    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", on_a_gpu)
    with pytest.raises(oc.TrainingError, match=r"loading the models. Try --base-precision nf4"):
        oc.evaluate("dpo-sigmoid", model=model_folder, data=PAIRS)


def test_a_reward_that_runs_out_of_memory_is_named(train):
    def greedy(prompts):
        on_a_cpu()

    options = {"reward": greedy, "token_budget": 16, "set": {"max_new_tokens": 1}}
    with pytest.raises(oc.TrainingError, match=r"reward greedy.* Out of memory while sampling"):
        train(**GRPO | options)


def test_another_error_is_left_as_it_is(train, monkeypatch):
    monkeypatch.setattr(trainer, "check_loss", lambda *_: torch.ones(2) @ torch.ones(3))
    with pytest.raises(RuntimeError, match=r"^inconsistent tensor size"):
        train()


def test_a_failed_phase_frees_its_tensors_and_stays_on_its_own_rank():
    def work():
        activations = torch.ones(4)
        alive.append(weakref.ref(activations))
        on_a_gpu()

    alive = []
    with pytest.raises(torch.OutOfMemoryError) as raised, during(Phase.STEP):
        work()
    assert alive[0]() is None
    assert not DistContext(world_size=2).is_raised_on_all_ranks(raised.value)
