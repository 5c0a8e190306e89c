"""The sampler `vllm:URL`, which draws completions from a stock `vllm serve`."""

from objectives_core import Sampler, hookimpl
from objectives_vllm.sampler import VLLMSampler

__all__ = ["VLLMSampler"]


@hookimpl
def samplers() -> list[type[Sampler]]:
    return [VLLMSampler]
