"""Check one structure, and make the columns from which its run starts. Workers do this, so it imports no torch."""

import hashlib

import numpy as np
from ase import Atoms, units

from tripet.constraints.applied import Constraints
from tripet.constraints.freedom import (
    blaming_constraints,
    degrees_of_freedom,
    device_mask,
    move_mask,
    require_energies,
    require_virials,
    unanchored_axes,
)
from tripet.constraints.symmetry import find_symmetry
from tripet.constraints.vacuum import strained_directions
from tripet.errors import StructureError
from tripet.motion.columns import Columns
from tripet.motion.noise import generator, thermal_momenta
from tripet.motion.settings import MDSettings, RelaxSettings


def single_point_start(atoms: Atoms) -> Columns:
    move_mask(atoms)  # Its frame will need it, so refuse a bad constraint now.
    per_atom = {"positions": atoms.positions, "numbers": atoms.numbers}
    return Columns.of_one(len(atoms), per_atom, {"cells": atoms.cell.array, "periodic": atoms.pbc})


def relaxation_start(atoms: Atoms, settings: RelaxSettings) -> Columns:
    size, positions, cell = len(atoms), atoms.positions, atoms.cell.array
    mask = device_mask(atoms, settings.cell)
    movable = np.ones((size, 3), dtype=bool) if mask is None else mask
    if mask is None:
        if settings.cell:
            require_virials(atoms)
        with blaming_constraints():
            positions = Constraints(atoms).atoms.positions
    orbits, to_orbit, strain_projector = np.arange(size), np.eye(3)[None].repeat(size, axis=0), np.eye(9)
    if settings.symmetry and mask is not None and (symmetry := find_symmetry(atoms, mask, settings.symprec)):
        orbits, to_orbit, strain_projector = symmetry.orbits, symmetry.to_orbit, symmetry.strain_projector
        if settings.cell:
            positions, cell = positions @ np.linalg.solve(cell, symmetry.cell), symmetry.cell
        positions = np.where(mask, symmetry.positions @ np.linalg.solve(symmetry.cell, cell), positions)
    is_free = size > 0 and not (settings.keep_torque or atoms.pbc.any()) and unanchored_axes(atoms, mask).all()
    per_structure = {
        "cells": cell,
        "periodic": atoms.pbc,
        "needs_host": mask is None,
        "is_free_molecule": is_free,
    }
    if settings.cell:
        if not atoms.pbc.any() or not size or not has_volume(atoms):
            raise StructureError("--cell needs atoms in a periodic cell that has a volume")
        strained = strained_directions(atoms, is_compressed=settings.pressure > 0)
        confined = (strained[:, None, :, None] * strained[:, None]).reshape(9, 9)
        per_structure |= {"strained": strained, "strain_projector": strain_projector @ confined}
        per_structure["start_inverse"] = np.linalg.inv(cell)
    per_atom = {"positions": positions, "numbers": atoms.numbers, "movable": movable}
    per_atom |= {"orbits": orbits, "to_orbit": to_orbit}
    return Columns.of_one(size, per_atom, per_structure)


def has_volume(atoms: Atoms) -> bool:
    cell = atoms.cell.array
    if not np.isfinite(cell).all():
        return False
    longest, _, shortest = np.linalg.svdvals(cell)
    return bool(shortest > 1e-9 * longest)


def dynamics_start(atoms: Atoms, settings: MDSettings, replica: int) -> Columns:
    """The column `resting` marks the axes along which the total momentum stays zero."""
    require_energies(atoms)
    freedom, mask, masses = degrees_of_freedom(atoms), device_mask(atoms), atoms.get_masses()[:, None]
    _check_dynamics(atoms, settings, freedom)
    movable = np.ones((len(atoms), 3), dtype=bool) if mask is None else mask
    momenta, resting = atoms.get_momenta(), unanchored_axes(atoms, mask) & (len(atoms) > 1)
    # The starting state is part of the key, so that a run from another's last frame does not repeat its noise.
    ingredients = (f"{settings.seed} {replica}".encode(), atoms.positions, momenta, atoms.cell.array)
    key = np.frombuffer(hashlib.sha256(b"".join(map(bytes, ingredients))).digest(), np.uint32)
    is_drawn = settings.temperature is not None and not settings.keep_momenta
    if settings.temperature and is_drawn:
        draws = generator(key).standard_normal(momenta.shape)
        momenta = thermal_momenta(draws, masses, resting) * np.sqrt(units.kB * settings.temperature)
    if settings.free_momentum:
        resting = np.zeros(3, dtype=bool)
    elif settings.ensemble == "nve":
        # Nothing here changes the total momentum, so one that the file gives is the user's to keep.
        resting &= np.abs(momenta.sum(axis=0)) <= 1e-6 * np.abs(momenta).sum()
    else:
        momenta -= resting * momenta.sum(axis=0) * masses / masses.sum()
    positions = atoms.positions
    if mask is None:
        with blaming_constraints():
            constraints = Constraints(atoms)
            positions, momenta = constraints.atoms.positions, constraints.momenta(momenta)
    per_atom = {"positions": positions, "momenta": np.where(movable, momenta, 0.0)}
    per_structure = {"index": replica, "cells": atoms.cell.array, "needs_host": mask is None, "key": key}
    per_structure |= {"has_volume": has_volume(atoms)}
    if settings.ensemble == "npt":
        per_structure["strained"] = strained_directions(atoms, is_compressed=True) if has_volume(atoms) else np.eye(3)
    per_structure |= {"resting": resting, "degrees_of_freedom": freedom - resting.sum()}
    return Columns.of_one(len(atoms), per_atom | {"masses": masses, "movable": movable}, per_structure)


def _check_dynamics(atoms: Atoms, settings: MDSettings, freedom: int) -> None:
    if freedom <= 0:
        raise StructureError("the structure has no atoms that can move")
    masses = atoms.get_masses()
    if not (np.isfinite(masses) & (masses > 0)).all() or not np.isfinite(atoms.get_momenta()).all():
        raise StructureError("the structure's masses must be positive and finite, and its momenta finite")
    if settings.keep_momenta and not atoms.has("momenta"):
        raise StructureError("--keep-momenta needs a structure that has momenta")
    if settings.ensemble == "npt" and not atoms.pbc.all():
        raise StructureError("npt needs a cell that is periodic along all three axes")
    if settings.ensemble == "npt" and atoms.constraints:
        names = ", ".join(sorted({type(constraint).__name__ for constraint in atoms.constraints}))
        raise StructureError(f"npt cannot honour constraints ({names}), because it scales every position; use nvt")
