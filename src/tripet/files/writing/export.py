"""A finished frame as a row of a table, and as a file of its own."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import ase.io
import numpy as np
from ase import Atoms
from ase.constraints import FixedLine, FixedPlane, FixScaled
from ase.io.formats import get_compression

from tripet.atomic import replacing
from tripet.constraints.freedom import move_mask
from tripet.constraints.symmetry import space_group
from tripet.errors import InputError
from tripet.files.reading.inputs import Inputs

LATTICE_COLUMNS = ("a_A", "b_A", "c_A", "alpha_deg", "beta_deg", "gamma_deg")
_TABLE_COLUMNS = (
    *("source_file", "source_frame", "source_index", "formula", "atoms", "energy_eV", "energy_per_atom_eV"),
    *("volume_A3", "space_group", "converged", "energy_uncertainty_eV", *LATTICE_COLUMNS, "error"),
)
_ANGLE = 1e-4
"""In radians: a cell vector that is this close to a free direction lies along it."""


def table_columns(references: Mapping[int, float] | None) -> list[str]:
    return [*_TABLE_COLUMNS, "formation_energy_per_atom_eV"] if references else [*_TABLE_COLUMNS]


def table_row(atoms: Atoms, symprec: float, references: Mapping[int, float] | None) -> list[Any]:
    """`references` has an energy per atom for some atomic numbers."""
    info, energy = atoms.info, float(atoms.calc.results["energy"])
    has_volume = atoms.pbc.any() and "stress" in atoms.calc.results
    # Without `relax_steps`, `converged` came with the input, perhaps from a DFT code, and is not this run's.
    converged = info.get("converged") if "relax_steps" in info else None
    # An angle lies between the two vectors other than the one that it is named after.
    applies = [*atoms.pbc, *(np.delete(atoms.pbc, axis).all() for axis in range(3))]
    row = [
        *(info.get(name) for name in _TABLE_COLUMNS[:3]),
        atoms.get_chemical_formula(),
        len(atoms),
        energy,
        energy / len(atoms) if len(atoms) else None,
        float(atoms.cell.volume) if has_volume else None,
        space_group(atoms, symprec),
        converged,
        info.get("energy_uncertainty"),
        *(value if wanted else None for value, wanted in zip(atoms.cell.cellpar().tolist(), applies, strict=True)),
        None,
    ]
    if references:
        numbers = atoms.numbers.tolist()
        is_known = numbers and references.keys() >= set(numbers) and (converged is None or converged)
        row.append((energy - sum(references[number] for number in numbers)) / len(numbers) if is_known else None)
    return row


def failure_row(index: int, failure: list[Any], references: Mapping[int, float] | None) -> list[Any]:
    """`failure` is the structure's file, its frame, and the reason."""
    values = dict(zip(("source_file", "source_frame", "error"), failure, strict=True), source_index=index)
    return [values.get(name) for name in table_columns(references)]


def as_csv(rows: Iterable[Iterable[Any]]) -> str:
    """All text is quoted, so that no choice of separator can split a name."""
    text = io.StringIO()
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n").writerows(rows)
    return text.getvalue()


def export_names(inputs: Inputs, kind: str) -> Iterator[str]:
    """Yield the names of the files that a run exports if no structure fails."""
    sources = [origin.source_file for origin, _ in inputs]
    for index, source in enumerate(sources):
        yield _export_name(index, len(sources), source, kind)


def _export_name(index: int, count: int, source: str, kind: str) -> str:
    return f"{export_stem(index, count, source)}.{'cif' if kind == 'cif' else 'vasp'}"


def export_stem(index: int, count: int, source: str) -> str:
    """It begins with the structure's index, so that no two are alike."""
    stem = re.sub(r"\s", " ", Path(get_compression(source)[0]).stem[:50])
    return f"{index:0{len(str(count - 1))}}-{stem}"


def export(atoms: Atoms, folder: Path, kind: str, count: int, overwrite: bool) -> None:
    """Write one structure as `kind`, "cif" or "poscar". `count` is the number of structures in the run."""
    if not len(atoms) or (atoms.cell.rank < 3 and (kind == "poscar" or atoms.pbc.any())):
        raise InputError(f"a {kind.upper()} file needs atoms in a cell with three vectors")
    name = _export_name(atoms.info["source_index"], count, str(atoms.info.get("source_file", "structure")), kind)
    bare = Atoms(atoms.numbers, atoms.positions, cell=atoms.cell, pbc=atoms.cell.rank == 3)
    if bare.cell.handedness < 0:
        # Negated vectors span the same lattice. A CIF has only lengths and angles, and would hold the mirror image.
        bare.cell = -bare.cell.array
    with replacing(folder / name, overwrite) as draft:
        if kind == "cif":
            ase.io.write(draft, bare, "cif")
        else:
            bare.constraints = _selective_dynamics(atoms)
            ase.io.write(draft, bare, "vasp", direct=True, sort=True)


def _selective_dynamics(atoms: Atoms) -> list[FixScaled]:
    """Express the constraints on single atoms as flags along the cell's vectors, or refuse if that is impossible."""
    if not atoms.constraints:
        return []
    vectors, normals = (rows / np.linalg.norm(rows, axis=1)[:, None] for rows in (atoms.cell, atoms.cell.reciprocal()))
    # For each atom, a matrix whose range is the directions that it may not take.
    held = ~move_mask(atoms)[:, None] * np.eye(3)
    for constraint in atoms.constraints:
        if isinstance(constraint, FixScaled):
            held[constraint.index] += normals[constraint.mask].T @ normals[constraint.mask]
        elif isinstance(constraint, FixedPlane | FixedLine):
            along = np.outer(constraint.dir, constraint.dir)
            held[constraint.index] += along if isinstance(constraint, FixedPlane) else np.eye(3) - along
    fixed = np.einsum("vi,aij,vj->av", vectors, held, vectors) > _ANGLE**2
    if (askew := fixed.sum(axis=1) != np.linalg.matrix_rank(held, tol=_ANGLE**2, hermitian=True)).any():
        raise InputError(
            f"atom {askew.argmax()} is free in directions that are not the cell's vectors, which selective dynamics "
            "cannot express; change its constraint, or export as CIF"
        )
    masks = [mask for mask in np.unique(fixed, axis=0) if mask.any()]
    return [FixScaled(np.flatnonzero((fixed == mask).all(axis=1)), mask) for mask in masks]
