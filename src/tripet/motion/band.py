"""The climbing-image nudged elastic band, with the improved tangent of Henkelman and Jónsson, as in ASE.

To the pool and the optimiser a band is one structure: its moving images, laid end to end. Only the force call and the
nudging see the images apart.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated

import numpy as np
import torch
from ase import Atoms
from torch import Tensor

from tripet.engine.potential import Potential
from tripet.motion.algebra import Segments, assign
from tripet.motion.columns import Columns
from tripet.motion.coordinates import without_rigid_part
from tripet.motion.relaxation import Relaxation
from tripet.motion.settings import BandSettings
from tripet.motion.single_point import Capacity, StepResults
from tripet.motion.state import Role, per_atom, per_structure, system_of
from tripet.structures.system import Outputs

_SHARED = ("cells", "periodic", "charges", "spins")
"""The fields of a system that all the images of a band have in common."""


@dataclass
class Ends:
    initial: Annotated[Tensor, per_atom("initial_positions", 3)]
    final: Annotated[Tensor, per_atom("final_positions", 3)]
    """This and `initial` are repeated for each moving image."""
    energies: Annotated[Tensor, per_structure("end_energies", 2)]


class Band(Relaxation):
    """The optimiser gets the nudged forces. The model's own results are `image_energies` and `image_forces`."""

    def __init__(self, potential: Potential, capacity: Capacity, settings: BandSettings) -> None:
        super().__init__(potential, capacity, settings)
        state, count, device = self.state, settings.moving_images, potential.device
        self._count, self._spring, self._ends = count, settings.spring, state.add(Ends, Role.CONSTANT)
        self._energies, self._forces, self._flags = state.allocate(
            [
                per_structure("image_energies", count),
                per_atom("image_forces", 3),
                per_structure("image_flags", count, dtype=torch.int32),
            ],
            Role.HISTORY,
        )
        self.result_names += ["image_energies", "image_forces", "force_calls"]
        self._images = Segments(capacity.atoms, capacity.structures * count, device)
        self._numbers = torch.arange(count, device=device)
        self._identity = torch.eye(3, dtype=torch.float64, device=device)
        bands = self._gathered
        self.system = bands._replace(
            starts=bands.starts.new_zeros(self._images.count + 1),
            **{name: getattr(bands, name).repeat_interleave(count, 0) for name in _SHARED},
        )

    def load(self, newcomers: Iterable[Columns], staying: np.ndarray, structures: Mapping[int, Atoms]) -> None:
        super().load(newcomers, staying, structures)
        self._images.cut(np.repeat(self.state.on_host.sizes // self._count, self._count))

    def explain(self, place: int, flags: int) -> str:
        band = self.state.read(np.array([place]))
        image = int(band["image_flags"].argmax())
        images = Columns(band.per_atom, band.take(np.zeros(self._count, dtype=int)).per_structure)
        images.per_structure["sizes"] //= self._count
        return f"image {image + 1}: {self._potential.explain(system_of(images, self.state.device), image, flags)}"

    def gather(self) -> tuple[Tensor, Tensor]:
        active, offsets = super().gather()
        starts = self._gathered.starts
        self._by_band(self.system.starts[1:]).copy_(
            starts[:-1, None] + (starts[1:] - starts[:-1])[:, None] // self._count * (self._numbers + 1)
        )
        for name in _SHARED:
            self._by_band(getattr(self.system, name)).copy_(getattr(self._gathered, name)[:, None])
        return active, offsets

    def _force_call(self, compute: Callable[[], Outputs]) -> StepResults:
        def flagging_bands() -> Outputs:
            outputs = compute()
            flags = self._by_band(outputs.flags)
            assign(self._flags, ~self.status.finished, flags)
            return outputs._replace(flags=flags.amax(1))

        call = super()._force_call(flagging_bands)
        energies, forces = self._by_band(call.values["energy"]), call.values["forces"]
        assign(self._energies, call.valid, energies)
        assign(self._forces, self.state.segments.spread(call.valid), forces)
        # A relaxation keeps one energy and one stress for each structure. Those of a band are not used.
        values = {
            name: value if name in self._results.per_atom else value[:: self._count]
            for name, value in call.values.items()
        }
        return call._replace(values=values | {"forces": self._nudged(self._free_forces(forces), energies)})

    def _free_forces(self, forces: Tensor) -> Tensor:
        """PET puts a small torque on a free molecule, which would turn the images instead of letting them settle."""
        free, positions = self._coordinates.free, self.geometry.positions
        sizes = (self._composition.sizes // self._count)[:, None].expand(-1, self._count).flatten()
        internal = without_rigid_part(forces, positions, self._images, sizes, self._identity)
        return internal.where(self.state.segments.spread(free.is_free_molecule)[:, None], forces * free.movable)

    def _nudged(self, forces: Tensor, energies: Tensor) -> Tensor:
        images, ends, positions = self._images, self._ends, self.geometry.positions
        number = (images.owners % self._count)[:, None]
        size = self.state.segments.spread(self._composition.sizes // self._count)
        before = positions[(self._rows - size).clamp_(min=0)].where(number > 0, ends.initial)
        after = positions[(self._rows + size).clamp_(max=images.rows - 1)].where(number < self._count - 1, ends.final)
        behind, ahead = positions - before, after - positions

        # The tangent points to the higher neighbour. At a peak or a dip it blends both, by their changes in energy.
        profile = torch.cat([ends.energies[:, :1], energies, ends.energies[:, 1:]], dim=1)
        rise_behind, rise_ahead = energies - profile[:, :-2], profile[:, 2:] - energies
        larger, smaller = rise_behind.abs().maximum(rise_ahead.abs()), rise_behind.abs().minimum(rise_ahead.abs())
        ascends, is_on_slope = profile[:, 2:] > profile[:, :-2], rise_behind * rise_ahead > 0
        larger, smaller = larger.masked_fill(is_on_slope, 1), smaller.masked_fill(is_on_slope, 0)
        weight_ahead, weight_behind = larger.where(ascends, smaller), smaller.where(ascends, larger)
        tangent = ahead * self._on_atoms(weight_ahead) + behind * self._on_atoms(weight_behind)

        products = torch.stack([tangent * tangent, forces * tangent, ahead * ahead, behind * behind], dim=1).sum(2)
        squared, along, *gaps = self._by_band(images.sum(products)).unbind(2)
        length = squared.sqrt().clamp_(min=1e-150)
        along, springs = along / length, self._spring * (gaps[0].sqrt() - gaps[1].sqrt())
        climbs = self._numbers == energies.argmax(1, keepdim=True)
        return forces + tangent * self._on_atoms((-2 * along).where(climbs, springs - along) / length)

    def _by_band(self, of_images: Tensor) -> Tensor:
        return of_images.unflatten(0, (-1, self._count))

    def _on_atoms(self, by_band: Tensor) -> Tensor:
        return self._images.spread(by_band.flatten())[:, None]
