"""One step of dynamics for a batch of replicas: the thermostat, then velocity Verlet in a cell that may move."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated

import numpy as np
import torch
from ase import Atoms, units
from torch import Tensor

from tripet.engine.potential import Potential
from tripet.motion.algebra import EvenSegments, Segments
from tripet.motion.barostat import Barostat, piston_masses
from tripet.motion.columns import Columns
from tripet.motion.host import HostConstraints
from tripet.motion.noise import Noise, decay
from tripet.motion.results import Results
from tripet.motion.settings import MDSettings
from tripet.motion.state import DeviceState, Geometry, Role, per_atom, per_structure, system_of
from tripet.structures.extras import UNCERTAINTIES
from tripet.structures.system import Outputs

MAX_STRIDE = 1.0
"""In Å per step, along an axis. Forces stay finite while a system flies apart, so speed is what gives it away."""
PEAK_UNCERTAINTIES = "peak_uncertainties"
"""The column with each atom's largest uncertainty over all steps, and not only over those that the host sees."""
_MOST_STEPS, _NOISE_NUMBERS = 256, 2**22


@dataclass
class PhaseSpace(Geometry):
    momenta: Annotated[Tensor, per_atom("momenta", 3)]


@dataclass
class LangevinState:
    gains: Annotated[Tensor, per_atom("langevin_gains", 3)]
    """What the thermostat has added to each squared momentum. The host sums these to a heat, so a step need not."""


@dataclass
class CsvrState:
    heat: Annotated[Tensor, per_structure("csvr_heat")]


@dataclass
class Restrained:
    """The model's results plus those of the restraints, such as springs, that the host applies."""

    forces: Annotated[Tensor, per_atom("restrained_forces", 3)]
    energy: Annotated[Tensor, per_structure("restrained_energy")]


@dataclass
class Alarms:
    """A step only notes the signs of a blow-up, since it cannot read the device."""

    flags: Annotated[Tensor, per_structure("flags", dtype=torch.int32)]
    peak_momenta: Annotated[Tensor, per_atom("peak_momenta", 3)]


