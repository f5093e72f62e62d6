"""Fill a cell from its independent sites, with gemmi."""

import re
from functools import lru_cache

import gemmi
import numpy as np
from ase import Atoms

from tripet.errors import InputError
from tripet.files.reading.overlaps import overlapping_pairs, refuse_overlaps

_SAME_SITE = 0.4
"""In Å. gemmi takes images of a site that are closer than this for one atom."""
_METRIC_TOLERANCE = 2e-3
"""How far a cell's metric tensor may be from symmetric, as a fraction of the longest cell vector's square."""


def settings_named(name: str, cell: gemmi.UnitCell) -> list[gemmi.SpaceGroup]:
    """The settings that a Hermann-Mauguin symbol could mean. A symbol often leaves the choice of origin open."""
    # The ICSD marks the origins with S and Z.
    name = re.sub(r"\s+([SZ])$", lambda mark: f":{'SZ'.index(mark[1]) + 1}", re.sub(r"[()_]", "", name.strip()))
    # gemmi would silently cut the symbol at the first character that it does not know.
    if not re.fullmatch(r"[A-Za-z\d\s/:-]+", name):
        return []
    # gemmi knows only short symbols, so a full one such as P 63/m 2/m 2/c is also tried without its rotations.
    for spelling in (name, re.sub(r"(?<=\S)(?<!^.) \d+/", " ", name), re.sub(r"\d+/", "", name)):
        if group := gemmi.find_spacegroup_by_name(spelling, cell.alpha, cell.gamma):
            if group.ext in ("1", "2") and ":" not in name:
                return [other for other in gemmi.spacegroup_table() if other.hm == group.hm]
            return [group]
    return []


def fits(cell: gemmi.UnitCell, group: gemmi.SpaceGroup) -> bool:
    # gemmi's tolerance is on the metric tensor, in Å².
    return cell.is_compatible_with_spacegroup(group, _METRIC_TOLERANCE * max(cell.a, cell.b, cell.c) ** 2)


def triplets(operations: gemmi.GroupOps) -> list[str]:
    return [operation.triplet() for operation in operations]


@lru_cache(maxsize=256)
def distinct(operations: tuple[str, ...]) -> list[str]:
    """Remove repeats. Some files list an operation twice, perhaps with another lattice translation."""
    return list(dict.fromkeys(gemmi.Op(operation).wrap().triplet() for operation in operations))


def expand(sites: Atoms, operations: list[str]) -> Atoms:
    """Apply the operations, listing each site's images after it. The symmetry is exact, however the file rounds."""
    if len(operations) <= 1:
        return sites
    refuse_overlaps(sites)
    crystal = gemmi.SmallStructure()
    crystal.cell, crystal.symops = gemmi.UnitCell(*sites.cell.cellpar()), operations
    crystal.determine_and_set_spacegroup("S.")
    if len(crystal.cell.images) + 1 != len(operations):
        raise InputError("its symmetry operations do not form a group; list them all, or save the structure in P 1")
    rotations, shifts = _matrices(tuple(operations))
    fractions = _on_special_positions(sites.get_scaled_positions(wrap=False), sites.cell.array, rotations, shifts)
    for index, fraction in enumerate(fractions):
        site = gemmi.SmallStructure.Site()
        site.label, site.fract = str(index), gemmi.Fractional(*fraction)
        crystal.add_site(site)
    images = crystal.get_all_unit_cell_sites()
    origins = np.array([int(image.label) for image in images])
    atoms = sites[origins]
    atoms.cell = _symmetric_cell(sites.cell.array, rotations)
    atoms.set_scaled_positions([image.fract.tolist() for image in images])
    # Some programs list a whole cell and name its group too, so that one site is the image of another.
    while repeats := {b for a, b in overlapping_pairs(atoms) if atoms.numbers[a] == atoms.numbers[b]}:
        del atoms[sorted(repeats)]
    return atoms


@lru_cache(maxsize=256)
def _matrices(operations: tuple[str, ...]) -> tuple[np.ndarray, np.ndarray]:
    matrices = np.array([gemmi.Op(operation).float_seitz() for operation in operations])
    return matrices[:, :3, :3].copy(), matrices[:, :3, 3].copy()


def _on_special_positions(
    fractions: np.ndarray, cell: np.ndarray, rotations: np.ndarray, shifts: np.ndarray
) -> np.ndarray:
    """Move each site to the mean of those of its images that are the same atom, so that 0.333 becomes 1/3."""
    # One pass is enough, unless the move brings further images close enough to be the same atom.
    for _ in range(10):
        steps = (fractions @ rotations.reshape(-1, 3).T).reshape(len(fractions), -1, 3) + shifts - fractions[:, None]
        steps -= np.rint(steps)
        is_same = np.square(steps @ cell).sum(axis=2) < _SAME_SITE**2
        moves = np.einsum("so,sox->sx", is_same / is_same.sum(axis=1, keepdims=True), steps)
        if not (abs(moves) > 1e-14).any():
            break
        fractions = fractions + moves
    return fractions


def _symmetric_cell(cell: np.ndarray, rotations: np.ndarray) -> np.ndarray:
    """Make the cell's lengths and angles obey the group exactly, if they are off by no more than rounding."""
    metric = cell @ cell.T
    mean = (rotations.transpose(0, 2, 1) @ metric @ rotations).mean(axis=0)
    if not 1e-12 < abs(mean - metric).max() / metric.max() < _METRIC_TOLERANCE:
        return cell
    return np.linalg.cholesky(mean) @ np.linalg.solve(np.linalg.cholesky(metric), cell)
