"""Constant-energy dynamics from starts that every calculator shares."""

import sys
import time
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
from ase import Atoms, units
from ase.md.velocitydistribution import thermalize_momenta
from ase.md.verlet import VelocityVerlet

from tripet.engine.potential import Potential
from tripet.motion.integrator import thermodynamics
from tripet.motion.settings import MDSettings
from tripet.runs.dynamics import Simulation
from tripet.validate.candidates import BreakdownError, Evaluator, blaming_calculator, require_finite
from tripet.validate.documents import Data
from tripet.validate.plan import Settings


class Sample(NamedTuple):
    """The state of replicas laid end to end, with a total energy for each."""

    energies: np.ndarray
    positions: np.ndarray
    momenta: np.ndarray


def starting_atoms(structure: Atoms, settings: Settings, replica: int = 0, state: Data | None = None) -> Atoms:
    """From a saved `state`, or else with seeded momenta. A structure's own go to the first, and set the temperature."""
    atoms, is_moving = structure.copy(), structure.get_momenta().any()
    if state:
        atoms.positions = state["positions"]
        atoms.set_momenta(state["momenta"], apply_constraint=False)
    elif replica or not is_moving:
        temperature = structure.get_temperature() if is_moving else settings.temperature_k
        thermalize_momenta(atoms, temperature, rng=np.random.default_rng(replica))
    return atoms


class Dynamics:
    """One run of ASE's velocity Verlet, which takes any calculator and any constraint."""

    def __init__(self, evaluator: Evaluator, start: Atoms, settings: Settings) -> None:
        atoms = evaluator.attach(start)
        # Stored masses spare ASE a table look-up in every step.
        atoms.set_masses(atoms.get_masses())
        self._atoms, self._integrator = atoms, VelocityVerlet(atoms, settings.timestep_fs * units.fs)
        self._forces = None

    @classmethod
    def warmed_up(cls, evaluator: Evaluator, structure: Atoms, settings: Settings) -> "Dynamics":
        dynamics = cls(evaluator, starting_atoms(structure, settings), settings)
        dynamics.advance(settings.warm_up_steps)
        return dynamics

    def advance(self, steps: int) -> float:
        """Returns the seconds per step. Forces come back to the host, so the device has finished."""
        started = time.perf_counter()
        with blaming_calculator():
            # ASE's `run` would ask the calculator three times a step whether anything has changed.
            for _ in range(steps):
                self._forces = self._integrator.step(self._forces)
        seconds = time.perf_counter() - started
        require_finite(self._forces)
        return seconds / steps

    def samples(self, interval: int) -> Iterator[Sample]:
        """The start's, and then one every `interval` steps, for as long as they are asked for."""
        while True:
            with blaming_calculator():
                energy = self._atoms.get_kinetic_energy() + self._atoms.get_potential_energy()
            yield Sample(np.array([energy]), self._atoms.get_positions(), self._atoms.get_momenta())
            self.advance(interval)


def samples_on_device(potential: Potential, starts: Sequence[Atoms], settings: Settings) -> Iterator[Sample]:
    """Samples of a batch of replicas, from the integrator of `tripet md`. The host sees nothing else."""
    md, interval = MDSettings("nve", settings.timestep_fs, free_momentum=True), settings.nve_sample_steps
    with blaming_calculator():
        simulation = Simulation(potential, starts, md)
        for snapshot in chain([simulation.snapshot], simulation.run(sys.maxsize, [interval])):
            if simulation.failures:
                raise BreakdownError(str(simulation.failures[min(simulation.failures)]))
            if snapshot.step % interval == 0:
                energies, columns = thermodynamics(snapshot.replicas, md)["total_energy"], snapshot.replicas.per_atom
                yield Sample(energies, columns["positions"], columns["momenta"])
