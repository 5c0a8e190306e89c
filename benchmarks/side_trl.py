"""Run the job with TRL's DPOTrainer. The options override TRL's own defaults."""

import tempfile
import time
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import DPOConfig, DPOTrainer

from job import read_request, write_result


class StepTimer(TrainerCallback):  # type: ignore[misc]
    def __init__(self) -> None:
        self.seconds: list[float] = []
        self._start = 0.0

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self._start = time.perf_counter()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.seconds.append(time.perf_counter() - self._start)


def main() -> None:
    job, options = read_request()
    micro_batch = options.pop("micro_batch", job.batch_size)
    model = AutoModelForCausalLM.from_pretrained(
        job.model, dtype=torch.float32, attn_implementation=options.pop("attention", None)
    )
    timer = StepTimer()
    with tempfile.TemporaryDirectory() as output:
        config = DPOConfig(
            output_dir=output,
            use_cpu=True,
            bf16=False,
            beta=job.beta,
            max_length=job.max_length,
            max_steps=job.steps,
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=job.batch_size // micro_batch,
            learning_rate=job.learning_rate,
            lr_scheduler_type="constant",
            train_sampling_strategy="sequential",
            seed=job.seed,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            **options,
        )
        # The adapter is drawn next, so both sides start from the same one.
        torch.manual_seed(job.seed)
        trainer = DPOTrainer(
            model=model,
            args=config,
            train_dataset=Dataset.from_list(job.rows()),
            processing_class=AutoTokenizer.from_pretrained(job.model),
            peft_config=LoraConfig(
                r=job.lora_r,
                lora_alpha=job.lora_alpha,
                target_modules="all-linear",
                task_type="CAUSAL_LM",
            ),
            callbacks=[timer],
        )
        trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    write_result(timer.seconds, losses)


if __name__ == "__main__":
    main()
