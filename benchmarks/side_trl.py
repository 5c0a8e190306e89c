"""Run the job with one of TRL's trainers. The options override TRL's own defaults."""

import json
import tempfile
import time
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    TrainerCallback,
)

from job import Job, read_request, timed, write_result
from objectives_online.scoring import final_answer, length_penalty
from table import BENCHMARKS


class StepTimer(TrainerCallback):  # type: ignore[misc]
    def __init__(self) -> None:
        self.seconds: list[float] = []
        self._start = 0.0

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self._start = time.perf_counter()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.seconds.append(time.perf_counter() - self._start)


def by_length(job: Job) -> list[dict[str, Any]]:
    """Each step keeps its rows, so its loss is the same, and micro-batches need less padding.

    The `batch_rebalance` sampler does the like, but also shuffles rows between steps.
    """
    rows, size = job.rows(), job.batch_size
    steps = (rows[start : start + size] for start in range(0, len(rows), size))
    return [row for step in steps for row in sorted(step, key=lambda row: len(str(row)))]


def correct(completions: list[Any], answer: list[Any], **_: Any) -> list[float | None]:
    return final_answer(completions, answer)


def brief(completions: list[Any], **_: Any) -> list[float]:
    return length_penalty()(completions)


def train_on_shared_rollouts(trainer: Any, job: Job, seconds: list[float]) -> None:
    """TRL samples, and is timed. It then trains on the other side's samples, so that the two
    updates do the same work and their losses can be compared."""
    sample = timed(trainer._generate_single_turn, seconds, [])
    shared = Path(job.rollouts or "")
    rollouts = json.loads(shared.read_text()) if shared.is_file() else []

    def replaced(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
        own, *rest = sample(*args, **kwargs)
        return rollouts.pop(0) if rollouts else own, *rest

    trainer._generate_single_turn = replaced


def main() -> None:
    job, options = read_request()
    benchmark = BENCHMARKS[job.benchmark]
    config_class = resolve_name(f"{benchmark.trainer}Config")
    trainer_class = resolve_name(f"{benchmark.trainer}Trainer")
    micro_batch = options.pop("micro_batch", job.batch_size)
    loading = {"dtype": torch.float32, "attn_implementation": options.pop("attention", None)}
    kind = AutoModelForSequenceClassification if benchmark.score_head else AutoModelForCausalLM
    models = {"model": kind.from_pretrained(job.model, **loading)}
    rows = by_length(job) if options.pop("by_length", False) else job.rows()
    if job.teacher:
        # TRL would leave the teacher filling a cache that nothing reads.
        teacher = AutoModelForCausalLM.from_pretrained(job.teacher, use_cache=False, **loading)
        models["teacher_model"] = teacher
        # GKDTrainer takes only whole conversations.
        rows = [
            {"messages": row.get("messages") or row["prompt"] + row["completion"]} for row in rows
        ]
    timer, sampling, more = StepTimer(), list[float](), dict[str, Any]()
    if benchmark.max_new_tokens:
        options |= {"max_completion_length": benchmark.max_new_tokens, "shuffle_dataset": False}
        more["reward_funcs"] = [correct, brief]
    else:
        options["max_length"] = job.max_length
    sequences = job.batch_size * int(benchmark.hyperparameters.get("num_generations", 1))
    with tempfile.TemporaryDirectory() as output:
        config = config_class(
            output_dir=output,
            use_cpu=True,
            bf16=False,
            max_steps=job.steps,
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=sequences // micro_batch,
            learning_rate=job.learning_rate,
            lr_scheduler_type="constant",
            train_sampling_strategy="sequential",
            seed=job.seed,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            **benchmark.hyperparameters,
            **options,
        )
        # The adapter is drawn next, so both sides start from the same one.
        torch.manual_seed(job.seed)
        trainer = trainer_class(
            **models,
            **more,
            args=config,
            train_dataset=Dataset.from_list(rows),
            processing_class=AutoTokenizer.from_pretrained(job.model),
            peft_config=LoraConfig(
                r=job.lora_r,
                lora_alpha=job.lora_alpha,
                target_modules="all-linear",
                # SEQ_CLS trains the score head in full.
                task_type="SEQ_CLS" if benchmark.score_head else "CAUSAL_LM",
            ),
            callbacks=[timer],
        )
        if benchmark.max_new_tokens:
            train_on_shared_rollouts(trainer, job, sampling)
        trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    write_result(timer.seconds, losses, sampling)


if __name__ == "__main__":
    main()
