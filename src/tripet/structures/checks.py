"""Check one structure on the host, and say what is wrong with it. A GPU makes the same checks, but only flags."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np
from ase.data import chemical_symbols

from tripet.checkpoint.contents import Hypers
from tripet.errors import StructureError
from tripet.structures.packing import Structure
from tripet.structures.search import crowding_error, refuse_coincident_atoms
from tripet.structures.system import Flag

MAX_ATOMS = 4_000_000
MAX_COORDINATE = 1e8
"""In Å. Beyond it float64 resolves positions more coarsely than FP32 resolves a bond, and shifts outgrow int32."""

FLAT = 1e-9
"""Vectors count as linearly dependent if their least extent is this share of their greatest."""


class Checker:
    """Checks structures against one model."""

    def __init__(self, elements: tuple[int, ...], hypers: Hypers) -> None:
        self._elements, self._hypers = elements, hypers
        # Each atomic number's row, or -1. The last entry catches every number past the model's heaviest element.
        self.rows = np.full(max(elements) + 2, -1, dtype=np.int32)
        self.rows[list(elements)] = range(len(elements))

    def __call__(self, structure: Structure) -> tuple[np.ndarray, np.ndarray, float, int]:
        """Check a structure. Gives its element rows, lattice, volume, and row in the table of charge and spin."""
        return self._element_rows(structure.numbers), *checked_geometry(structure), self._condition_row(structure)

    def explain(self, structure: Structure, flags: int, radius: float) -> str:
        """Why a step flagged this structure. `radius` is that of its search."""
        try:
            _, lattice, _, _ = self(structure)
            if flags & Flag.CROWDED:
                raise crowding_error(structure.positions, lattice, radius)
            if flags & Flag.BAD_INPUT:
                # A GPU measures flatness in a slightly different way, so it can draw the line a little earlier.
                raise _dependent(structure.cell[structure.periodic])
            refuse_coincident_atoms(structure.positions, lattice)
        except StructureError as error:
            return error.reason
        return "the result is not finite"

    def _element_rows(self, numbers: np.ndarray) -> np.ndarray:
        refuse_too_many_atoms(len(numbers))
        rows = self.rows.take(numbers, mode="clip")
        if rows.min(initial=0) < 0:
            missing, known = _symbols(np.unique(numbers[rows < 0])), _symbols(self._elements)
            raise StructureError(f"the model lacks {missing}; its elements are {known}")
        return rows

    def _condition_row(self, structure: Structure) -> int:
        if not self._hypers.system_conditioning:
            return 0
        max_charge, max_spin = self._hypers.max_charge, self._hypers.max_spin_multiplicity
        charge_row = _whole_number("charge", structure.charge, -max_charge, max_charge) + max_charge
        return charge_row * max_spin + _whole_number("spin multiplicity", structure.spin, 1, max_spin) - 1


def refuse_too_many_atoms(count: int, structure: int | None = None) -> None:
    if count > MAX_ATOMS:
        raise StructureError(f"{count:,} atoms are more than the limit of {MAX_ATOMS:,}", structure)


def checked_geometry(structure: Structure) -> tuple[np.ndarray, float]:
    """The lattice, which is the cell with zeros on the axes that are not periodic, and the whole cell's volume."""
    positions, cell = structure.positions, structure.cell
    if not np.abs(positions).max(initial=0) < MAX_COORDINATE:
        atom = np.flatnonzero(~(np.abs(positions) < MAX_COORDINATE).all(axis=1))[0]
        raise StructureError(
            f"the position of atom {atom}, {positions[atom].tolist()}, is not finite or is beyond {MAX_COORDINATE:g} Å"
        )
    size = np.abs(cell).max()
    if not size < MAX_COORDINATE:
        raise StructureError(f"the cell {cell.tolist()} is not finite or is beyond {MAX_COORDINATE:g} Å")
    if not size and not structure.periodic.any():  # A molecule, which is spared the decomposition below.
        return np.zeros((3, 3)), 0.0
    volume = abs(np.linalg.det(cell))
    if volume <= FLAT * size**3:
        if np.linalg.matrix_rank(cell, rtol=FLAT) < 3:
            volume = 0.0
        periodic = cell[structure.periodic]
        if len(periodic) and np.linalg.matrix_rank(periodic, rtol=FLAT) < len(periodic):
            raise _dependent(periodic)
    return cell * structure.periodic[:, None], volume


def _dependent(vectors: np.ndarray) -> StructureError:
    return StructureError(f"the periodic cell vectors {vectors.tolist()} are zero or linearly dependent")


def _whole_number(name: str, value: Any, lowest: int, highest: int) -> int:
    if not (isinstance(value, Real) and lowest <= float(value) <= highest and float(value).is_integer()):
        raise StructureError(f"{name} must be a whole number from {lowest} to {highest}, not {value}")
    return int(float(value))


def _symbols(numbers: Sequence[int] | np.ndarray) -> str:
    return " ".join(chemical_symbols[z] if 0 <= z < len(chemical_symbols) else f"Z={z}" for z in numbers)
