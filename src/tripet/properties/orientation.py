"""Give a crystal one orientation, basis and order of atoms, however its file had them.

spglib's standard cell leaves a choice among the lattice's rotations, and among equivalent atoms. PET's results depend
on both, so they are settled here by measures that have no symmetry of their own. Any such measures would do.
"""

import numpy as np
from ase import Atoms
from ase.neighborlist import neighbor_list

from tripet.constraints.symmetry import CrystalSymmetry

_REACH = 5.0
_DIRECTION = np.array([0.53, 0.31, 0.17])
_AXIS_WEIGHTS = np.array([[1.0, 0.13, 0.07], [0.05, 0.71, 0.11], [0.03, 0.02, 0.47]])


def oriented(crystal: Atoms) -> Atoms:
    """Turn a standard primitive cell by one of its lattice's rotations."""
    rotations = _lattice_rotations(crystal)
    best = rotations[(_surroundings(crystal, rotations) ** 2 @ crystal.numbers).argmax()]
    return Atoms(crystal.numbers, crystal.positions @ best.T, cell=crystal.cell.array @ best.T, pbc=True)


def ordered(crystal: Atoms) -> Atoms:
    """Choose the basis and the atoms' order, which decide what phonopy displaces. The crystal does not move."""
    cells = crystal.cell.array @ _lattice_rotations(crystal).mT
    order = np.lexsort((_surroundings(crystal, np.eye(3)[None])[0], crystal.numbers))
    cell = cells[(cells * _AXIS_WEIGHTS).sum(axis=(1, 2)).argmax()]
    chosen = Atoms(crystal.numbers[order], crystal.positions[order], cell=cell, pbc=True)
    chosen.wrap()
    return chosen


def _lattice_rotations(crystal: Atoms) -> np.ndarray:
    rotations = CrystalSymmetry(Atoms("H", cell=crystal.cell, pbc=True), 1e-7).rotations
    return rotations[np.linalg.det(rotations) > 0]


def _surroundings(crystal: Atoms, rotations: np.ndarray) -> np.ndarray:
    """For each rotation and atom, a number that tells how the atom's neighbours lie after that rotation."""
    centres, others, distances, vectors = neighbor_list("ijdD", crystal, _REACH)
    weights = crystal.numbers[others] * (1 - distances / _REACH) ** 2 * np.exp(_DIRECTION @ rotations @ vectors.T)
    return np.array([np.bincount(centres, own, len(crystal)) for own in weights])
