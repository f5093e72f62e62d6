"""Sort each structure's atoms along a Hilbert curve, and put boxes round its tiles and its blocks of tiles.

An atom's place in that order is its slot. A structure's slots are the same range as its atoms, and its tiles and
blocks are counted from its first, so all of this depends on the structure alone.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tripet.backends.kernels.geometry.cells import (
    added,
    completed,
    duals_of,
    inner,
    load_cell,
    load_vector,
    on_periodic_axes,
)
from tripet.backends.kernels.geometry.pairs import FusedPairs
from tripet.backends.kernels.geometry.search import MAX_NEIGHBORS
from tripet.backends.kernels.launch import ceil_div, launch
from tripet.backends.kernels.primitives import INTERPRETED
from tripet.ops.domain import Domain

TILE = tl.constexpr(8)
"""The atoms in a tile. In water, tiles of 8 visit 1.7 times as many pairs as are within D3's reach."""

LANES = tl.constexpr(128)
"""The lanes of a program, which is also the number of tiles in a block."""

RECORD = tl.constexpr(8)
"""The FP32 values that describe one slot or one box. They are read as two loads of four."""

_CURVE_STEP, _CURVE_BITS = tl.constexpr(2.0), tl.constexpr(13)
"""The curve's step in Å, and its bits for each axis. Beyond them it repeats, which only makes some boxes large."""

_CURVE_MIDDLE = tl.constexpr(2 ** (_CURVE_BITS.value - 1))

_GRID = tl.constexpr(64.0)
"""Coarse parts are multiples of 1/64 Å, whose FP32 sums are exact, so vectors are as precise in a large cell."""


class Tiles(NamedTuple):
    starts: Any
    structures: Any
    lattices: Any
    """For each structure and axis, the cell vector's coarse part and fine part. They are zero on an open axis."""
    duals: Any
    """For each structure and axis, the whole cell vector and its reciprocal vector."""
    is_sound: Any
    """For each atom, and so for each slot, whether its structure is to be computed."""
    is_own: Any
    """For each slot, whether it is sound and its tile belongs to this rank."""
    atoms: Any
    """The atom in each slot."""
    records: Any
    """For each slot: the position's coarse part and the radius, then its fine part and a spare value for dE/dCN.

    There is one more tile of them, and all are finite, so that a walk may read past a structure's end.
    """
    tile_boxes: Any
    """Each tile's centre and half sides, four values apart. A structure's boxes begin at the row of its first slot."""
    block_boxes: Any


def make_tiles(pairs: FusedPairs, radii: Tensor, domain: Domain | None) -> Tiles:
    """Sort the atoms into tiles. `radii` are the covalent radii, by element row."""
    system, listed, count = pairs.system, pairs.listed, len(pairs.system.positions)
    wrapped, keys = torch.empty_like(system.positions), listed.counts.new_empty(count, dtype=torch.int64)
    floats, is_sound = partial(wrapped.new_empty, dtype=torch.float32), torch.empty_like(listed.counts)
    tiles = Tiles(
        starts=system.starts,
        structures=listed.structures,
        lattices=floats(len(system.cells), 3, RECORD.value),
        duals=floats(len(system.cells), 3, RECORD.value),
        is_sound=is_sound,
        is_own=is_sound,
        atoms=None,
        records=floats(count + TILE.value, RECORD.value).zero_(),
        tile_boxes=floats(count, RECORD.value),
        block_boxes=floats(count, RECORD.value),
    )
    checks = pairs.checked.flags, pairs.searched.most
    launch(place_on_curve, ceil_div(count, LANES.value), keys, wrapped, tiles, system, listed, *checks, count)
    tiles = tiles._replace(atoms=keys.argsort(stable=True))
    if domain:
        # One rank decides the order, since cards that round differently might not agree on it.
        domain.add_up(tiles.atoms.mul_(domain.leads))
        slots = torch.arange(count, device=keys.device)
        firsts = slots - (slots - system.starts[listed.structures]) % TILE.value
        tiles = tiles._replace(is_own=is_sound * (domain.atoms.start <= firsts) * (firsts < domain.atoms.stop))
    launch(fill_tiles, count, tiles, wrapped, radii, listed.element_rows)
    return tiles


