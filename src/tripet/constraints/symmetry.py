"""Find a crystal's space group with spglib, and the projectors that keep it while it relaxes."""

import warnings
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import spglib
from ase import Atoms
from ase.neighborlist import neighbor_list
from scipy.spatial import KDTree

from tripet.errors import StructureError

MOST_ATOMS = 10_000
"""spglib's time can grow with the square of the size, so larger structures count as having no symmetry."""

_FEW_ATOMS = 100
_NEAREST = 8


class Symmetry(NamedTuple):
    """The symmetric part of a vector on an atom is its orbit's mean of `vector @ to_orbit`, times `to_orbit.T`."""

    positions: np.ndarray
    cell: np.ndarray
    """This and `positions` are made exactly symmetric."""
    orbits: np.ndarray
    """A label for each atom's orbit, below the number of atoms."""
    to_orbit: np.ndarray
    """(atoms, 3, 3): the rotation to the orbit's first atom, then the projector on what that site allows."""
    strain_projector: np.ndarray
    """(9, 9), for a flattened 3 x 3 tensor."""


def space_group(atoms: Atoms, tolerance: float) -> str | None:
    """Its symbol and number, such as "Fd-3m (227)"."""
    dataset = _dataset(atoms, atoms.numbers, tolerance)
    return _name(dataset) if dataset else None


def find_symmetry(atoms: Atoms, movable: np.ndarray, tolerance: float) -> Symmetry | None:
    """The symmetry under those operations that also keep what is fixed. None if there is only the identity."""
    dataset = _dataset(atoms, 8 * atoms.numbers + movable @ [1, 2, 4], tolerance)
    if not dataset or len(dataset.rotations) == 1:
        return None
    rotations, shifts = _operations(dataset)
    cell = _symmetric_cell(atoms.cell.array, rotations)
    cartesian = np.linalg.inv(cell) @ rotations.mT @ cell
    if not movable.all():
        masks = np.unique(movable, axis=0)[:, None, None]
        keeps_masks = (abs(cartesian * masks - masks.mT * cartesian) < 1e-6).all(axis=(0, 2, 3))
        rotations, shifts, cartesian = rotations[keeps_masks], shifts[keeps_masks], cartesian[keeps_masks]
    return _symmetry(atoms, dataset, cell, rotations, shifts, cartesian)


class CrystalSymmetry:
    """The symmetry of a crystal whose atoms are all free, and what is left of it under a strain."""

    def __init__(self, atoms: Atoms, tolerance: float) -> None:
        self._atoms, self._dataset = atoms, _dataset(atoms, atoms.numbers, tolerance)
        if not self._dataset:
            raise StructureError(
                f"spglib finds no space group, as for over {MOST_ATOMS:,} atoms or too large a --symprec"
            )
        self._operations = _operations(self._dataset)
        self._cell = _symmetric_cell(atoms.cell.array, self._operations[0])
        self.rotations = np.linalg.inv(self._cell) @ self._operations[0].mT @ self._cell
        """The point group, as Cartesian matrices."""
        self.number, self.name = self._dataset.number, _name(self._dataset)
        self.to_standard_axes = self._dataset.std_rotation_matrix
        """It takes a Cartesian column vector to the axes of spglib's standard cell."""

    def under(self, strain: np.ndarray) -> Symmetry:
        """That of the operations which keep this (3, 3) strain. The positions and the cell are not strained."""
        keeps = abs(self.rotations @ strain - strain @ self.rotations).max(axis=(1, 2)) <= 1e-6 * abs(strain).max()
        rotations, shifts = (part[keeps] for part in self._operations)
        return _symmetry(self._atoms, self._dataset, self._cell, rotations, shifts, self.rotations[keeps])


def standard_cell(atoms: Atoms, tolerance: float, *, primitive: bool, turned: bool) -> Atoms:
    """spglib's conventional or primitive cell. If `turned`, it is also made ideal, in the standard orientation."""
    cell = (atoms.cell.array, atoms.get_scaled_positions(), atoms.numbers)
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        lattice, scaled, numbers = spglib.standardize_cell(cell, primitive, not turned, tolerance)  # type: ignore
    return Atoms(numbers, scaled_positions=scaled, cell=lattice, pbc=True)


def _name(dataset: Any) -> str:
    return f"{dataset.international} ({dataset.number})"


