"""Find each atom's candidates, in the structures that `survey` marked. For the others these kernels do nothing.

In a small structure an atom checks every image of every atom, in order. A large one is binned: the atoms of a bin
form a linked list in a hash table, an atom walks the 27 lists around it, and then it sorts what it found. The order
of the lists varies from run to run, but the sorted result does not.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tripet.backends.kernels.geometry.arrays import (
    BLOCK,
    MOST_CANDIDATES,
    SEARCH_RADIUS,
    displacement,
    first_candidate,
    packed_places,
)
from tripet.backends.kernels.geometry.cells import inner, load_cell, load_vector
from tripet.structures import search

NO_SEARCH, _EVERY_ATOM, _BINS = map(tl.constexpr, range(3))

FEW_ATOMS = tl.constexpr(1024)
_FEW_CHECKS = tl.constexpr(4096)
"""Up to that many atoms, or this many images for an atom to check, checking them all is quicker than binning."""

MAX_NEIGHBORS = tl.constexpr(search.MAX_NEIGHBORS)
_MAX_IMAGES = tl.constexpr(32 * search.MAX_NEIGHBORS)
"""If a reduced cell has more images than this within the radius, an atom's own images are too many neighbours."""

_MAX_BINS = tl.constexpr(2**20)
"""The most bins along an axis. Beyond them the bins repeat, which only costs distance checks."""


class Bins(NamedTuple):
    """The bins' linked lists. Each structure uses its own atoms' range of `heads` as its hash table."""

    heads: Any
    links: Any
    keys: Any
    found: Any
    """Each atom's unsorted candidates, as neighbour * images + image."""


class _Images(NamedTuple):
    """Where to look for an atom's images. The last three have a value for each axis."""

    total: Any
    duals: Any
    spans: Any
    """The search radius in fractional coordinates, or 0 on an open axis."""
    counts: Any


@triton.jit
def plan_search(duals, periodic, radius, atoms):
    """Which search suits a structure, and whether its cell alone is too crowded."""
    images = 1.0
    for axis in tl.static_range(3):
        images *= tl.floor(2 * _span(duals[axis], periodic[axis], radius)) + 1
    is_large = (atoms > FEW_ATOMS) & (images * atoms > _FEW_CHECKS)
    return tl.where(is_large, _BINS, _EVERY_ATOM), (atoms > 0) & (images > _MAX_IMAGES)


@triton.jit
def usable_candidates(listed, searched, flags, atom):
    """An atom's number of candidates; or 0 if any list in its structure overflowed, since pairs must come in twos."""
    structure = tl.load(listed.structures + atom)
    is_sound, most = tl.load(flags + structure) == 0, tl.load(searched.most + structure)
    if is_sound & (most > listed.room) & (most <= MAX_NEIGHBORS):
        tl.atomic_max(searched.demand + MOST_CANDIDATES, most)
    return tl.where(is_sound & (most <= listed.room) & (most <= MAX_NEIGHBORS), tl.load(listed.counts + atom), 0)


