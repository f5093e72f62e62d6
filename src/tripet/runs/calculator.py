"""The least that ASE's integrators and optimisers need of a calculator."""

from collections.abc import Callable

import numpy as np
from ase import Atoms

from tripet.engine.results import Result


def geometry_key(atoms: Atoms) -> bytes:
    return atoms.positions.tobytes() + atoms.cell.array.tobytes()


class GeometryCalculator:
    """For atoms of which only positions and cell change. It skips the copies and checks of a full ASE calculator."""

    def __init__(self, compute: Callable[[Atoms], Result]) -> None:
        self._compute = compute
        self._last: tuple[bytes, Result] | None = None

    def result(self, atoms: Atoms) -> Result:
        key = geometry_key(atoms)
        if self._last is None or self._last[0] != key:
            self._last = key, self._compute(atoms)
        return self._last[1]

    def get_potential_energy(self, atoms: Atoms, force_consistent: bool = False) -> float:
        return self.result(atoms).energy

    def get_forces(self, atoms: Atoms) -> np.ndarray:
        return self.result(atoms).forces.copy()

    def get_stress(self, atoms: Atoms) -> np.ndarray:
        return np.array(self.result(atoms).stress)
