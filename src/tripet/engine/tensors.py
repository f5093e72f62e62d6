"""Batches as torch tensors, for programs that keep their structures that way."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate

import torch
from torch import Tensor

from tripet.errors import InputError
from tripet.structures.system import Outputs, System, shapes_of
from tripet.structures.voigt import from_voigt

_ARGUMENTS = ("positions", "numbers", "cells", "pbc", "counts", "charges", "spins")


@dataclass(frozen=True)
class TensorResults:
    """In float64: `energy` (B,), `energies` (N,), `forces` (N, 3), and `stress` (B, 3, 3), zero without a volume."""

    energy: Tensor
    energies: Tensor
    forces: Tensor
    stress: Tensor
    stresses: Tensor
    """(N, 6): each atom's share of the stress, in Voigt order."""
    uncertainty: Tensor | None = None
    uncertainties: Tensor | None = None
    features: Tensor | None = None

    @staticmethod
    def copied_from(outputs: Outputs) -> "TensorResults":
        fields = {name: getattr(outputs, name) for name in TensorResults.__dataclass_fields__ if name != "stress"}
        copies = {name: x.clone(memory_format=torch.contiguous_format) for name, x in fields.items() if x is not None}
        return TensorResults(stress=from_voigt(outputs.stress), **copies)

    @staticmethod
    def joined(pieces: Sequence["TensorResults"]) -> "TensorResults":
        if len(pieces) == 1:
            return pieces[0]
        names = [name for name, values in vars(pieces[0]).items() if values is not None]
        return TensorResults(**{name: torch.cat([getattr(piece, name) for piece in pieces]) for name in names})


def as_system(
    positions: Tensor,
    numbers: Tensor,
    cells: Tensor,
    pbc: Tensor,
    sizes: tuple[int, ...],
    charges: Tensor | None,
    spins: Tensor | None,
    device: torch.device,
) -> System:
    """Only shapes are checked. The step checks the values, and converts their types as it copies them."""
    atoms, count = sum(sizes), len(sizes)
    if not count:
        raise InputError("there are no structures to evaluate")
    if not atoms == positions.shape[0] == numbers.shape[0] or min(sizes) < 0:
        raise InputError(f"counts add up to {atoms}, for {len(positions)} positions and {len(numbers)} numbers")
    starts, neutral, singlets = _defaults(sizes, device)
    conditions = neutral if charges is None else charges.flatten(), singlets if spins is None else spins.flatten()
    system = System(positions, numbers, cells, pbc, starts, *conditions)
    for name, values, shape in zip(_ARGUMENTS, system, shapes_of(atoms, count), strict=True):
        if values.shape != shape:
            raise InputError(f"{name} must have the shape {shape}, not {tuple(values.shape)}")
    return system


def structures_of(system: System, structures: slice, atoms: slice) -> System:
    if structures.stop - structures.start == system.cells.shape[0]:
        return system
    by_structure = {name: getattr(system, name)[structures] for name in ("cells", "periodic", "charges", "spins")}
    starts = system.starts[structures.start : structures.stop + 1] - atoms.start
    return System(positions=system.positions[atoms], numbers=system.numbers[atoms], starts=starts, **by_structure)


@lru_cache(maxsize=4)
def _defaults(sizes: tuple[int, ...], device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """The starts, and neutral charges and singlet spins. They are cached, since a simulation's sizes never change."""
    starts = torch.tensor([0, *accumulate(sizes)], dtype=torch.int32, device=device)
    neutral, singlets = (starts.new_full((len(sizes),), value, dtype=torch.float64) for value in (0, 1))
    return starts, neutral, singlets
