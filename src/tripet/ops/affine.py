"""x @ weight.T + bias for a constant weight, by the quickest route that torch has on the device."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor

from tripet.numerics.emulation import product
from tripet.numerics.precisions import Precision

Affine: TypeAlias = Callable[[Tensor], Tensor]

_HAS_EXACT_ONEDNN = (
    torch.backends.mkldnn.is_available()
    and torch.backends.cpu.get_cpu_capability().startswith("AVX")
    # These let it compute in BF16, whatever torch's settings are.
    and not os.environ.keys() & {"ONEDNN_DEFAULT_FPMATH_MODE", "DNNL_DEFAULT_FPMATH_MODE"}
)


def make_affine(weight: Tensor, bias: Tensor | None, precision: Precision) -> Affine:
    if packs_weights(precision, weight.device):
        return partial(_PackedAffine.apply, _packed(weight), _packed(weight.T), bias)
    return partial(_plain_affine, weight.T, bias, precision)


def packs_weights(precision: Precision, device: torch.device) -> bool:
    """On x86, oneDNN with a packed weight for each direction is up to twice as fast as `torch.mm`."""
    return precision.name == "fp32" and device.type == "cpu" and _HAS_EXACT_ONEDNN


def _plain_affine(columns: Tensor, bias: Tensor | None, precision: Precision, x: Tensor) -> Tensor:
    y = product(x, columns, precision)
    return y if bias is None else y.add_(bias)


class _PackedAffine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, transposed: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
        ctx.transposed = transposed
        return _multiply(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None, None, Tensor]:
        return None, None, None, _multiply(gradient, ctx.transposed, None)


def _packed(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), None)


def _multiply(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    # oneDNN builds and keeps a kernel for each row count, so the count goes up to a multiple of about twice its root.
    rows = x.shape[0]
    if spare := -rows % (2 << rows.bit_length() // 2):
        x = torch.cat([x, x.new_zeros(spare, x.shape[1])])
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "").resize_(rows, weight.shape[0])
