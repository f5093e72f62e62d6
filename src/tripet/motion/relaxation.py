"""One step of relaxation for the structures on the device: a force call, a test of convergence, and a move."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated

import numpy as np
import torch
from ase import Atoms
from ase.units import GPa
from torch import Tensor

from tripet.engine.potential import Potential
from tripet.motion.algebra import assign
from tripet.motion.columns import Columns
from tripet.motion.coordinates import Coordinates
from tripet.motion.fire2 import Fire2
from tripet.motion.lbfgs import Lbfgs
from tripet.motion.optimizer import Optimizer
from tripet.motion.settings import RelaxSettings
from tripet.motion.single_point import Capacity, SinglePoint
from tripet.motion.state import Geometry, Role, per_atom, per_structure
from tripet.structures.system import Outputs


@dataclass
class Accepted:
    """The latest geometry that the optimiser accepted, which the results describe."""

    positions: Annotated[Tensor, per_atom("accepted_positions", 3)]
    cells: Annotated[Tensor, per_structure("accepted_cells", 3, 3)]
    fmax: Annotated[Tensor, per_structure("fmax")]
    converged: Annotated[Tensor, per_structure("converged", dtype=torch.bool)]
    steps: Annotated[Tensor, per_structure("relax_steps", dtype=torch.int64)]
    force_calls: Annotated[Tensor, per_structure("force_calls", dtype=torch.int64)]


class Relaxation(SinglePoint):
    """`geometry` is the trial geometry, at which the next force call is made."""

    def __init__(self, potential: Potential, capacity: Capacity, settings: RelaxSettings) -> None:
        super().__init__(potential, capacity)
        self._settings, self._accepted = settings, self.state.add(Accepted, Role.HISTORY)
        self.result_names += ["accepted_positions", "accepted_cells", "converged", "relax_steps", "fmax"]
        self._coordinates = Coordinates(self.state, self.geometry, self._composition.sizes, settings)
        optimizer = Fire2 if settings.optimizer == "fire2" else Lbfgs
        self._optimizer: Optimizer = optimizer(self.state, self._coordinates)

    def load(self, newcomers: Iterable[Columns], staying: np.ndarray, structures: Mapping[int, Atoms]) -> None:
        super().load(newcomers, staying, structures)
        self._coordinates.follow(self.state.on_host)

    def step(self, compute: Callable[[], Outputs]) -> None:
        settings, coordinates, accepted, status = self._settings, self._coordinates, self._accepted, self.status
        call, is_first = self._force_call(compute), accepted.force_calls == 0
        # Zeros replace the values that mean nothing, which may be NaN.
        energy, volumes = (call.values[name].where(call.valid, 0) for name in ("energy", "volumes"))
        stress = call.values["stress"].where(call.valid[:, None], 0)
        forces = coordinates.free_part(call.values["forces"].where(self.state.segments.spread(call.valid)[:, None], 0))
        enthalpy = energy.add(volumes, alpha=settings.pressure * GPa)
        if self.constraints:
            self.constraints.adjust_results(self.geometry, forces, stress, enthalpy, call.valid)
        scales = self._optimizer.cell_scales().clamp_(min=1)[:, None, None]
        if settings.cell:
            stress = coordinates.free_stress(stress)
            on_atoms, on_cells = coordinates.forces(forces, stress, volumes)
        else:
            on_atoms, on_cells = forces, torch.zeros_like(self.geometry.cells)
        move = self._optimizer.advance(coordinates.join(on_atoms, on_cells / scales), enthalpy, call, is_first)

        # ASE's FIRE2 tests the forces on the undeformed positions, and not the Cartesian ones.
        measured = on_atoms if settings.optimizer == "fire2" else forces
        of_atoms, of_cell = coordinates.longest(coordinates.join(measured, on_cells))
        fmax = of_atoms.maximum(of_cell / coordinates.sizes.clamp(min=1))
        converged = move.ends_step & (fmax < settings.fmax)
        if settings.cell:
            converged &= stress.abs().amax((1, 2)) < settings.smax * GPa
        start = Geometry(accepted.positions, accepted.cells)
        self._keep(call, move.accepted)
        self._assign(start, move.accepted, self.geometry)
        assign(accepted.fmax, move.accepted, fmax)
        assign(accepted.converged, move.accepted, converged)
        assign(status.flags, call.active, status.flags * move.failed)
        accepted.force_calls += call.active
        accepted.steps += call.active & move.ends_step & ~is_first
        is_out_of_steps = move.ends_step & (accepted.steps >= settings.steps)
        status.finished |= call.active & (accepted.converged | is_out_of_steps | move.stuck | move.failed)

        moving = call.active & ~status.finished
        shifts, strains = coordinates.split(move.shift)
        trial = coordinates.moved(start, shifts, strains / scales)
        if self.constraints:
            self.constraints.adjust_move(start, trial, moving)
            status.finished[list(self.constraints.problems)] = True
        self._assign(self.geometry, moving, trial)

    def _assign(self, target: Geometry, which: Tensor, source: Geometry) -> None:
        assign(target.positions, self.state.segments.spread(which), source.positions)
        assign(target.cells, which, source.cells)
