"""Sum each atom's energy, force and virial in float64, in a fixed order and without atomics.

An atom reads both directions of each of its pairs: it takes the whole force and half of the virial.
"""

import triton
import triton.language as tl

from tripet.backends.kernels.geometry.arrays import BLOCK, near_range, pair_vectors
from tripet.backends.kernels.geometry.radii import radius_slopes
from tripet.structures import output_buffer, search

_COLUMNS = tl.constexpr(output_buffer.COLUMNS)
_SUMS = tl.constexpr(output_buffer.STRESS.stop)
_EDGE_BLOCK = tl.constexpr(32)
_COINCIDENT = tl.constexpr(search.COINCIDENT_DISTANCE)


@triton.jit
def sum_edges(per_atom, radius_gradients, edges, totals, HEADS: tl.constexpr):
    """Add the network's energies and gradients to `per_atom`, and find dE/dR of each atom's radius."""
    atom = tl.program_id(0)
    sums = zero_sums(_EDGE_BLOCK)
    by_radius = tl.zeros((_EDGE_BLOCK,), tl.float64)
    end = tl.load(edges.starts + atom + 1)
    for first in range(tl.load(edges.starts + atom), end, _EDGE_BLOCK):
        own = (first + tl.arange(0, _EDGE_BLOCK)).to(tl.int64)
        live = own < end
        other = tl.load(edges.reverse + own, live, 0).to(tl.int64)
        energies = tl.load(totals.edge_energies + own, live, 0.0)
        # An edge's energy is proportional to f, so it is its own derivative by log f.
        by_log_weight = energies + tl.load(totals.edge_energies + other, live, 0.0)
        for head in tl.static_range(HEADS):
            by_log_weight += _wide(totals.log_weight_gradients + own * HEADS + head, live)
            by_log_weight += _wide(totals.log_weight_gradients + other * HEADS + head, live)
        by_margin = by_log_weight * tl.load(edges.log_weight_slopes + own, live, 0.0)
        by_radius += by_margin / 2
        x, y, z, distances = _four(edges.geometry + 4 * own, live)
        out_x, out_y, out_z, out_d = _four(totals.geometry_gradients + 4 * own, live)
        back_x, back_y, back_z, back_d = _four(totals.geometry_gradients + 4 * other, live)
        radial = (out_d + back_d - by_margin) / tl.where(live, distances, 1.0)
        pull = out_x - back_x + radial * x, out_y - back_y + radial * y, out_z - back_z + radial * z
        sums = accumulate(sums, energies, (x, y, z), pull)
    tl.store(radius_gradients + atom, tl.sum(by_radius, 0))
    add_to_row(per_atom, atom, sums, tl.load(totals.node_energies + atom))


@triton.jit
def sum_near_pairs(per_atom, radius_gradients, listed, near, METHOD: tl.constexpr, PROBES: tl.constexpr):
    """Add the forces that act through the adaptive radii, and NaN where two atoms are at one point."""
    atom = tl.program_id(0)
    sums = zero_sums(BLOCK)
    start, end = near_range(listed, near, atom)
    for first in range(start, end, BLOCK):
        live, neighbors, vectors, distances = near_block(listed, near, atom, first, end)
        slopes = tl.zeros_like(distances)
        if METHOD != "fixed":
            own = radius_slopes(listed.settings, near, atom, distances, METHOD, PROBES)
            theirs = radius_slopes(listed.settings, near, neighbors, distances, METHOD, PROBES)
            slopes = tl.load(radius_gradients + atom) * own + tl.load(radius_gradients + neighbors) * theirs
        radial = tl.where(live, tl.where(distances < _COINCIDENT, float("nan"), slopes / distances), 0.0)
        sums = accumulate(sums, 0.0, vectors, [radial * along for along in vectors])
    add_to_row(per_atom, atom, sums, 0.0)


@triton.jit
def near_block(listed, near, atom, first, end):
    """A block of an atom's near pairs: which are live, the neighbours, the vectors and the distances."""
    places = first + tl.arange(0, BLOCK)
    live = places < end
    neighbors, x, y, z = pair_vectors(listed, atom, tl.load(near.candidates + places, live, 0), live)
    return live, neighbors, (x, y, z), tl.load(near.distances + places, live, 1.0)


@triton.jit
def zero_sums(LANES: tl.constexpr):
    """Zeroed sums for each column of an atom's row: the energy, the force and the virial."""
    zero = tl.zeros((LANES,), tl.float64)
    return zero, zero, zero, zero, zero, zero, zero, zero, zero, zero


@triton.jit
def accumulate(sums, energies, vectors, forces):
    energy, along_x, along_y, along_z, xx, yy, zz, yz, xz, xy = sums
    x, y, z = vectors
    fx, fy, fz = forces
    return (
        energy + energies,
        along_x + fx,
        along_y + fy,
        along_z + fz,
        xx + x * fx / 2,
        yy + y * fy / 2,
        zz + z * fz / 2,
        yz + (y * fz + z * fy) / 4,
        xz + (x * fz + z * fx) / 4,
        xy + (x * fy + y * fx) / 4,
    )


@triton.jit
def add_to_row(per_atom, atom, sums, own_energy):
    columns = tl.arange(0, 16)
    row = tl.where(columns == 0, own_energy, tl.zeros((16,), tl.float64))
    for column in tl.static_range(_SUMS):
        row += tl.where(columns == column, tl.sum(sums[column], 0), 0.0)
    at = per_atom + atom * _COLUMNS + columns
    tl.store(at, tl.load(at, columns < _SUMS) + row, columns < _SUMS)


@triton.jit
def _wide(pointers, mask):
    return tl.load(pointers, mask, 0.0).to(tl.float64)


@triton.jit
def _four(pointers, mask):
    return _wide(pointers, mask), _wide(pointers + 1, mask), _wide(pointers + 2, mask), _wide(pointers + 3, mask)
