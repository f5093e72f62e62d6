"""Apply the constraints that cannot run on the device, and fall back to stepping from Python when there are any."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from ase import Atoms
from torch import Tensor

from tripet.constraints.applied import Constraints
from tripet.constraints.freedom import blaming_constraints
from tripet.engine.loop import Loop, Step
from tripet.engine.potential import Potential
from tripet.errors import InputError
from tripet.motion.columns import Columns
from tripet.motion.state import Geometry
from tripet.structures.system import System


class HostConstraints:
    """Each method changes a batch's tensors in place, for the structures that the mask `only` picks.

    A constraint that fails leaves its reason in `problems`, under the structure's place in the batch.
    """

    def __init__(self, starts: np.ndarray, by_place: dict[int, Atoms]) -> None:
        self._rows = {place: slice(starts[place], starts[place] + len(atoms)) for place, atoms in by_place.items()}
        self._constraints: dict[int, Constraints] = {}
        self.problems: dict[int, str] = {}
        for place, atoms in by_place.items():
            with self._noting_problem(place):
                self._constraints[place] = Constraints(atoms)

    @classmethod
    def of(cls, batch: Columns, by_index: Mapping[int, Atoms]) -> "HostConstraints | None":
        """From the structures as the user gave them. None if no structure of the batch needs the host."""
        places = np.flatnonzero(batch.per_structure.get("needs_host", ())).tolist()
        return cls(batch.starts, {place: by_index[batch["index"][place]] for place in places}) if places else None

    def adjust_results(
        self, at: Geometry, forces: Tensor, stress: Tensor, energy: Tensor, only: Tensor, md: bool = False
    ) -> None:
        self._apply(partial(Constraints.results, md=md), at, [forces, stress, energy], only)

    def adjust_move(self, start: Geometry, end: Geometry, only: Tensor | None = None, md: bool = False) -> None:
        self._apply(partial(Constraints.move, md=md), start, [end.positions, end.cells], only)

    def adjust_momenta(self, at: Geometry, momenta: Tensor) -> None:
        self._apply(lambda constraints, momenta: (constraints.momenta(momenta),), at, [momenta], None)

    def _apply(self, adjust: Callable, at: Geometry, tensors: list[Tensor], only: Tensor | None) -> None:
        """The first tensor has a row for each atom, and the others for each structure."""
        positions, cells, vectors, *totals = (tensor.numpy(force=True) for tensor in (at.positions, at.cells, *tensors))
        places = self._constraints.keys() - self.problems.keys()
        for place in places if only is None else places & set(only.nonzero().flatten().tolist()):
            constraints, rows = self._constraints[place], self._rows[place]
            constraints.atoms.positions, constraints.atoms.cell.array[:] = positions[rows], cells[place]
            with self._noting_problem(place):
                own = [total[place].copy() for total in totals]
                vectors[rows], *results = adjust(constraints, vectors[rows].copy(), *own)
                for total, result in zip(totals, results, strict=True):
                    total[place] = result
        for tensor, array in zip(tensors, (vectors, *totals), strict=True):
            tensor.copy_(torch.from_numpy(array))

    @contextmanager
    def _noting_problem(self, place: int) -> Iterator[None]:
        try:
            with blaming_constraints():
                yield
        except InputError as error:
            self.problems[place] = str(error)


class Loops:
    """A step that applies `HostConstraints` reads the device, so it cannot be captured, and Python must take it."""

    def __init__(self, potential: Potential, system: System, step: Step, changing: Iterable[Tensor]) -> None:
        others = [tensor for tensor in changing if not any(tensor is own for own in system)]
        self._usual, self._fallback = (
            potential.loop(system, step, others),
            Loop(step, partial(potential.compute, system)),
        )

    def choose(self, constraints: HostConstraints | None) -> Loop:
        return self._fallback if constraints else self._usual
