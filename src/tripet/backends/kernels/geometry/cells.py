"""Algebra on one cell. A vector is a tuple of three float64 values, and a cell a tuple of three vectors."""

import triton
import triton.language as tl

from tripet.structures import checks, search

_FLAT = tl.constexpr(checks.FLAT)
_SKEWED = tl.constexpr(search.SKEWED)
_REDUCTION_ROUNDS = tl.constexpr(64)
"""As in Euclid's algorithm, each round removes a good share of the skew's digits."""


@triton.jit
def load_vector(at, mask=None):
    if mask is None:
        return tl.load(at), tl.load(at + 1), tl.load(at + 2)
    else:
        return tl.load(at, mask, 0.0), tl.load(at + 1, mask, 0.0), tl.load(at + 2, mask, 0.0)


@triton.jit
def load_cell(at):
    return load_vector(at), load_vector(at + 3), load_vector(at + 6)


@triton.jit
def store_cell(at, cell):
    for row in tl.static_range(3):
        for column in tl.static_range(3):
            tl.store(at + 3 * row + column, cell[row][column])


@triton.jit
def inner(u, v):
    return u[0] * v[0] + u[1] * v[1] + u[2] * v[2]


@triton.jit
def added(u, factor, v):
    return u[0] + factor * v[0], u[1] + factor * v[1], u[2] + factor * v[2]


@triton.jit
def scaled(v, factor):
    return v[0] * factor, v[1] * factor, v[2] * factor


@triton.jit
def volume_of(cell):
    """The volume, or zero if the cell is flat: if its least height is negligible beside its longest vector."""
    a, b, c = cell
    bc, ca, ab = _cross(b, c), _cross(c, a), _cross(a, b)
    longest = tl.maximum(tl.maximum(inner(a, a), inner(b, b)), inner(c, c))
    largest_face = tl.maximum(tl.maximum(inner(bc, bc), inner(ca, ca)), inner(ab, ab))
    volume = tl.abs(inner(a, bc))
    return tl.where(volume > tl.sqrt(longest * largest_face) * _FLAT, volume, 0.0)


@triton.jit
def duals_of(cell):
    a, b, c = cell
    inverse = 1 / inner(a, _cross(b, c))
    return scaled(_cross(b, c), inverse), scaled(_cross(c, a), inverse), scaled(_cross(a, b), inverse)


@triton.jit
def on_periodic_axes(cell, periodic):
    a, b, c = cell
    is_a, is_b, is_c = periodic
    return scaled(a, is_a.to(tl.float64)), scaled(b, is_b.to(tl.float64)), scaled(c, is_c.to(tl.float64))


@triton.jit
def completed(cell, periodic):
    """The cell with a unit vector on each open axis, at right angles to all the others."""
    a, b, c = on_periodic_axes(cell, periodic)
    for axis in tl.static_range(3):
        a, b, c = b, c, _either(periodic[axis], a, _normal(b, c))
    return a, b, c


@triton.jit
def reduced(cell):
    """A cell of the same lattice that is not very skewed, so that few of its images lie near an atom."""
    a, b, c = cell
    rounds = 0
    while (rounds < _REDUCTION_ROUNDS) & _is_skewed(a, b, c):
        for _ in tl.static_range(3):
            a, b, c = b, c, _shortened(a, b, c)
        rounds += 1
    return a, b, c


@triton.jit
def _is_skewed(a, b, c):
    return tl.sqrt(inner(a, a) * inner(b, b) * inner(c, c)) >= tl.abs(inner(a, _cross(b, c))) * _SKEWED


@triton.jit
def _shortened(a, b, c):
    """Shorten `a` by whole multiples of the other two vectors: of each alone, and then of both together."""
    bb, bc, cc = inner(b, b), inner(b, c), inner(c, c)
    a = added(a, -_nearest(inner(a, b) / bb), b)
    a = added(a, -_nearest(inner(a, c) / cc), c)
    ab, ac, area = inner(a, b), inner(a, c), bb * cc - bc * bc
    both = added(added(a, -_nearest((ab * cc - ac * bc) / area), b), -_nearest((ac * bb - ab * bc) / area), c)
    return _either(inner(both, both) < inner(a, a), both, a)


@triton.jit
def _normal(u, v):
    """A unit vector at right angles to two that may be zero."""
    x, y, z = added(u, 1.0, v)
    zero = x * 0
    beside_one = _either(tl.abs(x) > tl.abs(z), (-y, x, zero), (zero, -z, y))
    normal = _either(inner(beside_one, beside_one) > 0, beside_one, (zero + 1, zero, zero))
    across = _cross(u, v)
    normal = _either(inner(across, across) > 0, across, normal)
    return scaled(normal, 1 / tl.sqrt(inner(normal, normal)))


@triton.jit
def _cross(u, v):
    return u[1] * v[2] - u[2] * v[1], u[2] * v[0] - u[0] * v[2], u[0] * v[1] - u[1] * v[0]


@triton.jit
def _either(condition, u, v):
    return tl.where(condition, u[0], v[0]), tl.where(condition, u[1], v[1]), tl.where(condition, u[2], v[2])


@triton.jit
def _nearest(x):
    return tl.floor(x + 0.5)
