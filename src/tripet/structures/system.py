"""What the engine's core takes and gives: tensors on one device, in eV and Å."""

from collections.abc import Callable
from enum import IntFlag
from typing import Any, NamedTuple

import torch
from torch import Tensor


class System(NamedTuple):
    """B structures laid end to end, in contiguous tensors. Structure s owns atoms starts[s] to starts[s + 1].

    The tensors may have room to spare: a structure can be empty, and atoms from starts[B] on are ignored.
    """

    positions: Tensor
    """(N, 3), float64."""
    numbers: Tensor
    """(N,), int32."""
    cells: Tensor
    """(B, 3, 3), float64, with the cell vectors as rows."""
    periodic: Tensor
    """(B, 3), bool."""
    starts: Tensor
    """(B + 1,), int32."""
    charges: Tensor
    """(B,), float64."""
    spins: Tensor
    """(B,), float64: multiplicities."""


DTYPES = (torch.float64, torch.int32, torch.float64, torch.bool, torch.int32, torch.float64, torch.float64)
"""The types of a system's tensors, in order."""


def shapes_of(atoms: int, structures: int) -> tuple[tuple[int, ...], ...]:
    return (atoms, 3), (atoms,), (structures, 3, 3), (structures, 3), (structures + 1,), (structures,), (structures,)


def converted(system: System, device: torch.device) -> System:
    """A caller's system with the right types and device, detached from any autograd graph."""
    return System(*(values.detach().to(device, dtype) for values, dtype in zip(system, DTYPES, strict=True)))


class Flag(IntFlag):
    """Why a structure has no result."""

    BAD_INPUT = 1
    """The elements, positions, cell, charge or spin are not valid."""
    CROWDED = 2
    NOT_FINITE = 4
    """The result is not finite, as it also is when two atoms are at one point."""
    OVERFLOW = 8
    """More pairs or edges than there was room for. The engine makes room and runs again, so callers never see it."""


class Outputs(NamedTuple):
    """In float64. The rows of a flagged structure mean nothing, and may be NaN. Those of spare atoms are zero."""

    flags: Tensor
    """(B,), int32: a sum of `Flag`s, so 0 where all is well."""
    energy: Tensor
    """(B,)."""
    stress: Tensor
    """(B, 6), in ASE's Voigt order and sign. Zero where there is no volume."""
    volumes: Tensor
    """(B,). Zero where the cell vectors do not span space."""
    energies: Tensor
    """(N,)."""
    forces: Tensor
    """(N, 3)."""
    stresses: Tensor
    """(N, 6): each atom's share of `stress`."""
    uncertainty: Tensor | None = None
    """(B,): the uncertainty of `energy`."""
    uncertainties: Tensor | None = None
    """(N,): the uncertainties of `energies`."""
    features: Tensor | None = None
    """(N, features)."""
    spreads: dict[str, Tensor] | None = None
    """After a rotational average, the standard deviation of each of the fields above, by name."""

    def mapped(self, function: Callable[[Tensor], Any]) -> "Outputs":
        fields = {name: function(values) for name, values in self._asdict().items() if isinstance(values, Tensor)}
        spreads = self.spreads and {name: function(values) for name, values in self.spreads.items()}
        return Outputs(**fields, spreads=spreads)


class CheckResults(NamedTuple):
    """What the checks find out about a system. All but `volumes` are int32."""

    flags: Tensor
    volumes: Tensor
    structures: Tensor
    """Each atom's structure."""
    element_rows: Tensor
    """Each atom's row in the model's element tables."""
    condition_rows: Tensor
    """Each atom's row in the table over charge and spin."""
