"""One step of dynamics for a batch of replicas: the thermostat, then velocity Verlet in a cell that may move."""

from collections.abc import Callable

import numpy as np
import torch
from ase import Atoms, units
from torch import Tensor

from tripet.motion.algebra import EvenSegments, Segments, download
from tripet.motion.barostat import Barostat, piston_masses
from tripet.motion.host import Geometry, HostConstraints
from tripet.motion.noise import Noise, decay
from tripet.motion.results import Extra
from tripet.motion.settings import MDSettings
from tripet.motion.table import Table
from tripet.structures.extras import PER_ATOM, UNCERTAINTIES
from tripet.structures.system import Outputs, System

MAX_STRIDE = 1.0
"""In Å per step, along an axis. Forces stay finite while a system flies apart, so speed is what gives it away."""

PEAK_UNCERTAINTIES = "peak_uncertainties"
"""A column that `read` gives: each atom's largest, over all steps and not only those that the host sees."""

_MOST_STEPS = 256
_NOISE_NUMBERS = 2**22


class Integrator:
    """A run is `begin`, some calls of `step`, and `read`. It goes on through a blow-up, which `read` reports."""

    def __init__(
        self, replicas: Table, structures: list[Atoms], system: System, settings: MDSettings, extras: dict[str, Extra]
    ) -> None:
        """`system` and `structures` hold the replicas as they started, and `replicas` as they now are."""
        self._replicas, self._settings, self.system = replicas, settings, system
        device, sizes = system.positions.device, replicas.sizes
        atoms, count = replicas.atom_count, len(sizes)

        def zeros(*shape: int, dtype: torch.dtype = torch.float64) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=device)

        self._per_atom = {"positions": system.positions, "momenta": zeros(atoms, 3), "forces": zeros(atoms, 3)}
        self._per_structure = {"cells": system.cells, "energy": zeros(count), "stress": zeros(count, 6)}
        if settings.ensemble != "nve" and settings.thermostat == "langevin":
            # The changes of each squared momentum, so that a step needs no sum.
            self._per_atom["square_gains"] = zeros(atoms, 3)
        elif settings.ensemble != "nve":
            self._per_structure["heat"] = zeros(count)
        if settings.ensemble == "npt":
            self._per_structure |= {"strain_rate": zeros(count, 3, 3), "piston_heat": zeros(count, 9)}
            self._per_structure["volumes"] = zeros(count)
        hosted = {place: structures[place] for place in np.flatnonzero(replicas.per_structure["hosted"]).tolist()}
        self.host = HostConstraints(replicas, hosted) if hosted else None
        self._geometry = Geometry(system.positions, system.cells)
        if self.host:
            self._per_atom["restrained_forces"] = zeros(atoms, 3)
            self._per_structure["restrained_energy"] = zeros(count)
        for name, extra in extras.items():
            home, rows = (self._per_atom, atoms) if name in PER_ATOM else (self._per_structure, count)
            home[name] = zeros(rows, *extra.shape)
        self._state, self._extras = self._per_atom | self._per_structure, extras
        self.state_names = list(self._state)
        self._alarms = {"flags": zeros(count, dtype=torch.int32), "peaks": zeros(atoms, 3)}
        if UNCERTAINTIES in extras:
            self._alarms[PEAK_UNCERTAINTIES] = zeros(atoms)
        self._segments = (EvenSegments if (sizes == sizes[0]).all() else Segments)(atoms, count, device)
        self._segments.cut(sizes)
        self._barostat = None
        if settings.ensemble == "npt":
            self._barostat = Barostat(replicas, settings, self._state, self._segments)

        timestep, masses = settings.timestep * units.fs, replicas.per_atom["masses"]
        self._kick = torch.tensor(timestep / 2 * replicas.per_atom["movable"], device=device)
        self._drift = torch.tensor(timestep / masses, device=device)
        self._half_per_mass = torch.tensor(0.5 / masses, device=device)
        self._decay = decay(settings, settings.thermostat_time)
        self.noise = None if settings.ensemble == "nve" else Noise(replicas, settings)
        width = self.noise.width if self.noise else 1
        self.most_steps = int(np.clip(_NOISE_NUMBERS // width, 1, _MOST_STEPS))
        self._noise_rows, self._row = zeros(self.most_steps, width), zeros(1, dtype=torch.int64)
        self.restore(replicas)

    @property
    def tensors(self) -> list[Tensor]:
        """What `step` changes, besides the system."""
        own = [tensor for name, tensor in self._state.items() if name not in ("positions", "cells")]
        return [*own, *self._alarms.values(), self._row]

    def restore(self, replicas: Table) -> None:
        for name, column in replicas.columns.items():
            if name in self._state:
                self._state[name].copy_(torch.from_numpy(column))
        for alarm in self._alarms.values():
            alarm.zero_()

    def begin(self, noise: np.ndarray | None) -> None:
        if noise is not None:
            self._noise_rows[: len(noise)] = torch.from_numpy(noise)
            self._row.zero_()

    def step(self, compute: Callable[[], Outputs]) -> None:
        (positions, cells), momenta = self._geometry, self._state["momenta"]
        forces = self._state["restrained_forces" if self.host else "forces"]
        barostat, transform = self._barostat, self._segments.transform
        if self.noise:
            noise = self._noise_rows.index_select(0, self._row)[0]
            self._row += 1
            thermostat = self._langevin if self._settings.thermostat == "langevin" else self._rescale
            thermostat(noise[: self.noise.thermostat_width])
            if barostat:
                barostat.thermalize(noise[self.noise.thermostat_width :])
        if barostat:
            barostat.push()
            stretch, drag = barostat.half_maps()
            torch.addcmul(transform(momenta, drag), forces, self._kick, out=momenta)
            positions.copy_(transform(transform(positions, stretch).addcmul_(momenta, self._drift), stretch))
            torch.bmm(cells.bmm(stretch), stretch, out=cells)
        elif self.host:
            # The first half of RATTLE.
            moved = torch.addcmul(positions, momenta.addcmul_(forces, self._kick), self._drift)
            self.host.adjust_move(self._geometry, Geometry(moved, cells.clone()), md=True)
            torch.div(moved - positions, self._drift, out=momenta)
            positions.copy_(moved)
        else:
            positions.addcmul_(momenta.addcmul_(forces, self._kick), self._drift)
        self.observe(compute())
        momenta.addcmul_(forces, self._kick)
        if barostat:
            momenta.copy_(transform(momenta, drag))
            barostat.push()
        if self.host:
            self.host.adjust_momenta(self._geometry, momenta)
        torch.maximum(self._alarms["peaks"], momenta.abs(), out=self._alarms["peaks"])

    def observe(self, outputs: Outputs) -> None:
        """Take the results for the present geometry."""
        state = self._state
        self._alarms["flags"] |= outputs.flags
        for name in ("forces", "energy", "stress", "volumes"):
            if name in state:
                state[name].copy_(getattr(outputs, name))
        for name, extra in self._extras.items():
            state[name].copy_(extra.take(outputs))
        if (peaks := self._alarms.get(PEAK_UNCERTAINTIES)) is not None:
            torch.maximum(peaks, state[UNCERTAINTIES], out=peaks)
        if self.host:
            forces = state["restrained_forces"].copy_(outputs.forces)
            energy = state["restrained_energy"].copy_(outputs.energy)
            self.host.adjust_results(
                self._geometry, forces, outputs.stress.clone(), energy, outputs.flags == 0, md=True
            )

    def read(self) -> tuple[Table, dict[int, int | str]]:
        """The state, and by place each replica that has gone wrong: the engine's flags, or a reason."""
        arrays = download(self._state | self._alarms)
        per_atom, per_structure = ({name: arrays[name] for name in c} for c in (self._per_atom, self._per_structure))
        per_atom |= {name: arrays[name] for name in arrays.keys() & {PEAK_UNCERTAINTIES}}
        faults: dict[int, int | str] = {}
        strides = arrays["peaks"] * (self._settings.timestep * units.fs / self._replicas.per_atom["masses"])
        if not strides.max() < MAX_STRIDE:
            for place, own in enumerate(np.split(strides, self._replicas.starts[1:])):
                if not own.max() < MAX_STRIDE:
                    faults[place] = f"atom {own.argmax() // 3} moves {own.max():.3g} Å in one step"
        faults |= {place: flags for place, flags in enumerate(arrays["flags"].tolist()) if flags}
        if self.host:
            faults |= self.host.problems
            self.host.problems = {}
        return Table(per_atom, {"sizes": self._replicas.sizes, **per_structure}), faults

    def _langevin(self, noise: Tensor) -> None:
        momenta, gains = self._state["momenta"], self._state["square_gains"]
        gains.addcmul_(momenta, momenta, value=-1)
        torch.add(noise.view(-1, 3), momenta, alpha=self._decay, out=momenta)
        if self.host:
            self.host.adjust_momenta(self._geometry, momenta)
        gains.addcmul_(momenta, momenta)

    def _rescale(self, noise: Tensor) -> None:
        """The stochastic rescaling of Bussi, Donadio and Parrinello."""
        momenta, (to_root, to_energy) = self._state["momenta"], noise.view(-1, 2).unbind(1)
        before = self._segments.sum(momenta.square() * self._half_per_mass).sum(1)
        root = torch.add(to_root, before.sqrt(), alpha=self._decay**0.5)
        # Atoms at rest stay so, until their forces give them a direction.
        ratio = (torch.addcmul(to_energy, root, root) / before).nan_to_num_(nan=1, posinf=1)
        self._state["heat"].addcmul_(before, ratio - 1)
        momenta *= self._segments.spread(ratio.sqrt())[:, None]


def thermodynamics(replicas: Table, settings: MDSettings) -> dict[str, np.ndarray]:
    """For each replica, in eV, K, GPa, Å³ and g/cm³. What needs a volume is NaN without one."""
    columns = replicas.columns

    def total(rows: np.ndarray) -> np.ndarray:
        return np.add.reduceat(rows, replicas.starts).sum(axis=1)

    kinetic = total(columns["momenta"] ** 2 / (2 * columns["masses"]))
    volume = np.abs(np.linalg.det(columns["cells"]))
    volume[~columns["has_volume"]] = np.nan
    potential = np.where(columns["hosted"], columns.get("restrained_energy", 0), columns["energy"])
    conserved = potential + kinetic - columns.get("heat", 0)
    if "square_gains" in columns:
        conserved -= total(columns["square_gains"] / (2 * columns["masses"]))
    if settings.ensemble == "npt":
        conserved += piston_masses(replicas.sizes, settings) * (columns["strain_rate"] ** 2).sum(axis=(1, 2)) / 2
        conserved += settings.pressure * units.GPa * volume - columns["piston_heat"].sum(axis=1)
    return {
        "potential_energy": columns["energy"],
        "kinetic_energy": kinetic,
        "total_energy": columns["energy"] + kinetic,
        "conserved_energy": conserved,
        "temperature": 2 * kinetic / (columns["freedom"] * units.kB),
        "pressure": (2 * kinetic / volume - columns["stress"][:, :3].sum(axis=1)) / (3 * units.GPa),
        "volume": volume,
        "density": total(columns["masses"]) / volume * 1e27 / units.kg,
    }
