"""Choices that depend on the machine: device, precision and attention backends."""

import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from objectives_core.distributed.context import process_state
from objectives_core.errors import UsageError

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}

# Enough for the shapes of one micro-batch, which every layer repeats.
_ONEDNN_CACHE_CAPACITY = 128
# A smaller matmul speedup is lost to casts and to the operations that stay in float32.
_BF16_MIN_SPEEDUP = 1.5


def choose_device(requested: str) -> torch.device:
    if requested == "cuda" and not torch.cuda.is_available():
        raise UsageError("--device cuda: torch finds no CUDA device. Use --device cpu.")
    if requested != "cpu" and torch.cuda.is_available():
        if (device := process_state(cpu=False).device).type == "cuda":
            return torch.device("cuda", device.index or torch.cuda.current_device())
    elif requested == "auto" and torch.backends.mps.is_available():
        warn_runs_on_cpu("mps")
    return torch.device("cuda" if requested == "cuda" else "cpu")


def limit_onednn_caches() -> None:
    """Call before the first matmul on a CPU, which is when oneDNN and torch read these.

    Each keeps 1,024 kernels, one per shape. As token counts hardly repeat, those would fill half a
    gigabyte, and fragment as much again.
    """
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, str(_ONEDNN_CACHE_CAPACITY))


def warn_runs_on_cpu(device_type: str) -> None:
    name = "Apple's GPU (MPS)" if device_type == "mps" else f"The device {device_type}"
    _warn(f"{name} is not supported, so this runs on the CPU.")


def _warn(line: str) -> None:
    if os.environ.get("RANK", "0") == "0":
        logging.getLogger(__name__).warning(line)


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """Keep SDPA off cuDNN, which builds a graph for each shape, and our shapes hardly repeat.

    torch prefers it from Hopper on. Wrap backward too, as it may recompute a forward pass.
    """
    before = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(before)


def supports_dtype(dtype: torch.dtype, device: torch.device) -> bool:
    is_cuda_bf16 = device.type == "cuda" and dtype == torch.bfloat16
    return not is_cuda_bf16 or torch.cuda.is_bf16_supported(including_emulation=False)


def matmul_dtype(inputs: torch.Tensor) -> torch.dtype:
    """Return the dtype in which a matmul of `inputs` runs under the current autocast state."""
    kind = inputs.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else inputs.dtype


def to_device(array: np.ndarray | torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy an array to the device without synchronising with the GPU."""
    if isinstance(array, np.ndarray):
        array = torch.from_numpy(np.ascontiguousarray(array))
    return array.to(device, non_blocking=True)


def choose_precision(requested: str, device: torch.device, config: Any) -> str:
    """Resolve `--precision`. `auto` times a matmul of the model's hidden size in fp32 and bf16."""
    if not supports_dtype(torch.bfloat16, device):
        if requested == "bf16":
            raise UsageError("--precision bf16: this GPU does not have it. Use --precision fp32.")
        if requested == "auto":
            _warn("This GPU has no bf16, and fp16 is not supported, so it computes in float32.")
        return "fp32"
    if requested != "auto":
        return requested
    width = getattr(config.get_text_config(), "hidden_size", 1024)
    if width < 256:
        return "fp32"  # Matmuls this small are not the bottleneck.
    shape = (4096, width) if device.type == "cuda" else (256, min(width, 1024))
    seconds = {name: _time_product(*shape, dtype, device) for name, dtype in DTYPES.items()}
    return "bf16" if seconds["fp32"] > _BF16_MIN_SPEEDUP * seconds["bf16"] else "fp32"


def _time_product(rows: int, width: int, dtype: torch.dtype, device: torch.device) -> float:
    inputs = torch.ones(rows, width, dtype=dtype, device=device)
    weight = torch.ones(2 * width, width, dtype=dtype, device=device)
    times: list[float] = []
    while len(times) < 2 or (len(times) < 10 and sum(times) < 0.05):
        start = time.perf_counter()
        torch.nn.functional.linear(inputs, weight)
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - start)
    return min(times)
