"""Keep a structure's candidate pairs for as long as they provably hold every pair within reach."""

import numpy as np

from tripet.structures.search import find_candidates


def skin_for(atoms: int) -> float:
    """The skin of the host's search, in Å. A small system gets more, since a search is slow compared with its step."""
    return 1.0 if atoms < 2000 else 0.5


class SkinnedList:
    """The candidates of `centres` within `radius`, and the geometry that they were found in."""

    def __init__(self, positions: np.ndarray, lattice: np.ndarray, radius: float, centres: range) -> None:
        self.positions, self.lattice, self.radius, self.centres = positions.copy(), lattice, radius, centres
        self.candidates = find_candidates(positions, lattice, radius, centres)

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
