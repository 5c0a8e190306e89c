"""Hold a frozen model's weights in less memory."""

from importlib.util import find_spec
from typing import Any

import torch
from torch import nn

from objectives_core.errors import UsageError


def check_available(precision: str) -> None:
    if precision == "int8" and find_spec("torchao") is None:
        raise UsageError("--frozen-precision int8 needs torchao. Run: pip install torchao")


def lower(module: Any, precision: str) -> None:
    """Norms, biases and buffers such as RoPE's frequencies stay in float32."""
    if precision == "bf16":
        for parameter in (p for p in module.parameters() if p.ndim > 1):
            parameter.data = parameter.data.to(torch.bfloat16)
        return
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    # The chunked head reads its weight itself.
    head = module.get_output_embeddings()
    layers = {part for part in module.modules() if type(part) is nn.Linear and part is not head}
    if not layers:
        raise UsageError(f"{type(module).__name__} has no linear layer to quantise. Use bf16.")
    config = Int8WeightOnlyConfig(set_inductor_config=False)
    quantize_(module, config, filter_fn=lambda part, _: part in layers)
