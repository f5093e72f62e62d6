"""What several adapters need."""

from typing import Any

import numpy as np
from ase import Atoms
from ase.stress import voigt_6_to_full_3x3_stress

from tripet.engine.potential import Model, Potential, load
from tripet.engine.results import Result
from tripet.errors import InputError, StructureError


def as_potential(model: Potential | Model, options: dict[str, Any]) -> Potential:
    """`model` itself if it is loaded already, or else `tripet.load(model, **options)`."""
    if not isinstance(model, Potential):
        return load(model, **options)
    if options:
        raise InputError(f"{', '.join(options)} cannot be set on a Potential that is loaded already")
    return model


def first_field(host_data: object, *names: str) -> Any:
    """The first of these attributes that is set, or None: hosts have several names for charge and spin."""
    return next((value for name in names if (value := getattr(host_data, name, None)) is not None), None)


def virial(atoms: Atoms, result: Result) -> np.ndarray:
    """-dE/dstrain in eV, (3, 3): positive under compression."""
    if result.stress is None:
        raise StructureError("the virial is undefined, because the cell has no volume")
    return -atoms.cell.volume * voigt_6_to_full_3x3_stress(result.stress)
