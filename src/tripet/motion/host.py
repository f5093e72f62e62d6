"""Apply the constraints that do not run on the device to a batch's tensors."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch
from ase import Atoms
from torch import Tensor

from tripet.constraints.freedom import blaming_constraints
from tripet.errors import InputError
from tripet.motion.constraints import Constraints
from tripet.motion.table import Table


class Geometry(NamedTuple):
    positions: Tensor
    cells: Tensor


class HostConstraints:
    """For the `hosted` structures of a batch. Each method changes tensors in place, for the structures in `only`.

    A constraint that fails leaves its reason in `problems`, under the structure's place in the batch.
    """

    def __init__(self, batch: Table, structures: dict[int, Atoms]) -> None:
        """The structures are by place, as the user gave them."""
        starts = batch.starts
        self._rows = {place: slice(starts[place], starts[place] + len(atoms)) for place, atoms in structures.items()}
        self._constraints: dict[int, Constraints] = {}
        self.problems: dict[int, str] = {}
        for place, atoms in structures.items():
            with self._noting_problem(place):
                self._constraints[place] = Constraints(atoms)

    def adjust_results(
        self, at: Geometry, forces: Tensor, stress: Tensor, energy: Tensor, only: Tensor, md: bool = False
    ) -> None:
        self._apply(partial(Constraints.results, md=md), at, [forces, stress, energy], only)

    def adjust_move(self, start: Geometry, end: Geometry, only: Tensor | None = None, md: bool = False) -> None:
        self._apply(partial(Constraints.move, md=md), start, list(end), only)

    def adjust_momenta(self, at: Geometry, momenta: Tensor) -> None:
        self._apply(lambda constraints, momenta: (constraints.momenta(momenta),), at, [momenta], None)

    def _apply(self, adjust: Callable, at: Geometry, tensors: list[Tensor], only: Tensor | None) -> None:
        """The first tensor has a row for each atom, and the others for each structure."""
        positions, cells, vectors, *totals = (tensor.numpy(force=True) for tensor in (*at, *tensors))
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
