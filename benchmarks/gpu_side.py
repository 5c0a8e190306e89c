"""Run one part of the GPU benchmark: `python gpu_side.py JOB/SIDE DEVICE SCRATCH_FOLDER`.

It prints all that it has measured after each step, as it may be stopped at any time.
"""

import json
import sys
import tempfile
import time
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from transformers import AutoConfig

from gpu_jobs import JOBS, GpuJob, sevens
from necessary import product_rate, scored_fields, step_flops
from random_model import words, write_checkpoint
from side import peak_bytes
from table import DPO, GRPO

_LIBRARIES = ("torch", "transformers", "peft", "bitsandbytes", "trl", "liger-kernel")
_RANK, _ALPHA, _LEARNING_RATE = 16, 32, 1e-4


class Meter:
    """Times every side alike: from one optimizer update to the next. The first includes loading."""

    def __init__(self, device: str) -> None:
        self._device = device
        name = "A rehearsal on the CPU, with tiny models"
        if device == "cuda":
            name = torch.cuda.get_device_name()
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        found = (next(iter(distributions(name=library)), None) for library in _LIBRARIES)
        versions = ", ".join(f"{d.name} {d.version}" for d in found if d)
        self._measured: dict[str, Any] = {"machine": f"{name}; {versions}", "step_seconds": []}
        self._since = time.perf_counter()
        register_optimizer_step_post_hook(self._after_update)

    def _after_update(self, *_: Any) -> None:
        if self._device == "cuda":
            torch.cuda.synchronize()
        self._measured["step_seconds"].append(time.perf_counter() - self._since)
        self.report()
        self._since = time.perf_counter()

    def report(self, **more: Any) -> None:
        peak = {"resident": peak_bytes("cpu")}
        if self._device == "cuda":
            peak = {"allocated": peak_bytes("cuda"), "reserved": torch.cuda.max_memory_reserved()}
        print(f"\nMEASURED {json.dumps(self._measured | {'peak': peak} | more)}", flush=True)


def noting_batches() -> list[Any]:
    """Return a list that gets the batch of each update, whose work is counted after the run."""
    from objectives_core.training.engine import Engine

    split, latest, batches = Engine.split_batch, list[Any](), list[Any]()

    def noting(engine: Engine, batch: Any, *others: Any) -> list[list[list[int]]]:
        latest[:] = [batch]
        return split(engine, batch, *others)

    Engine.split_batch = noting  # type: ignore[method-assign, assignment]
    register_optimizer_step_post_hook(lambda *_: batches.extend(latest))
    return batches


def necessary_flops(job: GpuJob, model: str, batch: Any) -> float:
    config = AutoConfig.from_pretrained(model)
    sequences = [each for field in scored_fields(batch).values() for each in field]
    benchmark, frozen = (GRPO, []) if job.generations else (DPO, [config])
    return step_flops(benchmark, sequences, config, frozen, _RANK)


def with_objectives(job: GpuJob, side: str, model: str, device: str, output: str) -> list[Any]:
    import objectives_core as oc

    options: dict[str, Any] = {"kernels": "on" if side == "kernels-on" else "auto"}
    options["gradient_checkpointing"] = "on" if job.checkpointing else "auto"
    if job.generations:
        sampling = {"num_generations": job.generations, "max_new_tokens": job.reply[1], "beta": 0}
        options |= {"reward": sevens, "set": sampling}
    run = oc.train(
        "grpo" if job.generations else "dpo-sigmoid",
        model=model,
        data=job.rows(words(job.shape)),
        output=output,
        device=device,
        precision="bf16" if _has_bf16(device) else "fp32",
        base_precision=job.base_precision,
        lora=True,
        lora_r=_RANK,
        lora_alpha=_ALPHA,
        steps=job.steps,
        batch_size=job.batch_size,
        learning_rate=_LEARNING_RATE,
        schedule="constant",
        warmup_steps=0,
        shuffle=False,
        **options,
    )
    return run.metrics


def with_trl(job: GpuJob, side: str, model: str, device: str, output: str) -> list[Any]:
    """TRL has activation checkpointing only with its defaults, or if the job asks for it."""
    import trl
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

    dtype = torch.bfloat16 if _has_bf16(device) else torch.float32
    loading: dict[str, Any] = {"dtype": dtype, "device_map": device}
    if job.base_precision == "nf4":
        loading["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_compute_dtype=dtype,
        )
    rows = job.batch_size * (job.generations or 1)
    small = device == "cuda" and torch.cuda.mem_get_info()[1] < 60e9
    accumulation = min(rows, job.trl_micro_batches * (4 if small else 1))
    options: dict[str, Any] = {"use_liger_kernel": "liger" in side}
    if side != "trl-defaults":
        options["activation_checkpointing"] = job.checkpointing
    config_class, trainer_class, more = trl.DPOConfig, trl.DPOTrainer, {}
    if job.generations:
        config_class, trainer_class, more = (
            trl.GRPOConfig,
            trl.GRPOTrainer,
            {"reward_funcs": sevens},
        )
        options |= {"num_generations": job.generations, "max_completion_length": job.reply[1]}
        options |= {"beta": 0, "shuffle_dataset": False}
        options["use_transformers_continuous_batching"] = "continuous" in side
    config = config_class(
        output_dir=output,
        use_cpu=device == "cpu",
        bf16=_has_bf16(device),
        max_steps=job.steps,
        per_device_train_batch_size=rows // accumulation,
        gradient_accumulation_steps=accumulation,
        learning_rate=_LEARNING_RATE,
        lr_scheduler_type="constant",
        train_sampling_strategy="sequential",
        seed=0,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **options,
    )
    loaded = AutoModelForCausalLM.from_pretrained(model, **loading)
    torch.manual_seed(0)  # The adapter is drawn next.
    trainer = trainer_class(
        model=loaded,
        args=config,
        train_dataset=Dataset.from_list(job.rows(words(job.shape))),
        processing_class=AutoTokenizer.from_pretrained(model),
        peft_config=LoraConfig(
            r=_RANK, lora_alpha=_ALPHA, target_modules="all-linear", task_type="CAUSAL_LM"
        ),
        **more,
    )
    trainer.train()
    return [line for line in trainer.state.log_history if "loss" in line]


def _has_bf16(device: str) -> bool:
    return device == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


def main(part: str, device: str, scratch: str) -> None:
    name, side = part.split("/")
    job = JOBS[name] if device == "cuda" else JOBS[name].tiny()
    model, meter = write_checkpoint(job.shape, Path(scratch, job.shape), device), Meter(device)
    is_trl = side.startswith("trl")
    train, batches = (with_trl, []) if is_trl else (with_objectives, noting_batches())
    with tempfile.TemporaryDirectory() as output:
        lines = train(job, side, model, device, output)
    found: dict[str, Any] = {key: [line[key] for line in lines] for key in ("loss", "grad_norm")}
    if batches:
        found["necessary_flops"] = [necessary_flops(job, model, batch) for batch in batches]
        dtype = torch.bfloat16 if _has_bf16(device) else torch.float32
        found["product_rate"] = product_rate(device, dtype)
    meter.report(**found)


if __name__ == "__main__":
    main(*sys.argv[1:])
