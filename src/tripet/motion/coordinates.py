"""The variables that an optimiser moves, and the forces on them."""

import numpy as np
import torch
from ase.units import GPa
from torch import Tensor

from tripet.motion.algebra import VOIGT_TO_MATRIX, Segments, inverse, outer, times, trace
from tripet.motion.residents import Residents
from tripet.motion.settings import RelaxSettings


class Coordinates:
    """Rows of three: each atom's position in the starting cell, then the rows of each cell's deformation, scaled."""

    def __init__(self, residents: Residents, settings: RelaxSettings) -> None:
        self._residents, self._settings, self._atoms = residents, settings, residents.segments
        room, device = residents.room, residents.device
        self._orbits = Segments(room.atoms, room.atoms, device)
        self._by_orbit, self._orbit_of = (torch.arange(room.atoms, device=device) for _ in range(2))
        self._orbit_sizes = torch.ones(room.atoms, 1, dtype=torch.float64, device=device)
        self._owners = torch.cat([self._atoms.owners, torch.arange(3 * room.structures, device=device) // 3])
        self._identity = torch.eye(3, dtype=torch.float64, device=device)
        self._to_matrix = torch.tensor(VOIGT_TO_MATRIX, device=device)
        self._movable = residents.per_atom("movable", 3, changes=False)
        self._to_orbit = residents.per_atom("to_orbit", 3, 3, changes=False)
        self._floats_freely = residents.per_structure("floats_freely", dtype=torch.bool, changes=False)
        self._strained = residents.per_structure("strained", 3, 3, changes=False)
        self._strain_projector = residents.per_structure("strain_projector", 9, 9, changes=False)
        self._start_inverse = residents.per_structure("start_inverse", 3, 3, changes=False)

    def rearrange(self) -> None:
        """After the residents have changed."""
        roster = self._residents.roster
        self._owners[: len(self._atoms.owners)] = self._atoms.owners
        if self._settings.symmetry:
            orbits = roster.per_atom["orbits"] + np.repeat(roster.starts, roster.sizes)
            sizes = np.bincount(orbits)
            self._orbits.cut(sizes)
            for tensor, array in (
                (self._orbit_of, orbits),
                (self._by_orbit, np.argsort(orbits, kind="stable")),
                (self._orbit_sizes, sizes[orbits, None]),
            ):
                tensor[: len(array)] = torch.from_numpy(array)

    def free_part(self, forces: Tensor) -> Tensor:
        """Of the Cartesian forces: without what is fixed, what breaks the symmetry, and a molecule's rigid motion."""
        forces = forces * self._movable
        if self._settings.symmetry:
            totals = self._orbits.sum(times(forces, self._to_orbit)[self._by_orbit])
            forces = times(totals[self._orbit_of] / self._orbit_sizes, self._to_orbit.mT) * self._movable
        if not (self._settings.keep_torque or self._settings.cell):
            forces = forces.where(~self._atoms.spread(self._floats_freely)[:, None], self._without_rigid_part(forces))
        return forces

    def free_stress(self, stress: Tensor) -> Tensor:
        """What is left beyond the pressure, along the strains that are allowed, as (B, 3, 3)."""
        symmetric = (stress @ self._to_matrix)[:, None].bmm(self._strain_projector).view(-1, 3, 3)
        return symmetric.add(self._strained, alpha=self._settings.pressure * GPa)

    def forces(self, forces: Tensor, stress: Tensor, volumes: Tensor) -> tuple[Tensor, Tensor]:
        """From their free parts to the forces on the undeformed positions, and on the deformation."""
        deformation = self._start_inverse.bmm(self._residents.cells)
        on_cell = inverse(deformation).mT.bmm(stress) * -volumes[:, None, None]
        return self._atoms.transform(forces, deformation.mT), on_cell

    def moved(self, positions: Tensor, cells: Tensor, shifts: Tensor, strains: Tensor) -> tuple[Tensor, Tensor]:
        """The geometry after these changes of the undeformed positions and of the deformation."""
        if not self._settings.cell:
            return positions.addcmul(shifts, self._movable), cells.clone()
        deformation = self._start_inverse.bmm(cells)
        change = inverse(deformation).bmm(strains)
        carried = positions + self._atoms.transform(positions, change)
        shifts = self._atoms.transform(shifts, deformation + strains)
        return carried.addcmul_(shifts, self._movable), cells.baddbmm(cells, change)

    def join(self, on_atoms: Tensor, on_cells: Tensor) -> Tensor:
        return torch.cat([on_atoms, on_cells.flatten(0, 1)])

    def split(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        atoms = self._residents.room.atoms
        return rows[:atoms], rows[atoms:].unflatten(0, (-1, 3))

    def spread(self, values: Tensor) -> Tensor:
        """Each structure's value, or row of values, for each of its coordinates' rows, ready to broadcast."""
        return values.index_select(0, self._owners)[..., None]

    def dot(self, first: Tensor, second: Tensor) -> Tensor:
        on_atoms, on_cells = self.split((first * second).sum(-1))
        return self._atoms.sum(on_atoms) + on_cells.sum(1)

    def longest(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The length of each structure's longest row, among its atoms and in its cell."""
        on_atoms, on_cells = self.split(torch.linalg.vector_norm(rows, dim=1))
        return self._atoms.max(on_atoms), on_cells.amax(1)

    def _without_rigid_part(self, forces: Tensor) -> Tensor:
        atoms, sizes, positions = self._atoms, self._residents.sizes[:, None], self._residents.positions
        both = torch.cat([positions, forces], dim=1)
        arms, forces = (both - atoms.spread(atoms.sum(both) / sizes)).split(3, dim=1)
        moments = atoms.sum(outer(arms))
        # A little extra, because a line of atoms has no inertia about its axis.
        inertia = self._identity * (trace(moments) * (1 + 1e-10) + 1e-20)[:, None, None] - moments
        spin = times(atoms.sum(torch.linalg.cross(arms, forces)), inverse(inertia))
        return forces - torch.linalg.cross(atoms.spread(spin), arms)
