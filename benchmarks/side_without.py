"""Run the job with this project, after the patches that the option `patches` names."""

import json
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import side_objectives
from objectives_core.generation import sampling
from objectives_core.generation.kv_cache import StaticKVCacheDecoder

_start, _sample = StaticKVCacheDecoder.start, sampling.sample


def start_with_copies(decoder: Any, prompts: Sequence[Any], _pasts: Any = ()) -> Any:
    """Prefill each prompt once, and copy its keys and values to every row."""
    groups = sampling.group_by_prompt(prompts)
    _start(decoder, [replace(prompts[rows[0]], ids=prompts[rows[0]].ids[:-1]) for rows in groups])
    pasts = {row: decoder.past(number) for number, rows in enumerate(groups) for row in rows}
    return _start(decoder, prompts, [pasts[row] for row in range(len(prompts))])


def sample_to_the_end(decoder: Any, requests: Any, options: Any) -> Any:
    return _sample(decoder, requests, replace(options, pause_at=0))


PATCHES: dict[str, tuple[str, object]] = {
    "oneDNN": ("kernels.cpu_matmul.prefers_onednn", lambda: False),
    "the fused delta net": ("kernels.delta_net.is_delta_net", lambda _: False),
    "carried state": ("models.verify.self_check._add_carried_state", lambda _, plan: (plan, [])),
    "low-rank expert LoRA": ("kernels.lora_experts.is_supported", lambda *_: False),
    "packing": ("models.verify.self_check.packing_obstacle", lambda _: "it is turned off"),
    "shared prompts": ("generation.kv_cache.StaticKVCacheDecoder.start", start_with_copies),
    "whole groups": ("models.runner.Runner.exceeds_budget_safely", False),
    "refilling": ("generation.sampling.sample", sample_to_the_end),
    "skipping zero gradients": ("training.trainer.skippable_rows", lambda *_: frozenset()),
    "a large KV cache": ("generation.sampler._budget", lambda _: 1500),
}

if __name__ == "__main__":
    options = json.loads(sys.argv[2])
    for target, replacement in (PATCHES[name] for name in options.pop("patches")):
        patch(f"objectives_core.{target}", replacement).start()
    sys.argv[2] = json.dumps(options)
    side_objectives.main()
