"""The one dot helper: split FP32 tiles as a `Precision` says, and multiply the parts on Tensor Cores."""

import triton
import triton.language as tl

from tripet.kernels.primitives import INTERPRETED
from tripet.numerics import precisions

K_BLOCK = tl.constexpr(precisions.K_BLOCK)
_TOP_EXPONENT = tl.constexpr(precisions.FP16_TOP_EXPONENT)
_TOP = tl.constexpr(2.0**precisions.FP16_TOP_EXPONENT)
_BF16_STEP = tl.constexpr(precisions.BF16_PART_STEP)


@triton.jit
def split_rows(x, P: tl.constexpr):
    """The parts of `x`, and a column of the units that they are in: one per row."""
    if P.part_format == "fp16":
        unit, inverse = _fp16_unit(tl.max(tl.abs(x), 1)[:, None])
        return _parts(x * inverse, P), unit
    else:
        return _parts(x, P), 1.0


@triton.jit
def split_tile(x, P: tl.constexpr):
    """The parts of `x`, and the one unit that they are in, so that they serve transposed as well."""
    if P.part_format == "fp16":
        unit, inverse = _fp16_unit(tl.max(tl.abs(x)))
        return _parts(x * inverse, P), unit
    else:
        return _parts(x, P), 1.0


@triton.jit
def split_shares(x, P: tl.constexpr):
    """`split_tile` for values between 0 and 1, whose range needs no search."""
    if P.part_format == "fp16":
        return _parts(x * _TOP, P), 1.0 / _TOP
    else:
        return _parts(x, P), 1.0


@triton.jit
def transposed(parts):
    return [tl.trans(part) for part in parts]


@triton.jit
def dot(a, b, P: tl.constexpr):
    """The product of two split tiles. Tensor Cores truncate as they add, so the smallest bands go first."""
    total = tl.zeros((a[0].shape[0], b[0].shape[1]), tl.float32)
    for band in tl.static_range(tl.constexpr(P.bands) - 1, -1, -1):
        for i in tl.static_range(tl.constexpr(P.parts)):
            if band - i >= 0 and band - i < P.parts:
                if P.part_format == "fp32" or (INTERPRETED and P.part_format == "bf16"):
                    # The interpreter has no BF16 dot. FP32 holds these products exactly.
                    total = tl.dot(a[i].to(tl.float32), b[band - i].to(tl.float32), total, input_precision="ieee")
                else:
                    total = tl.dot(a[i], b[band - i], total, input_precision="tf32")
        if P.part_format == "bf16" and band > 0:
            total *= 1 / _BF16_STEP
    return total


@triton.jit
def _fp16_unit(largest):
    exponent = tl.maximum(largest.to(tl.int32, bitcast=True) >> 23, _TOP_EXPONENT + 1) - _TOP_EXPONENT
    return (exponent << 23).to(tl.float32, bitcast=True), ((254 - exponent) << 23).to(tl.float32, bitcast=True)


@triton.jit
def _parts(x, P: tl.constexpr):
    parts = ()
    for _ in tl.static_range(tl.constexpr(P.parts)):
        if P.part_format == "fp16":
            part = x.to(tl.float16)
        elif P.part_format == "bf16":
            part = x.to(tl.bfloat16)
        elif P.part_format == "tf32":
            part = ((x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)
        else:
            part = x
        parts = parts + (part,)
        x -= part.to(tl.float32)
        if P.part_format == "bf16":
            x *= _BF16_STEP
    return parts
