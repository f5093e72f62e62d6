"""Hold all the rigid constraints of one structure at once, by Lagrange multipliers.

ASE's own methods will not do. They apply one constraint after another, so that two on one atom undo each other. None
gives a virial, and several project wrongly: `FixScaled` in a skew cell, `FixedMode` with unequal masses, and
`FixInternals`, which also stops every rotation.
"""

from typing import Any

import numpy as np
from ase import Atoms
from ase.cell import Cell
from scipy import sparse
from scipy.sparse.linalg import splu

from tripet.constraints import equations
from tripet.constraints.equations import ATOM_BY_ATOM, INTERNAL, LINEAR
from tripet.errors import StructureError

_SOFTENING = 1e-10
"""It is added to the unit diagonal of the multipliers' matrix, which is singular if some constraints imply another."""
_LEAST_PIVOT = 1e-7
"""An equation with a smaller pivot is implied by the others."""
_MOST_ITERATIONS = 200
_LONGEST_CORRECTION = 0.1
"""The longest move, in Å, in one iteration toward constraints that are far from being met."""


def is_rigid(constraint: Any) -> bool:
    """Whether it is one that `RigidConstraints` holds. A subclass with methods of its own is not."""
    return isinstance(constraint, ATOM_BY_ATOM | LINEAR | INTERNAL) and all(
        getattr(constraint, method).__module__.startswith("ase.") for method in ("adjust_positions", "adjust_forces")
    )


