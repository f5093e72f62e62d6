"""Constant-energy dynamics from a start that every calculator shares."""

import time

import numpy as np
from ase import Atoms, units
from ase.md.velocitydistribution import thermalize_momenta
from ase.md.verlet import VelocityVerlet

from tripet.validate.candidates import Evaluator, blaming_calculator, require_finite
from tripet.validate.documents import Data
from tripet.validate.plan import Settings


class Dynamics:
    """Starts from a saved `state`, or else with the structure's own momenta, or else with seeded thermal ones."""

    def __init__(self, evaluator: Evaluator, start: Atoms, settings: Settings, state: Data | None = None) -> None:
        atoms = self.atoms = evaluator.attach(start)
        if state:
            atoms.positions = state["positions"]
            atoms.set_momenta(state["momenta"], apply_constraint=False)
        elif not atoms.get_momenta().any():
            thermalize_momenta(atoms, settings.temperature_k, rng=np.random.default_rng(0))
        # Stored masses spare ASE a table look-up in every step.
        atoms.set_masses(atoms.get_masses())
        self._integrator = VelocityVerlet(atoms, settings.timestep_fs * units.fs)
        self._forces = None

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

    def total_energy(self) -> float:
        with blaming_calculator():
            energy = float(self.atoms.get_potential_energy()) + self.atoms.get_kinetic_energy()
        require_finite(energy)
        return energy

    def state(self) -> Data:
        return {"positions": self.atoms.get_positions(), "momenta": self.atoms.get_momenta()}
