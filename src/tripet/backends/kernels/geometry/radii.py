"""Each atom's near pairs and adaptive radius, and that radius's derivative by a pair's distance."""

import triton
import triton.language as tl

from tripet.backends.kernels.geometry.arrays import (
    ADAPTIVE_WIDTH,
    BLOCK,
    CUTOFF,
    REACH,
    WANTED_NEIGHBORS,
    first_candidate,
    packed_places,
    pair_vectors,
)
from tripet.backends.kernels.geometry.cutoffs import bump
from tripet.backends.kernels.geometry.search import usable_candidates
from tripet.checkpoint import contents
from tripet.ops import radii

_ROUNDS = tl.constexpr(radii.SOLVER_ROUNDS)
_LEAST_SLOPE = tl.constexpr(radii.SOLVER_LEAST_SLOPE)
_SMALLEST_RADIUS = tl.constexpr(radii.SMALLEST_RADIUS)
_FIRST_PROBE = tl.constexpr(contents.GRID_FIRST_PROBE)
_PER_WIDTH = tl.constexpr(contents.GRID_PROBES_PER_WIDTH)
_CONVERGED = tl.constexpr(1e-11)
"""In Å. After a Newton step this small, the remaining rounds change nothing that FP32 can see."""


@triton.jit
def find_radii(listed, searched, flags, near, METHOD: tl.constexpr, PROBES: tl.constexpr, PROBE_LANES: tl.constexpr):
    atom = tl.program_id(0)
    start = first_candidate(listed, atom)
    stop, end = start + usable_candidates(listed, searched, flags, atom), start
    for first in range(start, stop, BLOCK):
        candidates = first + tl.arange(0, BLOCK)
        _, x, y, z = pair_vectors(listed, atom, candidates, candidates < stop)
        distances = tl.sqrt(x * x + y * y + z * z)
        keep = (candidates < stop) & (distances < tl.load(listed.settings + REACH))
        places, end = packed_places(keep, end)
        tl.store(near.candidates + places, candidates, keep)
        tl.store(near.distances + places, distances, keep)
    tl.store(near.counts + atom, end - start)
    tl.debug_barrier()
    probes = near.probes + atom.to(tl.int64) * PROBES
    if METHOD == "solver":
        radius = _solver_radius(listed.settings, near.distances, start, end, probes)
    elif METHOD == "grid":
        radius = _grid_radius(listed.settings, near.distances, start, end, probes, PROBES, PROBE_LANES)
    else:
        radius = tl.load(listed.settings + CUTOFF)
    tl.store(near.radii + atom, radius)


@triton.jit
def radius_slopes(settings, near, atoms, distances, METHOD: tl.constexpr, PROBES: tl.constexpr):
    """dR/dd for the radii of `atoms`, each with a neighbour at that distance."""
    probes, width = near.probes + atoms.to(tl.int64) * PROBES, tl.load(settings + ADAPTIVE_WIDTH)
    if METHOD == "solver":
        slopes = tl.load(probes + 1) * bump((tl.load(probes) - distances) / width)[1]
    else:
        place, first = _grid_place(distances, width)
        slopes = tl.zeros_like(distances)
        for step in range(_PER_WIDTH):
            probe = first + step
            pull = tl.load(probes + probe, (probe >= 0) & (probe < PROBES), 0.0)
            slopes += pull * bump((probe - place) / _PER_WIDTH)[1]
    return -slopes / width


@triton.jit
def _solver_radius(settings, distances, start, end, probes):
    cutoff, width = tl.load(settings + CUTOFF), tl.load(settings + ADAPTIVE_WIDTH)
    wanted = tl.load(settings + WANTED_NEIGHBORS)
    low, high, radius, newton, slope = cutoff * 0, cutoff, cutoff / 2, cutoff, cutoff
    rounds = 0
    while rounds <= _ROUNDS:
        counts, slopes = tl.zeros((BLOCK,), tl.float64), tl.zeros((BLOCK,), tl.float64)
        for first in range(start, end, BLOCK):
            places = first + tl.arange(0, BLOCK)
            weights, weight_slopes = bump((radius - tl.load(distances + places, places < end, float("inf"))) / width)
            counts += weights
            slopes += weight_slopes
        share = radius / cutoff
        excess = tl.sum(counts, 0) + wanted * (share * share * share - 1)
        slope = tl.maximum(tl.sum(slopes, 0) / width + 3 * wanted * share * share / cutoff, _LEAST_SLOPE)
        newton = radius - excess / slope
        rounds = tl.where(tl.abs(newton - radius) < _CONVERGED, _ROUNDS, rounds) + 1
        if rounds <= _ROUNDS:
            low, high = tl.where(excess <= 0, radius, low), tl.where(excess <= 0, high, radius)
            radius = tl.where((low <= newton) & (newton <= high), newton, (low + high) / 2)
    clamped = tl.minimum(tl.maximum(newton, cutoff * _SMALLEST_RADIUS), cutoff)
    tl.store(probes, radius)
    tl.store(probes + 1, tl.where(clamped == newton, -1 / slope, 0.0))
    return clamped


@triton.jit
def _grid_place(distances, width):
    """A distance in probe spacings, and the first probe past it. Only that one and the next three cut its Bump."""
    place = (distances - _FIRST_PROBE) / (width / _PER_WIDTH)
    return place, tl.floor(place).to(tl.int32) + 1


@triton.jit
def _grid_radius(settings, distances, start, end, probes, PROBES: tl.constexpr, LANES: tl.constexpr):
    width, wanted = tl.load(settings + ADAPTIVE_WIDTH), tl.load(settings + WANTED_NEIGHBORS)
    k = tl.arange(0, LANES)
    counts = tl.zeros((LANES,), tl.float64)
    for first in range(start, end, BLOCK):
        places = first + tl.arange(0, BLOCK)
        place, probe = _grid_place(tl.load(distances + places, places < end, 0.0), width)
        past = tl.where(places < end, -probe, -2 * LANES)[:, None] + k[None, :]
        weights = (past >= _PER_WIDTH).to(tl.float64)
        for step in tl.static_range(_PER_WIDTH):
            weights = tl.where(past == step, bump((probe + step - place) / _PER_WIDTH)[0][:, None], weights)
        counts += tl.sum(weights, 0)
    share = k.to(tl.float64) / (PROBES - 1)
    excess = counts + wanted * (share * share * share - 1)
    live = k < PROBES
    below, above = tl.maximum(k - 1, 0), tl.minimum(k + 1, PROBES - 1)
    span = tl.maximum(above - below, 1)
    slope = tl.where(live, (tl.gather(excess, above, 0) - tl.gather(excess, below, 0)) / span, 1.0)
    ratio = excess / slope
    logits = tl.where(live, -ratio * ratio / 2, -float("inf"))
    shares = tl.exp(logits - tl.max(logits, 0))
    shares /= tl.sum(shares, 0)
    positions = _FIRST_PROBE + k * (width / _PER_WIDTH)
    radius = tl.sum(shares * positions, 0)
    # The gradient reaches a probe's count directly, and through the differences that it is part of.
    by_excess = -shares * (positions - radius) * ratio / slope
    by_difference = -by_excess * ratio / span
    from_below = tl.where(k == 0, -1, 1) * tl.gather(by_difference, below, 0)
    from_above = tl.where(k == PROBES - 1, 1, -1) * tl.gather(by_difference, above, 0)
    tl.store(probes + k, by_excess + from_below + from_above, live)
    return radius
