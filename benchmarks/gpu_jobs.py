"""The GPU benchmark's jobs, on models with random weights and on generated rows."""

import random
from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True)
class GpuJob:
    """LoRA on every linear layer. Lengths are in tokens, drawn evenly between two bounds."""

    shape: str
    steps: int
    batch_size: int
    prompt: tuple[int, int]
    reply: tuple[int, int]
    generations: int = 0
    """Rollouts for each prompt, in GRPO. Random weights hardly ever stop before the limit."""
    base_precision: str = "auto"
    checkpointing: bool = False
    trl_micro_batches: int = 1
    """The fewest in which TRL's activations should fit on a GPU of 80 GB."""
    has_targets: bool = False

    def tiny(self) -> "GpuJob":
        return replace(self, shape="tiny", steps=4, prompt=(8, 16), reply=(4, 8))

    def rows(self, vocabulary: list[str]) -> list[dict[str, str]]:
        rng = random.Random(0)

        def text(bounds: tuple[int, int]) -> str:
            return "".join(f" {word}" for word in rng.choices(vocabulary, k=rng.randint(*bounds)))

        replies = () if self.generations else ("chosen", "rejected")
        return [
            {"prompt": text(self.prompt)} | {name: text(self.reply) for name in replies}
            for _ in range(self.steps * self.batch_size)
        ]


WARM_UP_STEPS = 2
SPEED_OVER_TRL, NECESSARY_SHARE = 2, 0.5
_DPO = GpuJob("tinyllama-1.1b", 10, 8, prompt=(64, 512), reply=(32, 384), has_targets=True)
_GRPO = replace(_DPO, steps=7, batch_size=4, prompt=(64, 256), reply=(128, 128), generations=8)
# With EOS, a pair of 512-token sequences.
_PAIR_ON_8B = GpuJob("llama-3-8b", 7, 1, prompt=(256, 256), reply=(255, 255), checkpointing=True)
JOBS = {
    "dpo": _DPO,
    "grpo": _GRPO,
    "dpo-8b": replace(_DPO, shape="llama-3-8b", steps=7, trl_micro_batches=4),
    "grpo-8b": replace(_GRPO, shape="llama-3-8b", trl_micro_batches=4),
    "qlora": replace(_PAIR_ON_8B, base_precision="nf4"),
    "bf16-base": replace(_PAIR_ON_8B, base_precision="bf16"),
}


def sevens(completions: list[str], **_: Any) -> list[float]:
    """A reward that costs nothing, and differs within a group."""
    return [float(text.count("7")) for text in completions]
