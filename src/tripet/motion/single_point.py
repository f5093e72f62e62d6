"""One force call on a batch that is gathered on the device: the first unfinished structures that fit."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import numpy as np
import torch
from ase import Atoms
from torch import Tensor

from tripet.engine.potential import Potential
from tripet.motion.algebra import Segments, assign, fill
from tripet.motion.columns import Columns
from tripet.motion.host import HostConstraints
from tripet.motion.results import Results
from tripet.motion.state import DeviceState, Geometry, Role, per_atom, per_structure, system_of
from tripet.structures.system import Outputs, System


class Capacity(NamedTuple):
    batch_atoms: int
    """The atoms in one force call. The other two fields count what the device holds."""
    atoms: int
    structures: int


class StepResults(NamedTuple):
    active: Tensor
    """Which structures were in the force call."""
    valid: Tensor
    """Which of those were not flagged. The other structures' values mean nothing."""
    values: dict[str, Tensor]


@dataclass
class Composition:
    sizes: Annotated[Tensor, per_structure("sizes", dtype=torch.int64)]
    numbers: Annotated[Tensor, per_atom("numbers", dtype=torch.int32)]
    periodic: Annotated[Tensor, per_structure("periodic", 3, dtype=torch.bool)]
    charges: Annotated[Tensor, per_structure("charges")]
    spins: Annotated[Tensor, per_structure("spins")]


@dataclass
class Status:
    finished: Annotated[Tensor, per_structure("finished", dtype=torch.bool)]
    flags: Annotated[Tensor, per_structure("flags", dtype=torch.int32)]
    """The engine's flags. A structure that finishes with any has failed, at its present geometry."""


class SinglePoint:
    """Each structure finishes with its first force call. A relaxation extends the step with a move."""

    def __init__(self, potential: Potential, capacity: Capacity) -> None:
        self._potential, self.capacity, device = potential, capacity, potential.device
        self.state = state = DeviceState(Segments(capacity.atoms, capacity.structures, device))
        self.geometry, self.status = state.add(Geometry, Role.MOVING), state.add(Status, Role.STATUS)
        self._composition = composition = state.add(Composition, Role.CONSTANT)
        self._results = Results(state, potential, volumes=True, energies=True)
        self.result_names = list(self._results.tensors)
        """The columns that describe a finished structure."""
        self.constraints: HostConstraints | None = None
        self._starts, self._rows = torch.zeros_like(composition.sizes), torch.arange(capacity.atoms, device=device)
        self.system = self._gathered = System(
            positions=self.geometry.positions.new_zeros(capacity.batch_atoms, 3),
            numbers=composition.numbers.new_zeros(capacity.batch_atoms),
            cells=self.geometry.cells,
            periodic=torch.zeros_like(composition.periodic),
            starts=composition.numbers.new_zeros(capacity.structures + 1),
            charges=composition.charges,
            spins=composition.spins,
        )

    def load(self, newcomers: Iterable[Columns], staying: np.ndarray, structures: Mapping[int, Atoms]) -> None:
        """`structures` has, by index, those whose constraints need the host."""
        self.state.load(newcomers, staying)
        self.status.finished[len(self.state.on_host) :] = True
        fill(self._starts, self.state.on_host.starts)
        self.constraints = HostConstraints.of(self.state.on_host, structures)

    def step(self, compute: Callable[[], Outputs]) -> None:
        call = self._force_call(compute)
        self._keep(call, call.active)
        self.status.finished |= call.active

    def explain(self, place: int, flags: int) -> str:
        """Why the force call flagged the structure at this place."""
        return self._potential.explain(system_of(self.state.read(np.array([place])), self.state.device), 0, flags)

    def gather(self) -> tuple[Tensor, Tensor]:
        """Fill `system`. Gives which structures are in it, and each one's first row here less its first row there."""
        system, sizes, batch_atoms = self._gathered, self._composition.sizes, self.capacity.batch_atoms
        unfinished = ~self.status.finished
        active = unfinished & ((sizes * unfinished).cumsum(0) <= batch_atoms)
        system.starts[1:] = ends = (sizes * active).cumsum(0)
        torch.logical_and(self._composition.periodic, active[:, None], out=system.periodic)
        offsets, batch_rows = self._starts - system.starts[:-1], self._rows[:batch_atoms]
        owners = torch.searchsorted(ends, batch_rows, right=True).clamp_(max=len(ends) - 1)
        sources = (batch_rows + offsets[owners]).clamp_(0, self.capacity.atoms - 1)
        torch.index_select(self.geometry.positions, 0, sources, out=system.positions)
        torch.index_select(self._composition.numbers, 0, sources, out=system.numbers)
        return active, offsets

    def _force_call(self, compute: Callable[[], Outputs]) -> StepResults:
        active, offsets = self.gather()
        outputs = compute()
        assign(self.status.flags, active, outputs.flags)
        batch_rows = (self._rows - self.state.segments.spread(offsets)).clamp_(0, self.capacity.batch_atoms - 1)
        values = self._results.picked_from(outputs)
        values |= {name: values[name][batch_rows] for name in self._results.per_atom}
        return StepResults(active, active & (outputs.flags == 0), values)

    def _keep(self, call: StepResults, which: Tensor) -> None:
        rows = self.state.segments.spread(which)
        for name, tensor in self._results.tensors.items():
            assign(tensor, rows if name in self._results.per_atom else which, call.values[name])