@triton.jit(do_not_specialize=["atom_room"])
def place_on_curve(keys, wrapped, tiles, system, listed, flags, most_neighbors, atom_room):
    """Wrap each atom to its image nearest its structure's first atom, and give it a sort key on the Hilbert curve."""
    atoms = tl.program_id(0) * LANES + tl.arange(0, LANES)
    exists, is_live = atoms < atom_room, atoms < tl.load(listed.live_atoms)
    structures = tl.load(tiles.structures + atoms, exists, 0)
    is_sound = (tl.load(flags + structures, is_live, 1) == 0) & (tl.load(most_neighbors + structures) <= MAX_NEIGHBORS)
    tl.store(tiles.is_sound + atoms, is_sound.to(tl.int32), exists)
    first = tl.load(tiles.starts + structures)
    axes = [on != 0 for on in load_vector(system.periodic + 3 * tl.where(is_live, structures, 0))]
    lattice = load_cell(listed.lattices + 9 * structures)
    duals = on_periodic_axes(duals_of(completed(lattice, axes)), axes)
    for axis in tl.static_range(3):
        for column in tl.static_range(3):
            at, leads = (3 * structures + axis) * RECORD + column, is_sound & (atoms == first)
            _store_two(tiles.lattices + at, _coarse_and_fine(lattice[axis][column]), leads)
            _store_two(tiles.duals + at, (lattice[axis][column], duals[axis][column]), leads)
    origin = load_vector(system.positions + 3 * first, is_sound)
    apart = added(load_vector(system.positions + 3 * atoms, is_sound), -1.0, origin)
    position = apart
    for axis in tl.static_range(3):
        position = added(position, -tl.floor(inner(apart, duals[axis]) + 0.5), lattice[axis])
    for axis in tl.static_range(3):
        tl.store(wrapped + 3 * atoms + axis, position[axis], exists)
    steps = [tl.floor(tl.where(is_sound, along, 0.0) / _CURVE_STEP).to(tl.int32) for along in position]
    tl.store(keys + atoms, structures.to(tl.int64) << 3 * _CURVE_BITS | _along_curve(steps), exists)


@triton.jit
def _along_curve(steps):
    """The index on the Hilbert curve, by Skilling's method: undoing each level's rotation leaves a Gray code."""
    x, y, z = [along + _CURVE_MIDDLE for along in steps]
    code = tl.zeros_like(x).to(tl.int64)
    for level in range(_CURVE_BITS):
        bit = _CURVE_BITS - 1 - level
        code = code * 8 + (x >> bit & 1) * 4 + (y >> bit & 1) * 2 + (z >> bit & 1)
        x, _ = _untwisted(x, x, bit)
        x, y = _untwisted(x, y, bit)
        x, z = _untwisted(x, z, bit)
    for doubling in tl.static_range(6):
        code ^= code >> 2**doubling
    return code


@triton.jit
def _untwisted(x, other, bit):
    """Below `bit`, invert x if `other` has that bit set, and otherwise exchange the two."""
    below, is_set = (tl.full((), 1, tl.int32) << bit) - 1, (other >> bit & 1) != 0
    unlike = tl.where(is_set, 0, (x ^ other) & below)
    return x ^ tl.where(is_set, below, unlike), other ^ unlike


@triton.jit
def fill_tiles(tiles, wrapped, radii, element_rows):
    """Write the slots' records and the boxes. Each of a structure's first programs takes one block."""
    row = tl.program_id(0)
    if tl.load(tiles.is_sound + row) != 0:
        _, start, end = structure_of(tiles, row)
        if row - start < tl.cdiv(end - start, LANES * TILE):
            numbers = (row - start) * LANES + tl.arange(0, LANES)
            slots = start + numbers[:, None] * TILE + tl.arange(0, TILE)[None, :]
            atoms = tl.load(tiles.atoms + tl.minimum(slots, end - 1))
            records = tiles.records + slots * RECORD
            tl.store(records + 3, tl.load(radii + tl.load(element_rows + atoms)), slots < end)
            for axis in tl.static_range(3):
                along = tl.load(wrapped + 3 * atoms + axis)
                _store_two(records + axis, _coarse_and_fine(along), slots < end)
                lows, highs = tl.min(along, 1), tl.max(along, 1)
                boxes = tiles.tile_boxes + (start + numbers) * RECORD
                _store_side(boxes + axis, lows, highs, start + numbers * TILE < end)
                _store_side(tiles.block_boxes + row * RECORD + axis, tl.min(lows, 0), tl.max(highs, 0), True)


@triton.jit
def _store_side(at, low, high, mask):
    """Store a box's centre and half side on one axis, with a margin for FP32's rounding in the tests that use it."""
    _store_two(at, ((high + low) / 2, (high - low) / 2 + 1e-6 * (tl.abs(high) + tl.abs(low)) + 1e-3), mask)


@triton.jit
def _store_two(at, values, mask):
    """Store two values at the same offset in the two halves of a record."""
    tl.store(at, values[0], mask)
    tl.store(at + 4, values[1], mask)


@triton.jit
def structure_of(tiles, slot):
    structure = tl.load(tiles.structures + slot)
    return structure, tl.load(tiles.starts + structure), tl.load(tiles.starts + structure + 1)


@triton.jit
def _coarse_and_fine(length):
    coarse = (tl.floor(length * _GRID + 0.5) / _GRID).to(tl.float32)
    return coarse, (length - coarse).to(tl.float32)


@triton.jit
def load_record(at):
    """Load eight FP32 values that the kernel does not write, four at a time. Triton would load them one by one."""
    return _load_four(at), _load_four(at + 4)


@triton.jit
def _load_four(at):
    if INTERPRETED:
        return tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3)
    else:
        return tl.inline_asm_elementwise(
            "ld.global.nc.v4.f32 {$0, $1, $2, $3}, [$4];",
            "=r,=r,=r,=r,l",
            [at],
            (tl.float32, tl.float32, tl.float32, tl.float32),
            False,
            1,
        )
