"""An i-PI driver. `python -m tripet.adapters.i_pi` prints this file's path, which is how i-PI loads it.

i-PI imports the file under its bare name, so calling it ipi.py would hide i-PI itself.
"""

import os
from typing import Any

import numpy as np
from ase import Atoms
from ipi.pes.dummy import Dummy_driver
from ipi.utils.units import unit_to_user

from tripet.adapters.shared import as_potential, virial
from tripet.checkpoint.hub import DEFAULT_MODEL
from tripet.engine.potential import Model, Potential
from tripet.engine.results import Result
from tripet.errors import InputError
from tripet.files.reading.requirements import required_by_model
from tripet.files.reading.structures import read_structure

__DRIVER_NAME__ = "tripet"
__DRIVER_CLASS__ = "PETDriver"

# i-PI's own constants, which have 8 digits: with ASE's, its input in Å would not come back unchanged.
BOHR = unit_to_user("length", "angstrom", 1.0)
HARTREE = unit_to_user("energy", "electronvolt", 1.0)

Reply = tuple[float, np.ndarray, np.ndarray, str]
"""Energy, forces and virial in atomic units, and extras."""


class PETDriver(Dummy_driver):
    """i-PI sends only cells and positions, so `template`, a structure or its file, gives elements, charge and spin.

    `model` is a `Potential`, or with `options` the arguments of `tripet.load`. `variant` stands for
    `variants={"energy": variant}`, which i-PI's parameter lists cannot spell. i-PI passes `verbosity` itself.
    """

    def __init__(
        self,
        template: Atoms | str | os.PathLike[str],
        model: Potential | Model = DEFAULT_MODEL,
        *,
        variant: str | None = None,
        verbosity: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(verbose=verbosity)
        self.potential = as_potential(model, options | ({"variants": {"energy": variant}} if variant else {}))
        atoms = template if isinstance(template, Atoms) else read_structure(template, required_by_model(self.potential))
        # i-PI's input may give the cell apart from the atoms, and that must not turn a liquid into a cluster.
        self._pbc = atoms.pbc.copy() if atoms.cell.any() else True
        self._numbers, self._info = atoms.numbers.copy(), dict(atoms.info)

    def compute(self, cell: Any, pos: Any) -> Reply | list[Reply]:
        """Lists hold several beads, which go to the engine as one batch."""
        return self._evaluate(cell, pos) if isinstance(cell, list) else self.compute_structure(cell, pos)

    def compute_structure(self, cell: np.ndarray, pos: np.ndarray) -> Reply:
        return self._evaluate([cell], [pos])[0]

    def _evaluate(self, cells: list[np.ndarray], positions: list[np.ndarray]) -> list[Reply]:
        beads = [self._atoms(*bead) for bead in zip(cells, positions, strict=True)]
        return list(map(_reply, beads, self.potential.evaluate(beads)))

    def _atoms(self, columns: np.ndarray, positions: np.ndarray) -> Atoms:
        if len(positions) != len(self._numbers):
            raise InputError(f"i-PI sent {len(positions)} atoms, but the template has {len(self._numbers)}")
        return Atoms(
            numbers=self._numbers, positions=positions * BOHR, cell=columns.T * BOHR, pbc=self._pbc, info=self._info
        )


def _reply(atoms: Atoms, result: Result) -> Reply:
    return result.energy / HARTREE, result.forces * (BOHR / HARTREE), virial(atoms, result) / HARTREE, ""


if __name__ == "__main__":
    print(__file__)
