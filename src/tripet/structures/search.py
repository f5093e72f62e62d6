"""Find every pair of atoms within a radius, on the host."""

from dataclasses import dataclass

import numpy as np
import torch
from ase.geometry import minkowski_reduce

from tripet import host_memory
from tripet.errors import OutOfMemoryError, StructureError
from tripet.structures.pairs import half_pairs

MAX_NEIGHBORS = 8192
"""The most atoms that may lie within the search radius of one atom. Diamond has 740 within 10 Å."""

MAX_PAIRS = 2_000_000_000
"""Pairs are counted in int32."""

COINCIDENT_DISTANCE = 1e-6
"""In Å. Closer atoms are taken to be at one point, where forces have no direction."""

HOST_BYTES_PER_PAIR = 250
"""The memory for each candidate at the peak of a search, or of the plain backend's geometry."""

SKEWED = 4.0
"""A cell is reduced if the product of its vectors' lengths is this many times its volume."""


@dataclass(frozen=True)
class Candidates:
    """Ordered pairs, sorted by (centre, neighbour, shift), in int32. Centre i has counts[i] of them.

    A pair's vector is positions[neighbour] - positions[centre] + shift @ lattice.
    """

    counts: np.ndarray
    neighbors: np.ndarray
    shifts: np.ndarray

    @staticmethod
    def none(atoms: int) -> "Candidates":
        return Candidates(np.zeros(atoms, np.int32), np.zeros(0, np.int32), np.zeros((0, 3), np.int32))


def find_candidates(positions: np.ndarray, lattice: np.ndarray, radius: float, own: range | None = None) -> Candidates:
    """Search round all of a structure's atoms, or only its `own`. `lattice` has zero rows for the open axes."""
    own = range(len(positions)) if own is None else own
    if not own:
        return Candidates.none(len(positions))
    searched = np.arange(len(own)) if len(own) == len(positions) else _around(own, positions, lattice, radius)
    first = int(searched.searchsorted(own.start))
    centres, neighbors, shifts = _sorted_pairs(positions[searched], lattice, radius, range(first, first + len(own)))
    counts, neighbors = np.bincount(searched[centres], minlength=len(positions)), searched[neighbors]
    if counts.max() > MAX_NEIGHBORS:
        raise _too_dense(counts.max(), radius)
    return Candidates(*(array.astype(np.int32) for array in (counts, neighbors, shifts)))


