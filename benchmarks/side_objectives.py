"""Run the job with this project. The options override its defaults."""

import json
import tempfile
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from transformers import AutoConfig, AutoTokenizer

import objectives_core as oc
import objectives_core.api
from breakdown import seconds_by_operation
from hints import Hints, with_templates
from necessary import product_rate, scored_fields, step_flops
from objectives_core.models.language_model import ModelView
from objectives_core.training.engine import Engine
from offline import load
from side import Entrant
from table import BENCHMARKS


class Watcher(oc.Callback):
    """Notes each batch, and after each step counts its necessary work and ends the turn."""

    def __init__(self, entrant: Entrant, profile: bool) -> None:
        self._entrant, split = entrant, Engine.split_batch
        self._profile = torch.profiler.profile() if profile else None

        def noting(engine: Engine, batch: Any, *others: Any) -> list[list[list[int]]]:
            self._engine, self._batch = engine, batch
            return split(engine, batch, *others)

        Engine.split_batch = noting  # type: ignore[method-assign, assignment]

    def record(self, step: oc.Step) -> None:
        self._entrant.end_turn(lambda: self._note(step.metrics["epoch"] <= 1))
        to_come = self._entrant.job.steps - len(self._entrant.measured.product_rates)
        if self._profile is not None and to_come == 1:
            self._profile.start()

    def _note(self, first_epoch: bool) -> None:
        job, measured, models = self._entrant.job, self._entrant.measured, self._engine.models
        if self._profile is not None and len(measured.product_rates) == job.steps - 1:
            self._profile.stop()
            measured.seconds_by_operation = seconds_by_operation(self._profile)
        fields = scored_fields(self._batch)
        advantage = getattr(self._batch, "advantage", torch.empty(0)).tolist()
        with open(job.batches, "a") as file:
            print(json.dumps(fields | {"advantage": advantage}), file=file)
        policy, *frozen = (model.runner.module.config for model in models.values())
        if policy.model_type == "llama":
            sequences = [each for field in fields.values() for each in field]
            frozen = frozen if first_epoch else []
            flops = step_flops(BENCHMARKS[job.benchmark], sequences, policy, frozen, job.lora_r)
            measured.necessary_flops.append(flops)
        dtype = self._engine.policy.runner.runtime.dtype
        measured.product_rates.append(product_rate(job.device, dtype))


def main() -> None:
    entrant = Entrant()
    job, options, benchmark = entrant.job, entrant.options, BENCHMARKS[entrant.job.benchmark]
    hyperparameters = benchmark.hyperparameters | options.pop("set", {})
    if benchmark.max_new_tokens:
        budget = benchmark.turns * benchmark.max_new_tokens
        hyperparameters = hyperparameters | {"max_new_tokens": budget}
        options.setdefault("reward", list(benchmark.rewards))
        ModelView.sample = entrant.as_sampling(ModelView.sample)  # type: ignore[method-assign]
    if job.device == "cuda":
        # So that a step's seconds cover the update, which the GPU may still be making.
        register_optimizer_step_post_hook(lambda *_: torch.cuda.synchronize())
    if benchmark.lora:
        options |= {"lora": True, "lora_r": job.lora_r, "lora_alpha": job.lora_alpha}
        options["peft_config"] = benchmark.adapter or None
    drawn = getattr(AutoConfig.from_pretrained(job.model), "drawn_at_random", False)
    tokenizer = job.model if drawn else None
    if benchmark.turns > 1:
        tokenizer = with_templates(AutoTokenizer.from_pretrained(job.model))
        options |= {"environment": Hints, "max_turns": benchmark.turns}
        options["max_turn_tokens"] = benchmark.max_new_tokens
    watcher = Watcher(entrant, options.pop("profile", False))
    with tempfile.TemporaryDirectory() as output:
        run = oc.train(
            benchmark.objective,
            set=hyperparameters,
            model=load(job, job.model, benchmark.score_head) if drawn else job.model,
            teacher=load(job, job.teacher, seed=1) if drawn and job.teacher else job.teacher,
            tokenizer=tokenizer,
            data=job.rows(),
            output=output,
            device=job.device,
            max_length=job.max_length,
            steps=job.steps,
            batch_size=job.batch_size,
            learning_rate=job.learning_rate,
            schedule="constant",
            warmup_steps=0,
            shuffle=False,
            seed=job.seed,
            callback=[watcher],
            **options,
        )
    entrant.measured.step_seconds = [step["seconds"] for step in run.metrics]
    entrant.measured.losses = [step["loss"] for step in run.metrics]
    entrant.measured.grad_norms = [step["grad_norm"] for step in run.metrics]
    entrant.finish()


if __name__ == "__main__":
    main()
