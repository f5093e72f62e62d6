"""All the constraints of one structure, on the host: the rigid ones together, and the rest by their own methods."""

from types import SimpleNamespace

import numpy as np
from ase import Atoms
from ase.constraints import FixSymmetry, Hookean
from ase.geometry import find_mic
from ase.stress import full_3x3_to_voigt_6_stress

from tripet.constraints.freedom import holds_momenta, is_pair_restraint
from tripet.constraints.rigid import RigidConstraints, is_rigid


class Constraints:
    """The methods act at the geometry of `atoms`, which the caller sets."""

    def __init__(self, start: Atoms) -> None:
        self.atoms, self._rigid = start.copy(), RigidConstraints(start)
        self._symmetries = [c for c in self.atoms.constraints if isinstance(c, FixSymmetry) and is_rigid(c)]
        self.atoms.constraints = [c for c in self.atoms.constraints if not is_rigid(c)]
        # A user's own constraint may take its targets from the first geometry that it meets.
        self.atoms.set_positions(self._rigid.nearest_start())

    def results(
        self, forces: np.ndarray, stress: np.ndarray, energy: float, md: bool
    ) -> tuple[np.ndarray, np.ndarray, float]:
        """In dynamics only restraints change these, because rigid constraints act on the positions and momenta."""
        atoms = self.atoms
        forces, virial = (forces, 0) if md else self._project(forces)
        atoms.calc = SimpleNamespace(
            get_forces=lambda _: forces.copy(), get_stress=lambda _: stress, get_potential_energy=lambda _: energy
        )
        forces, stress, energy = atoms.get_forces(md=md), atoms.get_stress(), atoms.get_potential_energy()
        if md:
            return forces, stress, energy
        # The forces are projected again, since a restraint may pull against what is rigid.
        forces, more = self._project(forces)
        if volume := atoms.cell.volume:
            stress = stress + full_3x3_to_voigt_6_stress(virial + more + self._restraints_virial()) / volume
            for symmetry in self._symmetries:
                symmetry.adjust_stress(atoms, stress)
        return forces, stress, energy

    def move(self, positions: np.ndarray, cell: np.ndarray, md: bool) -> tuple[np.ndarray, np.ndarray]:
        """The geometry at which a move toward this one ends. A change of the cell carries the constraints along."""
        atoms = self.atoms
        if (cell != atoms.cell.array).any():
            for symmetry in self._symmetries:
                symmetry.adjust_cell(atoms, cell)
            atoms.set_cell(cell, scale_atoms=True)
        atoms.set_positions(self._rigid.move(atoms.positions, positions, atoms.cell.array, md))
        return atoms.positions, atoms.cell.array

    def momenta(self, momenta: np.ndarray) -> np.ndarray:
        momenta = self._project(momenta)[0]
        for constraint in filter(holds_momenta, self.atoms.constraints):
            constraint.adjust_momenta(self.atoms, momenta)
        return momenta

    def _project(self, vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self._rigid.project(self.atoms.positions, self.atoms.cell.array, vectors)

    def _restraints_virial(self) -> np.ndarray:
        atoms, virial = self.atoms, np.zeros((3, 3))
        for restraint in filter(is_pair_restraint, atoms.constraints):
            (first, second), forces = restraint.indices, np.zeros_like(atoms.positions)
            restraint.adjust_forces(atoms, forces)
            bond = atoms.positions[second] - atoms.positions[first]
            if isinstance(restraint, Hookean):
                bond = find_mic(bond, atoms.cell, atoms.pbc)[0]
            virial += np.outer(bond, forces[first])
        return virial
