"""What the geometry kernels share: their arrays, pair vectors and cutoff functions, all in float64.

Triton rounds a Python float to FP32 unless it meets a float64 tensor in arithmetic, so lengths come from `settings`.
"""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl

from tripet.ops import radii

BLOCK = tl.constexpr(128)
"""Pairs that an atom's program takes at a time. It fixes the order of every sum."""

PI = tl.constexpr(math.pi)
_DEPTH_MARGIN = tl.constexpr(radii.DEPTH_MARGIN)

# Places in `settings`.
REACH, CUTOFF, CUTOFF_WIDTH, ADAPTIVE_WIDTH, WANTED_NEIGHBORS = map(tl.constexpr, range(5))


class System(NamedTuple):
    positions: Any
    lattices: Any
    structures: Any
    """Each atom's structure."""
    element_rows: Any
    candidate_starts: Any
    candidate_neighbors: Any
    candidate_shifts: Any
    settings: Any


class Near(NamedTuple):
    """Each atom's candidates within reach, packed to the front of its range, so that no sum depends on the skin."""

    counts: Any
    candidates: Any
    distances: Any
    radii: Any
    probes: Any
    """Per atom, the solver's last radius and dR/dn there, or dR/dn at each grid probe."""


class EdgeArrays(NamedTuple):
    starts: Any
    centres: Any
    neighbors: Any
    neighbor_elements: Any
    reverse: Any
    geometry: Any
    log_weights: Any
    log_weight_slopes: Any
    """d log f / dR."""


@triton.jit
def pair_vectors(system, atom, candidates, mask):
    """The neighbours, and the x, y and z of the vectors to them. A reversed pair gets exactly the opposite."""
    neighbors = tl.load(system.candidate_neighbors + candidates, mask, 0)
    shifts = system.candidate_shifts + 3 * candidates.to(tl.int64)
    a, b, c = tl.load(shifts, mask, 0), tl.load(shifts + 1, mask, 0), tl.load(shifts + 2, mask, 0)
    lattice = system.lattices + 9 * tl.load(system.structures + atom)
    x, y, z = displacement(system.positions, lattice, atom, neighbors, a, b, c)
    return neighbors, x, y, z


@triton.jit
def displacement(positions, lattice, atom, neighbors, a, b, c):
    vector = ()
    for axis in tl.static_range(3):
        along = tl.load(positions + 3 * neighbors + axis) - tl.load(positions + 3 * atom + axis)
        along = tl.fma(a.to(tl.float64), tl.load(lattice + axis), along)
        along = tl.fma(b.to(tl.float64), tl.load(lattice + 3 + axis), along)
        vector = vector + (tl.fma(c.to(tl.float64), tl.load(lattice + 6 + axis), along),)
    return vector


@triton.jit
def near_range(system, near, atom):
    start = tl.load(system.candidate_starts + atom)
    return start, start + tl.load(near.counts + atom)


@triton.jit
def packed_places(keep, first):
    """Consecutive places from `first` for the lanes that are kept, and the next free place."""
    ones = keep.to(tl.int32)
    return first + tl.cumsum(ones, 0) - 1, first + tl.sum(ones, 0)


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
