"""Potentials with known answers, which take microseconds."""

from functools import partial
from types import SimpleNamespace

import torch

from tripet.engine.loop import Loop
from tripet.engine.options import Options
from tripet.engine.potential import Potential
from tripet.structures.system import Flag, Outputs


class Toy(Potential):
    """Each atom has the energy `field(positions)`, or none. Where that is NaN, its structure is flagged."""

    batch_atoms = 200
    untuned = SimpleNamespace(warn_once=lambda numbers: None)

    def __init__(self, field=None):
        self.device, self.options, self._field = torch.device("cpu"), Options(), field

    def compute(self, system):
        positions = system.positions.clone().requires_grad_(bool(self._field))
        energies, forces = positions.new_zeros(len(positions)), torch.zeros_like(positions)
        if self._field:
            energies = self._field(positions)
            (forces,), energies = torch.autograd.grad(-energies.sum(), positions), energies.detach()
        energy = torch.segment_reduce(energies, "sum", offsets=system.starts, unsafe=True)
        flags, stress = energy.isnan().int() * Flag.NOT_FINITE, energy.new_zeros(len(energy), 6)
        return Outputs(flags, energy, stress, system.cells.det().abs(), energies, forces, None)

    def loop(self, system, step, state):
        return Loop(step, partial(self.compute, system))

    def explain(self, system, structure, flags):
        return "the result is not finite"