@triton.jit
def search_every_atom(system, listed, searched):
    """The search for small structures. It also saves the positions for the skin test, whichever search follows."""
    atom = tl.program_id(0)
    structure = tl.load(listed.structures + atom)
    due = tl.load(searched.due + structure)
    if due != NO_SEARCH:
        axes = 3 * atom + tl.minimum(tl.arange(0, 4), 2)
        tl.store(searched.positions + axes, tl.load(system.positions + axes))
    if _if_own(listed, atom, due) == _EVERY_ATOM:
        images, start = _images(system, listed, searched, structure), tl.load(system.starts + structure)
        checks = (tl.load(system.starts + structure + 1) - start) * images.total
        first, count = 0, 0
        while (first < checks) & (count <= MAX_NEIGHBORS):
            check = first + tl.arange(0, BLOCK)
            others = start + tl.where(check < checks, check // images.total, 0)
            shift = _shift(listed, images, atom, others, check % images.total)
            keep = (check < checks) & _is_candidate(listed, structure, atom, others, shift)
            places, count = packed_places(keep, count)
            _store(listed, atom, places, others, shift, keep & (places < listed.room))
            first += BLOCK
        _store_count(listed, searched, structure, atom, count)


@triton.jit
def fill_bins(system, listed, searched, bins):
    """Link each atom into its bin's list. `bins.heads` must start at -1."""
    atom = tl.program_id(0)
    structure = tl.load(listed.structures + atom)
    if tl.load(searched.due + structure) == _BINS:
        key, _ = _bin_key(system, listed, searched, structure, atom, 13)
        tl.store(bins.keys + atom, key)
        tl.store(bins.links + atom, tl.atomic_xchg(bins.heads + _hashed(system, structure, key), atom))


@triton.jit
def search_bins(system, listed, searched, bins):
    """The search for large structures. A program is one warp, with a lane for each bin around the atom."""
    atom = tl.program_id(0)
    structure = tl.load(listed.structures + atom)
    if _if_own(listed, atom, tl.load(searched.due + structure)) == _BINS:
        images, found = _images(system, listed, searched, structure), bins.found + first_candidate(listed, atom)
        keys, is_distinct = _bin_key(system, listed, searched, structure, atom, tl.arange(0, 32))
        walkers = tl.load(bins.heads + _hashed(system, structure, keys), is_distinct, -1)
        count = 0
        while (tl.max(walkers, 0) >= 0) & (count <= MAX_NEIGHBORS):
            others = tl.maximum(walkers, 0)
            is_in_bin = (walkers >= 0) & (tl.load(bins.keys + others) == keys)
            walkers = tl.load(bins.links + others, walkers >= 0, -1)
            for image in range(images.total):
                shift = _shift(listed, images, atom, others, image)
                keep = is_in_bin & _is_candidate(listed, structure, atom, others, shift)
                places, count = packed_places(keep, count)
                tl.store(found + places, others.to(tl.int64) * images.total + image, keep & (places < listed.room))
        _store_count(listed, searched, structure, atom, count)
        tl.debug_barrier()
        _store_sorted(listed, images, atom, found, tl.where(count <= listed.room, count, 0))


@triton.jit
def _if_own(listed, atom, due):
    if listed.own is not None:
        due = tl.where((atom >= tl.load(listed.own)) & (atom < tl.load(listed.own + 1)), due, NO_SEARCH)
    return due


@triton.jit
def _store_sorted(listed, images, atom, found, count):
    """Store an atom's candidates in order. Each one's index is the number of smaller ones."""
    for first in range(0, count, 64):
        live = first + tl.arange(0, 64) < count
        own = tl.load(found + first + tl.arange(0, 64), live, 0)
        places = tl.zeros((64,), tl.int32)
        for rivals in range(0, count, 8):
            for rival in tl.static_range(8):
                places += (tl.load(found + rivals + rival, rivals + rival < count, 1 << 62) < own).to(tl.int32)
        others = (own // images.total).to(tl.int32)
        _store(
            listed, atom, places, others, _shift(listed, images, atom, others, (own % images.total).to(tl.int32)), live
        )


@triton.jit
def _span(dual, is_periodic, radius):
    return tl.where(is_periodic, radius * tl.sqrt(inner(dual, dual)), 0.0)


@triton.jit
def _images(system, listed, searched, structure):
    duals, radius = load_cell(searched.duals + 9 * structure), tl.load(listed.settings + SEARCH_RADIUS)
    spans = ()
    for axis in tl.static_range(3):
        spans = spans + (_span(duals[axis], tl.load(system.periodic + 3 * structure + axis) != 0, radius),)
    counts = [(2 * span).to(tl.int32) + 1 for span in spans]
    return _Images(counts[0] * counts[1] * counts[2], duals, spans, counts)


@triton.jit
def _shift(listed, images, atom, others, image):
    """The lattice shift of image number `image`, among the images of each other atom that can lie within the radius."""
    apart = ()
    for axis in tl.static_range(3):
        apart = apart + (tl.load(listed.positions + 3 * others + axis) - tl.load(listed.positions + 3 * atom + axis),)
    digits = image // (images.counts[1] * images.counts[2]), image // images.counts[2] % images.counts[1]
    digits, shift = digits + (image % images.counts[2],), ()
    for axis in tl.static_range(3):
        first = tl.where(images.spans[axis] > 0, tl.ceil(-inner(apart, images.duals[axis]) - images.spans[axis]), 0.0)
        shift = shift + (first.to(tl.int32) + digits[axis],)
    return shift


@triton.jit
def _is_candidate(listed, structure, atom, others, shift):
    a, b, c = shift
    vector = displacement(listed.positions, listed.lattices + 9 * structure, atom, others, a, b, c)
    radius = tl.load(listed.settings + SEARCH_RADIUS)
    return (inner(vector, vector) < radius * radius) & ((others != atom) | (a != 0) | (b != 0) | (c != 0))


@triton.jit
def _store(listed, atom, places, others, shift, mask):
    at = (first_candidate(listed, atom) + places).to(tl.int64)
    tl.store(listed.neighbors + at, others, mask)
    for axis in tl.static_range(3):
        tl.store(listed.shifts + 3 * at + axis, shift[axis], mask)


@triton.jit
def _store_count(listed, searched, structure, atom, count):
    tl.store(listed.counts + atom, count)
    tl.atomic_max(searched.most + structure, count)


@triton.jit
def _bin_key(system, listed, searched, structure, atom, around):
    """The key of one of the 27 bins around an atom, and whether no earlier one is the same. Its own is number 13."""
    position, duals = load_vector(listed.positions + 3 * atom), load_cell(searched.duals + 9 * structure)
    key, is_distinct = tl.zeros((), tl.int64), around < 27
    for axis in tl.static_range(3):
        is_periodic = tl.load(system.periodic + 3 * structure + axis) != 0
        per_fraction = 1 / _span(duals[axis], True, tl.load(listed.settings + SEARCH_RADIUS))
        count = tl.where(is_periodic, tl.minimum(tl.maximum(tl.floor(per_fraction), 1.0), _MAX_BINS), _MAX_BINS)
        own = tl.floor(inner(position, duals[axis]) * tl.where(is_periodic, count, per_fraction)).to(tl.int64)
        count, offset = count.to(tl.int64), around // 3**axis % 3
        key = key * _MAX_BINS + (own % count + 2 * count - 1 + offset) % count
        is_distinct &= offset < count
    return key, is_distinct


@triton.jit
def _hashed(system, structure, key):
    start = tl.load(system.starts + structure)
    mixed = (key ^ key >> 29) * 0x2545F4914F6CDD1D >> 32 & 0x7FFFFFFF
    return start + mixed.to(tl.int32) % (tl.load(system.starts + structure + 1) - start)
