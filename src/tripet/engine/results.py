"""Per-structure results, from a step's per-atom table."""

from dataclasses import dataclass

import numpy as np

from tripet.errors import StructureError
from tripet.graph.batch import Batch
from tripet.graph.search import coincident_atoms

COLUMNS = 10
"""A step gives each atom a float64 row: energy, force, and six Voigt components of its share of dE/dstrain."""


@dataclass(frozen=True)
class Result:
    """In eV and Å, as float64. `stress` is in ASE's Voigt order and sign, or None if the cell has no volume."""

    energy: float
    energies: np.ndarray
    forces: np.ndarray
    stress: np.ndarray | None


def collect(batch: Batch, table: np.ndarray) -> list[Result]:
    results = []
    for structure, volume in enumerate(batch.volumes):
        rows = table[batch.atoms_of(structure)]
        totals = np.einsum("ac->c", rows)
        if not np.isfinite(totals).all():
            pair = coincident_atoms(batch, structure)
            reason = f"atoms {pair[0]} and {pair[1]} are at the same point" if pair else "the result is not finite"
            raise StructureError(reason, structure)
        stress = totals[4:] / volume if volume else None
        results.append(Result(float(totals[0]), rows[:, 0].copy(), rows[:, 1:4].copy(), stress))
    return results
