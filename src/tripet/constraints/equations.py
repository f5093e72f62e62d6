"""The equations that ASE's rigid constraints stand for. Only their definitions are read from ASE's objects."""

from typing import Any, NamedTuple

import numpy as np
from ase import Atoms, geometry
from ase.constraints import (
    FixAtoms,
    FixBondLengths,
    FixCartesian,
    FixCom,
    FixedLine,
    FixedMode,
    FixedPlane,
    FixInternals,
    FixLinearTriatomic,
    FixParametricRelations,
    FixScaled,
    FixScaledParametricRelations,
    FixSymmetry,
)
from scipy import sparse
from scipy.linalg import null_space

ATOM_BY_ATOM = FixAtoms | FixCartesian | FixScaled | FixedPlane | FixedLine
LINEAR = FixCom | FixedMode | FixLinearTriatomic | FixParametricRelations | FixSymmetry
INTERNAL = FixBondLengths | FixInternals | FixLinearTriatomic


def held_directions(constraint: Any, cell: np.ndarray) -> np.ndarray:
    """Vectors that span the directions in which the constraint's atoms may not move."""
    if isinstance(constraint, FixedPlane):
        return constraint.dir[None]
    if isinstance(constraint, FixedLine):
        return np.eye(3) - np.outer(constraint.dir, constraint.dir)
    if isinstance(constraint, FixScaled):
        normals = np.linalg.inv(cell).T[constraint.mask]
        return normals / np.linalg.norm(normals, axis=1, keepdims=True)
    return np.eye(3)[getattr(constraint, "mask", slice(None))]


class LinearEquations(NamedTuple):
    """The product of `matrix` and the atoms' flattened displacements is zero."""

    matrix: sparse.sparray
    are_fractional: bool = False
    """Whether the displacements are measured along the cell's vectors."""
    errors: np.ndarray | float = 0.0
    """How far the structure, as it was given, is from each equation."""


def linear_equations(constraint: Any, atoms: Atoms) -> LinearEquations:
    pick = sparse.eye_array(len(atoms), format="csr")
    if isinstance(constraint, FixedMode):
        return LinearEquations(sparse.csr_array(constraint.mode.reshape(1, 3 * len(atoms))))
    if isinstance(constraint, FixCom):
        masses = np.zeros((1, len(atoms)))
        masses[0, constraint.index] = atoms.get_masses()[constraint.index]
        return LinearEquations(_for_each_axis(masses))
    if isinstance(constraint, FixLinearTriatomic):
        # The middle atom divides the line between the other two in a fixed ratio.
        lengths = _arm_lengths(constraint, atoms)
        weights = np.insert(lengths[:, ::-1] / lengths.sum(axis=1, keepdims=True), 1, -1, axis=1)
        matrix = sum(pick[constraint.triples[:, place]] * weights[:, [place]] for place in range(3))
        points = atoms.positions[constraint.triples] + _images(atoms, constraint.triples) @ atoms.cell.array
        return LinearEquations(_for_each_axis(matrix), errors=np.einsum("ta,tai->ti", weights, points).ravel())
    if isinstance(constraint, FixSymmetry):
        # Each atom moves as the first of its orbit does, and that one moves only as its site allows.
        maps, rotations = np.array(constraint.symm_map), constraint.rotations
        stays, firsts = maps == np.arange(len(atoms)), maps.min(axis=0)
        of_sites = np.einsum("ga,gij->aij", stays, rotations) / stays.sum(axis=0)[:, None, None]
        blocks = np.where((firsts == np.arange(len(atoms)))[:, None, None], of_sites, rotations[maps.argmin(axis=0)])
        return LinearEquations(block_diagonal(blocks) - _for_each_axis(pick[firsts]), are_fractional=True)
    if constraint.use_cell:
        return LinearEquations(sparse.csr_array((0, 3 * len(atoms))))
    are_fractional = isinstance(constraint, FixScaledParametricRelations)
    coordinates = atoms.get_scaled_positions(wrap=False) if are_fractional else atoms.positions
    forbidden = null_space(constraint.Jacobian.T).T
    errors = forbidden @ (coordinates[constraint.indices].ravel() - constraint.const_shift)
    matrix = sparse.csr_array(forbidden) @ _for_each_axis(pick[constraint.indices])
    return LinearEquations(matrix, are_fractional, errors)


class _Chains(NamedTuple):
    """Bonds, angles or dihedrals: rows of two, three or four atoms."""

    indices: np.ndarray
    images: np.ndarray
    """The cell vectors that are added to each atom. They never change, since positions are never wrapped."""
    are_nearest: np.ndarray
    """Whether each chain is defined by the nearest images."""
    equations: np.ndarray
    weights: np.ndarray


