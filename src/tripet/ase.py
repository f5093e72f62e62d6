"""The ASE calculator."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from ase import Atoms
from ase.calculators.calculator import Calculator, PropertyNotImplementedError, all_changes

from tripet.checkpoint.hub import DEFAULT_MODEL
from tripet.engine.potential import Model, load
from tripet.errors import InputError, StructureError
from tripet.graph.batch import charge_and_spin


class PETCalculator(Calculator):
    """A PET model as an ASE calculator. One call gives energy, forces and stress.

    `model` is a published name, a checkpoint's path, or "demo"; `checkpoint_path` takes its place if given.
    The other arguments are those of `tripet.load`.
    """

    implemented_properties = ("energy", "free_energy", "energies", "forces", "stress")

    def __init__(
        self,
        model: Model | None = None,
        version: str | None = "latest",
        *,
        checkpoint_path: str | os.PathLike[str] | None = None,
        variants: Mapping[str, str | None] | None = None,
        device: str | torch.device | None = None,
        precision: str = "auto",
    ) -> None:
        super().__init__()
        source = next(source for source in (checkpoint_path, model, DEFAULT_MODEL) if source is not None)
        self.potential = load(source, version=version, variants=variants, device=device, precision=precision)

    def check_state(self, atoms: Atoms, tol: float = 0.0) -> list[str]:
        """What changed since the last call, compared exactly: several times quicker than ASE's own check."""
        if self.atoms is None:
            return list(all_changes)
        old, new = _inputs(self.atoms), _inputs(atoms)
        return [name for name in new if not np.array_equal(old[name], new[name])]

    def calculate(
        self, atoms: Atoms | None = None, properties: Sequence[str] = (), system_changes: Sequence[str] = ()
    ) -> None:
        self.results = {}
        super().calculate(atoms)
        if self.atoms is None:
            raise InputError("there are no atoms to calculate: pass some, or attach the calculator to them")
        try:
            (result,) = self.potential.evaluate([self.atoms])
        except StructureError as error:
            raise StructureError(error.reason) from None
        energy = result.energy
        self.results = {"energy": energy, "free_energy": energy, "energies": result.energies, "forces": result.forces}
        if result.stress is not None:
            self.results["stress"] = result.stress
        elif "stress" in properties:
            raise PropertyNotImplementedError("stress is undefined, because the cell has no volume")


def _inputs(atoms: Atoms) -> dict[str, Any]:
    charge, spin = charge_and_spin(atoms)
    geometry = {"positions": atoms.positions, "numbers": atoms.numbers, "cell": atoms.cell.array, "pbc": atoms.pbc}
    return geometry | {"charge": charge, "spin": spin}
