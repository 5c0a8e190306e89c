"""The benchmarks as data: each one's job, sides and targets."""

from dataclasses import dataclass, field, replace
from typing import Any

OURS, AUTO, TUNED, DEFAULTS = "objectives", "auto", "tuned", "defaults"
PLAIN, PLAIN_BF16 = "plain", "plain-bf16"
# What this project asks of glibc and oneDNN by itself.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}
SMALL_CACHES = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "128", "LRU_CACHE_CAPACITY": "128"}
LEAN = {"micro_batch": 1, "activation_checkpointing": False, "onednn": True}
# With small pages and prefill in chunks, a group's later requests find its prompt in the cache.
# On a CPU each request attends to the keys of all that run with it, so few run at a time.
_PAGES = {"page_size": 16, "num_blocks": 768, "max_batch_tokens": 128, "max_requests_per_batch": 16}
CONTINUOUS = {
    "use_transformers_continuous_batching": True,
    "transformers_continuous_batching_config": _PAGES,
}


@dataclass(frozen=True)
class Side:
    label: str
    script: str = "side_trl.py"
    options: dict[str, Any] = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict)


WITHOUT_TRL = {
    OURS: Side("objectives", "side_objectives.py", {"precision": "fp32"}),
    AUTO: Side("objectives, auto", "side_objectives.py", {"precision": "auto"}),
    PLAIN: Side("plain", "side_plain.py", {"bf16": False}),
    PLAIN_BF16: Side("plain, bf16", "side_plain.py", {"bf16": True}),
}


@dataclass(frozen=True, kw_only=True)
class Benchmark:
    title: str
    file: str
    objective: str
    trainer: str
    """TRL's classes, less the `Trainer` or `Config` at the end."""
    hyperparameters: dict[str, float] = field(default_factory=dict)
    """Both libraries know them by these names."""
    lora: bool = True
    bf16: bool = False
    """Every side computes in bf16, and not in float32."""
    batch_size: int = 8
    steps: int = 5
    """How many steps of an epoch are timed."""
    epochs: int = 1
    """With several epochs, the whole run is timed, and it has no warm-up."""
    teacher: str | None = None
    score_head: bool = False
    family: str | None = None
    """Unless --model is given, a random model of this family is trained."""
    adapter: dict[str, Any] = field(default_factory=dict)
    """Further options of peft's LoraConfig, for every side."""
    max_new_tokens: int | None = None
    """Set if the objective samples. In an episode, it is for each turn."""
    rewards: tuple[str, ...] = ()
    turns: int = 1
    """With several, the job plays the episodes of hints.py."""
    prompt_tokens: tuple[int, int] | None = None
    """Only the file's prompts of such a length are used."""
    tuned: dict[str, Side]
    """`tuned` was the fastest in trials. Of those that are run, the fastest counts."""
    speed_over_tuned: float
    speed_over_defaults: float | None = None
    memory_of_tuned: float | None = None
    memory_of_defaults: float | None = None
    necessary_share: float | None = 0.8

    def sides(self) -> dict[str, Side]:
        sides = WITHOUT_TRL | self.tuned | {DEFAULTS: Side("TRL defaults")}
        if self.turns > 1:
            del sides[PLAIN], sides[PLAIN_BF16]  # They play no episodes.
        if self.bf16:
            del sides[AUTO], sides[PLAIN_BF16]
            for name, side in sides.items():
                more = {"precision": "bf16"} if name == OURS else {"bf16": True}
                sides[name] = replace(side, options=side.options | more)
        return sides


def tuned(variant: str = "", **options: Any) -> dict[str, Side]:
    label = f"TRL tuned, {variant}" if variant else "TRL tuned"
    environment = KEEP_FREED_MEMORY | SMALL_CACHES
    return {variant or TUNED: Side(label, options=LEAN | options, environment=environment)}


def variants(**fastest: Any) -> dict[str, Side]:
    return (
        tuned(**fastest)
        # Larger matrix products, at the price of padding.
        | tuned("micro-2", **fastest | {"micro_batch": 2, "by_length": True})
        | tuned("eager", **fastest | {"attention": "eager"})
        | tuned("sdpa", **fastest | {"attention": "sdpa"})
        | tuned("compiled", **fastest | {"compile_layers": False, "torch_compile": True})
        | tuned("compiled-layers", **fastest | {"compile_layers": True})
        | tuned("mkl", **fastest | {"onednn": False})
        | tuned("uncompiled", **fastest | {"compile_layers": False})
    )


def sampling_variants(**fastest: Any) -> dict[str, Side]:
    """Micro-batches count completions. Sampling always takes the whole step's at once."""
    sides = variants(**fastest)
    for size in (1, 2, 4, 8):
        sides |= tuned(f"micro-{size}", **fastest | {"micro_batch": size})
    static = tuned("static-cache", **fastest, cache_implementation="static")
    return sides | static | tuned("continuous", **fastest | CONTINUOUS)


