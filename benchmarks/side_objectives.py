"""Run the job with this project. The options override its defaults."""

import tempfile

import objectives_core as oc
from job import read_request, write_result
from table import BENCHMARKS


def main() -> None:
    job, options = read_request()
    benchmark = BENCHMARKS[job.benchmark]
    with tempfile.TemporaryDirectory() as output:
        run = oc.train(
            benchmark.objective,
            set=benchmark.hyperparameters,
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
    write_result([step["seconds"] for step in run.metrics], [step["loss"] for step in run.metrics])


if __name__ == "__main__":
    main()
