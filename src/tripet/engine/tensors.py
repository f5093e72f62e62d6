"""Batches as torch tensors, for hosts that keep their structures that way."""

from dataclasses import dataclass

import numpy as np
import torch
from ase import Atoms
from ase.stress import voigt_6_to_full_3x3_stress
from torch import Tensor

from tripet.engine.results import Result
from tripet.errors import InputError


@dataclass(frozen=True)
class TensorResults:
    """In float64: `energy` (B,), `energies` (N,), `forces` (N, 3), and `stress` (B, 3, 3), zero without a volume."""

    energy: Tensor
    energies: Tensor
    forces: Tensor
    stress: Tensor


def to_structures(
    positions: Tensor,
    numbers: Tensor,
    cells: Tensor,
    pbc: Tensor,
    counts: Tensor,
    charges: Tensor | None,
    spins: Tensor | None,
) -> list[Atoms]:
    positions_, numbers_, cells_, pbc_, counts_ = (
        x.numpy(force=True) for x in (positions, numbers, cells, pbc, counts)
    )
    if not counts_.sum() == len(positions_) == len(numbers_):
        raise InputError(
            f"counts add up to {counts_.sum()}, for {len(positions_)} positions and {len(numbers_)} numbers"
        )
    ends = counts_.cumsum()
    structures = [
        Atoms(numbers=numbers_[start:end], positions=positions_[start:end], cell=cell, pbc=periodic)
        for start, end, cell, periodic in zip(ends - counts_, ends, cells_, pbc_, strict=True)
    ]
    for key, values in (("charge", charges), ("spin_multiplicity", spins)):
        if values is not None:
            for atoms, value in zip(structures, values.flatten().tolist(), strict=True):
                atoms.info[key] = value
    return structures


def to_tensors(results: list[Result], device: torch.device) -> TensorResults:
    arrays = (
        np.array([result.energy for result in results]),
        np.concatenate([result.energies for result in results]),
        np.concatenate([result.forces for result in results]),
        voigt_6_to_full_3x3_stress([np.zeros(6) if result.stress is None else result.stress for result in results]),
    )
    return TensorResults(*(torch.from_numpy(np.ascontiguousarray(array)).to(device) for array in arrays))
