"""Labelled structures: on the host, and on the device, where a step picks and rotates its batch."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tripet.structures.packing import Batch
from tripet.structures.system import System
from tripet.structures.voigt import from_voigt, to_voigt


class Dataset(NamedTuple):
    """In eV and Å, as float64. A label that is absent is NaN."""

    batch: Batch
    energies: np.ndarray
    forces: np.ndarray
    stresses: np.ndarray
    """In ASE's Voigt order and sign."""


class Labels(NamedTuple):
    """A system's, as in `Dataset`. Those of its spare atoms are NaN."""

    energies: Tensor
    forces: Tensor
    stresses: Tensor


class DeviceDataset:
    """It has one more structure than the dataset, which is empty and fills the spare places of a batch."""

    def __init__(self, data: Dataset, device: torch.device) -> None:
        batch, sizes = data.batch, np.diff(data.batch.starts)

        def with_one_more(values: np.ndarray, last: Any) -> Tensor:
            return torch.from_numpy(np.insert(values, len(values), last, axis=0)).to(device)

        fillers = 0, batch.numbers[0], 0, False, batch.starts[-1], 0, 1
        self._all = System(*map(with_one_more, batch, fillers))
        self._labels = Labels(*(with_one_more(values, np.nan) for values in data[1:]))
        self._sizes = with_one_more(sizes, 0)
        owners = np.arange(len(sizes)).repeat(sizes)
        forces = np.bincount(owners, np.isfinite(data.forces).sum(1), len(sizes))
        counts = np.isfinite(data.energies), forces, 9 * np.isfinite(data.stresses).all(1)
        self.label_counts = with_one_more(np.stack(counts, axis=1), 0)
        """For each structure, how many energies, force components and stress components it has."""

    def take(self, indices: Tensor, rotations: Tensor, atoms: int) -> tuple[System, Labels]:
        """These structures, each turned by its matrix, in tensors with room for so many atoms."""
        whole, labels, places = self._all, self._labels, torch.arange(atoms, device=indices.device)
        starts = torch.nn.functional.pad(self._sizes[indices].cumsum(0, dtype=torch.int32), (1, 0))
        owners = owners_of(starts, atoms)
        rows = torch.where(places < starts[-1], whole.starts[indices][owners] + places - starts[owners], -1)
        by_atom = rotations[owners]
        system = System(
            positions=times(whole.positions[rows], by_atom),
            numbers=whole.numbers[rows],
            cells=times(whole.cells[indices], rotations[:, None]),
            periodic=whole.periodic[indices],
            starts=starts,
            charges=whole.charges[indices],
            spins=whole.spins[indices],
        )
        stresses = times(times(from_voigt(labels.stresses[indices]), rotations[:, None]).mT, rotations[:, None])
        return system, Labels(labels.energies[indices], times(labels.forces[rows], by_atom), to_voigt(stresses))


def owners_of(starts: Tensor, atoms: int) -> Tensor:
    """Each atom's structure. Spare atoms count as the last one's."""
    places = torch.arange(atoms, dtype=starts.dtype, device=starts.device)
    return torch.searchsorted(starts[1:-1].contiguous(), places, right=True)


def times(vectors: Tensor, matrices: Tensor) -> Tensor:
    """Each row vector times its own 3 x 3 matrix. A batched product of such small matrices would be slower."""
    return (vectors[..., None] * matrices).sum(-2)
