"""Find atoms that a file puts on top of each other."""

from collections.abc import Iterator

import numpy as np
from ase import Atoms
from scipy.spatial import cKDTree

from tripet.errors import InputError

OVERLAP = 0.05
"""In Å. Closer atoms are one atom listed twice, or a site that two elements share."""

_FEW = 64
"""Up to this many atoms, comparing all pairs is quicker than a tree."""
_ALL_PAIRS = np.array(np.tril_indices(_FEW, -1))
_CHUNK = 1024


def refuse_overlaps(atoms: Atoms) -> None:
    for pair in overlapping_pairs(atoms):
        first, second = (f"{index} ({atoms.symbols[index]})" for index in pair)
        raise InputError(
            f"atoms {first} and {second} are within {OVERLAP} Å of each other; keep one atom on each site, and give "
            "lengths in Å"
        )


def overlapping_pairs(atoms: Atoms) -> Iterator[list[int]]:
    """Yield at least one pair of indices for each atom that overlaps another.

    Nothing is yielded if a position is not finite or the cell is flat; the engine refuses those with its own message.
    """
    periodic = atoms.pbc
    cell = atoms.cell.array if periodic.all() else atoms.cell.complete().array if periodic.any() else np.eye(3)
    try:
        inverse = np.linalg.inv(cell)
    except np.linalg.LinAlgError:
        return
    fractions = inverse.T @ atoms.positions.T
    if not np.isfinite(fractions.sum()):
        return
    for pairs in _candidates(fractions, inverse, periodic):
        steps = fractions.take(pairs[0], axis=1) - fractions.take(pairs[1], axis=1)
        vectors = cell.T @ (steps - np.rint(steps) * periodic[:, None])
        if (is_close := np.einsum("ij,ij->j", vectors, vectors) < OVERLAP**2).any():
            yield from map(sorted, pairs.T[is_close].tolist())


def _candidates(fractions: np.ndarray, inverse: np.ndarray, periodic: np.ndarray) -> Iterator[np.ndarray]:
    count = fractions.shape[1]
    if count <= _FEW:
        yield _ALL_PAIRS[:, : count * (count - 1) // 2]
        return
    # The tree measures distances between lattice planes, which never exceed those between atoms.
    heights = 1 / np.linalg.norm(inverse, axis=0)
    # The second modulo is needed because -1e-20 % 1 rounds to 1, which is outside the tree's box.
    points = np.where(periodic, fractions.T % 1 * heights % heights, fractions.T * heights)
    tree = cKDTree(points, boxsize=heights * periodic, balanced_tree=False)
    # The query goes in chunks, so that a file of coincident atoms is refused without a quadratic search.
    for start in range(0, count, _CHUNK):
        gaps, nearest = tree.query(points[start : start + _CHUNK], 2, p=np.inf, distance_upper_bound=OVERLAP)
        yield nearest[gaps[:, 1] < np.inf].T
