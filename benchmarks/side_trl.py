"""Run the job with one of TRL's trainers. The options override TRL's own defaults."""

import json
import sys
import tempfile
from contextlib import suppress
from functools import partial
from itertools import pairwise
from pkgutil import resolve_name
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from torch._dynamo.utils import calculate_time_spent
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    AutoProcessor,
    AutoTokenizer,
    BitsAndBytesConfig,
    Cache,
    TrainerCallback,
)
from transformers.generation.continuous_batching import PagedAttentionCache

from hints import Hints, with_templates
from job import Job
from objectives_core.kernels.cpu_matmul import prefers_onednn
from objectives_online.scoring import final_answer, length_penalty
from side import Entrant
from table import BENCHMARKS


class StepTimer(TrainerCallback):  # type: ignore[misc]
    def __init__(self, entrant: Entrant) -> None:
        self._entrant, self._start = entrant, 0.0

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self._start = self._clock()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self._entrant.measured.step_seconds.append(self._clock() - self._start)
        self._entrant.end_turn()

    def _clock(self) -> float:
        """It stands still while torch compiles, in whichever step that happens."""
        return self._entrant.now() - calculate_time_spent()["total_wall_time"]


def compile_layers(model: Any) -> None:
    """One compilation serves all layers and lengths, except in sampling, which stays as it is."""
    torch._dynamo.config.fail_on_recompile_limit_hit = True  # Or it would quietly give up.

    def either(own: Any, compiled: Any, *args: Any, **kwargs: Any) -> Any:
        sampling = any(isinstance(each, Cache | PagedAttentionCache) for each in kwargs.values())
        return (own if sampling else compiled)(*args, **kwargs)

    model.config.use_cache = False
    for layer in model.get_decoder().layers:
        layer.forward = partial(either, layer.forward, torch.compile(layer.forward, dynamic=True))
    if tower := getattr(model.base_model, "vision_model", None):
        for layer in tower.encoder.layers:  # Every tile has the same size.
            layer.forward = torch.compile(layer.forward)


class PastThePeak(Exception):
    pass


def stop_past_the_peak(trainer: Any, model: Any) -> None:
    """Memory is fullest as backward begins. Ending three layers into it can only favour TRL."""

    def stop(_: torch.Tensor) -> None:
        last_step = trainer.state.global_step + 1 == trainer.args.max_steps
        if last_step and trainer.accelerator.sync_gradients:
            raise PastThePeak

    def watch(_: Any, inputs: tuple[Any, ...]) -> None:
        if inputs[0].requires_grad:
            inputs[0].register_hook(stop)

    model.get_decoder().layers[-3:][0].register_forward_pre_hook(watch)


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


REWARDS = {"final_answer": correct, "length_penalty": brief}


def turns_of(ids: list[int], scored: list[int], eos: int) -> list[list[int]]:
    """Return the policy's turns, and close any that was cut off, as TRL does not."""
    starts = [0, *(n for n in range(1, len(scored)) if scored[n] > scored[n - 1] + 1), len(scored)]
    *earlier, last = ([ids[place] for place in scored[a:b]] for a, b in pairwise(starts))
    return [*(turn if turn[-1] == eos else [*turn, eos] for turn in earlier), last]


