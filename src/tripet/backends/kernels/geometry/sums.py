"""Sums over each structure's atoms, and a step's last kernel."""

import triton
import triton.language as tl

from tripet.backends.kernels.geometry.search import MAX_NEIGHBORS
from tripet.structures import output_buffer
from tripet.structures.system import Flag

COLUMN_BLOCK = tl.constexpr(16)
_ROWS = tl.constexpr(256)
_COLUMNS, _UNCERTAINTY = tl.constexpr(output_buffer.COLUMNS), tl.constexpr(output_buffer.UNCERTAINTY)
_FLAGS, _VOLUME, _FIRST_STRESS = map(
    tl.constexpr, (output_buffer.FLAGS, output_buffer.VOLUME, output_buffer.STRESS.start)
)
_CROWDED, _NOT_FINITE, _OVERFLOW = (tl.constexpr(flag.value) for flag in (Flag.CROWDED, Flag.NOT_FINITE, Flag.OVERFLOW))


@triton.jit(do_not_specialize=["width"])
def sum_by_structure(out, values, starts, width):
    blocks = tl.cdiv(width, COLUMN_BLOCK)
    structure, columns = (
        tl.program_id(0) // blocks,
        tl.program_id(0) % blocks * COLUMN_BLOCK + tl.arange(0, COLUMN_BLOCK),
    )
    sums, end = tl.zeros((_ROWS, COLUMN_BLOCK), tl.float64), tl.load(starts + structure + 1)
    for first in range(tl.load(starts + structure), end, _ROWS):
        atoms = (first + tl.arange(0, _ROWS)).to(tl.int64)[:, None]
        sums += tl.load(values + atoms * width + columns[None, :], (atoms < end) & (columns < width)[None, :], 0.0)
    tl.store(out + structure * width + columns, tl.sum(sums, 0), columns < width)


@triton.jit(do_not_specialize=["atom_room"])
def finish_structures(rows, per_atom, divisors, starts, flags, volumes, searched, ends, live_edges, room, atom_room):
    """See `Pairs.finish`. One program per structure, and one that clears the spare atoms' rows."""
    structure, columns = tl.program_id(0), tl.arange(0, COLUMN_BLOCK)
    start = tl.load(starts + structure)
    if structure == tl.num_programs(0) - 1:
        for first in range(start * _COLUMNS, atom_room * _COLUMNS, 1024):
            spare = first + tl.arange(0, 1024)
            tl.store(per_atom + spare, 0.0, spare < atom_room * _COLUMNS)
        tally = tl.load(searched.tally) + tl.load(searched.tally + 1)
        tl.debug_barrier()
        tl.store(searched.tally + tl.arange(0, 2), tl.where(tl.arange(0, 2) == 0, tally, 0))
    else:
        end, divisor = tl.load(starts + structure + 1), tl.load(divisors + structure)
        is_stress = (columns >= _FIRST_STRESS) & (columns < _UNCERTAINTY)
        factors = tl.where(is_stress, tl.where(divisor > 0, 1 / divisor, 0.0), 1.0)[None, :]
        sums = tl.zeros((_ROWS, COLUMN_BLOCK), tl.float64)
        for first in range(start, end, _ROWS):
            atoms = first + tl.arange(0, _ROWS)[:, None]
            at, live = per_atom + atoms * _COLUMNS + columns[None, :], (atoms < end) & (columns < _COLUMNS)[None, :]
            values = tl.load(at, live, 0.0) * factors
            tl.store(at, values, live & is_stress[None, :])
            sums += values
        totals, most = tl.sum(sums, 0), tl.load(searched.most + structure)
        found = tl.where(tl.sum(totals * 0, 0) == 0, 0, _NOT_FINITE)
        found = tl.where((most > room) | (tl.load(live_edges) < tl.load(ends + atom_room - 1)), _OVERFLOW, found)
        found = tl.where(most > MAX_NEIGHBORS, _CROWDED, found)
        found = tl.where(tl.load(flags + structure) != 0, tl.load(flags + structure), found)
        row = tl.where(columns == _VOLUME, tl.load(volumes + structure), totals)
        tl.store(rows + structure * _COLUMNS + columns, tl.where(columns == _FLAGS, found, row), columns < _UNCERTAINTY)
