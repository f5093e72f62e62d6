"""The variables that an optimiser moves, and the forces on them."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
import torch
from ase.units import GPa
from torch import Tensor

from tripet.motion.algebra import VOIGT_TO_MATRIX, Segments, inverse, outer, times, trace
from tripet.motion.columns import Columns
from tripet.motion.settings import RelaxSettings
from tripet.motion.state import DeviceState, Geometry, Role, per_atom, per_structure


@dataclass
class AtomProjectors:
    """What the atoms may do. `constraints.symmetry.Symmetry` explains `to_orbit`."""

    movable: Annotated[Tensor, per_atom("movable", 3)]
    to_orbit: Annotated[Tensor, per_atom("to_orbit", 3, 3)]
    is_free_molecule: Annotated[Tensor, per_structure("is_free_molecule", dtype=torch.bool)]


@dataclass
class CellProjectors:
    directions: Annotated[Tensor, per_structure("strained", 3, 3)]
    strains: Annotated[Tensor, per_structure("strain_projector", 9, 9)]
    start_inverse: Annotated[Tensor, per_structure("start_inverse", 3, 3)]


class Coordinates:
    """Rows of three: each atom's position in the starting cell, then the rows of each cell's deformation, scaled."""

    def __init__(self, state: DeviceState, geometry: Geometry, sizes: Tensor, settings: RelaxSettings) -> None:
        self._geometry, self.sizes, self._settings, self._atoms = geometry, sizes, settings, state.segments
        atoms, device = state.segments.rows, state.device
        self._orbits = Segments(atoms, atoms, device)
        self._by_orbit, self._orbit_of = (torch.arange(atoms, device=device) for _ in range(2))
        self._orbit_sizes = torch.ones(atoms, 1, dtype=torch.float64, device=device)
        self._owners = torch.cat([self._atoms.owners, torch.arange(3 * len(sizes), device=device) // 3])
        self._identity = torch.eye(3, dtype=torch.float64, device=device)
        self._to_matrix = torch.tensor(VOIGT_TO_MATRIX, device=device)
        self.free = state.add(AtomProjectors, Role.CONSTANT)
        if settings.cell:
            self._cell = state.add(CellProjectors, Role.CONSTANT)

    def follow(self, structures: Columns) -> None:
        """Renumber the rows and the orbits, after the structures on the device have changed."""
        self._owners[: self._atoms.rows] = self._atoms.owners
        if self._settings.symmetry:
            orbits = structures["orbits"] + np.repeat(structures.starts, structures.sizes)
            sizes = np.bincount(orbits)
            self._orbits.cut(sizes)
            for tensor, array in (
                (self._orbit_of, orbits),
                (self._by_orbit, np.argsort(orbits, kind="stable")),
                (self._orbit_sizes, sizes[orbits, None]),
            ):
                tensor[: len(array)] = torch.from_numpy(array)

    def free_part(self, forces: Tensor) -> Tensor:
        """Remove the forces that act on what is fixed, break the symmetry, or move a free molecule as a whole."""
        free = self.free
        forces = forces * free.movable
        if self._settings.symmetry:
            totals = self._orbits.sum(times(forces, free.to_orbit)[self._by_orbit])
            forces = times(totals[self._orbit_of] / self._orbit_sizes, free.to_orbit.mT) * free.movable
        if not (self._settings.keep_torque or self._settings.cell):
            internal = without_rigid_part(forces, self._geometry.positions, self._atoms, self.sizes, self._identity)
            forces = internal.where(self._atoms.spread(free.is_free_molecule)[:, None], forces)
        return forces

    def free_stress(self, stress: Tensor) -> Tensor:
        """The stress beyond the outer pressure, projected on the allowed strains, as (B, 3, 3)."""
        symmetric = (stress @ self._to_matrix)[:, None].bmm(self._cell.strains).view(-1, 3, 3)
        return symmetric.add(self._cell.directions, alpha=self._settings.pressure * GPa)

    def forces(self, forces: Tensor, stress: Tensor, volumes: Tensor) -> tuple[Tensor, Tensor]:
        """Turn the free forces and stress into the forces on the undeformed positions and on the deformation."""
        deformation = self._cell.start_inverse.bmm(self._geometry.cells)
        on_cell = inverse(deformation).mT.bmm(stress) * -volumes[:, None, None]
        return self._atoms.transform(forces, deformation.mT), on_cell

    def moved(self, start: Geometry, shifts: Tensor, strains: Tensor) -> Geometry:
        """The geometry after these changes of the undeformed positions and of the deformation."""
        positions, cells = start.positions, start.cells
        if not self._settings.cell:
            return Geometry(positions.addcmul(shifts, self.free.movable), cells.clone())
        deformation = self._cell.start_inverse.bmm(cells)
        change = inverse(deformation).bmm(strains)
        carried = positions + self._atoms.transform(positions, change)
        shifts = self._atoms.transform(shifts, deformation + strains)
        return Geometry(carried.addcmul_(shifts, self.free.movable), cells.baddbmm(cells, change))

    def join(self, on_atoms: Tensor, on_cells: Tensor) -> Tensor:
        return torch.cat([on_atoms, on_cells.flatten(0, 1)])

    def split(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        return rows[: self._atoms.rows], rows[self._atoms.rows :].unflatten(0, (-1, 3))

    def spread(self, values: Tensor) -> Tensor:
        """Repeat each structure's values for each row of its coordinates, with a last axis for broadcasting."""
        return values.index_select(0, self._owners)[..., None]

    def dot(self, first: Tensor, second: Tensor) -> Tensor:
        on_atoms, on_cells = self.split((first * second).sum(-1))
        return self._atoms.sum(on_atoms) + on_cells.sum(1)

    def longest(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The length of each structure's longest row, among its atoms and in its cell."""
        on_atoms, on_cells = self.split(torch.linalg.vector_norm(rows, dim=1))
        return self._atoms.max(on_atoms), on_cells.amax(1)


def without_rigid_part(forces: Tensor, positions: Tensor, atoms: Segments, sizes: Tensor, identity: Tensor) -> Tensor:
    """Remove each segment's net force and torque. `sizes` counts its atoms."""
    both = torch.cat([positions, forces], dim=1)
    arms, forces = (both - atoms.spread(atoms.sum(both) / sizes[:, None])).split(3, dim=1)
    moments = atoms.sum(outer(arms))
    # The diagonal gets a little extra, because a line of atoms has no inertia about its axis.
    inertia = identity * (trace(moments) * (1 + 1e-10) + 1e-20)[:, None, None] - moments
    spin = times(atoms.sum(torch.linalg.cross(arms, forces)), inverse(inertia))
    return forces - torch.linalg.cross(atoms.spread(spin), arms)
