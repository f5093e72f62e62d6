"""Sum a function over all the partners of a tile's atoms, in an order that depends on their structure alone.

There is one program to a slot. Those of a tile share its work, so a small system fills a GPU too. A program looks for
the blocks within reach; tests their tiles, at each lattice shift, a round of `LANES` at a time; and queues those that
pass. Each lane then takes one of the tile's own atoms, and runs through one queued tile.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tripet.backends.kernels.dispersion.tiles import LANES, RECORD, TILE, load_record, structure_of
from tripet.backends.kernels.geometry.arrays import packed_places
from tripet.backends.kernels.geometry.cells import added, inner
from tripet.backends.kernels.primitives import INTERPRETED
from tripet.ops import dispersion

_AT_ONCE = tl.constexpr(LANES // TILE)
QUEUE = tl.constexpr(LANES + _AT_ONCE)
"""The length of a program's ring buffer of tiles: one round, and what the last round left over."""

ENTRY = tl.constexpr(4)
"""An entry in the ring buffer holds a tile's first slot and its lattice shift."""

_UNROLLED = tl.constexpr(2 if INTERPRETED else 4)
_SELF = tl.constexpr(dispersion.SELF)


class Pair(NamedTuple):
    """One pair for each lane. A pair to skip is put at the reach, where the fade and its slope are zero."""

    slot: Any
    """The partner's slot. `radius` and `value` are from the partner's record."""
    radius: Any
    value: Any
    vector: Any
    square: Any
    fade: Any
    fade_slope: Any
    """The fade's derivative by r²."""


@triton.jit
def own_slots(tiles):
    """The slot of each lane's own atom. Lanes past the structure's end repeat its last."""
    _, start, end = structure_of(tiles, tl.program_id(0))
    return tl.minimum(_tile_start(start) + tl.arange(0, LANES) % TILE, end - 1)


@triton.jit
def add_subtotals(subtotals, tiles, sums):
    """Add this program's sums to its own entries of `subtotals`, which is (slots, programs of a tile, sums)."""
    _, start, end = structure_of(tiles, tl.program_id(0))
    first = _tile_start(start)
    slots = first + tl.arange(0, TILE)
    at = subtotals + (slots * TILE + tl.program_id(0) - first) * len(sums)
    for column in tl.static_range(len(sums)):
        total = tl.sum(tl.reshape(sums[column].to(tl.float64), (_AT_ONCE, TILE)), 0)
        tl.store(at + column, tl.load(at + column, slots < end) + total, slots < end)


@triton.jit
def sum_subtotals(subtotals, slots, mask, COLUMNS: tl.constexpr):
    total = tl.zeros(mask.shape, tl.float64)
    for program in tl.static_range(TILE):
        total += tl.load(subtotals + (slots * TILE + program) * COLUMNS, mask, 0.0)
    return total


