"""Keep a structure's candidate pairs for as long as they provably hold every pair within reach."""

from dataclasses import dataclass

import numpy as np

from tripet.structures.search import Candidates, find_candidates


def skin_for(atoms: int) -> float:
    """The skin of the host's search, in Å. A small system gets more, since a search is slow compared with its step."""
    return 1.0 if atoms < 2000 else 0.5


@dataclass(frozen=True)
class SkinnedList:
    """The candidates of `centres` within `radius`, and the geometry that they were found in."""

    positions: np.ndarray
    lattice: np.ndarray
    radius: float
    centres: range
    candidates: Candidates

    @staticmethod
    def find(positions: np.ndarray, lattice: np.ndarray, radius: float, centres: range) -> "SkinnedList":
        candidates = find_candidates(positions, lattice, radius, centres)
        return SkinnedList(positions.copy(), lattice, radius, centres, candidates)

    def covers(self, positions: np.ndarray, lattice: np.ndarray, centres: range, reach: float) -> bool:
        """Whether no unlisted pair can now be within `reach`, by a bound on the strain and motion since the search."""
        if len(positions) != len(self.positions) or centres != self.centres:
            return False
        moves, least_stretch = positions - self.positions, 1.0
        if not np.array_equal(self.lattice, lattice):
            if not np.array_equal(self.lattice.any(axis=1), lattice.any(axis=1)):
                return False
            strain = np.linalg.pinv(self.lattice) @ (lattice - self.lattice)
            moves -= self.positions @ strain
            least_stretch = 1 - float(np.linalg.norm(strain))
        longest_move = np.einsum("ax,ax->a", moves, moves).max(initial=0) ** 0.5
        return bool(least_stretch * self.radius - 2 * longest_move > reach)
