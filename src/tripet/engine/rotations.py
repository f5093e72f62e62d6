"""Average a prediction over rotations and reflections, since PET is only nearly equivariant."""

from itertools import islice

import numpy as np
from ase import Atoms
from ase.stress import full_3x3_to_voigt_6_stress, voigt_6_to_full_3x3_stress

from tripet.engine.potential import Potential
from tripet.errors import InputError

_LEBEDEV_ORDERS = (*range(3, 32, 2), *range(35, 132, 6))


class RotationalAverage:
    """A quadrature over O(3): a Lebedev grid of axes, 2 order + 1 turns about each, and their inversions."""

    def __init__(self, order: int, batch_size: int | None) -> None:
        if order not in range(_LEBEDEV_ORDERS[-1] + 1):
            raise InputError(f"the rotational average's order is a whole number from 0 to 131, not {order!r}")
        if batch_size is not None and batch_size < 1:
            raise InputError(f"the rotational average's batch size must be positive, not {batch_size}")
        rotations, weights = _rotations(order) if order else (np.eye(3)[None], np.ones(1))
        self._matrices, self._weights = np.concatenate([rotations, -rotations]), np.tile(weights / weights.sum() / 2, 2)
        self._batch_size = batch_size or len(self._matrices)

    def __call__(self, potential: Potential, atoms: Atoms) -> dict[str, np.ndarray]:
        """Each property's mean, and under NAME_rot_std its spread."""
        copies = (_transformed(atoms, matrix) for matrix in self._matrices)
        results = []
        while batch := list(islice(copies, self._batch_size)):
            results += potential.evaluate(batch)
        samples = {
            "energy": np.array([result.energy for result in results]),
            "energies": np.array([result.energies for result in results]),
            "forces": np.array([result.forces for result in results]) @ self._matrices,
        }
        if results[0].stress is not None:
            stresses = voigt_6_to_full_3x3_stress(np.array([result.stress for result in results]))
            samples["stress"] = full_3x3_to_voigt_6_stress(self._matrices.mT @ stresses @ self._matrices)
        if results[0].uncertainties is not None:
            samples["uncertainties"] = np.array([result.uncertainties for result in results])
        means = {name: np.tensordot(self._weights, values, 1)[()] for name, values in samples.items()}
        variances = {name: np.tensordot(self._weights, (samples[name] - means[name]) ** 2, 1) for name in samples}
        return means | {f"{name}_rot_std": np.sqrt(variance) for name, variance in variances.items()}


def _rotations(order: int) -> tuple[np.ndarray, np.ndarray]:
    from scipy.integrate import lebedev_rule
    from scipy.spatial.transform import Rotation

    (x, y, z), weights = lebedev_rule(min(size for size in _LEBEDEV_ORDERS if size >= order))
    turns = np.arange(2 * order + 1) * 2 * np.pi / (2 * order + 1)
    angles = np.stack(np.broadcast_arrays(np.arctan2(y, x)[:, None], np.arccos(z)[:, None], turns), axis=-1)
    return Rotation.from_euler("ZYZ", angles.reshape(-1, 3)).as_matrix(), np.repeat(weights, len(turns))


def _transformed(atoms: Atoms, matrix: np.ndarray) -> Atoms:
    positions, cell = atoms.positions @ matrix.T, atoms.cell.array @ matrix.T
    return Atoms(numbers=atoms.numbers, positions=positions, cell=cell, pbc=atoms.pbc, info=atoms.info)
