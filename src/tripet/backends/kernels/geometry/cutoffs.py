"""The cutoff functions and their derivatives."""

import math

import triton
import triton.language as tl

from tripet.ops import radii

PI = tl.constexpr(math.pi)
_DEPTH_MARGIN = tl.constexpr(radii.DEPTH_MARGIN)


@triton.jit
def bump_logit(depth):
    """The Bump's logit and its derivative by depth."""
    angle = tl.minimum(tl.maximum(depth, _DEPTH_MARGIN), 1 - tl.full((), _DEPTH_MARGIN, tl.float64)) * PI
    logit = -2 * tl.cos(angle) / tl.sin(angle)
    return logit, (2 + logit * logit / 2) * PI


@triton.jit
def bump(depth):
    """The Bump and its derivative by depth."""
    logit, logit_slope = bump_logit(depth)
    small = tl.exp(-tl.abs(logit))
    large_share = 1 / (1 + small)
    return tl.where(logit < 0, small * large_share, large_share), small * large_share * large_share * logit_slope


@triton.jit
def log_cutoff_weight(depth, FUNCTION: tl.constexpr):
    """log f and its derivative by depth."""
    if FUNCTION == "Cosine":
        angle = tl.minimum(depth, 1.0) * PI / 2
        return 2 * tl.log(tl.sin(angle)), tl.cos(angle) / tl.sin(angle) * PI
    else:
        logit, logit_slope = bump_logit(depth)
        small = tl.exp(-tl.abs(logit))
        rest = tl.where(logit < 0, 1.0, small) / (1 + small)
        return tl.minimum(logit, 0.0) - tl.log(1 + small), rest * logit_slope
