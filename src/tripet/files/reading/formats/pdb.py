"""PDB files. gemmi reads the cell and its symmetry. ASE reads the atoms, since gemmi would reorder them by residue."""

import io
import re
from collections.abc import Iterable, Iterator
from functools import partial

import gemmi
import numpy as np
from ase import Atoms
from ase.io.proteindatabank import read_proteindatabank

from tripet.errors import InputError
from tripet.files.reading.elements import NUMBERS, set_symbols, symbol_in_residue
from tripet.files.reading.formats import Record
from tripet.files.reading.formats.symmetry import expand, fits, settings_named, triplets
from tripet.files.reading.formats.text import open_text, split_after
from tripet.files.reading.formats.xyz_title import apply_ipi_title

_RECORD = re.compile(r"[^A-Z]*(ATOM|HETATM|CRYST1)", re.IGNORECASE)
_IN_P1 = "save the whole cell in P 1, or as a CIF"


def read_models(name: str) -> Iterator[Record]:
    with open_text(name) as file:
        yield from split_models(file)


def split_models(lines: Iterable[str]) -> Iterator[Record]:
    """Yield each model with the latest cell above it. ASE would give the cell to the first model alone."""
    header: dict[str, str] = {}
    for record in split_after(lines, "END", "MODEL"):
        for line in record:
            if line.startswith("CRYST1") and "CRYST1" in header:
                header = {key: text for key, text in header.items() if not key.startswith("SCALE")}
            if line.startswith(("CRYST1", "SCALE", "MTRIX", "TITLE")):
                header[line[:10] if line.startswith("MTRIX") else line[:6]] = line.rstrip() + "\n"
        # This also matches indented and lower-case records, which ASE would skip, so that `_symbol` refuses them.
        if rows := [line for line in record if _RECORD.match(line) and not line.startswith("CRYST1")]:
            yield partial(_model, rows, dict(header))


def _model(rows: list[str], header: dict[str, str]) -> Atoms:
    symbols = list(map(_symbol, rows))
    # ASE needs an element that it knows, so it reads every atom as H, and the real ones are set afterwards.
    atoms = read_proteindatabank(io.StringIO("".join(f"{row.rstrip():76.76} H\n" for row in rows)))
    set_symbols(atoms, symbols)
    # Many programs write an occupancy of 0 when they have none to give.
    occupancies = atoms.arrays.get("occupancy", np.ones(0))
    if ((occupancies > 0) & (occupancies < 1)).any() or len({row[16] for row in rows} - {" "}) > 1:
        raise InputError("it has partial occupancy or alternative locations; keep one location, at occupancy 1")
    crystal = gemmi.read_pdb_string("".join(header.values()))
    if not all(operation.given for operation in crystal.ncs):
        raise InputError("its MTRIX records stand for atoms that it does not list; expand them first")
    # A cell of 1 Å, or of 0, means that there is none.
    if crystal.cell.is_crystal() and crystal.cell.volume > 0:
        atoms.cell, atoms.pbc = np.array(crystal.cell.orth.mat.tolist()).T, True
        shift = crystal.cell.orth.vec.tolist()
        atoms.positions -= shift
        atoms = expand(atoms, _operations(crystal))
        atoms.positions += shift
    elif "CRYST1" in header and max(map(float, re.findall(r"[\d.]+", header["CRYST1"][6:33])), default=2) > 1:
        raise InputError("its CRYST1 record is not a cell; give three lengths and three angles in their columns")
    apply_ipi_title(atoms, header.get("TITLE ", ""), "angstrom")
    if charges := [int(row[79] + row[78]) for row in rows if re.fullmatch(r"\d[-+]", row[78:80])]:
        atoms.info["charge"] = sum(charges) * len(atoms) // len(rows)
    return atoms


def _symbol(row: str) -> str:
    if not row.startswith(("ATOM", "HETATM")):
        raise InputError(f"the record {row.strip()[:30]!r} does not start in column 1, in capitals")
    if (symbol := row[76:78].strip().capitalize()) in NUMBERS and not row[75].isalpha():
        return symbol
    if not symbol.isalpha() and (named := symbol_in_residue(row[12:16].strip(), row[17:21].strip())):
        return named
    raise InputError(f"the record {row[:26].strip()!r} has no element symbol in columns 77-78")


def _operations(crystal: gemmi.Structure) -> list[str]:
    if (name := crystal.spacegroup_hm).replace(" ", "") in ("", "P1"):
        return []
    groups = [group for group in settings_named(name, crystal.cell) if fits(crystal.cell, group)]
    if len(groups) != 1:
        raise InputError(f"the space group {name!r} is unknown, has two origins or does not fit the cell; {_IN_P1}")
    return triplets(groups[0].operations())
