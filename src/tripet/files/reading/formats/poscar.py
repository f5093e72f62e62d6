"""VASP's POSCAR and CONTCAR."""

import io
import re
from collections.abc import Iterator
from itertools import takewhile

import numpy as np
from ase import Atoms
from ase.io.vasp import read_vasp

from tripet.errors import InputError
from tripet.files.reading.elements import NUMBERS, set_symbols, symbols_of_labels
from tripet.files.reading.formats.text import read_text, with_plain_exponents
from tripet.files.reading.momenta import VELOCITY_UNITS, keep_raw_velocities

_THREE_NUMBERS = re.compile(r"\s*([-+]?[\d.]+(E[-+]?\d+)?(\s+|$)){3}", re.IGNORECASE)


def read_poscar(name: str) -> Iterator[Atoms]:
    lines = read_text(name).split("\n")
    if len(lines) < 8:
        raise InputError("it ends too early")
    symbols, after = read_species(lines, 0)
    # ASE does not know comments, commas between numbers, or Fortran's exponent D.
    lines = re.sub("[!#].*|,", " ", with_plain_exponents("\n".join(lines[1:5] + lines[after:]))).split("\n")
    is_selective = lines[4].strip().upper().startswith("S")
    start = 6 if is_selective else 5
    head, rows, rest = lines[4:start], lines[start : start + len(symbols)], lines[start + len(symbols) :]
    if _THREE_NUMBERS.match(head[-1]):
        raise InputError("it lacks the line Direct or Cartesian above its positions")
    head[-1] = head[-1].strip() or "Direct"
    if sum(bool(_THREE_NUMBERS.match(row)) for row in rows) < len(symbols) or _THREE_NUMBERS.match("".join(rest[:1])):
        raise InputError(f"its counts add up to {len(symbols)}, but not as many lines of three numbers follow")
    _check_row_labels(rows, symbols)
    rows = [*map(_with_plain_flags, rows)] if is_selective else rows
    if not any(map(_THREE_NUMBERS.match, rest)):
        rest = []
    atoms = read_vasp(io.StringIO("\n".join(["", *lines[:4], "H", str(len(symbols)), *head, *rows, *rest])))
    set_symbols(atoms, symbols)
    if rest and not atoms.has("momenta"):
        raise InputError("it goes on after its positions, and not with velocities; keep one structure in a POSCAR")
    # Velocities are Cartesian only after a blank line, or one that starts with C or K. Direct ones are per time step.
    if rest and rest[8 if rest[0].upper().startswith("L") else 0].strip()[:1].upper() not in "CK":
        keep_raw_velocities(atoms, atoms.get_velocities() / VELOCITY_UNITS["A/fs"], "give them as Cartesian, in Å/fs")
    # A negative scale is a volume, and with one ASE inverts a left-handed cell. This undoes that.
    if float(lines[0].split()[0]) < 0 and np.linalg.det(np.loadtxt(lines[1:4], usecols=(0, 1, 2))) < 0:
        atoms.cell, atoms.positions = -atoms.cell.array, -atoms.positions
    yield atoms


def read_species(lines: list[str], title: int) -> tuple[list[str], int]:
    """Read the header that starts at line `title`. Return each atom's symbol, and the index of the line after it."""
    index, labels = title + 5, list[str]()
    # VASP wraps the list of symbols, and that of counts, after 20 types.
    while index < len(lines) - 1 and not lines[index].strip()[:1].isdecimal():
        labels += re.split("[!#]", lines[index])[0].split()
        index += 1
    first, counts = index, _counts(lines[index])
    while (index := index + 1) < len(lines) and (len(counts) < len(labels) if labels else len(counts) % 20 == 0):
        if not (more := _counts(lines[index])):
            break
        counts += more
    # VASP 4 has no line of symbols, so a title of symbols alone is used. ASE would take any formula in the title.
    if not labels and len(words := lines[title].split()) == len(counts) and NUMBERS.keys() >= set(words):
        labels = words
    if not (labels := labels or _site_labels(lines[index:], counts)):
        raise InputError("it does not name its elements; add a line of symbols above the counts on line 6")
    if len(labels) != len(counts):
        raise InputError(
            f"line 6 should have the symbols, and line 7 a count for each, not {lines[first].strip()[:40]!r}"
        )
    return np.repeat(symbols_of_labels([re.split("[_/]", label)[0] for label in labels]), counts).tolist(), index


def _counts(line: str) -> list[int]:
    return [int(word) for word in takewhile(str.isdecimal, re.split("[!#]", line)[0].split())]


def _site_labels(lines: list[str], counts: list[int]) -> list[str]:
    """Each type's symbol, if one follows every position, as in `0 0 0 Na`, `0 0 0 T T F Fe2+` or `0 0 0 ! O1`."""
    first_row, first_word = (2, 6) if "".join(lines[:1]).strip().upper().startswith("S") else (1, 3)
    rows = [re.sub("[!#]", " ", line).split()[first_word:] for line in lines[first_row:]]
    names = [re.split("[^A-Za-z]", "".join(words[:1]))[0] for words in rows[: sum(counts)]]
    # Flags may be present without the line Selective dynamics, and must not be read as tritium and fluorine.
    has_flags = any(len(words) >= 3 and set(words[:3]) <= {"T", "F"} for words in rows)
    if len(names) < sum(counts) or has_flags or not all(name.capitalize() in NUMBERS for name in names):
        return []
    types = [set(group) for group in np.split(np.array(names), np.cumsum(counts)[:-1])]
    if any(len(group) != 1 for group in types):
        raise InputError("the symbols after its positions do not follow its counts; correct the one or the other")
    return [str(group.pop()) for group in types]


def _with_plain_flags(row: str) -> str:
    """Rewrite the flags as T or F. VASP reads f and .FALSE. as F, but ASE would read them as T."""
    words = row.split()
    flags = [word.lstrip(".")[:1].upper() for word in words[3:6]]
    if len(flags) < 3 or not set(flags) <= {"T", "F"}:
        raise InputError(f"with selective dynamics each position needs three flags, T or F, unlike {row.strip()!r}")
    return " ".join(words[:3] + flags)


def _check_row_labels(rows: list[str], symbols: list[str]) -> None:
    """Refuse a symbol after a position that contradicts the header. VASP ignores it, but the user may have meant it."""
    for row, symbol in zip(rows, symbols, strict=True):
        label = row.split()[-1]
        if len(row.split()) in (4, 7) and label in NUMBERS and NUMBERS[label] != NUMBERS[symbol]:
            raise InputError(f"the counts make {symbol} of the position {row.strip()!r}; correct the one or the other")
