"""The arrays that the geometry kernels share, and how a pair is read from them.

Triton rounds a Python float to FP32 unless it meets a float64 tensor in arithmetic, so lengths come from `settings`.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

BLOCK = tl.constexpr(256)
"""Pairs that an atom's program takes at a time. It fixes the order of every sum, and mostly one turn takes them all."""

# Places in `settings`.
REACH, SEARCH_RADIUS, CUTOFF, CUTOFF_WIDTH, ADAPTIVE_WIDTH, WANTED_NEIGHBORS = map(tl.constexpr, range(6))

# Places in `SearchState.demand`.
MOST_CANDIDATES, EDGE_COUNT = map(tl.constexpr, range(2))


class CandidateArrays(NamedTuple):
    """The atoms and their candidates. Each has `room` from its `first_candidate`, sorted by (neighbour, shift).

    Arrays over structures have one more row, a flagged structure that owns the spare atoms.
    """

    positions: Any
    live_atoms: Any
    lattices: Any
    """Each structure's periodic cell vectors, reduced if they are very skewed. The other rows are zero."""
    structures: Any
    element_rows: Any
    counts: Any
    neighbors: Any
    shifts: Any
    room: Any
    settings: Any
    own: Any = None
    """With ranks, the first atom that has candidates here, and the end of them. None compiles to nothing."""


class SearchState(NamedTuple):
    """What the last search of each structure saw. The skin test compares with it."""

    positions: Any
    lattices: Any
    duals: Any
    """Rows whose products with a position are its fractions. An open axis has a unit vector."""
    identities: Any
    """The first atom, the number of atoms, and a bit for each periodic axis."""
    most: Any
    """The most candidates of any atom."""
    due: Any
    """Which search the structure needs in this step, if any."""
    demand: Any
    """What there was no room for, in any step since the host last looked."""
    tally: Any
    """The number of steps that have searched, and whether this one does."""


class PairArrays(NamedTuple):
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


class RowOrder(NamedTuple):
    """The order of the network's rows. A whole step has each edge next to its reverse; a part keeps the edges' own."""

    neighbor_elements: Any
    geometry: Any
    edge_rows: Any = None
    row_edges: Any = None


class NetworkTotals(NamedTuple):
    """What the network's kernels add up for the force kernels."""

    node_energies: Any
    edge_energies: Any
    geometry_gradients: Any
    log_weight_gradients: Any


def warps_for(atoms: int) -> int:
    """For one program an atom. A few atoms are done soonest with a thread a pair; many, with fewer threads to sum."""
    return 8 if atoms <= 1024 else 4


@triton.jit
def pair_vectors(listed, atom, candidates, mask):
    """The neighbours, and the x, y and z of the vectors to them. A reversed pair gets exactly the opposite."""
    neighbors = tl.load(listed.neighbors + candidates, mask, 0)
    shifts = listed.shifts + 3 * candidates.to(tl.int64)
    a, b, c = tl.load(shifts, mask, 0), tl.load(shifts + 1, mask, 0), tl.load(shifts + 2, mask, 0)
    lattice = listed.lattices + 9 * tl.load(listed.structures + atom)
    x, y, z = displacement(listed.positions, lattice, atom, neighbors, a, b, c)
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
def first_candidate(listed, atom):
    if listed.own is not None:
        atom -= tl.load(listed.own)
    return atom * listed.room


@triton.jit
def near_range(listed, near, atom):
    start = first_candidate(listed, atom)
    return start, start + tl.load(near.counts + atom)


@triton.jit
def packed_places(keep, first):
    """Consecutive places from `first` for the lanes that are kept, and the next free place."""
    ones = keep.to(tl.int32)
    return first + tl.cumsum(ones, 0) - 1, first + tl.sum(ones, 0)