class Integrator:
    """The host calls `begin`, has a loop repeat `step`, and then calls `read`, which reports any blow-up."""

    def __init__(
        self, potential: Potential, replicas: Columns, structures: Mapping[int, Atoms], settings: MDSettings
    ) -> None:
        """`replicas` is the present state, and `structures` has the replicas' starts by index."""
        self._settings, device, sizes = settings, potential.device, replicas.sizes
        segments = (EvenSegments if (sizes == sizes[0]).all() else Segments)(replicas.atom_count, len(sizes), device)
        self.state = state = DeviceState(segments)
        self._now, self._alarms = state.add(PhaseSpace, Role.MOVING), state.add(Alarms, Role.STATUS)
        self.system = system_of(replicas, device)._replace(positions=self._now.positions, cells=self._now.cells)
        is_npt = settings.ensemble == "npt"
        self._results = Results(state, potential, volumes=is_npt, energies=False)
        self._barostat = Barostat(state, replicas, settings, self._results.tensors) if is_npt else None
        self.constraints = HostConstraints.of(replicas, structures)
        self._restrained = state.add(Restrained, Role.HISTORY) if self.constraints else None
        if potential.options.uncertainty:
            state.allocate([per_atom(PEAK_UNCERTAINTIES)], Role.STATUS)
        self.noise = None if settings.ensemble == "nve" else Noise(replicas, settings)
        if self.noise:
            self._bath = state.add(LangevinState if settings.thermostat == "langevin" else CsvrState, Role.HISTORY)
        state.load([replicas])

        timestep, masses = settings.timestep * units.fs, replicas["masses"]
        self._kick = torch.tensor(timestep / 2 * replicas["movable"], device=device)
        self._drift = torch.tensor(timestep / masses, device=device)
        self._half_per_mass = torch.tensor(0.5 / masses, device=device)
        self._decay = decay(settings, settings.thermostat_time)
        width = self.noise.width if self.noise else 1
        self.most_steps = int(np.clip(_NOISE_NUMBERS // width, 1, _MOST_STEPS))
        self._noise_rows, self._row = self._kick.new_zeros(self.most_steps, width), torch.tensor([0], device=device)
        self.tensors = [*state.changing.values(), self._row]
        """All that `step` changes."""

    def begin(self, noise: np.ndarray | None) -> None:
        """Upload a row of noise for each of the coming steps."""
        if noise is not None:
            self._noise_rows[: len(noise)] = torch.from_numpy(noise)
            self._row.zero_()

    def step(self, compute: Callable[[], Outputs]) -> None:
        now, barostat, transform = self._now, self._barostat, self.state.segments.transform
        positions, cells, momenta = now.positions, now.cells, now.momenta
        forces = self._restrained.forces if self._restrained else self._results.tensors["forces"]
        if self.noise:
            noise = self._noise_rows.index_select(0, self._row)[0]
            self._row += 1
            if isinstance(self._bath, LangevinState):
                self._langevin(self._bath, noise[: self.noise.thermostat_width])
            elif isinstance(self._bath, CsvrState):
                self._rescale(self._bath, noise[: self.noise.thermostat_width])
            if barostat:
                barostat.thermalize(noise[self.noise.thermostat_width :])
        if barostat:
            barostat.push(momenta)
            stretch, drag = barostat.half_step_matrices()
            torch.addcmul(transform(momenta, drag), forces, self._kick, out=momenta)
            positions.copy_(transform(transform(positions, stretch).addcmul_(momenta, self._drift), stretch))
            torch.bmm(cells.bmm(stretch), stretch, out=cells)
        elif self.constraints:
            # This is the first half of RATTLE.
            moved = torch.addcmul(positions, momenta.addcmul_(forces, self._kick), self._drift)
            self.constraints.adjust_move(now, Geometry(moved, cells.clone()), md=True)
            torch.div(moved - positions, self._drift, out=momenta)
            positions.copy_(moved)
        else:
            positions.addcmul_(momenta.addcmul_(forces, self._kick), self._drift)
        self.take_results(compute())
        momenta.addcmul_(forces, self._kick)
        if barostat:
            momenta.copy_(transform(momenta, drag))
            barostat.push(momenta)
        if self.constraints:
            self.constraints.adjust_momenta(now, momenta)
        torch.maximum(self._alarms.peak_momenta, momenta.abs(), out=self._alarms.peak_momenta)

    def take_results(self, outputs: Outputs) -> None:
        self._alarms.flags |= outputs.flags
        for name, values in self._results.picked_from(outputs).items():
            self._results.tensors[name].copy_(values)
        if (peaks := self.state.changing.get(PEAK_UNCERTAINTIES)) is not None:
            torch.maximum(peaks, self._results.tensors[UNCERTAINTIES], out=peaks)
        if self.constraints and self._restrained:
            forces, stress = self._restrained.forces.copy_(outputs.forces), outputs.stress.clone()
            energy = self._restrained.energy.copy_(outputs.energy)
            self.constraints.adjust_results(self._now, forces, stress, energy, outputs.flags == 0, md=True)

    def read(self) -> tuple[Columns, dict[int, int | str]]:
        """The replicas as they now are and, by place, why any has gone wrong: the engine's flags, or a reason."""
        replicas = self.state.downloaded(self.state.on_host, self.state.changing)
        faults: dict[int, int | str] = {}
        strides = replicas["peak_momenta"] * (self._settings.timestep * units.fs / replicas["masses"])
        if not strides.max() < MAX_STRIDE:
            for place, own in enumerate(np.split(strides, replicas.starts[1:])):
                if not own.max() < MAX_STRIDE:
                    faults[place] = f"atom {own.argmax() // 3} moves {own.max():.3g} Å in one step"
        faults |= {place: flags for place, flags in enumerate(replicas["flags"].tolist()) if flags}
        if self.constraints:
            faults |= self.constraints.problems
            self.constraints.problems = {}
        return replicas, faults

    def _langevin(self, bath: LangevinState, noise: Tensor) -> None:
        momenta = self._now.momenta
        bath.gains.addcmul_(momenta, momenta, value=-1)
        torch.add(noise.view(-1, 3), momenta, alpha=self._decay, out=momenta)
        if self.constraints:
            self.constraints.adjust_momenta(self._now, momenta)
        bath.gains.addcmul_(momenta, momenta)

    def _rescale(self, bath: CsvrState, noise: Tensor) -> None:
        """The stochastic rescaling of Bussi, Donadio and Parrinello."""
        momenta, (to_root, to_energy) = self._now.momenta, noise.view(-1, 2).unbind(1)
        before = self.state.segments.sum(momenta.square() * self._half_per_mass).sum(1)
        root = torch.add(to_root, before.sqrt(), alpha=self._decay**0.5)
        # Atoms at rest stay so, until their forces give them a direction.
        ratio = (torch.addcmul(to_energy, root, root) / before).nan_to_num_(nan=1, posinf=1)
        bath.heat.addcmul_(before, ratio - 1)
        momenta *= self.state.segments.spread(ratio.sqrt())[:, None]


def thermodynamics(replicas: Columns, settings: MDSettings) -> dict[str, np.ndarray]:
    """Each replica's values, in eV, K, GPa, Å³ and g/cm³. Those that need a volume are NaN without one."""

    def total(rows: np.ndarray) -> np.ndarray:
        return np.add.reduceat(rows, replicas.starts).sum(axis=1)

    kinetic = total(replicas["momenta"] ** 2 / (2 * replicas["masses"]))
    volume = np.abs(np.linalg.det(replicas["cells"]))
    volume[~replicas["has_volume"]] = np.nan
    potential = np.where(replicas["needs_host"], replicas.per_structure.get("restrained_energy", 0), replicas["energy"])
    conserved = potential + kinetic
    if settings.thermostat == "csvr":
        conserved -= replicas["csvr_heat"]
    elif settings.ensemble != "nve":
        conserved -= total(replicas["langevin_gains"] / (2 * replicas["masses"]))
    if settings.ensemble == "npt":
        conserved += piston_masses(replicas.sizes, settings) * (replicas["strain_rate"] ** 2).sum(axis=(1, 2)) / 2
        conserved += settings.pressure * units.GPa * volume - replicas["piston_heat"].sum(axis=1)
    return {
        "potential_energy": replicas["energy"],
        "kinetic_energy": kinetic,
        "total_energy": replicas["energy"] + kinetic,
        "conserved_energy": conserved,
        "temperature": 2 * kinetic / (replicas["degrees_of_freedom"] * units.kB),
        "pressure": (2 * kinetic / volume - replicas["stress"][:, :3].sum(axis=1)) / (3 * units.GPa),
        "volume": volume,
        "density": total(replicas["masses"]) / volume * 1e27 / units.kg,
    }
