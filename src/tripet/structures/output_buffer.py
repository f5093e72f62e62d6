"""Where a step writes its outputs: one float64 buffer, so that one copy takes them to the host."""

from typing import NamedTuple

import torch
from torch import Tensor

COLUMNS = 11
"""Of a row, for an atom or a structure alike."""

ENERGY, UNCERTAINTY = 0, 10
FORCE = slice(1, 4)
STRESS = slice(4, 10)
"""Voigt components. An atom's hold its virial, which is its share of dE/dstrain, until the step's last operation."""

FLAGS, VOLUME = 1, 2
"""A structure has these in place of a force."""


class OutputBuffer(NamedTuple):
    rows: Tensor
    """The structures' rows, then the atoms'."""
    structures: int
    features: Tensor | None = None

    @staticmethod
    def empty(structures: int, atoms: int, feature_width: int, device: torch.device) -> "OutputBuffer":
        structures = structure_rows(structures)
        rows = torch.empty(structures + atoms, COLUMNS, dtype=torch.float64, device=device)
        return OutputBuffer(rows, structures, rows.new_zeros(atoms, feature_width) if feature_width else None)

    @property
    def per_structure(self) -> Tensor:
        return self.rows[: self.structures]

    @property
    def per_atom(self) -> Tensor:
        return self.rows[self.structures :]


def structure_rows(structures: int) -> int:
    """An even count keeps the atoms' rows on the alignment that the kernels were compiled for."""
    return structures + structures % 2
