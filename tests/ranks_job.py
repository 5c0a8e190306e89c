"""The jobs of test_ranks.py, which runs this file under torchrun and imports it for one rank."""

import json
import os
import sys
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForSequenceClassification

import objectives_core as oc
from objectives_core import api
from objectives_core.distributed import grad_reducer
from objectives_core.distributed.dtensor import is_sharded
from objectives_core.models import memory
from objectives_core.testing.tiny import tiny_reward
from objectives_core.training.build import build_engine
from objectives_core.training.engine import Engine
from tiny import COMPLETIONS, PAIRS, PROMPTS, Echo, make_model, make_tokenizer, soon_stopping
from tiny_vlm import make_processor, make_vlm_model, picture

UNEVEN_LENGTHS = [{"prompt": "a", "completion": ""}, {"prompt": "b", "completion": "x" * 100}]
LABELLED = [row | {"label": n % 3 == 0} for n, row in enumerate(COMPLETIONS)]
TEXTS = [{"anchor": row["prompt"], "positive": row["chosen"]} for row in PAIRS]
HINTED = [{"prompt": row["prompt"], "privileged_context": row["chosen"]} for row in PAIRS]
PICTURED = [row | {"images": [picture(n)] * (n in (0, 4))} for n, row in enumerate(PAIRS)]
RESUMABLE = {"optimizer": "adamw", "learning_rate": 1e-3, "reference_sync": 2}
ONLINE = {"data": PROMPTS, "reward": tiny_reward}
# Five rows in batches of four leave a last batch of one row for two ranks. At a token budget of 45,
# the ranks also get different numbers of micro-batches.
JOBS = {
    "sft": {"data": UNEVEN_LENGTHS + COMPLETIONS[:3], "shuffle": False, "eval_data": COMPLETIONS},
    "dpo-hinge": {"data": PAIRS, "eval_data": PAIRS},
    "dpo-hinge lora": {"data": PAIRS, "lora": True, "gradient_checkpointing": "on"},
    "kto": {"data": LABELLED},
    "gkd": {"data": COMPLETIONS, "teacher": make_model(seed=1), "set": {"max_new_tokens": 4}},
    "block-diffusion": {"data": COMPLETIONS, "set": {"block_size": 4}},
    "grpo": ONLINE | {"set": {"max_new_tokens": 6, "num_generations": 4, "beta": 0.1}},
    "ppo": ONLINE | {"set": {"max_new_tokens": 6, "passes": 2}, "lora": True},
    "grpo episodes": {
        "data": [{"prompt": "Go.", "turns": n} for n in (3, 1, 2, 2, 4)],
        "set": {"max_new_tokens": 12, "num_generations": 2},
        "environment": Echo,
        "max_turn_tokens": 3,
        "steps": 2,
    },
    "grpo refilled": {
        "data": PROMPTS,
        "reward": lambda completion_ids: [sum(ids) % 2 for ids in completion_ids],
        "set": {"max_new_tokens": 4, "num_generations": 2, "dynamic_sampling": True},
        "steps": 2,
    },
    # With one row, the router loss is that of the same tokens on any number of ranks.
    "sft experts": {"data": COMPLETIONS, "batch_size": 1, "learning_rate": 0.05},
    "sft experts stored lora": {"data": COMPLETIONS, "batch_size": 1, "lora": True},
    "reward": {"data": PAIRS, "layout": "plain"},
    "dpo-hinge synced": {"data": PAIRS, "reference_sync": 1, "eval_data": PAIRS},
    "sdft lora": {
        "data": HINTED,
        "set": {"max_new_tokens": 4, "teacher_update_rate": 0.5},
        "lora": True,
    },
    "infonce": {"data": TEXTS, "eval_data": TEXTS, "set": {"temperature": 1}},
    "infonce experts": {
        "data": TEXTS,
        "set": {"temperature": 1},
        "token_budget": 1,
        "learning_rate": 0.05,
        "steps": 2,
    },
    "rmu+infonce+npo lora": {
        "data": {"rmu": COMPLETIONS[:3], "infonce": TEXTS, "npo": COMPLETIONS},
        "set": {"layer": 0, "temperature": 1},
        "lora": True,
    },
    # The tower trains, though a rank may get only rows without an image.
    "dpo-hinge images": {"data": PICTURED, "steps": 2, "shuffle": False, "layout": "plain"},
    # These read a bf16 checkpoint, which FSDP shards while it loads.
    "dpo-hinge stored": {"data": PAIRS, "eval_data": PAIRS},
    "dpo-hinge stored lora": {"data": PAIRS, "lora": True},
    "block-diffusion stored lora": {"data": COMPLETIONS, "set": {"block_size": 4}, "lora": True},
    "dpo-hinge stored synced lora": {"data": PAIRS, "lora": True, "reference_sync": 2},
    "rloo stored lora": {"data": PROMPTS, "set": {"max_new_tokens": 4}, "lora": True},
}

BUDGET_JOBS = ["dpo-hinge stored", "reward", "rloo stored lora"]