class RigidConstraints:
    """Corrections are weighted by the inverse masses, as in RATTLE. Targets that are not stated are the start's."""

    def __init__(self, start: Atoms) -> None:
        self._start = start = start.copy()
        constraints = list(filter(is_rigid, start.constraints))
        self._names = ", ".join(sorted({type(constraint).__name__ for constraint in constraints}))
        self._by_atom = [c for c in constraints if isinstance(c, ATOM_BY_ATOM)]
        self._linear = [equations.linear_equations(c, start) for c in constraints if isinstance(c, LINEAR)]
        self._internal = equations.InternalEquations([c for c in constraints if isinstance(c, INTERNAL)], start)
        self._count = len(self._internal.targets) + sum(block.matrix.shape[0] for block in self._linear)
        # A relaxation does not ask for sound masses, and any weights give it the same minimum.
        self._masses = np.where(start.get_masses() > 0, start.get_masses(), 1)[:, None]
        self._positions = self._cell = np.zeros(0)

    def freedom(self) -> int:
        """3N, less the number of independent equations."""
        self._linearize(self.nearest_start(), self._start.cell.array)
        rank = (abs(self._factors.U.diagonal()) > _LEAST_PIVOT).sum() if self._count else 0
        return round(np.einsum("aii->", self._free)) - int(rank)

    def nearest_start(self) -> np.ndarray:
        """The start's positions, moved onto the targets that its constraints state."""
        positions = self._start.positions
        errors = [np.broadcast_to(block.errors, block.matrix.shape[0]) for block in self._linear]
        return self._solve(positions, positions, self._start.cell.array, np.concatenate([[], *errors]), is_far=True)

    def move(self, start: np.ndarray, end: np.ndarray, cell: np.ndarray, md: bool) -> np.ndarray:
        """Where a move ends once the constraints, as they stand at its start, have pulled it back."""
        try:
            end = self._solve(start, end, cell, 0.0, is_far=False)
        except StructureError:
            if md:
                raise
            end = self._solve(start, end, cell, 0.0, is_far=True)
        if pair := self._internal.outrun_pair(end, cell, self._start.pbc):
            raise StructureError(
                f"its constraints ({self._names}) are ambiguous: another image of atom {pair[1]} has come nearer to "
                f"atom {pair[0]} than the one that is held; repeat the cell"
            )
        return end

    def project(self, positions: np.ndarray, cell: np.ndarray, vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The free part of forces or momenta, and what the constraints' forces add to the stress times the volume."""
        self._linearize(positions, cell)
        vectors, virial = self._free_part(vectors), np.zeros((3, 3))
        # The second pass removes what the softening left.
        for _ in range(2 if self._count else 0):
            multipliers, shifts = self._correction(self._gradients @ (vectors / self._masses).ravel())
            vectors = vectors - shifts * self._masses
            virial += np.tensordot(multipliers[: len(self._by_strain)], self._by_strain, 1)
        return vectors, virial

    def _solve(
        self, start: np.ndarray, end: np.ndarray, cell: np.ndarray, start_errors: np.ndarray | float, is_far: bool
    ) -> np.ndarray:
        """Iterate until the equations hold. With `is_far`, steps are short and the gradients are renewed for each."""
        self._linearize(start, cell)
        end = start + self._free_part(end - start)
        if not self._count:
            return end
        tolerance = 1e-14 * max(abs(start).max(), 10)
        with np.errstate(all="ignore"):
            for _ in range(_MOST_ITERATIONS):
                linear = self._linear_gradients @ (end - start).ravel() + start_errors
                errors = np.append(self._internal.errors(end, cell), linear)
                if (abs(errors) <= tolerance * self._lengths).all():
                    return end
                if is_far:
                    self._linearize(end, cell)
                shifts = self._correction(errors)[1]
                if not np.isfinite(longest := abs(shifts).max()):
                    break
                end = end - shifts * (min(1, _LONGEST_CORRECTION / longest) if is_far else 1)
        raise StructureError(f"its constraints cannot be applied: no positions nearby satisfy {self._names}")

    def _free_part(self, vectors: np.ndarray) -> np.ndarray:
        return np.einsum("aij,aj->ai", self._free, vectors)

    def _correction(self, errors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The multipliers, and the least shifts of the atoms, that change the equations by this much."""
        multipliers = self._scales * self._factors.solve(self._scales * errors)
        return multipliers, (self._responses @ multipliers).reshape(-1, 3)

    def _linearize(self, positions: np.ndarray, cell: np.ndarray) -> None:
        """Factor the multipliers' matrix at this geometry, unless it is the same as at the last."""
        if not np.array_equal(cell, self._cell):
            self._take_cell(cell)
        elif not len(self._internal.targets) or np.array_equal(positions, self._positions):
            return
        if self._count:
            by_position, self._by_strain = self._internal.gradients(positions, cell)
            self._gradients = sparse.vstack([by_position, self._linear_gradients], format="csr")
            self._responses = self._mobility @ self._gradients.T
            squares = self._gradients.power(2)
            self._lengths = np.sqrt(squares.sum(axis=1))
            diagonal = squares @ np.repeat(1 / self._masses, 3)
            self._scales = np.where(diagonal > 0, diagonal, 1) ** -0.5
            matrix = (self._gradients @ self._responses).tocoo()
            matrix.data *= self._scales[matrix.row] * self._scales[matrix.col]
            matrix = (matrix + _SOFTENING * sparse.eye_array(self._count)).tocsc()
            self._factors = splu(matrix, "MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True})
        self._positions = positions.copy()

    def _take_cell(self, cell: np.ndarray) -> None:
        self._cell, cell, size = cell.copy(), Cell(cell).complete().array, len(self._start)
        held = np.zeros((size, 3, 3))
        for constraint in self._by_atom:
            directions = equations.held_directions(constraint, cell)
            held[constraint.index] += directions.T @ directions
        # For each atom, the orthogonal projector on the directions that are left to it.
        squares, axes = np.linalg.eigh(held)
        self._free = (axes * (squares < 1e-9)[:, None]) @ axes.mT
        if self._count:
            self._mobility = equations.block_diagonal(self._free / self._masses[:, None])
            to_fractions = equations.block_diagonal(np.tile(np.linalg.inv(cell).T, (size, 1, 1)))
            blocks = [block.matrix @ to_fractions if block.are_fractional else block.matrix for block in self._linear]
            self._linear_gradients = sparse.vstack([sparse.csr_array((0, 3 * size)), *blocks], format="csr")