def no_loss(recorded: float) -> float:
    """The target of a job that must hold its recorded speed-up, to within the noise of a tenth."""
    return round(0.9 * recorded, 2)


DPO = Benchmark(
    title="DPO, dialogues",
    file="hh_helpful_train.jsonl",
    objective="dpo-sigmoid",
    trainer="trl.DPO",
    hyperparameters={"beta": 0.1},
    tuned=variants(compile_layers=True),
    speed_over_tuned=no_loss(2.22),
    memory_of_defaults=0.25,
)
RECENT = replace(DPO, file="qa_pairs.jsonl", tuned=variants(), speed_over_tuned=2.2)
GRPO = Benchmark(
    title="GRPO",
    file="gsm8k_train.jsonl",
    objective="grpo",
    trainer="trl.GRPO",
    hyperparameters={"num_generations": 8},
    max_new_tokens=64,
    rewards=("final_answer", "length_penalty"),
    tuned=sampling_variants(micro_batch=4, compile_layers=True),
    speed_over_tuned=3.5,
    necessary_share=None,
)

BENCHMARKS = {
    "dpo": replace(DPO, speed_over_defaults=5),
    "dpo-long-prompts": replace(
        DPO, title="DPO, long prompts", file="qa_pairs.jsonl", speed_over_tuned=no_loss(2.5)
    ),
    "dpo-qwen3.5": replace(
        RECENT,
        title="DPO, long prompts, Qwen3.5's shape",
        family="qwen3_5_text",
        adapter={"exclude_modules": []},
    ),
    "dpo-gpt-oss": replace(
        RECENT,
        title="DPO, long prompts, gpt-oss's shape",
        family="gpt_oss",
        adapter={"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]},
    ),
    "dpo-long-answers": replace(
        DPO,
        title="DPO, long answers",
        file="dpo_en_demo.json",
        speed_over_tuned=1.8,
    ),
    "dpo-full": replace(
        DPO,
        title="DPO, full tuning",
        lora=False,
        speed_over_tuned=2.2,
        memory_of_defaults=0.4,
    ),
    "dpo-epochs": replace(
        DPO,
        title="DPO, three epochs",
        steps=2,
        epochs=3,
        # The whole run is timed. On dialogues, compiling took 40 s and saved 1 s a step.
        tuned=variants(precompute_ref_log_probs=True) | tuned("no-precompute"),
        speed_over_tuned=no_loss(2.48),
    ),
    "dpo-bf16": replace(
        DPO,
        title="DPO, dialogues, bf16",
        bf16=True,
        speed_over_tuned=2.2,
        memory_of_defaults=None,
        necessary_share=None,
    ),
    "reward": Benchmark(
        title="Reward model",
        file="hh_helpful_train.jsonl",
        objective="reward",
        trainer="trl.Reward",
        score_head=True,
        tuned=variants(compile_layers=True),
        speed_over_tuned=1.8,
        memory_of_defaults=0.6,
    ),
    "sft": Benchmark(
        title="SFT",
        file="alpaca_en_demo.json",
        objective="sft",
        trainer="trl.SFT",
        # `packing` moves rows between steps, which makes it another job. These pack within a step.
        tuned=variants(compile_layers=True)
        | tuned("padding-free-2", micro_batch=2, padding_free=True)
        | tuned("padding-free-4", micro_batch=4, padding_free=True)
        | tuned("padding-free-8", micro_batch=8, padding_free=True),
        speed_over_tuned=1.3,
        memory_of_defaults=0.6,
    ),
    "gkd": Benchmark(
        title="GKD",
        file="alpaca_en_demo.json",
        objective="gkd",
        trainer="trl.experimental.gkd.GKD",
        hyperparameters={"lmbda": 0.0, "beta": 0.5, "temperature": 1.0},
        teacher="HuggingFaceTB/SmolLM2-360M-Instruct",
        # GKDTrainer refuses `padding_free` and `packing`, and has no chunked loss.
        tuned=variants(compile_layers=True),
        speed_over_tuned=1.5,
        memory_of_defaults=0.5,
    ),
    "grpo": replace(GRPO, memory_of_defaults=0.5, necessary_share=0.8),
    "grpo-long-prompts": replace(
        GRPO,
        title="GRPO, long prompts",
        file="qa_pairs.jsonl",
        prompt_tokens=(500, 800),
        rewards=("length_penalty",),
        batch_size=2,
        tuned=sampling_variants(micro_batch=2, compile_layers=True),
        speed_over_tuned=7,
        memory_of_tuned=1,
    ),
    "grpo-episodes": replace(
        GRPO,
        title="GRPO, four turns",
        turns=4,
        max_new_tokens=16,
        rewards=(),
        batch_size=2,
        speed_over_tuned=4,
    ),
}