def bf16_checkpoint(model, folder):
    if not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0:
        model.bfloat16().save_pretrained(folder)
        make_tokenizer().save_pretrained(folder)
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
    return str(folder)


def train(job, output, **options):
    defaults = {"steps": 4, "batch_size": 4, "token_budget": 45, "optimizer": "sgd"}
    defaults |= {"learning_rate": 0.3, "schedule": "constant", "quiet": True, "device": "cpu"}
    defaults["precision"] = "fp32"
    experts = {"family": "mixtral", "num_local_experts": 4, "router_aux_loss_coef": 0.5}
    defaults["model"] = soon_stopping(
        tie_word_embeddings=True, **experts if "experts" in job else {}
    )
    if "stored" in job:
        defaults["model"] = bf16_checkpoint(defaults["model"], Path(f"{output} base"))
    if job.startswith("rloo"):
        config = make_model(num_labels=1, pad_token_id=1).config
        scorer = AutoModelForSequenceClassification.from_config(config)
        defaults["reward"] = bf16_checkpoint(scorer, Path(f"{output} rewards", "scorer"))
    defaults["tokenizer"] = make_tokenizer()
    if "images" in job:
        defaults |= {"model": make_vlm_model("llava"), "tokenizer": make_processor("llava")}
    return oc.train(job.split()[0], output=output, **defaults | JOBS[job] | options)


class CountShards(oc.Callback):
    def measure(self, step):
        sharded = [p for p in step.model.parameters() if is_sharded(p)]
        total = sum(p.numel() for p in sharded)
        return {"sharded": total, "local": sum(p.to_local().numel() for p in sharded)}


def error_of(job, output, **options):
    try:
        train(job, output, **options)
    except (oc.TrainingError, oc.UsageError) as error:
        return str(error)


def train_after_fitting_a_budget(job, output):
    """Measure the activations under FSDP, as on a GPU, with less free memory on rank 1."""
    runtimes, free = [], 2**24 // (1 + torch.distributed.get_rank())

    def build(*args):
        engine = build_engine(*args)
        runtimes.append(memory.fit_token_budget(engine.policy.runner, engine.dist))
        return engine

    with patch.object(api, "build_engine", build), patch.object(memory, "_free_bytes") as mock:
        mock.return_value = free
        train(job, output, parallel="fsdp")
    return runtimes[0].token_budget, runtimes[0].bytes_per_token


def failing_reward(prompts, completions):
    return tiny_reward(completions) if "Why?" not in prompts else 1 / 0


class ExitOnAllRanks(oc.Callback):
    def record(self, step):
        sys.exit(0)


class KillRankOne(oc.Callback):
    def measure(self, step):
        if os.environ["RANK"] == "1":
            os._exit(3)
        return {}


def main(folder):
    counts, original = [], Engine.split_batch

    def counting_split(engine, *args):
        by_rank = original(engine, *args)
        counts.append(len(by_rank[engine.dist.rank]))
        return by_rank

    Engine.split_batch = counting_split
    grad_reducer._BUCKET_ELEMENTS = 2000  # So that some buckets leave during backward.
    errors = {}
    for parallel in ("ddp", "fsdp"):
        for job in JOBS:
            train(job, folder / parallel / job, parallel=parallel, callback=CountShards)
        resumable = {"parallel": parallel} | RESUMABLE
        train("ppo", folder / parallel / "started_on_two", steps=3, save_every=3, **resumable)
        train("ppo", folder / parallel / "resumed_on_two", resume=True, **resumable)
        failing_options = {"parallel": parallel, "reward": failing_reward, "shuffle": False}
        errors[parallel] = error_of("grpo", folder / parallel / "broken", **failing_options)
    for job in ("dpo-hinge stored", "dpo-hinge stored lora"):
        train(job, folder / "bf16" / job, parallel="fsdp", precision="bf16", steps=2)
    rank, model = torch.distributed.get_rank(), make_model()
    for job in ("sft", "dpo-hinge lora"):
        train(job, folder / "trainer" / job, backend="transformers")
    errors["data"] = error_of("kto", folder / "a", data=LABELLED[:: 1 - 2 * rank])
    errors["weights"] = error_of("kto", folder / "b", model=make_model(seed=rank))
    errors["sharded"] = error_of(
        "kto", folder / "c", model=train("kto", folder / "d", parallel="fsdp").model
    )
    torch.manual_seed(rank)
    adapted = train("kto", folder / "e", model=get_peft_model(model, LoraConfig()), steps=1).model
    errors["adapter"] = sum(p.sum().item() for p in adapted.parameters() if p.requires_grad)
    with suppress(SystemExit):
        train("kto", folder / "exits", parallel="fsdp", callback=ExitOnAllRanks)
    budgets = {j: train_after_fitting_a_budget(j, folder / "budget" / j) for j in BUDGET_JOBS}
    report = {"micro_batches": counts, "errors": errors, "budgets": budgets}
    (folder / f"rank{rank}.json").write_text(json.dumps(report))
    train("sft", folder / "dies", parallel="fsdp", callback=KillRankOne)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
