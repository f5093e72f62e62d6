"""CASTEP's .cell, .geom and .md files."""

import io
import re
import warnings
from collections.abc import Iterator

import numpy as np
from ase import Atoms
from ase.constraints import FixAtoms, FixedLine, FixedPlane
from ase.io.castep import read_castep_cell, read_castep_md

from tripet.errors import InputError
from tripet.files.reading.elements import symbols_of_numbers
from tripet.files.reading.formats.text import extract, read_text, with_plain_exponents
from tripet.files.reading.momenta import ATOMIC_VELOCITY, VELOCITY_UNITS, keep_raw_velocities, set_velocities
from tripet.files.reading.requirements import defer_cell_error, defer_constraint_error

_VELOCITY_UNITS = {"ang/ps": VELOCITY_UNITS["A/ps"], "ang/fs": VELOCITY_UNITS["A/fs"], "auv": ATOMIC_VELOCITY}
_CONSTRAINT_BLOCKS = re.compile(r"(?i)%block\s+\w*constraints[^%]*%endblock.*")


def read_cell(name: str) -> Iterator[Atoms]:
    text = re.sub("[#!;].*", "", with_plain_exponents(read_text(name)))
    if text.lower().count("%block") != text.lower().count("%endblock"):
        raise InputError("one of its blocks has no %ENDBLOCK")
    if re.search(r"(?i)\bmixture\b", text):
        raise InputError("a site has partial occupancy (MIXTURE); make an ordered structure first")
    text = re.sub(r"(?i)(%block\s+(?:positions_(?:frac|abs)|species_\w+)\s)([^%]*)", _with_symbols, text)
    # ASE takes a unit that it does not know for Å, and reads the keywords after a position only in capitals.
    text = re.sub(r"(?im)^\s*a0\s*$", "bohr", re.sub(r"(?im)^\s*ang\w*\s*$", "ang", text))
    text = re.sub(r"(?i)\b(spin|magmom)\b", lambda key: key[0].upper(), text)
    text = re.sub(r"(?m)^\s*([A-Za-z]{1,2})(?=(:\w+)?\s+[-+.\d])", lambda symbol: symbol[1].capitalize(), text)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.filterwarnings("error", ".*ignoring")
        # At any lower tolerance ASE tries to run CASTEP, to learn its keywords.
        atoms = read_castep_cell(
            io.StringIO(_CONSTRAINT_BLOCKS.sub("", text)), calculator_args={"keyword_tolerance": 3}
        )
    atoms.calc = None
    _constrain(atoms, text)
    if rows := _block(text, "ionic_velocities"):
        unit = rows.pop(0)[0].lower() if len(rows[0]) == 1 else "ang/ps"
        velocities = np.array([row[-3:] for row in rows], dtype=float).reshape(len(atoms), 3)
        # CASTEP sorts the atoms by species, and rows without a species could be in either order.
        is_sorted = (np.diff(atoms.numbers) >= 0).all()
        if unit in _VELOCITY_UNITS and (is_sorted or [row[0] for row in rows] == atoms.get_chemical_symbols()):
            set_velocities(atoms, velocities * _VELOCITY_UNITS[unit])
        else:
            keep_raw_velocities(atoms, velocities, "give them in ang/ps, each after its atom's symbol")
    yield atoms


def read_trajectory(name: str) -> Iterator[Atoms]:
    # ASE drops a last frame that no blank line follows.
    yield from read_castep_md(io.StringIO(read_text(name).rstrip() + "\n\n"), slice(None))


def _block(text: str, name: str) -> list[list[str]]:
    lines = extract(rf"%block\s+{name}\s([^%]*)", text).split("\n")
    return [words for line in lines if (words := line.split())]


def _with_symbols(block: re.Match[str]) -> str:
    """A species may be given by its atomic number, which ASE does not know."""
    return block[1] + re.sub(r"(?m)^[ \t]*(\d+)(?=[:\s])", lambda number: _species(number[1]), block[2])


def _species(word: str) -> str:
    element, colon, tag = word.partition(":")
    return (symbols_of_numbers([element])[0] if element.isdecimal() else element.capitalize()) + colon + tag


def _is_set(text: str, keyword: str) -> bool:
    """Whether a logical keyword is true, as one without a value is."""
    return bool(re.search(rf"(?im)^\s*{keyword.replace('_', '[-_.]?')}(?:[ \t:=]+\.?t|[ \t:=]*$)", text))


def _constrain(atoms: Atoms, text: str) -> None:
    """Set the constraints. ASE knows only IONIC_CONSTRAINTS, skips some of its rows, and confuses Fe:1 with Fe."""
    # Equal numbers tie two of the cell's lengths and angles together, and 0 fixes one.
    numbers = {int(word) for row in _block(text, "cell_constraints") for word in row}
    if numbers and len(numbers - {0}) < 6:
        defer_cell_error(atoms, "CELL_CONSTRAINTS")
    for keyword in ("FIX_ALL_CELL", "FIX_VOL"):
        if _is_set(text, keyword):
            defer_cell_error(atoms, keyword)
    if _is_set(text, "FIX_ALL_IONS"):
        atoms.set_constraint(FixAtoms(range(len(atoms))))
        return
    if _block(text, "nonlinear_constraints"):
        defer_constraint_error(atoms, "NONLINEAR_CONSTRAINTS")
    rows = _block(text, "ionic_constraints")
    if any(len(row) != 6 or not row[0].isdecimal() for row in rows):
        defer_constraint_error(atoms, "IONIC_CONSTRAINTS that are not a number, a species, an ion and a direction")
    # Rows that share their first number form one constraint.
    elif len({row[0] for row in rows}) < len(rows):
        defer_constraint_error(atoms, "IONIC_CONSTRAINTS that tie several atoms together")
    elif rows:
        atoms.set_constraint(_ionic_constraints(atoms, rows))


def _ionic_constraints(atoms: Atoms, rows: list[list[str]]) -> list[FixAtoms | FixedLine | FixedPlane]:
    """Turn rows that each forbid one ion to move along one direction into fixed atoms, lines and planes."""
    members, normals = dict[str, list[int]](), dict[int, list[list[str]]]()
    for index, species in enumerate(atoms.arrays.get("castep_custom_species", atoms.symbols)):
        members.setdefault(species.lower(), []).append(index)
    for _, species, ion, *normal in rows:
        if not 0 < int(ion) <= len(indices := members.get(_species(species).lower(), [])):
            raise InputError(f"its IONIC_CONSTRAINTS name {species} {ion}, which is not among its positions")
        normals.setdefault(indices[int(ion) - 1], []).append(normal)
    constraints, fixed = [], []
    for index, words in normals.items():
        forbidden = np.array(words, dtype=float)
        if np.linalg.matrix_rank(forbidden) < len(forbidden):
            raise InputError(f"the IONIC_CONSTRAINTS of atom {index} are not independent; remove the spare ones")
        if len(forbidden) == 3:
            fixed.append(index)
        else:
            is_line = len(forbidden) == 2
            constraints.append(FixedLine(index, np.cross(*forbidden)) if is_line else FixedPlane(index, forbidden[0]))
    return constraints + ([FixAtoms(sorted(fixed))] if fixed else [])
