"""x @ weight.T + bias for a constant weight, by the quickest route that torch has on a CPU."""

import os
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from tripet.backends.plain.ops import Affine
from tripet.numerics.precisions import Precision
from tripet.numerics.torch_state import exact_arithmetic

_LARGEST_UNPACKED = {"AVX2": 2**18}
"""The most values in a weight that is not packed. Without AVX-512, oneDNN is no faster than MKL on these."""


class CpuAffine:
    """An FP32 product and its gradient, without autograd. The number of rows should be one from `padded_count`."""

    def __init__(self, weight: Tensor, bias: Tensor | None, precision: Precision) -> None:
        is_large = weight.numel() > _LARGEST_UNPACKED.get(torch.backends.cpu.get_cpu_capability(), 0)
        make = _packed_affine if is_large and packs_weights() else _unpacked_affine
        self._forward, self.backward = make(weight, bias), make(weight.T, None)

    def __call__(self, x: Tensor) -> Tensor:
        return self._forward(x)


def padded_count(rows: int) -> int:
    """Round a row count up to a multiple of about its square root, since oneDNN keeps a kernel for each count."""
    return rows + -rows % (1 << rows.bit_length() // 2)


@cache
def packs_weights() -> bool:
    """Whether to use oneDNN, which on x86, with a packed weight for each direction, is up to twice as fast as `mm`."""
    # These variables let oneDNN compute in BF16, whatever torch's settings are.
    is_rounding = os.environ.keys() & {"ONEDNN_DEFAULT_FPMATH_MODE", "DNNL_DEFAULT_FPMATH_MODE"}
    if is_rounding or not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        return False
    # The operations are private to torch, so any release or build may lack them or change them.
    x, weight = torch.arange(35, dtype=torch.float32, device="cpu").view(7, 5).split([3, 4])
    bias = weight.sum(1)
    try:
        with exact_arithmetic(x.device):
            return _packed_affine(weight, bias)(x).equal(x @ weight.T + bias)
    except (AttributeError, RuntimeError, TypeError):
        return False


def _unpacked_affine(weight: Tensor, bias: Tensor | None) -> Affine:
    return lambda x: functional.linear(x, weight, bias)


def _packed_affine(weight: Tensor, bias: Tensor | None) -> Affine:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), None)
    multiply = torch.ops.mkldnn._linear_pointwise.default
    return lambda x: multiply(x, packed, bias, "none", [], "")
