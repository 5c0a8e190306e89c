"""The operations that a step cannot avoid, and the rate at which the machine could do them."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from objectives_core.contract.tokens import sequences_of
from objectives_core.kernels.cpu_matmul import matmul
from table import Benchmark

Scored = tuple[list[int], list[int]]
"""A sequence's ids, and the positions of its scored tokens."""


def scored_fields(batch: Any) -> dict[str, list[Scored]]:
    return {
        name: [(each.ids.tolist(), each.scored.tolist()) for each in sequences_of(field)]
        for name in ("chosen", "rejected", "completion")
        if (field := getattr(batch, name, None)) is not None
    }


def product_rate(device: str, dtype: torch.dtype) -> float:
    """Operations per second in a product that is large enough to reach the full rate."""
    rows, width = (8192, 8192) if device == "cuda" else (1024, 1024)
    left, right = (torch.randn(n, width, dtype=dtype, device=device) for n in (rows, width))
    seconds = list[float]()
    while len(seconds) < 3 or sum(seconds) < 0.5:
        start = time.perf_counter()
        matmul(left, right)[0, 0].item()
        seconds.append(time.perf_counter() - start)
    return 2 * rows * width**2 / statistics.median(seconds)


@dataclass(frozen=True)
class Counts:
    """Over the prefix tree of a whole batch, so that what sequences share counts once."""

    tokens: int
    pairs: int
    """Of a token and one that it attends to."""
    outputs: int
    """The tokens whose last state is read."""
    output_pairs: int

    @classmethod
    def of(cls, sequences: Sequence[Scored], score_head: bool) -> "Counts":
        nodes: dict[tuple[int, int], int] = {}
        depths, outputs = dict[int, int](), set[int]()
        for ids, scored in sequences:
            read = {len(ids) - 1} if score_head else {place - 1 for place in scored}
            node = -1
            for place in range(max(read, default=-1) + 1):
                node = nodes.setdefault((node, ids[place]), len(nodes))
                depths[node] = place + 1
                outputs.update([node] if place in read else [])
        return cls(len(nodes), sum(depths.values()), len(outputs), sum(depths[n] for n in outputs))


def forward_flops(config: Any, counts: Counts, rank: int, score_head: bool) -> list[int]:
    """Of a Llama: operations in its weights, its attention and its adapter."""
    width, inner, layers = config.hidden_size, config.intermediate_size, config.num_hidden_layers
    queries, keys = (
        config.head_dim * n for n in (config.num_attention_heads, config.num_key_value_heads)
    )
    # In the last layer, a token that is not read gives only its key and value.
    but_last = (layers - 1) * counts.tokens + counts.outputs
    linears = [(2, keys, layers * counts.tokens), (2, queries, but_last), (3, inner, but_last)]
    head = width * (1 if score_head else config.vocab_size) * counts.outputs
    return [
        2 * (sum(n * width * other * tokens for n, other, tokens in linears) + head),
        4 * queries * ((layers - 1) * counts.pairs + counts.output_pairs),
        2 * sum(n * rank * (width + other) * tokens for n, other, tokens in linears),
    ]


def step_flops(
    benchmark: Benchmark,
    sequences: Sequence[Scored],
    policy: Any,
    frozen: Sequence[Any],
    rank: int,
) -> float:
    """`policy` and `frozen` are configs. Backward is one product for each input that needs it."""
    counts, scoring = Counts.of(sequences, benchmark.score_head), benchmark.score_head
    weights, attention, adapter = forward_flops(policy, counts, rank * benchmark.lora, scoring)
    trained = (2 if benchmark.lora else 3) * weights + 3 * (attention + adapter)
    sampling = weights + attention if benchmark.max_new_tokens else 0
    return trained + sampling + sum(sum(forward_flops(each, counts, 0, scoring)) for each in frozen)
