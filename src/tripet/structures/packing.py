"""From ASE's `Atoms` to a `System`, and one structure back out of it."""

from collections.abc import Sequence
from itertools import accumulate
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
from ase import Atoms

from tripet.structures.system import System


class Structure(NamedTuple):
    """An unchecked copy of all that a result depends on, since the `Atoms` may change before the batch is full."""

    positions: np.ndarray
    numbers: np.ndarray
    cell: np.ndarray
    periodic: np.ndarray
    charge: Any
    spin: Any

    @staticmethod
    def of(atoms: Atoms) -> "Structure":
        arrays = atoms.positions.copy(), atoms.numbers.copy(), atoms.cell.array.copy(), atoms.pbc.copy()
        return Structure(*arrays, *map(_scalar, charge_and_spin(atoms)))


class Batch(NamedTuple):
    """A `System` on the host, as NumPy arrays."""

    positions: np.ndarray
    numbers: np.ndarray
    cells: np.ndarray
    periodic: np.ndarray
    starts: np.ndarray
    charges: np.ndarray
    spins: np.ndarray

    @staticmethod
    def of(structures: Sequence[Structure]) -> "Batch":
        positions, numbers, cells, periodic, charges, spins = zip(*structures, strict=True)
        return Batch(
            np.concatenate(positions, dtype=np.float64),
            np.concatenate(numbers, dtype=np.int32),
            np.array(cells),
            np.array(periodic),
            np.array([0, *accumulate(map(len, numbers))], np.int32),
            *(np.array([x if isinstance(x, Real) else np.nan for x in xs], np.float64) for xs in (charges, spins)),
        )

    @staticmethod
    def read(system: System) -> "Batch":
        return Batch(*(tensor.numpy(force=True) for tensor in system))

    def to(self, device: torch.device) -> System:
        return System(*(torch.from_numpy(array).to(device) for array in self))

    def structure(self, index: int) -> Structure:
        atoms = slice(*self.starts[index : index + 2])
        own = (values[index] for values in (self.cells, self.periodic, self.charges, self.spins))
        return Structure(self.positions[atoms], self.numbers[atoms], *own)


def pack(structures: Sequence[Atoms], device: torch.device) -> System:
    return Batch.of([Structure.of(atoms) for atoms in structures]).to(device)


def charge_and_spin(atoms: Atoms) -> tuple[Any, Any]:
    info = atoms.info
    return info.get("charge", 0), info.get("spin_multiplicity", info.get("spin", 1))


def _scalar(value: Any) -> Any:
    return value.item() if isinstance(value, np.ndarray) and value.size == 1 else value
