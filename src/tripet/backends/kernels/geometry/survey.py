"""A step's first kernel: check each structure, as `tripet.structures.checks` does, and run its skin test."""

import triton
import triton.language as tl

from tripet.backends.kernels.geometry.arrays import REACH, SEARCH_RADIUS
from tripet.backends.kernels.geometry.cells import (
    added,
    completed,
    duals_of,
    inner,
    load_cell,
    load_vector,
    on_periodic_axes,
    reduced,
    store_cell,
    volume_of,
)
from tripet.backends.kernels.geometry.search import NO_SEARCH, plan_search
from tripet.backends.kernels.primitives import INTERPRETED
from tripet.structures import checks
from tripet.structures.system import Flag

ATOMS = tl.constexpr(64 if INTERPRETED else 512)
"""The number of atoms that a structure's program takes at a time."""

_BAD_INPUT, _CROWDED = tl.constexpr(Flag.BAD_INPUT.value), tl.constexpr(Flag.CROWDED.value)
_MAX_ATOMS, _MAX_COORDINATE = tl.constexpr(checks.MAX_ATOMS), tl.constexpr(checks.MAX_COORDINATE)


@triton.jit(do_not_specialize=["atom_room", "last_number", "max_charge", "max_spin"])
def survey(system, checked, listed, searched, rows_by_number, atom_room, last_number, max_charge, max_spin):
    """One program per structure, and one for the spare atoms. `max_spin` is 0 if the model takes no charge or spin."""
    structure = tl.program_id(0)
    start = tl.load(system.starts + structure)
    if structure == tl.num_programs(0) - 1:
        for first in range(start, atom_room, ATOMS):
            spare = first + tl.arange(0, ATOMS)
            tl.store(checked.structures + spare, structure, spare < atom_room)
        tl.store(checked.flags + structure, _BAD_INPUT)
        tl.store(listed.live_atoms, start)
    else:
        end = tl.load(system.starts + structure + 1)
        cell = load_cell(system.cells + 9 * structure)
        periodic = [on != 0 for on in load_vector(system.periodic + 3 * structure)]
        basis = completed(cell, periodic)
        is_sound = _is_bounded(cell[0]) & _is_bounded(cell[1]) & _is_bounded(cell[2]) & (volume_of(basis) > 0)
        condition, is_allowed = _condition_row(system, structure, max_charge, max_spin)
        basis = reduced(basis)
        lattice = on_periodic_axes(basis, periodic)
        strain, least_stretch = _strain(searched, structure, lattice)
        moves, faults = tl.zeros((ATOMS,), tl.float64), tl.zeros((ATOMS,), tl.int32)
        for first in range(start, end, ATOMS):
            atoms = first + tl.arange(0, ATOMS)
            live = atoms < end
            numbers = tl.minimum(tl.maximum(tl.load(system.numbers + atoms, live, 0), 0), last_number)
            rows, position = tl.load(rows_by_number + numbers), load_vector(system.positions + 3 * atoms, live)
            tl.store(checked.structures + atoms, structure, live)
            tl.store(checked.element_rows + atoms, tl.maximum(rows, 0), live)
            tl.store(checked.condition_rows + atoms, condition, live)
            faults |= (live & ((rows < 0) | ~_is_bounded(position))).to(tl.int32)
            move = _move(load_vector(searched.positions + 3 * atoms, live), position, strain)
            moves = tl.maximum(moves, inner(move, move))
        is_sound &= is_allowed & (end - start <= _MAX_ATOMS) & (tl.max(faults, 0) == 0)

        # An unlisted pair was over the search's radius apart; bound how far strain and motion can have closed that.
        radius, identity = tl.load(listed.settings + SEARCH_RADIUS), searched.identities + 3 * structure
        axes = periodic[0].to(tl.int32) + periodic[1].to(tl.int32) * 2 + periodic[2].to(tl.int32) * 4
        is_same = (
            (tl.load(identity) == start) & (tl.load(identity + 1) == end - start) & (tl.load(identity + 2) == axes)
        )
        is_covered = is_same & (
            least_stretch * radius - 2 * tl.sqrt(tl.max(moves, 0)) > tl.load(listed.settings + REACH)
        )
        duals = duals_of(basis)
        search, is_crowded = plan_search(duals, periodic, radius, end - start)
        flags = tl.where(is_sound, tl.where(is_crowded, _CROWDED, 0), _BAD_INPUT)
        is_due = (flags == 0) & ~is_covered
        tl.debug_barrier()  # Every warp must have read the last search's state before it is overwritten.
        tl.store(checked.flags + structure, flags)
        tl.store(checked.volumes + structure, volume_of(cell))
        store_cell(listed.lattices + 9 * structure, lattice)
        tl.store(searched.due + structure, tl.where(is_due, search, NO_SEARCH))
        # The atoms of a flagged structure may pass to others meanwhile, so its list cannot be trusted later.
        tl.store(identity, tl.where(flags == 0, start, -1))
        if is_due:
            tl.store(identity + 1, end - start)
            tl.store(identity + 2, axes)
            tl.store(searched.most + structure, 0)
            tl.store(searched.tally + 1, 1, end > start)
            store_cell(searched.lattices + 9 * structure, lattice)
            store_cell(searched.duals + 9 * structure, duals)


@triton.jit
def _is_bounded(v):
    return (tl.abs(v[0]) < _MAX_COORDINATE) & (tl.abs(v[1]) < _MAX_COORDINATE) & (tl.abs(v[2]) < _MAX_COORDINATE)


@triton.jit
def _condition_row(system, structure, max_charge, max_spin):
    charge, spin = tl.load(system.charges + structure), tl.load(system.spins + structure)
    is_whole = (charge == tl.floor(charge)) & (spin == tl.floor(spin))
    is_valid = is_whole & (tl.abs(charge) <= max_charge) & (spin >= 1) & (spin <= max_spin)
    return tl.where(is_valid, (charge + max_charge) * max_spin + spin - 1, 0.0).to(tl.int32), is_valid | (max_spin == 0)


@triton.jit
def _strain(searched, structure, lattice):
    """The strain since the last search, in rows, and a bound on how much it can have shrunk any length."""
    old, duals = load_cell(searched.lattices + 9 * structure), load_cell(searched.duals + 9 * structure)
    a, b, c = added(lattice[0], -1.0, old[0]), added(lattice[1], -1.0, old[1]), added(lattice[2], -1.0, old[2])
    strain, squares = (), 0.0
    for row in tl.static_range(3):
        along = added(added([duals[0][row] * x for x in a], duals[1][row], b), duals[2][row], c)
        strain, squares = strain + (along,), squares + inner(along, along)
    return strain, 1 - tl.sqrt(squares)


@triton.jit
def _move(old, new, strain):
    """How far an atom is from where the strain alone would have carried it."""
    move = added(new, -1.0, old)
    for axis in tl.static_range(3):
        move = added(move, -old[axis], strain[axis])
    return move
