"""List each pair of atoms within a radius once: with vesin's bins, or with a k-d tree over very large extents."""

import numpy as np
from vesin import NeighborList

_MOST_BINS = 90_000
"""A little under vesin's limit. Past it vesin 0.6 shrinks its grid, and crashes if an axis is left with no bins."""

_MOST_OPEN_BINS = 64
"""Across a slab or a wire, vesin compares every bin with every other, which takes minutes if an atom has flown off."""


def half_pairs(
    positions: np.ndarray, cell: np.ndarray, periodic: np.ndarray, radius: float
) -> tuple[np.ndarray, np.ndarray]:
    """Each pair's two atoms, and the shift of the second. The cell is full, and the atoms are wrapped into it."""
    duals = np.linalg.inv(cell)
    heights = 1 / np.linalg.norm(duals, axis=0)
    extents = np.ptp(positions, axis=0).clip(min=1) if len(positions) else np.ones(3)
    bins = np.maximum(1, np.where(periodic, heights, 1.01 * extents) // radius)
    if bins.prod() > _MOST_BINS or (periodic.any() and bins[~periodic].prod() > _MOST_OPEN_BINS):
        return _tree_pairs(positions, cell, positions @ duals, radius / heights * periodic, radius)
    pairs, shifts = NeighborList(cutoff=radius, full_list=False).compute(positions, cell, periodic, "PS")
    return pairs, shifts


def _tree_pairs(
    positions: np.ndarray, cell: np.ndarray, fractions: np.ndarray, margins: np.ndarray, radius: float
) -> tuple[np.ndarray, np.ndarray]:
    """`margins` is the radius as a fraction of each periodic axis, and zero for the others."""
    from scipy.spatial import KDTree

    atoms, shifts = np.arange(len(positions)), np.zeros((len(positions), 3), np.int32)
    for axis in np.flatnonzero(margins):
        steps = np.arange(-int(margins[axis]) - 1, int(margins[axis]) + 2)
        images, taken = np.nonzero(np.abs(fractions[atoms, axis, None] + steps - 0.5) <= 0.5 + 1.01 * margins[axis])
        atoms, shifts = atoms[images], shifts[images]
        shifts[:, axis] = steps[taken]
    near = KDTree(positions).sparse_distance_matrix(
        KDTree(positions[atoms] + shifts @ cell), radius, output_type="ndarray"
    )
    first, second, shifts = near["i"], atoms[near["j"]], shifts[near["j"]]
    # An atom meets its own image at opposite shifts. The one whose first nonzero component is positive is kept.
    kept = (first < second) | ((first == second) & (np.sign(shifts) @ [4, 2, 1] > 0))
    return np.column_stack([first[kept], second[kept]]), shifts[kept]
