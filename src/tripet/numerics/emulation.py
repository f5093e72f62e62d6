"""Split products in plain torch, to study their numerics without a GPU.

The splitting and the choice of terms are the kernels'. The sums are not: torch rounds each addition to nearest,
where a Tensor Core truncates, so the small bias of real hardware is missing.
"""

from functools import reduce
from typing import Any

import torch
from torch import Tensor

from tripet.numerics.precisions import Precision
from tripet.numerics.splitting import split


def emulated_product(a: Tensor, b: Tensor, precision: Precision) -> Tensor:
    """a @ b, without gradients. FP16 scales are per row and K block of `a`, and per column of `b`."""
    left, right = split(a, precision), split(b.mT, precision, block=None)
    product = reduce(Tensor.add_, (left[i] @ right[j].mT for i, j in precision.terms))
    if product.sum().isfinite():
        return product
    # Splitting turns an infinity into NaN, and rounding can overflow the largest numbers.
    return torch.where(product.isfinite(), product, a @ b)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, precision: Precision) -> Tensor:
        ctx.save_for_backward(a, b)
        ctx.precision = precision
        return emulated_product(a, b, precision)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        a, b = ctx.saved_tensors
        return (
            product(gradient, b.mT, ctx.precision) if ctx.needs_input_grad[0] else None,
            product(a.mT, gradient, ctx.precision) if ctx.needs_input_grad[1] else None,
            None,
        )


def product(a: Tensor, b: Tensor, precision: Precision) -> Tensor:
    """a @ b for operands with equal batch axes; its gradients use the same arithmetic."""
    return a @ b if precision.is_native else _Product.apply(a, b, precision)
