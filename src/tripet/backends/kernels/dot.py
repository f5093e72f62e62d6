"""The one dot helper: split FP32 tiles as a `Precision` says, and multiply the parts on Tensor Cores."""

import triton
import triton.language as tl

from tripet.backends.kernels.primitives import INTERPRETED, round_to_tf32
from tripet.numerics import precisions

K_BLOCK = tl.constexpr(precisions.K_BLOCK)
_TOP_EXPONENT = tl.constexpr(precisions.FP16_TOP_EXPONENT)
_TOP = tl.constexpr(2.0**precisions.FP16_TOP_EXPONENT)


@triton.jit
def split_rows(x, P: tl.constexpr):
    """Split `x` with a scale for each row. Gives the parts, and a column of those scales."""
    if P.part_format == "fp16":
        unit, inverse = fp16_unit(tl.max(tl.abs(x), 1)[:, None])
        return stored_parts(x * inverse, P), unit
    else:
        return stored_parts(x, P), 1.0


@triton.jit
def split_tile(x, P: tl.constexpr):
    """Split `x` with one scale for the whole tile, so that the parts also serve transposed. Gives that scale too."""
    if P.part_format == "fp16":
        unit, inverse = fp16_unit(tl.max(tl.abs(x)))
        return stored_parts(x * inverse, P), unit
    else:
        return stored_parts(x, P), 1.0


@triton.jit
def split_shares(x, P: tl.constexpr):
    """`split_tile` for values between 0 and 1, whose range needs no search."""
    if P.part_format == "fp16":
        return stored_parts(x * _TOP, P), 1.0 / _TOP
    else:
        return stored_parts(x, P), 1.0


@triton.jit
def transposed(parts):
    return [tl.trans(part) for part in parts]


@triton.jit
def dot(a, b, P: tl.constexpr):
    """The product of two split tiles."""
    return sum_bands(a, b, tl.zeros((a[0].shape[0], b[0].shape[1]), tl.float32), P, _multiply_add, _unchanged)


@triton.jit
def sum_bands(a, b, total, P: tl.constexpr, multiply_add: tl.constexpr, settle: tl.constexpr):
    """Tensor Cores truncate as they add, so the smallest bands go first. `settle` waits for an asynchronous sum."""
    for band in tl.static_range(tl.constexpr(P.bands) - 1, -1, -1):
        for i in tl.static_range(tl.constexpr(P.parts)):
            if band - i >= 0 and band - i < P.parts:
                total = multiply_add(a[i], b[band - i], total, band == P.bands - 1 and band - i == P.parts - 1, P)
        if P.part_ratio != 1 and band > 0:
            total = settle(total) * (1 / P.part_ratio)
    return total


@triton.jit
def fp16_unit(largest):
    """See `tripet.numerics.splitting.fp16_unit`. Gives the unit and its inverse."""
    exponent = tl.maximum(largest.to(tl.int32, bitcast=True) >> 23, _TOP_EXPONENT + 1) - _TOP_EXPONENT
    return (exponent << 23).to(tl.float32, bitcast=True), ((254 - exponent) << 23).to(tl.float32, bitcast=True)


@triton.jit
def stored_parts(x, P: tl.constexpr):
    """For FP16, `x` must already be in range. It may be float64."""
    parts = ()
    for _ in tl.static_range(tl.constexpr(P.parts)):
        part = x.to(tl.float32)
        if P.part_format == "fp16":
            part = part.to(tl.float16)
        elif P.part_format == "bf16":
            part = part.to(tl.bfloat16)
        elif P.part_format == "tf32":
            part = round_to_tf32(part)
        parts = parts + (part,)
        x -= part.to(tl.float32)
        if P.part_ratio != 1:
            x *= P.part_ratio
    return parts


@triton.jit
def _multiply_add(a, b, total, IS_FIRST: tl.constexpr, P: tl.constexpr):
    if P.part_format == "fp32" or (INTERPRETED and P.part_format == "bf16"):
        # The interpreter has no BF16 dot. FP32 holds these products exactly.
        return tl.dot(a.to(tl.float32), b.to(tl.float32), total, input_precision="ieee")
    else:
        return tl.dot(a, b, total, input_precision="tf32")


@triton.jit
def _unchanged(total):
    return total
