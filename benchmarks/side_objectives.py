"""Run the job with this project. The options override its defaults."""

import json
import tempfile
from pathlib import Path

import objectives_core as oc
from job import read_request, timed, write_result
from objectives_core.models.handle import Handle
from table import BENCHMARKS


def main() -> None:
    job, options = read_request()
    benchmark = BENCHMARKS[job.benchmark]
    hyperparameters, sampling = benchmark.hyperparameters, list[float]()
    samples: list[oc.Tokens] = []
    if benchmark.max_new_tokens:
        hyperparameters = hyperparameters | {"max_new_tokens": benchmark.max_new_tokens}
        options["reward"] = ["final_answer", "length_penalty"]
        Handle.sample = timed(Handle.sample, sampling, samples)  # type: ignore[method-assign]
    with tempfile.TemporaryDirectory() as output:
        run = oc.train(
            benchmark.objective,
            set=hyperparameters,
            model=job.model,
            teacher=job.teacher,
            data=job.rows(),
            output=output,
            device="cpu",
            precision="fp32",
            max_length=job.max_length,
            steps=job.steps,
            batch_size=job.batch_size,
            learning_rate=job.learning_rate,
            schedule="constant",
            warmup_steps=0,
            shuffle=False,
            seed=job.seed,
            lora=True,
            lora_r=job.lora_r,
            lora_alpha=job.lora_alpha,
            **options,
        )
    if job.rollouts:
        Path(job.rollouts).write_text(json.dumps([field.tolist() for field in samples]))
    seconds, losses = ([step[key] for step in run.metrics] for key in ("seconds", "loss"))
    write_result(seconds, losses, sampling)


if __name__ == "__main__":
    main()
