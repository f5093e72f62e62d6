"""The arrays that the geometry kernels share, and how a pair is read from them.

Triton rounds a Python float to FP32 unless it meets a float64 tensor in arithmetic, so lengths come from `settings`.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

BLOCK = tl.constexpr(256)
"""The pairs that an atom's program takes at a time, which is usually all of them. It fixes the order of every sum."""

# These are indices into `CandidateArrays.settings`.
REACH, SEARCH_RADIUS, CUTOFF, CUTOFF_WIDTH, ADAPTIVE_WIDTH, WANTED_NEIGHBORS = map(tl.constexpr, range(6))

# These are indices into `SearchState.demand`.
MOST_CANDIDATES, EDGE_COUNT = map(tl.constexpr, range(2))


class CandidateArrays(NamedTuple):
    """The neighbour list. Each atom has `room` places from its `first_candidate`, sorted by (neighbour, shift).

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
    """With ranks, the start and the end of this rank's range of atoms. If None, the kernels' tests compile away."""


class SearchState(NamedTuple):
    """The state of each structure at its last search, which the skin test compares with."""

    positions: Any
    lattices: Any
    duals: Any
    """The reciprocal vectors, whose products with a position are its fractions. An open axis has a unit vector."""
    identities: Any
    """What identifies the structure: its first atom, its number of atoms, and a bit for each periodic axis."""
    most: Any
    """The most candidates of any atom."""
    due: Any
    """Which search the structure needs in this step, if any."""
    demand: Any
    """The most candidates of an atom, and the most edges, that did not fit in any step since the host last looked."""
    tally: Any
    """The number of steps that have searched, and whether this one does."""


class PairArrays(NamedTuple):
    """Each atom's candidates within reach, packed to the front of its range, so that no sum depends on the skin."""

    counts: Any
    candidates: Any
    distances: Any
    radii: Any
    probes: Any
    """For each atom, the solver's last radius R and dR/dn there, or dR/dn at each grid probe. n counts neighbours."""


class EdgeArrays(NamedTuple):
    starts: Any
    centres: Any
    neighbors: Any
    neighbor_elements: Any
    reverse: Any
    geometry: Any
    log_weights: Any
    log_weight_slopes: Any
    """The derivative of the log cutoff weight by the pair's radius."""


class RowOrder(NamedTuple):
    """The order of the network's rows. A whole step has each edge next to its reverse; a part keeps the edges' own."""

    neighbor_elements: Any
    geometry: Any
    edge_rows: Any = None
    row_edges: Any = None


class NetworkTotals(NamedTuple):
    """The energies and gradients that the network's kernels accumulate, and that the force kernels read."""

    node_energies: Any
    edge_energies: Any
    geometry_gradients: Any
    log_weight_gradients: Any


def warps_for(atoms: int) -> int:
    """The warps of a kernel with a program for each atom. Few atoms want a thread a pair; many, fewer to sum over."""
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
    """Stream compaction: consecutive indices from `first` for the lanes that are kept, and the next free index."""
    ones = keep.to(tl.int32)
    return first + tl.cumsum(ones, 0) - 1, first + tl.sum(ones, 0)
