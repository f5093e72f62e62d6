"""What `eval` and `relax` do to one structure, in steps that each wait for one force call."""

from copy import copy
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from ase import Atoms
from ase.filters import UnitCellFilter
from ase.optimize import FIRE2
from ase.units import GPa

from tripet.engine.results import Result
from tripet.errors import StructureError
from tripet.runs.calculator import GeometryCalculator, geometry_key

State = dict[str, Any]


class Job(Protocol):
    atoms: Atoms
    """The geometry whose result is wanted next."""
    fields: dict[str, Any]
    """For the output frame."""

    def advance(self, result: Result) -> bool:
        """Take the result for `atoms`, and say whether it is the last."""

    def state(self) -> State | None:
        """Enough to make this job again, in another process."""


class SinglePoint:
    def __init__(self, atoms: Atoms, state: State | None) -> None:
        self.atoms = atoms
        self.fields: dict[str, Any] = {}

    def advance(self, result: Result) -> bool:
        return True

    def state(self) -> None:
        return None


@dataclass(frozen=True)
class RelaxSettings:
    fmax: float
    steps: int
    cell: bool
    pressure: float
    """In GPa."""


class _ResultWanted(Exception):
    pass


class Relaxation:
    """ASE's FIRE2, fed from outside.

    After going uphill, FIRE2 backs up and asks for forces in the middle of its step. That step is then undone, and
    taken again once the batch has supplied them, so the path is exactly that of FIRE2 on its own.
    """

    _MEMORY = ("v", "dt", "a", "Nsteps", "nsteps")

    def __init__(self, settings: RelaxSettings, atoms: Atoms, state: State | None) -> None:
        self.atoms, self._settings = atoms, settings
        self.fields: dict[str, Any] = {}
        self._results: dict[bytes, Result] = {}
        self._moving = atoms.copy()
        self._moving.calc = GeometryCalculator(self._look_up)
        self._optimizer = FIRE2(self._with_cell() if settings.cell else self._moving, logfile=None)
        if state:
            self._restore(state)
            self._ask()

    def advance(self, result: Result) -> bool:
        self._results[geometry_key(self.atoms)] = result
        optimizer, before = self._optimizer, self.state()
        largest = float(np.linalg.norm(optimizer.optimizable.get_gradient().reshape(-1, 3), axis=1).max(initial=0))
        converged = largest < self._settings.fmax
        self.fields = {"converged": converged, "relax_steps": optimizer.nsteps, "fmax": largest}
        if converged or optimizer.nsteps >= self._settings.steps:
            return True
        try:
            optimizer.step()
        except _ResultWanted:
            self._ask()
            self._restore(before)
        else:
            optimizer.nsteps += 1
            self._results.clear()
            self._ask()
        return False

    def state(self) -> State:
        memory = {name: copy(getattr(self._optimizer, name)) for name in self._MEMORY}
        return {"positions": self._moving.get_positions(), "cell": self._moving.cell.array.copy(), "optimizer": memory}

    def _restore(self, state: State) -> None:
        self._moving.positions, self._moving.cell.array[:] = state["positions"], state["cell"]
        for name in self._MEMORY:
            setattr(self._optimizer, name, copy(state["optimizer"][name]))

    def _ask(self) -> None:
        self.atoms.positions, self.atoms.cell.array[:] = self._moving.positions, self._moving.cell.array

    def _look_up(self, atoms: Atoms) -> Result:
        if (result := self._results.get(geometry_key(atoms))) is None:
            raise _ResultWanted
        return result

    def _with_cell(self) -> UnitCellFilter:
        atoms = self._moving
        if not atoms.pbc.any() or not len(atoms) or np.linalg.matrix_rank(np.nan_to_num(atoms.cell), rtol=1e-9) < 3:
            raise StructureError("--cell needs atoms in a periodic cell that has a volume")
        # Strain only the directions that the periodic vectors span, and leave a slab's vacuum alone.
        spanned = (np.abs(atoms.cell[atoms.pbc]) > 1e-9).any(axis=0)
        if spanned.sum() != atoms.pbc.sum():
            raise StructureError("--cell needs a slab to lie in a Cartesian plane, and a wire along an axis")
        return UnitCellFilter(atoms, np.outer(spanned, spanned), scalar_pressure=self._settings.pressure * GPa)