class InternalEquations:
    """Each equation sets a bond, an angle, a dihedral or a weighted sum of bonds to its target, in Å or degrees."""

    def __init__(self, constraints: list[Any], atoms: Atoms) -> None:
        self._size, targets = len(atoms), list[float]()
        terms: dict[int, list[tuple[Any, ...]]] = {}
        for constraint in constraints:
            for target, chains, weights in _definitions(constraint, atoms):
                for chain, weight in zip(chains, weights, strict=True):
                    terms.setdefault(len(chain), []).append(
                        (chain, getattr(constraint, "mic", True), len(targets), weight)
                    )
                targets.append(target)
        self.targets, self._chains = np.array(targets, dtype=float), []
        for group in terms.values():
            indices, are_nearest, equations, weights = map(np.array, zip(*group, strict=True))
            indices = np.arange(len(atoms))[indices]
            images = _images(atoms, indices) * are_nearest[:, None, None]
            self._chains.append(_Chains(indices, images, are_nearest, equations, weights))

    def errors(self, positions: np.ndarray, cell: np.ndarray) -> np.ndarray:
        errors = -self.targets
        for indices, images, _, equations, weights in self._chains:
            values = _MEASURES[indices.shape[1]][0](*_arms(positions[indices] + images @ cell))
            np.add.at(errors, equations, weights * values)
            if indices.shape[1] == 4:
                errors[equations] -= 360 * np.rint(errors[equations] / 360)
        return errors

    def gradients(self, positions: np.ndarray, cell: np.ndarray) -> tuple[sparse.sparray, np.ndarray]:
        """Each equation's gradient by the flattened positions, and by a strain that carries the atoms along."""
        shape = len(self.targets), 3 * self._size
        by_position, by_strain = sparse.csr_array(shape), np.zeros((len(self.targets), 3, 3))
        for indices, images, _, equations, weights in self._chains:
            points = positions[indices] + images @ cell
            slopes = _MEASURES[indices.shape[1]][1](*_arms(points)) * weights[:, None, None]
            places = np.repeat(equations, slopes[0].size), (3 * indices[..., None] + np.arange(3)).ravel()
            by_position += sparse.csr_array((slopes.ravel(), places), shape)
            np.add.at(by_strain, equations, (points - points[:, :1]).mT @ slopes)
        return by_position, by_strain

    def outrun_pair(self, positions: np.ndarray, cell: np.ndarray, pbc: np.ndarray) -> list[int] | None:
        """Find a held pair for which another periodic image has come nearer, so that ASE would measure that one."""
        for indices, images, are_nearest, *_ in self._chains if pbc.any() else ():
            steps = np.diff(positions[indices] + images @ cell, axis=1)
            lengths = np.linalg.norm(steps, axis=2)
            # No lattice vector is shorter than the cell's least singular value.
            if 2 * lengths.max() > np.linalg.svdvals(cell[pbc])[-1]:
                nearest = geometry.find_mic(steps.reshape(-1, 3), cell, pbc)[1].reshape(lengths.shape)
                for chain, place in np.argwhere((nearest < lengths - 1e-6) & are_nearest[:, None]):
                    return indices[chain, place : place + 2].tolist()
        return None


def block_diagonal(blocks: np.ndarray) -> sparse.sparray:
    return sparse.bsr_array((blocks, np.arange(len(blocks)), np.arange(len(blocks) + 1))).tocsr()


_MEASURES: dict[int, tuple[Any, Any]] = {
    2: (lambda bonds: np.linalg.norm(bonds, axis=1), geometry.get_distances_derivatives),
    3: (geometry.get_angles, geometry.get_angles_derivatives),
    4: (geometry.get_dihedrals, geometry.get_dihedrals_derivatives),
}
"""For a chain of 2, 3 or 4 atoms: the functions that give its value and its gradient from its `_arms`."""


def _arms(points: np.ndarray) -> list[np.ndarray]:
    """The vectors along each chain, except that both of an angle's start at its apex."""
    arms = list(np.diff(points, axis=1).swapaxes(0, 1))
    return [-arms[0], arms[1]] if len(arms) == 2 else arms


def _definitions(constraint: Any, atoms: Atoms) -> list[tuple[float, Any, Any]]:
    """Each equation's target, chains of atoms, and weights."""
    if isinstance(constraint, FixInternals):
        constraint.initialize(atoms)
        return [(part.targetvalue, part.indices, part.coefs) for part in constraint.constraints]
    if isinstance(constraint, FixLinearTriatomic):
        pairs, lengths = constraint.triples[:, ::2], _arm_lengths(constraint, atoms).sum(axis=1)
    elif (lengths := constraint.bondlengths) is None:
        pairs, lengths = constraint.pairs, constraint.initialize_bond_lengths(atoms)
    else:
        pairs = constraint.pairs
    return [(length, [pair], [1.0]) for pair, length in zip(pairs, lengths, strict=True)]


def _arm_lengths(constraint: Any, atoms: Atoms) -> np.ndarray:
    return constraint.initialize_bond_lengths(atoms) if constraint.bondlengths is None else constraint.bondlengths


def _images(atoms: Atoms, chains: np.ndarray) -> np.ndarray:
    """The cell vectors that bring each atom of a chain nearest to the one before it."""
    steps = np.diff(atoms.positions[chains], axis=1).reshape(-1, 3)
    jumps = np.rint(atoms.cell.scaled_positions(geometry.find_mic(steps, atoms.cell, atoms.pbc)[0] - steps))
    return np.insert(jumps.reshape(len(chains), -1, 3).cumsum(axis=1), 0, 0, axis=1)


def _for_each_axis(matrix: Any) -> sparse.sparray:
    return sparse.kron(sparse.csr_array(matrix), sparse.eye_array(3), format="csr")
