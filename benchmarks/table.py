"""The benchmarks as data: each one's job, sides and targets."""

from dataclasses import dataclass, field
from typing import Any

OURS, DEFAULTS = "objectives", "defaults"
# What this project asks of glibc by itself.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}
LEAN = {"micro_batch": 1, "activation_checkpointing": False}


@dataclass(frozen=True)
class Side:
    label: str
    script: str = "side_trl.py"
    options: dict[str, Any] = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Benchmark:
    objective: str
    trainer: str
    """TRL's classes, less the `Trainer` or `Config` at the end."""
    hyperparameters: dict[str, float] = field(default_factory=dict)
    """Both libraries know them by these names."""
    teacher: str | None = None
    score_head: bool = False
    max_new_tokens: int | None = None
    """Set if the objective samples."""
    tuned: dict[str, Side]
    """Which is fastest depends on the machine, so the fastest that runs counts."""
    speed_over_tuned: float
    speed_over_defaults: float | None = None
    memory_of_defaults: float

    def sides(self) -> dict[str, Side]:
        ours = Side("objectives", "side_objectives.py")
        return {OURS: ours, **self.tuned, DEFAULTS: Side("TRL defaults")}


def tuned(variant: str = "", **options: Any) -> dict[str, Side]:
    label = f"TRL tuned, {variant}" if variant else "TRL tuned"
    return {variant or "tuned": Side(label, options=LEAN | options, environment=KEEP_FREED_MEMORY)}


COMMON_VARIANTS = (
    tuned()
    # Larger matrix products, at the price of padding.
    | tuned("micro-2", micro_batch=2, by_length=True)
    | tuned("eager", attention="eager")
    | tuned("compiled", torch_compile=True)
)

BENCHMARKS = {
    "dpo": Benchmark(
        objective="dpo-sigmoid",
        trainer="trl.DPO",
        hyperparameters={"beta": 0.1},
        tuned=tuned() | tuned("unpadded", pad_to_multiple_of=None),
        speed_over_tuned=1.8,
        speed_over_defaults=5,
        memory_of_defaults=0.4,
    ),
    "sft": Benchmark(
        objective="sft",
        trainer="trl.SFT",
        # `packing` moves rows between steps, which makes it another job. These pack within a step.
        tuned=COMMON_VARIANTS
        | tuned("padding-free-2", micro_batch=2, padding_free=True)
        | tuned("padding-free-4", micro_batch=4, padding_free=True)
        | tuned("padding-free-8", micro_batch=8, padding_free=True),
        speed_over_tuned=1.3,
        memory_of_defaults=0.6,
    ),
    "reward": Benchmark(
        objective="reward",
        trainer="trl.Reward",
        score_head=True,
        tuned=COMMON_VARIANTS,
        speed_over_tuned=1.8,
        memory_of_defaults=0.6,
    ),
    "gkd": Benchmark(
        objective="gkd",
        trainer="trl.experimental.gkd.GKD",
        hyperparameters={"lmbda": 0.0, "beta": 0.5, "temperature": 1.0},
        teacher="HuggingFaceTB/SmolLM2-360M-Instruct",
        # GKDTrainer refuses `padding_free` and `packing`, and has no chunked loss.
        tuned=COMMON_VARIANTS,
        speed_over_tuned=1.5,
        memory_of_defaults=0.5,
    ),
    "grpo": Benchmark(
        objective="grpo",
        trainer="trl.GRPO",
        hyperparameters={"num_generations": 8},
        max_new_tokens=64,
        # Micro-batches count completions. Sampling always takes the whole step's at once.
        tuned=tuned(micro_batch=4) | tuned("micro-1") | tuned("micro-8", micro_batch=8),
        speed_over_tuned=2,
        memory_of_defaults=0.5,
    ),
}
