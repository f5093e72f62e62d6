"""The random numbers of thermostats and barostats, drawn on the host for many steps at once.

They are a function of a replica's key and the step, so a restart needs no generator's state, and neither the device
nor the length of a round changes them.
"""

from functools import lru_cache

import numpy as np
from ase import units

from tripet.motion.columns import Columns
from tripet.motion.settings import MDSettings

_BLOCK = 16
"""The number of steps whose noise comes from one seeding of a generator."""


def generator(key: np.ndarray, *counters: int) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(key, spawn_key=counters))


def thermal_momenta(draws: np.ndarray, masses: np.ndarray, resting: np.ndarray) -> np.ndarray:
    """Momenta at kT = 1 from standard normal draws, with no total along the resting axes."""
    momenta = draws * np.sqrt(masses)
    return momenta - masses / masses.sum() * (resting * np.einsum("...ai->...i", momenta)[..., None, :])


def decay(settings: MDSettings, time: float) -> float:
    """The fraction of a momentum that a friction with this time scale leaves after one step."""
    return float(np.exp(-settings.timestep / time))


class Noise:
    """Each step has one row: the thermostat's `thermostat_width` numbers, then nine for each piston."""

    def __init__(self, replicas: Columns, settings: MDSettings) -> None:
        self._replicas, self._settings = replicas.split(), settings
        count = len(self._replicas)
        self.thermostat_width = 3 * replicas.atom_count if settings.thermostat == "langevin" else 2 * count
        self.width = self.thermostat_width + 9 * count * (settings.ensemble == "npt")
        self._block = lru_cache(maxsize=2)(self._draw_block)

    def rows(self, first: int, count: int) -> np.ndarray:
        """The noise for `count` steps, of which the first starts from step `first`."""
        blocks = [self._block(block) for block in range(first // _BLOCK, (first + count - 1) // _BLOCK + 1)]
        return np.concatenate(blocks)[first % _BLOCK :][:count]

    def _draw_block(self, block: int) -> np.ndarray:
        settings, thermostats, pistons = self._settings, [], []
        energies = units.kB * self._temperatures(block * _BLOCK + np.arange(1, _BLOCK + 1))[:, None]
        left = decay(settings, settings.thermostat_time)
        for replica in self._replicas:
            random = generator(replica["key"][0], block)
            if settings.thermostat == "langevin":
                draws = random.standard_normal((_BLOCK, *replica["movable"].shape))
                momenta = thermal_momenta(draws, replica["masses"], replica["resting"]) * replica["movable"]
                thermostats.append(momenta.reshape(_BLOCK, -1) * np.sqrt((1 - left**2) * energies))
            else:
                # The noise of one degree of freedom adds to the root of the kinetic energy. That of the rest is a
                # sum of squares, which adds to the energy itself.
                variance = (1 - left) * energies / 2
                thermostats.append(random.standard_normal((_BLOCK, 1)) * np.sqrt(variance))
                thermostats.append(
                    2 * random.standard_gamma((replica["degrees_of_freedom"] - 1) / 2, (_BLOCK, 1)) * variance
                )
            if settings.ensemble == "npt":
                kept = decay(settings, settings.barostat_time)
                pistons.append(random.standard_normal((_BLOCK, 9)) * np.sqrt((1 - kept**2) * energies))
        return np.hstack(thermostats + pistons)

    def _temperatures(self, steps: np.ndarray) -> np.ndarray:
        first, last = self._settings.temperature or 0.0, self._settings.final_temperature
        return np.interp(steps, [0, self._settings.ramp_steps], [first, last or first])
