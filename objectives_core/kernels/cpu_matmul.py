"""Float32 matmuls through oneDNN, on the CPUs where torch's BLAS runs at half their rate.

torch multiplies float32 with MKL, which on an AMD CPU with AVX-512 reaches half of oneDNN's rate.
The choice goes by the CPU's name and not by a timing, so that a resumed run rounds as it did.
`mkldnn.matmul.fp32_precision = "bf16"` reaches the same kernels, but permits rounding to bf16.
"""

from functools import cache

import torch
from torch import Tensor

# With fewer multiplications, oneDNN's cost per call outweighs its rate.
_MIN_PRODUCTS = 2**20


@cache
def prefers_onednn() -> bool:
    backends = torch.backends
    if not (backends.mkl.is_available() and backends.mkldnn.is_available()):
        return False
    name = torch.cpu.get_capabilities().get("cpu_name", "")
    return "AMD" in name and backends.cpu.get_cpu_capability() == "AVX512"


def matmul(left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
    """`torch.mm`, for use without autograd."""
    if not _suits_onednn(left, right):
        return torch.mm(left, right, out=out)
    if not left.is_contiguous() and left.T.is_contiguous() and left.numel() > right.numel():
        product = _onednn(right.T, left.T).T  # The left operand is copied unless it is contiguous.
    else:
        product = _onednn(left, right)
    return product if out is None else out.copy_(product)


def add_matmul_(total: Tensor, left: Tensor, right: Tensor) -> Tensor:
    if _suits_onednn(left, right):
        return total.add_(matmul(left, right))
    return total.addmm_(left, right)


def _onednn(left: Tensor, right: Tensor) -> Tensor:
    # On any other strides, it falls back to a kernel that is a thousand times slower.
    weight = right.T if right.is_contiguous() else right.T.contiguous()
    product: Tensor = torch.ops.mkldnn._linear_pointwise(left, weight, None, "none", [], "")
    return product


def _suits_onednn(left: Tensor, right: Tensor) -> bool:
    return (
        left.is_cpu
        and left.dtype == right.dtype == torch.float32
        and left.numel() * right.shape[1] >= _MIN_PRODUCTS
        and prefers_onednn()
        and bool(torch.backends.mkldnn.enabled)
    )
