"""Per-structure results, from a step's outputs on the host."""

from dataclasses import dataclass, fields
from itertools import pairwise
from typing import Any

import numpy as np

from tripet.structures.system import Outputs

_BY_ATOM = ("energies", "forces", "stresses", "uncertainties", "features")


@dataclass(frozen=True)
class Result:
    """In eV and Å, as float64. `stress` is in ASE's Voigt order and sign, or None if the cell has no volume."""

    energy: float
    energies: np.ndarray
    forces: np.ndarray
    stress: np.ndarray | None
    uncertainties: np.ndarray | None = None
    """The uncertainty of each atom's energy, if the model was loaded with `uncertainty=True`."""
    uncertainty: float | None = None
    """The uncertainty of the whole energy, with the same option."""
    stresses: np.ndarray | None = None
    """Each atom's share of `stress`."""
    features: np.ndarray | None = None
    """Each atom's descriptor, if the model was loaded with `features=True`."""
    spreads: dict[str, Any] | None = None
    """After a rotational average, the standard deviation of each of the other fields, by name."""


_FIELDS = [field.name for field in fields(Result) if field.name != "spreads"]


def collect(outputs: Outputs, starts: np.ndarray) -> list[Result]:
    """Split a batch's outputs by structure. Each result has arrays of its own, so keeping one does not keep all."""
    ranges, volumes = list(pairwise(starts.tolist())), outputs.volumes.tolist()

    def split(name: str, values: Any) -> list[Any]:
        if values is None:
            return [None] * len(ranges)
        if name in _BY_ATOM:
            pieces = [values[start:end].copy() for start, end in ranges]
        else:
            pieces = values.tolist() if values.ndim == 1 else [row.copy() for row in values]
        if name.startswith("stress") and not all(volumes):
            return [piece if volume else None for piece, volume in zip(pieces, volumes, strict=True)]
        return pieces

    columns = [split(name, getattr(outputs, name)) for name in _FIELDS]
    if spreads := outputs.spreads:
        by_structure = zip(*map(split, spreads, spreads.values()), strict=True)
        columns.append([dict(zip(spreads, own, strict=True)) for own in by_structure])
    return list(map(Result, *columns))
