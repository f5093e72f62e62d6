"""Where a step writes its outputs: one float64 buffer, so that one copy takes them to the host."""

from typing import NamedTuple

import torch
from torch import Tensor

COLUMNS = 11
"""The width of a row, which is the same for an atom and for a structure."""

ENERGY, UNCERTAINTY = 0, 10
FORCE = slice(1, 4)
STRESS = slice(4, 10)
"""The Voigt columns. For an atom they hold its share of dE/dstrain, until `Pairs.finish` makes that a stress."""

FLAGS, VOLUME = 1, 2
"""A structure's row has these columns where an atom's has its force."""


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
    """The rows kept for structures. An even count keeps the atoms' rows aligned as the kernels were compiled for."""
    return structures + structures % 2
