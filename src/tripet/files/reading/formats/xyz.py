"""XYZ files, cut into frames that can be parsed one by one, and in other processes.

ASE's own reader indexes the whole file first, rewinds a compressed one at every frame, gives up at the first bad
frame, takes a blank line for the end, and knows no symbols but the elements'. So NumPy reads the rows.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from typing import Any

import numpy as np
from ase import Atoms
from ase.constraints import FixAtoms, FixCartesian, dict2constraint
from ase.io.extxyz import parse_properties, set_calc_and_arrays
from ase.io.jsonio import decode

from tripet.errors import InputError
from tripet.files.reading.elements import NUMBERS, set_symbols, symbols_of_labels, symbols_of_numbers
from tripet.files.reading.formats.xyz_title import apply_title, title_fields

CONSTRAINTS_KEY = "ase_constraints"
"""The field that holds, as JSON, the constraints that a `move_mask` column cannot express."""

_PLAIN_COLUMNS = "species:S:1:pos:R:3"
_SPELLINGS = dict.fromkeys(("species", "symbol", "symbols", "element", "elements"), "symbols")
_SPELLINGS |= dict.fromkeys(("pos", "position", "positions"), "positions") | {"move_mask": "move_mask"}
_FLAGS = {"t": True, "true": True, "1": True, "f": False, "false": False, "0": False}


@dataclass(frozen=True)
class FrameText:
    atom_count: int
    text: str

    def __len__(self) -> int:
        return self.atom_count

    def parse(self) -> Atoms:
        _, title, *rows = self.text.split("\n")
        rows, vectors = rows[: self.atom_count], [row for row in rows[self.atom_count :] if row]
        info = title_fields(title := title.strip())
        columns = _read_columns(rows, info.pop("Properties", None))
        symbols = _symbols(columns, title)
        atoms = Atoms(numbers=np.zeros(len(rows), int), positions=columns.pop("positions"))
        atoms.info = info
        if "masses" in columns:
            atoms.set_masses(columns.pop("masses"))
        set_symbols(atoms, symbols)
        if vectors:
            atoms.cell[: len(vectors)] = np.loadtxt(vectors, usecols=(1, 2, 3), ndmin=2)
            atoms.pbc[: len(vectors)] = True
        apply_title(atoms, title)
        atoms.constraints = _constraints(columns.pop("move_mask", None), info.pop(CONSTRAINTS_KEY, None))
        set_calc_and_arrays(atoms, columns)
        return atoms


def split_frames(file: Iterable[str]) -> Iterator[FrameText]:
    lines, number = iter(file), 1
    line = next(lines, "")
    while line:
        frame = [line]
        if line.strip():
            if not line.strip().isdecimal():
                raise InputError(f"line {number} should be a frame's number of atoms, not {line.strip()[:40]!r}")
            count = int(line)
            frame += islice(lines, count + 1)
            if len(frame) < count + 2:
                raise InputError(f"line {number} announces {count} atoms, but the file ends after {len(frame[2:])}")
        line = next(lines, "")
        if len(frame) > 1:
            while line.lstrip().startswith("VEC"):
                frame.append(line)
                line = next(lines, "")
            yield FrameText(count, "".join(frame))
        number += len(frame)


def _read_columns(rows: list[str], declared: str | None) -> dict[str, np.ndarray]:
    row_type, width, flags = _layout(declared or _PLAIN_COLUMNS)
    try:
        table = (
            np.loadtxt(rows, row_type, comments=None, usecols=range(width), ndmin=1) if rows else np.zeros(0, row_type)
        )
    except ValueError as error:
        raise InputError(f"its rows are not {declared or 'a symbol and three numbers'}: {error}") from None
    if len(table) < len(rows):
        raise InputError("it has a blank line among its atoms")
    if declared is None and rows and _has_number_before_positions(rows):
        raise InputError("its second column is not a coordinate; remove it, or name the columns with Properties=")
    columns = {name: table[name] for name in row_type.names or ()}
    for name in flags:
        try:
            values = [_FLAGS[word.lower()] for word in columns[name].flat]
        except KeyError as error:
            raise InputError(f"the column {name} holds {error}, which is not T or F") from None
        columns[name] = np.array(values, dtype=bool).reshape(columns[name].shape)
    return columns


@lru_cache(maxsize=64)
def _layout(declared: str) -> tuple[np.dtype, int, list[str]]:
    """Parse `Properties=` into a row's dtype, its number of words, and the names of its boolean columns."""
    properties, _, flat, _ = parse_properties(declared)
    fields, flags, width = [], [], 0
    taken = {name for name, _ in properties.values()}
    for name, count in properties.values():
        usual, kind = _SPELLINGS.get(name.lower(), name), flat[width]
        name = name if usual in taken else usual
        if kind.kind == "b":
            flags.append(name)
        is_text = kind.kind == "b" or name == "symbols"
        fields.append((name, object if is_text else kind, (count,) if count > 1 else ()))
        width += count
        taken.add(name)
    if "positions" not in taken or not taken & {"symbols", "numbers"}:
        raise InputError(f"Properties={declared} needs the columns pos, and species or Z")
    return np.dtype(fields), width, flags


def _has_number_before_positions(rows: list[str]) -> bool:
    """GAMESS puts the nuclear charge after the symbol, and Gaussian a flag for frozen atoms."""
    if len(rows[0].split()) != 5:
        return False
    words = [row.split() for row in rows]
    are_whole = all(re.fullmatch(r"-?\d+(\.0)?", row[1]) for row in words)
    return are_whole and any("." in row[2] and len(row[2]) > len(row[1]) for row in words)


def _symbols(columns: dict[str, np.ndarray], title: str) -> list[str]:
    labels, numbers = columns.pop("symbols", np.array([])).tolist(), columns.pop("numbers", None)
    if numbers is not None:
        symbols = symbols_of_numbers(numbers.tolist())
        if not (labels and NUMBERS.keys() >= set(labels)):
            return symbols
        if [NUMBERS[label] for label in labels] != numbers.tolist():
            raise InputError("its columns species and Z disagree; remove or rename the one that is not the element")
    kinds = set(labels)
    if not (labels and all(map(str.isdecimal, kinds))):
        return symbols_of_labels(labels)
    if "timestep" in title.lower() or (len(labels) > 2 and max(map(int, kinds)) == len(kinds)):
        raise InputError("its first column could be atom types, and not atomic numbers; write the elements' symbols")
    return symbols_of_numbers(labels)


def _constraints(movable: np.ndarray | None, others: str | None) -> list[Any]:
    constraints: list[Any] = []
    if movable is not None and movable.ndim == 1:
        constraints.append(FixAtoms(mask=movable == 0))
    elif movable is not None:
        for mask in np.unique(fixed := movable == 0, axis=0):
            if mask.any():
                constraints.append(FixCartesian(np.flatnonzero((fixed == mask).all(axis=1)), mask))
    return [*constraints, *map(dict2constraint, decode(others, always_array=False) if others else ())]
