"""Grimme's two-body D3 dispersion with Becke-Johnson damping: its constants, in eV and Å.

    E = -1/2 Σ C6 (s6 / (r⁶ + R⁶) + s8 q² / (r⁸ + R⁸)) fade(r),    R = a1 q + a2,    q² = C8 / C6

C6 is a mean over pairs of reference atoms, weighted by how near each is to its atom's coordination number:

    CN = Σ sigmoid(16 ((radius + radius') / r - 1)) fade(r),    weights = softmax(-4 (CN - reference CN)²)
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from ase.data import chemical_symbols
from ase.units import Bohr, Hartree
from torch import Tensor

from tripet.errors import InputError

DEFAULT_REACH, _COUNTING_REACH = 60 * Bohr, 40 * Bohr
"""The cutoffs of simple-dftd3 for the pair energies and for the coordination numbers."""

SHORTEST_REACH, LONGEST_REACH = 6.0, 60.0

FADE = 1.0
"""The width in Å of the fade at the end of a reach, over which a sum's terms go to zero as a quintic in r²."""

STEEPNESS, SHARPNESS = 16.0, 4.0
"""The factors in the coordination number's sigmoid and in the reference weights' exponent."""

SELF = 1e-12
"""A pair with a smaller r² is an atom and itself, or two atoms at one point, which the network's step flags."""


class Damping(NamedTuple):
    s6: float
    s8: float
    a1: float
    a2: float


class Reach(NamedTuple):
    """A cutoff. Its fade is a quintic in (square - r²) * slope, which runs from 1 to 0 over the last `FADE`."""

    length: float
    square: float
    slope: float

    @staticmethod
    def of(length: float) -> "Reach":
        return Reach(length, length**2, 1 / (FADE * (2 * length - FADE)))


@dataclass(frozen=True)
class Dispersion:
    """D3's constants for one functional and one model's elements. The tables are by element row, in float64."""

    damping: Damping
    pair_reach: Reach
    counting_reach: Reach
    radii: Tensor
    reference_counts: Tensor
    """(elements, references): each reference atom's coordination number, or a negative one if there is none."""
    c6: Tensor
    """(elements, elements, references, references)."""
    q: Tensor
    """(elements, elements)."""

    @staticmethod
    def of(functional: str, reach: float, elements: tuple[int, ...], device: torch.device) -> "Dispersion":
        damping, rows = damping_for(functional), list(elements)
        from tad_dftd3.data import R4R2
        from tad_dftd3.reference import Reference
        from tad_mctc.data import COV_D3

        cpu = torch.device("cpu")
        reference = Reference(device=cpu, dtype=torch.float64)
        if max(rows) >= len(reference.cn):
            raise InputError(f"D3 ends at {chemical_symbols[len(reference.cn) - 1]}, and the model has later elements")
        sizes = R4R2(torch.float64, cpu)[rows] * Bohr
        tables = (
            COV_D3(cpu, torch.float64)[rows] * Bohr,
            reference.cn[rows],
            reference.c6[rows][:, rows] * (Hartree * Bohr**6),
            (3 * sizes[:, None] * sizes).sqrt(),
        )
        reaches = Reach.of(reach), Reach.of(min(reach, _COUNTING_REACH))
        return Dispersion(damping, *reaches, *(table.to(device).contiguous() for table in tables))


def damping_for(functional: str) -> Damping:
    try:
        from tad_dftd3.param import get_functional_params
    except ImportError as error:
        raise InputError(f"dispersion needs tripet's extra d3, or pip install tad-dftd3 ({error})") from None
    try:
        found = get_functional_params(functional, "bj", dtype=torch.float64)
    except (KeyError, ValueError):
        raise InputError(
            f"D3(BJ) has no parameters for {functional!r}; name a functional, such as r2scan, pbe or pbesol"
        ) from None
    s6, s8, a1, a2 = (found[name].item() for name in Damping._fields)
    return Damping(s6, s8, a1, a2 * Bohr)