def _symmetry(
    atoms: Atoms, dataset: Any, cell: np.ndarray, rotations: np.ndarray, shifts: np.ndarray, cartesian: np.ndarray
) -> Symmetry:
    # A site is an atom of the primitive cell. Its copies are first laid exactly on the primitive lattice.
    scaled, sites = atoms.get_scaled_positions(wrap=False), dataset.mapping_to_primitive
    firsts = np.unique(sites, return_index=True)[1]
    repeats = np.rint(atoms.cell.array @ np.linalg.inv(dataset.primitive_lattice))
    errors = _wrapped((scaled - scaled[firsts[sites]]) @ repeats) @ np.linalg.inv(repeats)
    means = np.stack([np.bincount(sites, error) / np.bincount(sites) for error in errors.T], axis=1)
    scaled += means[sites] - errors

    images = scaled[firsts] @ rotations.mT + shifts[:, None]
    # The remainder is taken twice, because that of a tiny negative number rounds to 1.
    _, hit = KDTree(scaled % 1 % 1, boxsize=1).query(images)
    scaled += (_wrapped(scaled[hit] - images) @ np.linalg.inv(rotations).mT).mean(axis=0)[sites]

    targets = sites[hit]
    stays = targets == np.arange(len(firsts))
    projectors = np.einsum("gs,gij->sij", stays / stays.sum(axis=0), cartesian)
    to_orbit = projectors @ cartesian[targets.argmin(axis=0)]
    strain_projector = np.einsum("gik,gjl->ijkl", cartesian, cartesian).reshape(9, 9) / len(cartesian)
    return Symmetry(scaled @ cell, cell, targets.min(axis=0)[sites], to_orbit[sites], strain_projector)


def _operations(dataset: Any) -> tuple[np.ndarray, np.ndarray]:
    """The crystal's rotations and their translations, in the fractional coordinates of the given cell.

    The dataset's own list lacks those that do not map a supercell's lattice onto itself.
    """
    rotations, shifts = _standard_operations(dataset.hall_number)
    # The cell's vectors are lattice vectors, which centring puts at halves or thirds of the standard cell's.
    to_standard, origin = np.rint(6 * dataset.transformation_matrix) / 6, dataset.origin_shift
    back = np.linalg.inv(to_standard)
    return back @ rotations @ to_standard, (rotations @ origin + shifts - origin) @ back.T


@cache
def _standard_operations(hall_number: int) -> tuple[np.ndarray, np.ndarray]:
    """One operation for each rotation. The others differ from these by translations of the primitive lattice."""
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        operations: Any = spglib.get_symmetry_from_database(hall_number)
    rotations, firsts = np.unique(operations["rotations"], axis=0, return_index=True)
    return rotations, operations["translations"][firsts]


def _dataset(atoms: Atoms, kinds: np.ndarray, tolerance: float) -> Any:
    cell = atoms.cell.array
    # A structure that the engine will refuse can crash or stall spglib.
    is_safe = np.abs(np.vstack([cell, atoms.positions])).max() < 1e6 and np.linalg.svdvals(cell)[-1] > 0.05
    if not (is_safe and atoms.pbc.all() and 0 < len(atoms) <= MOST_ATOMS):
        return None
    if len(atoms) > _FEW_ATOMS:
        kinds = _split_by_surroundings(atoms, kinds, tolerance)
    scaled = atoms.positions @ np.linalg.inv(cell) % 1
    # Depending on a global switch, spglib fails by raising, or by giving None and a warning about the switch.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        try:
            return spglib.get_symmetry_dataset((cell, scaled, kinds), tolerance)  # type: ignore[arg-type]
        except spglib.SpglibError:
            return None


def _split_by_surroundings(atoms: Atoms, kinds: np.ndarray, tolerance: float) -> np.ndarray:
    """Label atoms as different kinds if their neighbours' distances show that no operation can exchange them.

    spglib tries every atom of the rarest kind, which takes half a minute for one vacancy among 1,700 atoms.
    """
    reach = min(5.0, 2 * (atoms.get_volume() / len(atoms)) ** (1 / 3))
    centres, distances = neighbor_list("id", atoms, reach)
    order = np.lexsort((distances, centres))
    centres, depths = centres[order], reach - distances[order]
    ranks = np.arange(len(centres)) - np.searchsorted(centres, centres)
    # Two equivalent distances differ by at most four tolerances.
    measures = [(depths * (ranks == rank), 4) for rank in range(_NEAREST)] + [(depths, 4 * (ranks.max(initial=0) + 1))]
    for weights, slack in measures:
        values = np.bincount(centres, weights, len(atoms))
        order = np.lexsort((values, kinds))
        differs = (np.diff(kinds[order]) != 0) | (np.diff(values[order]) > slack * tolerance)
        kinds = np.cumsum(np.append(0, differs))[np.argsort(order)]
    return kinds


def _symmetric_cell(cell: np.ndarray, rotations: np.ndarray) -> np.ndarray:
    """The nearest cell that the rotations keep, reached by a strain with no rotation."""
    metric = (rotations.mT @ cell @ cell.T @ rotations).mean(axis=0)
    squares, axes = np.linalg.eigh(np.linalg.solve(cell, np.linalg.solve(cell, metric).T))
    return cell @ (axes * np.sqrt(squares)) @ axes.T


def _wrapped(scaled: np.ndarray) -> np.ndarray:
    return scaled - np.rint(scaled)
