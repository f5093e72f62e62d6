"""What elastic constants and phonons share: the check that a structure is a crystal, and its tight relaxation."""

from typing import Any

import numpy as np
from ase import Atoms

from tripet.constraints.freedom import device_mask
from tripet.constraints.vacuum import strained_directions
from tripet.errors import StructureError
from tripet.files.reading.requirements import Requirement, required_by_motion
from tripet.files.writing.export import LATTICE_COLUMNS
from tripet.motion.columns import Columns
from tripet.motion.settings import CrystalSettings, RelaxSettings
from tripet.motion.starts import has_volume, relaxation_start
from tripet.properties.protocol import Phase

REQUIRED = Requirement.GEOMETRY | required_by_motion(changes_cell=True)
CRYSTAL_COLUMNS = ("space_group", *LATTICE_COLUMNS)

_STRESS_PER_FORCE = 10
"""In GPa for each eV/Å: the tolerance for the stress follows that for the forces."""


def cell_relaxation(settings: CrystalSettings) -> Phase:
    return Phase("the relaxation of the cell", _tight(settings))


def cell_start(atoms: Atoms, settings: CrystalSettings) -> Columns:
    return relaxation_start(atoms, _tight(settings))


def relaxed_crystal(numbers: np.ndarray, relaxed: Columns) -> Atoms:
    return Atoms(numbers, relaxed["accepted_positions"], cell=relaxed["accepted_cells"][0], pbc=True)


def _tight(settings: CrystalSettings) -> RelaxSettings:
    smax = _STRESS_PER_FORCE * settings.fmax
    return RelaxSettings(settings.fmax, settings.steps, cell=True, smax=smax, symprec=settings.symprec)


def require_crystal(atoms: Atoms) -> None:
    if not len(atoms) or not np.isfinite(atoms.positions).all():
        raise StructureError("it has no atoms, or positions that are not finite")
    if atoms.pbc.all() and not has_volume(atoms):
        raise StructureError("its cell has no volume")
    extent = round(strained_directions(atoms, is_compressed=False).trace()) if atoms.pbc.all() else atoms.pbc.sum()
    if extent < 3:
        kind = ("a molecule", "a wire", "a slab")[extent]
        raise StructureError(f"it is {kind}, and this needs a crystal: periodic along three axes, with no vacuum")
    if (mask := device_mask(atoms)) is None or not mask.all():
        raise StructureError("it has constraints, and this needs a crystal whose atoms are all free; remove them")


def crystal_values(atoms: Atoms, space_group: str | None) -> dict[str, Any]:
    return dict(zip(CRYSTAL_COLUMNS, [space_group, *atoms.cell.cellpar().tolist()], strict=True))