def train_on_shared_rollouts(trainer: Any, entrant: Entrant) -> None:
    """TRL samples each turn, and is timed. It then goes on from the other side's turn, so that the
    two do the same work and their losses can be compared."""
    sample, generate = trainer._generate_single_turn, entrant.as_sampling(trainer._generate)
    waiting: list[list[list[int]]] = []  # Of each rollout, the turns that are still to come.

    def replaced_turn(prompts: list[list[int]], *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        own, *rest = sample(prompts, *args, **kwargs)
        if len(own) != len(prompts) or not all(own):  # Continuous batching only logs its errors.
            raise SystemExit("TRL did not sample a completion for every prompt.")
        return [turns.pop(0) for turns in waiting if turns] if waiting else own, *rest

    def replaced(prompts: list[Any]) -> tuple[Any, ...]:
        shared = (entrant.shared_batch(trainer.state.global_step) or {}).get("completion", [])
        eos = trainer.processing_class.eos_token_id
        waiting[:] = [turns_of(ids, scored, eos) for ids, scored in shared]
        prompt_ids, completion_ids, mask, *rest = generate(prompts)
        for row, (ids, scored) in enumerate(shared):
            if prompt_ids[row] + completion_ids[row] != ids:
                raise SystemExit(f"The two sides' tokens differ in rollout {row}.")
            if mask:  # The policy did not write what `turns_of` added.
                mask[row] = [int(place in scored) for place in range(scored[0], len(ids))]
        return prompt_ids, completion_ids, mask, *rest

    trainer._generate_single_turn, trainer._generate = replaced_turn, replaced


def main() -> None:
    benchmark = BENCHMARKS[json.loads(sys.argv[1])["benchmark"]]
    # TRL imports a trainer only now, which is not timed.
    config_class = resolve_name(f"{benchmark.trainer}Config")
    trainer_class = resolve_name(f"{benchmark.trainer}Trainer")
    entrant = Entrant()
    job, options = entrant.job, entrant.options
    micro_batch = options.pop("micro_batch", job.batch_size)
    dtype = torch.bfloat16 if options.setdefault("bf16", False) else torch.float32
    is_cpu_float32 = job.device == "cpu" and dtype == torch.float32
    if options.pop("onednn", False) and is_cpu_float32 and prefers_onednn():
        # This permits bf16 products, but with no AMX it only moves float32 ones from MKL to oneDNN.
        torch.backends.mkldnn.matmul.fp32_precision = "bf16"  # type: ignore[attr-defined]
        if options.get("compile_layers"):  # Then it beats SDPA's kernel, which stays on MKL.
            options.setdefault("attention", "eager")
    loading = {"dtype": dtype, "attn_implementation": options.pop("attention", None)}
    if options.pop("nf4", False):
        loading["device_map"] = job.device
        loading["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
        )
    kind = AutoModelForSequenceClassification if benchmark.score_head else AutoModelForCausalLM
    if processor_option := options.pop("processor_option", {}):
        kind = AutoModelForImageTextToText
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
    more: dict[str, Any] = {}
    if not benchmark.lora and benchmark.trainer == "trl.DPO":
        models["ref_model"] = kind.from_pretrained(job.model, **loading)
    if options.pop("compile_layers", False):
        for model in models.values():
            compile_layers(model)
    adapter = LoraConfig(
        r=job.lora_r,
        lora_alpha=job.lora_alpha,
        target_modules="all-linear",
        # SEQ_CLS trains the score head in full.
        task_type="SEQ_CLS" if benchmark.score_head else "CAUSAL_LM",
        **benchmark.adapter,
    )
    if processor_option:  # Both sides leave the vision tower and its projector frozen.
        adapter.exclude_modules = r".*\.(vision_model|connector)\..*"
    if benchmark.max_new_tokens:
        options |= {"max_completion_length": benchmark.max_new_tokens, "shuffle_dataset": False}
        more["reward_funcs"] = [REWARDS[name] for name in benchmark.rewards]
    else:
        options["max_length"] = job.max_length
    reader = AutoProcessor if processor_option else AutoTokenizer
    tokenizer = reader.from_pretrained(job.model, **processor_option)
    if benchmark.turns > 1:
        tokenizer, more["environment_factory"] = with_templates(tokenizer), Hints
        options |= {
            "max_completion_length": job.max_length,  # It counts the tools' results too.
            "generation_kwargs": {"max_new_tokens": benchmark.max_new_tokens},
            "max_tool_calling_iterations": benchmark.turns - 1,
        }
    sequences = job.batch_size * int(benchmark.hyperparameters.get("num_generations", 1))
    with tempfile.TemporaryDirectory() as output:
        config = config_class(
            output_dir=output,
            use_cpu=job.device == "cpu",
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
            processing_class=tokenizer,
            peft_config=adapter if benchmark.lora else None,
            callbacks=[StepTimer(entrant)],
        )
        if benchmark.max_new_tokens:
            train_on_shared_rollouts(trainer, entrant)
        if job.widest_only:
            stop_past_the_peak(trainer, models["model"])
        with suppress(PastThePeak):
            trainer.train()
    logged = [entry for entry in trainer.state.log_history if "loss" in entry]
    entrant.measured.losses = [entry["loss"] for entry in logged]
    entrant.measured.grad_norms = [entry["grad_norm"] for entry in logged]
    entrant.finish()


if __name__ == "__main__":
    main()
