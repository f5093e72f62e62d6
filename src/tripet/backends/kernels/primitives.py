"""Small device functions. Triton's own `exp` and `/` spend instructions on subnormals that nothing here needs."""

import math

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
_LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def exp(x):
    return tl.exp2(x * _LOG2_E)


@triton.jit
def sigmoid(x):
    if INTERPRETED:
        return 1 / (1 + exp(-x))
    else:
        return tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=r,r", [1 + exp(-x)], tl.float32, True, 1)


@triton.jit
def silu_slope(x):
    share = sigmoid(x)
    return share + x * share * (1 - share)


@triton.jit
def round_to_tf32(x):
    if INTERPRETED:
        rounded = ((x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)
        return tl.where(x == x, rounded, x)
    else:
        return tl.inline_asm_elementwise("cvt.rna.tf32.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)


@triton.jit
def count_of(count):
    """A number that is given either as itself or by a pointer."""
    if count.dtype.is_ptr():
        return tl.load(count)
    else:
        return count


@triton.jit
def inverse_rms(squares, width, epsilon):
    return tl.div_rn(1.0, tl.sqrt_rn(tl.div_rn(squares, width * 1.0) + epsilon))


@triton.jit
def follow_the_last_kernel():
    """A kernel may be set up while the one before it ends. Wait for that one here, and let the next do the same.

    Until then, it may read only what was written at least two kernels ago.
    """
    if not INTERPRETED and tl.target_info.cuda_capability_geq(9):
        tl.inline_asm_elementwise(
            "griddepcontrol.wait; griddepcontrol.launch_dependents;", "=r", [], tl.int32, False, 1
        )


@triton.jit
def prefetch(pointers):
    """Start bringing these cache lines into L2."""
    if not INTERPRETED:
        tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [pointers], tl.int32, False, 1)