@triton.jit
def walk(tiles, queues, reach, visit: tl.constexpr, own, sums):
    """Sum over the pairs: `visit(sums, own, pair)` gives the new sums. They start at zero; the first is in float64."""
    structure, start, end = structure_of(tiles, tl.program_id(0))
    first, lanes = _tile_start(start), tl.arange(0, LANES)
    program, programs, tile_count = tl.program_id(0) - first, tl.minimum(end - first, TILE), tl.cdiv(end - start, TILE)
    place = _Place(
        load_record(tiles.records + own_slots(tiles) * RECORD),
        tiles.tile_boxes + (start + (first - start) // TILE) * RECORD,
        tiles.lattices + 3 * structure * RECORD,
        tiles.duals + 3 * structure * RECORD,
        end,
        tl.minimum(end - start, TILE),
        queues + tl.program_id(0).to(tl.int64) * (QUEUE * ENTRY),
    )
    block_count, wide = tl.cdiv(tile_count, LANES), tl.zeros((LANES,), tl.float64)
    taken, queued, earlier_rounds = 0, 0, 0
    for first_block in range(0, block_count, LANES):
        blocks = tl.minimum(first_block + lanes, block_count - 1)
        _, counts = _shifts_towards(place, tiles.block_boxes + (start + blocks) * RECORD, reach)
        tests = counts[0] * counts[1] * counts[2] * tl.minimum(tile_count - blocks * LANES, LANES)
        rounds = tl.where(first_block + lanes < block_count, tl.cdiv(tests, LANES), 0)
        # The rounds of all blocks are dealt out in turn.
        turns = (program + programs - (earlier_rounds + tl.cumsum(rounds, 0) - rounds) % programs) % programs
        earlier_rounds += tl.sum(rounds, 0)
        # A block's lane and this program's first round in it are packed in one number, so the least is the next.
        waiting = tl.where(turns < rounds, lanes * TILE + turns, LANES * TILE)
        due = tl.min(waiting, 0)
        while due < LANES * TILE:
            block = first_block + due // TILE
            lows, sizes = _shifts_towards(place, tiles.block_boxes + (start + block) * RECORD, reach)
            members = tl.minimum(tile_count - block * LANES, LANES)
            total = sizes[0] * sizes[1] * sizes[2] * members
            for first_test in range(due % TILE * LANES, total, programs * LANES):
                test = (first_test + lanes).to(tl.uint32)
                numbers = block * LANES + (test % members.to(tl.uint32)).to(tl.int32)
                shift = _shift_numbered(test // members.to(tl.uint32), lows, sizes)
                is_near = _is_near(place, tiles.tile_boxes + (start + numbers) * RECORD, shift, reach)
                is_near &= first_test + lanes < total
                places, queued = packed_places(is_near, queued)
                entries = place.queue + places % QUEUE * ENTRY
                tl.store(entries, start + numbers * TILE, is_near)
                for axis in tl.static_range(3):
                    tl.store(entries + 1 + axis, shift[axis], is_near)
                tl.debug_barrier()
                while queued - taken >= _AT_ONCE:
                    wide, sums = _take(tiles, place, taken, queued, reach, visit, own, wide, sums)
                    taken += _AT_ONCE
                tl.debug_barrier()
            due = tl.min(tl.where(waiting > due, waiting, LANES * TILE), 0)
    if taken < queued:
        wide, sums = _take(tiles, place, taken, queued, reach, visit, own, wide, sums)
    return (wide,) + sums[1:]


class _Place(NamedTuple):
    """The values that are constant in a program. The box and the cell are loaded at each use, to save registers."""

    record: Any
    box: Any
    lattice: Any
    duals: Any
    end: Any
    longest_tile: Any
    queue: Any


@triton.jit
def _take(tiles, place, taken, queued, reach, visit: tl.constexpr, own, wide, sums):
    numbers = taken + tl.arange(0, LANES) // TILE
    entries = place.queue + tl.minimum(numbers, queued - 1) % QUEUE * ENTRY
    first = tl.load(entries)
    members = tl.where(numbers < queued, place.end - first, 0)
    coarse, fine = place.record[0][:3], place.record[1][:3]
    for axis in tl.static_range(3):
        back = -tl.load(entries + 1 + axis).to(tl.float32)
        coarse_step, fine_step = load_record(place.lattice + axis * RECORD)
        coarse, fine = added(coarse, back, coarse_step), added(fine, back, fine_step)
    for some in range(0, place.longest_tile, _UNROLLED):
        records = tiles.records + (first + some) * RECORD
        for member in tl.static_range(_UNROLLED):
            upper, lower = load_record(records + member * RECORD)
            vector = ()
            for axis in tl.static_range(3):
                vector = vector + ((upper[axis] - coarse[axis]) + (lower[axis] - fine[axis]),)
            square = inner(vector, vector)
            counts = (member < members - some) & (square > _SELF)
            square = tl.where(counts, tl.minimum(square, reach.square), reach.square)
            depth = tl.minimum((reach.square - square) * reach.slope, 1.0)
            fade, hump = depth * depth * depth * (10 + depth * (6 * depth - 15)), depth - depth * depth
            slope = hump * hump * (-30 * reach.slope)
            sums = visit(sums, own, Pair(first + some + member, upper[3], lower[3], vector, square, fade, slope))
    return wide + sums[0], (tl.zeros_like(sums[0]),) + sums[1:]


@triton.jit
def _tile_start(start):
    return tl.program_id(0) - (tl.program_id(0) - start) % TILE


@triton.jit
def _between(box, others):
    """The vector from one box's centre to another's, and the sums of their half sides."""
    own, other = load_record(box), load_record(others)
    return added(other[0], -1.0, own[0]), added(other[1], 1.0, own[1])


@triton.jit
def _shifts_towards(place, blocks, reach):
    """For each axis, the lowest shift that may bring a block within reach, and how many there are.

    It must give one block the same answer alone and among many, so it leaves the compiler no product and sum to fuse.
    """
    apart, halves = _between(place.box, blocks)
    duals = [load_record(at)[1][:3] for at in (place.duals, place.duals + RECORD, place.duals + 2 * RECORD)]
    lows, counts = (), ()
    for axis in tl.static_range(3):
        dual = duals[axis]
        per_length, middle = tl.sqrt(_fused_inner(dual, dual)), -_fused_inner(apart, dual)
        width = tl.fma(per_length, reach.length, _fused_inner(halves, [tl.abs(along) for along in dual]))
        limit = tl.floor(tl.fma(per_length, reach.length, 1.001))  # Wrapped atoms are at most one cell apart.
        low = tl.maximum(tl.ceil(middle - width), -limit)
        count = tl.maximum(tl.minimum(tl.floor(middle + width), limit) - low + 1, 0.0)
        # A lattice shift cannot change a coordinate in which all the reciprocal vectors are zero.
        is_open = (duals[0][axis] == 0) & (duals[1][axis] == 0) & (duals[2][axis] == 0)
        count = tl.where(tl.where(is_open, tl.abs(apart[axis]) - halves[axis], 0.0) > reach.length, 0.0, count)
        lows, counts = lows + (low.to(tl.int32),), counts + (count.to(tl.int32),)
    return lows, counts


@triton.jit
def _fused_inner(u, v):
    return tl.fma(u[2], v[2], tl.fma(u[1], v[1], u[0] * v[0]))


@triton.jit
def _shift_numbered(number, lows, counts):
    rest, c = number // counts[2].to(tl.uint32), number % counts[2].to(tl.uint32)
    a, b = rest // counts[1].to(tl.uint32), rest % counts[1].to(tl.uint32)
    return lows[0] + a.to(tl.int32), lows[1] + b.to(tl.int32), lows[2] + c.to(tl.int32)


@triton.jit
def _is_near(place, others, shift, reach):
    apart, halves = _between(place.box, others)
    for axis in tl.static_range(3):
        apart = added(apart, shift[axis].to(tl.float32), load_record(place.duals + axis * RECORD)[0])
    gaps = [tl.maximum(gap, 0.0) for gap in added([tl.abs(along) for along in apart], -1.0, halves)]
    return inner(gaps, gaps) < reach.square