def cell_axes(lattice: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For the reduced cell: the matrix from positions to fractions, the heights, and which axes are periodic."""
    duals = np.linalg.inv(_reduced_cell(lattice)[0])
    return duals, 1 / np.linalg.norm(duals, axis=0), np.any(lattice, axis=1)


def crowding_error(positions: np.ndarray, lattice: np.ndarray, radius: float) -> StructureError:
    """The error for a structure in which a search met too many neighbours."""
    cell, _ = _reduced_cell(lattice)
    most, _ = _crowding(positions @ np.linalg.inv(cell), cell, np.any(lattice, axis=1), radius)
    return _too_dense(max(most, MAX_NEIGHBORS + 1), radius)


def refuse_too_many_pairs(pairs: int, radius: float) -> None:
    if pairs > MAX_PAIRS:
        raise StructureError(f"there are more than {MAX_PAIRS:,} pairs of atoms within {radius:g} Å")


def refuse_coincident_atoms(positions: np.ndarray, lattice: np.ndarray) -> None:
    cell, _ = _reduced_cell(lattice)
    periodic = np.any(lattice, axis=1)
    wraps = np.floor(positions @ np.linalg.inv(cell)) * periodic
    pairs, _ = half_pairs(positions - wraps @ cell, cell, periodic, 2 * COINCIDENT_DISTANCE)
    if len(pairs):
        first, second = min(map(sorted, pairs.tolist()))
        raise StructureError(f"atoms {first} and {second} are at the same point")


def _too_dense(neighbors: float, radius: float) -> StructureError:
    return StructureError(
        f"the density, {neighbors / _sphere_volume(radius):.3g} atoms/Å³, puts about {neighbors:,.0f} neighbours "
        f"within {radius:g} Å of an atom, and the limit is {MAX_NEIGHBORS:,}; are the positions and the cell in Å?"
    )


def _around(own: range, positions: np.ndarray, lattice: np.ndarray, radius: float) -> np.ndarray:
    """The atoms within the bounding box of the `own` ones, once that is widened by `radius` on each side."""
    duals, heights, periodic = cell_axes(lattice)
    fractions = positions @ duals
    fractions -= np.floor(fractions) * periodic
    block = fractions[own.start : own.stop]
    low, high = block.min(axis=0) - radius / heights, block.max(axis=0) + radius / heights
    past = fractions - low
    past -= np.floor(past) * periodic
    return np.flatnonzero(((past >= 0) & (past <= high - low)).all(axis=1))


def _sorted_pairs(
    positions: np.ndarray, lattice: np.ndarray, radius: float, own: range
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    periodic = np.any(lattice, axis=1)
    cell, to_original = _reduced_cell(lattice)
    fractions = positions @ np.linalg.inv(cell)
    most, total = _crowding(fractions, cell, periodic, radius)
    if most > 2 * MAX_NEIGHBORS:
        raise _too_dense(most, radius)
    # The operating system would kill the process rather than refuse the memory. Small searches skip the look-up.
    need = total * len(own) / len(positions) * HOST_BYTES_PER_PAIR
    if need > 2**28 and need > host_memory.available_bytes():
        raise OutOfMemoryError(f"out of memory on the host: {len(positions):,} atoms need {need / 2**30:.3g} GiB")
    wraps = np.floor(fractions).astype(np.int64) * periodic
    pairs, shifts = half_pairs(positions - wraps @ cell, cell, periodic, radius)
    forward, backward = ((pairs >= own.start) & (pairs < own.stop)).T
    centres, others = np.concatenate([pairs[forward], pairs[backward, ::-1]], dtype=np.int64, casting="unsafe").T
    shifts = np.concatenate([shifts[forward], -shifts[backward]]) @ to_original
    span = 2 * np.abs(shifts).max(axis=0, initial=0) + 1
    keys = (((centres * len(positions) + others) * span[0] + shifts[:, 0]) * span[1] + shifts[:, 1]) * span[2]
    order = torch.from_numpy(keys + shifts[:, 2]).argsort().numpy()
    centres, others, wraps = centres[order], others[order], wraps @ to_original
    return centres, others, shifts[order] + wraps[centres] - wraps[others]


def _reduced_cell(lattice: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A full cell of the same lattice that is not very skewed, and the matrix that maps its shifts back."""
    cell, is_open = lattice.copy(), ~lattice.any(axis=1)
    if is_open.any():
        # The last right singular vectors are unit vectors at right angles to the periodic ones.
        cell[is_open] = np.linalg.svd(lattice)[2][::-1][: is_open.sum()]
    if np.linalg.norm(cell, axis=1).prod() < SKEWED * abs(np.linalg.det(cell)):
        return cell, np.eye(3, dtype=np.int64)
    reduced, to_original = minkowski_reduce(cell, lattice.any(axis=1))
    return np.asarray(reduced), to_original


def _crowding(fractions: np.ndarray, cell: np.ndarray, periodic: np.ndarray, radius: float) -> tuple[float, float]:
    """Estimate the most neighbours of any atom, and the number of pairs. It is cheap even where a search is not."""
    heights = 1 / np.linalg.norm(np.linalg.inv(cell), axis=0)
    side = _sphere_volume(radius) ** (1 / 3)
    bins_per_cell = np.where(periodic, np.maximum(1, np.floor(heights / side)), heights / side)
    bins = np.floor(np.where(periodic, fractions % 1, fractions - fractions.min(axis=0)) * bins_per_cell)
    keys = bins.astype(np.int64) @ np.array([1, 1 << 21, 1 << 42])
    members = np.unique(keys, return_counts=True)[1]
    neighbors = members * np.where(periodic, side * bins_per_cell / heights, 1).clip(min=0.5).prod()
    return float(neighbors.max()), float(neighbors @ members)


def _sphere_volume(radius: float) -> float:
    return 4 / 3 * np.pi * radius**3
