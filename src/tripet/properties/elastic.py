"""Elastic constants, from central differences of the stress, with the atoms relaxed at each strain."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from ase import Atoms
from ase.stress import voigt_6_to_full_3x3_strain
from ase.units import GPa

from tripet.constraints.symmetry import CrystalSymmetry
from tripet.errors import StructureError
from tripet.files.writing.frames import Frame, format_frame
from tripet.motion.columns import Columns
from tripet.motion.settings import ElasticSettings, RelaxSettings
from tripet.motion.starts import relaxation_start
from tripet.properties.crystal import (
    CRYSTAL_COLUMNS,
    REQUIRED,
    cell_relaxation,
    cell_start,
    crystal_values,
    relaxed_crystal,
    require_crystal,
)
from tripet.properties.protocol import Phase, Report, Starts

_UNIT_STRAINS = voigt_6_to_full_3x3_strain(np.eye(6)) - np.eye(3)
_UPPER = np.triu_indices(6)
_TENSOR_COLUMNS = tuple(f"C{i + 1}{j + 1}_GPa" for i, j in zip(*_UPPER, strict=True))
_AVERAGES = ("voigt", "reuss", "hill")
_MODULUS_COLUMNS = tuple(f"{kind}_{average}_GPa" for kind in ("bulk", "shear") for average in _AVERAGES)
_FIRST_TETRAGONAL_GROUP = 75
_MOST_MOVE = 30
"""In Å for each unit of strain. A stable crystal's atoms move a few Å, and further only if they leave their minimum."""


class Moduli(NamedTuple):
    """In GPa. Hill's is the mean of the other two."""

    voigt: float
    reuss: float
    hill: float


@dataclass(frozen=True)
class ElasticResult:
    tensor: np.ndarray
    """(6, 6) in GPa, along the input's Cartesian axes, in Voigt's order: xx, yy, zz, yz, xz, xy."""
    standard_tensor: np.ndarray
    """The same along the standard cell's axes for a cubic, hexagonal, trigonal or tetragonal crystal; else `tensor`."""
    atoms: Atoms
    """The relaxed crystal."""
    space_group: str

    @property
    def stable(self) -> bool:
        """Born's criterion: every small strain raises the energy."""
        return bool(np.linalg.eigvalsh(self.tensor)[0] > 0)

    @property
    def bulk_modulus(self) -> Moduli:
        return _moduli(self.tensor[:3, :3].sum() / 9, 1 / np.linalg.inv(self.tensor)[:3, :3].sum())

    @property
    def shear_modulus(self) -> Moduli:
        (c_axial, c_shear), (s_axial, s_shear) = (
            (1.5 * matrix[:3, :3].trace() - matrix[:3, :3].sum() / 2, matrix[3:, 3:].trace())
            for matrix in (self.tensor, np.linalg.inv(self.tensor))
        )
        return _moduli((c_axial + 3 * c_shear) / 15, 15 / (4 * s_axial + 3 * s_shear))

    @property
    def youngs_modulus(self) -> float:
        """From Hill's moduli, as is `poisson_ratio`."""
        return 2 * self.shear_modulus.hill * (1 + self.poisson_ratio)

    @property
    def poisson_ratio(self) -> float:
        bulk, shear = self.bulk_modulus.hill, self.shear_modulus.hill
        return (3 * bulk - 2 * shear) / (6 * bulk + 2 * shear)


class _Strained(NamedTuple):
    crystal: Atoms
    positions: np.ndarray
    """Of all the strained cells, before their atoms relax."""
    rotations: np.ndarray
    to_standard_axes: np.ndarray
    space_group: str


class Elastic:
    required, suffixes, chunk_atoms, keeps_atoms, plot = REQUIRED, (".relaxed.xyz",), 128, True, None
    columns = (*CRYSTAL_COLUMNS, "stable", *_MODULUS_COLUMNS, "youngs_GPa", "poisson_ratio", *_TENSOR_COLUMNS)

    def __init__(self, settings: ElasticSettings) -> None:
        self.settings = settings
        strained = Phase("the relaxation of a strained cell", RelaxSettings(settings.fmax, settings.steps))
        self.phases = cell_relaxation(settings), strained

    def begin(self, structures: list[Atoms]) -> Starts:
        (atoms,) = structures
        require_crystal(atoms)
        return Starts(cell_start(atoms, self.settings), atoms.numbers)

    def branch(self, numbers: np.ndarray, relaxed: Columns) -> Starts:
        """All twelve strains are computed whatever the symmetry, so that PET's slight lack of it averages out."""
        crystal = relaxed_crystal(numbers, relaxed)
        symmetry, parts = CrystalSymmetry(crystal, self.settings.symprec), []
        start = relaxation_start(crystal, RelaxSettings(symmetry=False))
        for strain in self.settings.strain * _UNIT_STRAINS:
            # A search in the strained cell could miss so small a strain, and hold atoms that should move.
            kept = symmetry.under(strain)
            for deformation in (np.eye(3) + strain, np.eye(3) - strain):
                per_atom = {"positions": kept.positions @ deformation, "orbits": kept.orbits, "to_orbit": kept.to_orbit}
                parts.append(start.updated(Columns(per_atom, {"cells": kept.cell[None] @ deformation})))
        starts = Columns.join(parts)
        axes = symmetry.to_standard_axes if symmetry.number >= _FIRST_TETRAGONAL_GROUP else np.eye(3)
        return Starts(starts, _Strained(crystal, starts["positions"], symmetry.rotations, axes, symmetry.name))

    def finish(self, strained: _Strained, results: Columns) -> ElasticResult:
        move = np.linalg.norm(results["accepted_positions"] - strained.positions, axis=1).max()
        if move > _MOST_MOVE * max(self.settings.strain, ElasticSettings.strain):
            raise StructureError(
                f"a small strain moves an atom by {move:.2f} Å, so the crystal is not at a minimum; "
                "rattle it and relax it first"
            )
        tensor = (results["stress"][::2] - results["stress"][1::2]) / (2 * self.settings.strain * GPa)
        tensor = _rotated((tensor + tensor.T) / 2, strained.rotations).mean(axis=0)
        standard = _rotated(tensor, strained.to_standard_axes[None])[0]
        return ElasticResult(tensor, standard, strained.crystal, strained.space_group)

    def report(self, result: ElasticResult) -> Report:
        values = crystal_values(result.atoms, result.space_group) | {"stable": result.stable}
        # Adding zero turns -0.0 into 0.0.
        values |= zip(_TENSOR_COLUMNS, (result.standard_tensor[_UPPER].round(4) + 0).tolist(), strict=True)
        if result.stable:
            values |= zip(_MODULUS_COLUMNS, (*result.bulk_modulus, *result.shear_modulus), strict=True)
            values |= {"youngs_GPa": result.youngs_modulus, "poisson_ratio": result.poisson_ratio}
        return Report(values, {self.suffixes[0]: format_frame(Frame(result.atoms, {}, {}, {}))})


def _moduli(voigt: float, reuss: float) -> Moduli:
    return Moduli(float(voigt), float(reuss), float(voigt + reuss) / 2)


def _rotated(tensor: np.ndarray, rotations: np.ndarray) -> np.ndarray:
    """The (6, 6) tensor of the crystal after each rotation. Bond's matrix rotates a stress in Voigt's form."""
    unit_stresses = np.sign(_UNIT_STRAINS)
    turned = rotations[:, None] @ unit_stresses @ rotations[:, None].mT
    bond = np.einsum("aij,rbij->rab", _UNIT_STRAINS, turned)
    return bond @ tensor @ bond.mT
