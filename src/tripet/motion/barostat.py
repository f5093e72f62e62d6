"""The piston of Martyna, Tobias and Klein, with Langevin friction of its own."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
import torch
from ase import units
from torch import Tensor

from tripet.motion.algebra import VOIGT_TO_MATRIX, outer
from tripet.motion.columns import Columns
from tripet.motion.noise import decay
from tripet.motion.settings import MDSettings
from tripet.motion.state import DeviceState, Role, per_structure

_IDENTITY = np.eye(3).ravel()
_STRAINS = {"iso": _IDENTITY[None], "aniso": VOIGT_TO_MATRIX[:3], "full": VOIGT_TO_MATRIX}
"""The strains that each barostat allows, flattened."""


def piston_masses(sizes: np.ndarray, settings: MDSettings) -> np.ndarray:
    """A piston's kinetic energy is half of this, times the sum of the squares of its strain rate."""
    return (sizes + 1) * units.kB * (settings.temperature or 0) * (settings.barostat_time * units.fs) ** 2


@dataclass
class PistonState:
    strain_rate: Annotated[Tensor, per_structure("strain_rate", 3, 3)]
    heat: Annotated[Tensor, per_structure("piston_heat", 9)]
    """What friction and noise have added to the kinetic energy of each component of the strain rate."""


class Barostat:
    def __init__(self, state: DeviceState, replicas: Columns, settings: MDSettings, results: dict[str, Tensor]) -> None:
        self._piston, self._segments = state.add(PistonState, Role.HISTORY), state.segments
        self._rate, self._stress, self._volumes = self._piston.strain_rate, results["stress"], results["volumes"]
        self._half = settings.timestep * units.fs / 2
        self._pressure, self._decay = settings.pressure * units.GPa, decay(settings, settings.barostat_time)
        # Each replica's strains are confined to the directions that cross no vacuum.
        strained = replicas["strained"][:, None]
        strains = (strained @ _STRAINS[settings.barostat].reshape(-1, 3, 3) @ strained).reshape(len(strained), -1, 9)
        projector = np.linalg.pinv(strains, rtol=1e-6) @ strains
        masses = piston_masses(replicas.sizes, settings)[:, None, None]
        # The kinetic tensor pushes the piston. MTK add its trace over the number of degrees of freedom.
        coupling = np.eye(9) + np.outer(_IDENTITY, _IDENTITY) / replicas["degrees_of_freedom"][:, None, None]
        push = projector * self._half / masses
        self._by_motion, self._by_stress, self._by_volume, self._by_noise, self._coupling, self._masses, self._ones = (
            torch.tensor(array, device=self._rate.device)
            for array in (
                coupling @ push,
                -VOIGT_TO_MATRIX @ push,
                -self._pressure * _IDENTITY @ push,
                projector / np.sqrt(masses),
                coupling,
                masses[:, 0] / 2,
                np.tile(np.eye(3), (len(masses), 1, 1)),
            )
        )
        self._roots = torch.tensor(replicas["masses"] ** -0.5, device=self._rate.device)
        self._flat = self._rate.view(-1, 1, 9)

    def thermalize(self, noise: Tensor) -> None:
        heat, rate = self._piston.heat, self._flat[:, 0]
        heat.addcmul_(rate * self._masses, rate, value=-1)
        self._flat.baddbmm_(noise.view(-1, 1, 9), self._by_noise, beta=self._decay)
        heat.addcmul_(rate * self._masses, rate)

    def push(self, momenta: Tensor) -> None:
        """Accelerate the piston for half a step, by the inner pressure less the outer."""
        motion = self._segments.sum(outer(momenta * self._roots))
        self._flat.baddbmm_(motion.view(-1, 1, 9), self._by_motion)
        per_volume = torch.baddbmm(self._by_volume[:, None], self._stress[:, None], self._by_stress)
        self._flat.addcmul_(per_volume, self._volumes[:, None, None])

    def half_step_matrices(self) -> tuple[Tensor, Tensor]:
        """The matrices that multiply the positions, and the momenta, in half a step."""
        drag = torch.bmm(self._flat, self._coupling).view(-1, 3, 3)
        return self._exponential(self._rate, self._half), self._exponential(drag, -self._half)

    def _exponential(self, rate: Tensor, time: float) -> Tensor:
        """A third-order series. A stable run strains by under 1e-3 in a step, so the error is at most 4e-14."""
        result = torch.add(self._ones, rate, alpha=time / 3)
        for order in (2, 1):
            result = torch.baddbmm(self._ones, rate, result, alpha=time / order)
        return result
