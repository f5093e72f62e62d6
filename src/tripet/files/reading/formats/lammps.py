"""LAMMPS's data files and text dumps."""

import io
import re
import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from ase import Atoms
from ase.calculators.lammps import convert
from ase.calculators.singlepoint import SinglePointCalculator
from ase.io.lammpsdata import read_lammps_data
from ase.io.lammpsrun import read_lammps_dump_text
from ase.neighborlist import neighbor_list

from tripet.errors import InputError
from tripet.files.reading.elements import NUMBERS, set_symbols, symbol_of_mass, symbols_of_labels
from tripet.files.reading.formats import Record
from tripet.files.reading.formats.text import extract, open_text, read_text, split_after
from tripet.files.reading.momenta import keep_raw_velocities, set_masses

Row = tuple[list[str], str]
"""A line's words and its comment."""

_UNITS = ("metal", "real", "si", "cgs", "electron", "micro", "nano")
_WITH_ELEMENTS = "a LAMMPS dump needs an element column, filled in by `dump_modify element`"
_SHORTEST_CARBON_BOND = 1.12
"""In Å: less than a triple bond, and more than a bond of hydrogen to C, N or O."""
_STYLES = ("atomic", "charge", "full", "molecular", "bond", "angle")
# A section's heading is a line of words alone. A row that starts with a type's label always has a number too.
_SECTION = re.compile(r"^[ \t]*([A-Z][A-Za-z]+(?:13)?(?:[ \t-]+[A-Za-z]+)*)[ \t]*(?:#(.*))?$", re.MULTILINE)


def read_data(name: str) -> Iterator[Atoms]:
    title, _, text = read_text(name).partition("\n")
    header, *parts = _SECTION.split(text)
    names = [" ".join(name.split()) for name in parts[::3]]
    sections = dict(zip(names, map(_rows, parts[2::3]), strict=True))
    if "Atoms" not in sections or len(sections) < len(names):
        raise InputError("a LAMMPS data file needs one section Atoms, and no section twice")
    # ASE skips a line of the box unless it is in lower case with single blanks, so the header is normalised.
    rows, header = sections["Atoms"], _lines(_rows(header.lower()))
    if int(count := extract(r"^\s*(\d+)\s+atoms\s*$", header, "0")) != len(rows) or not rows:
        raise InputError(f"its header, below the title line, announces {count} atoms, but it lists {len(rows)}")
    if len(re.findall(r"\d\.?\s+(?:([xyz])lo\s+\1hi|[abc]vec)\s*$", header, re.MULTILINE)) != 3:
        raise InputError("its header needs a box: the lines xlo xhi, ylo yhi and zlo zhi")

    # ASE trusts masses over type labels, knows labels only in Atoms, and does not sort them with the atoms.
    # So it is given numbered types and no masses, and the elements are set afterwards.
    style = _style(parts[3 * names.index("Atoms") + 1] or "", rows)
    labels = {words[0]: words[1] for words, _ in sections.get("Atom Type Labels", ())}
    types = {label: number for number, label in labels.items()}
    column = 1 if style in ("atomic", "charge") else 2
    for words, _ in rows:
        words[column] = types.get(words[column], words[column])
    body = "".join(f"\n{key}\n\n{_lines(sections.get(key, []))}" for key in ("Atoms", "Velocities"))
    units = _units(extract(r"\bunits\s*[=:\s]\s*(\w+)", title))
    atoms = read_lammps_data(io.StringIO(f"{title}\n{header}{body}"), atom_style=style, units=units or "metal")
    if len(np.unique(atoms.arrays["id"])) < len(atoms):
        raise InputError("two of its atoms have the same id")

    stated = {
        types.get(words[0], words[0]): (_amu(float(words[1]), units), note)
        for words, note in sections.get("Masses", ())
    }
    kinds = atoms.arrays["type"].astype(str).tolist()
    symbols = {
        kind: _symbol(kind, labels.get(kind, ""), *stated.get(kind, (None, ""))) for kind in dict.fromkeys(kinds)
    }
    set_symbols(atoms, [symbols[kind] for kind in kinds])
    if stated:
        set_masses(atoms, [stated[kind][0] for kind in kinds])
    _check_velocities(atoms, units, "add `units = metal` or `units = real` to its first line")
    yield atoms


def _rows(section: str) -> list[Row]:
    lines = (line.partition("#") for line in section.split("\n"))
    return [(words, comment) for line, _, comment in lines if (words := line.split())]


def _lines(rows: list[Row]) -> str:
    return "".join(" ".join(words) + "\n" for words, _ in rows)


def _style(comment: str, rows: list[Row]) -> str:
    if (style := extract(r"^\s*([a-z]+)(/kk)?\s*$", comment)) and style not in _STYLES:
        raise InputError(f"the atom style {style} is not supported; write the file in the style atomic, charge or full")
    width = len(rows[0][0])
    # With six or nine columns the third is a charge or a type, and only a charge can be 0, signed or fractional.
    if not style and width in (6, 9) and any(re.fullmatch(r"0|[-+].*|\d*\..*", words[2]) for words, _ in rows):
        style = "charge"
    if not (style := style or {5: "atomic", 8: "atomic", 7: "full", 10: "full"}.get(width, "")):
        raise InputError("its columns do not tell the atom style; name it, as in `Atoms # molecular`")
    return style


def _symbol(kind: str, label: str, mass: float | None, comment: str) -> str:
    """A type's element, from its label, or else from its mass and the comment after that."""
    if label in NUMBERS:
        return label
    by_mass = symbol_of_mass(mass) if mass else None
    if (noted := comment.strip()) in NUMBERS:
        if by_mass and NUMBERS[by_mass] != NUMBERS[noted]:
            raise InputError(f"type {kind} is called {noted}, but has the mass of {by_mass}; add Atom Type Labels")
        return noted
    if by_mass:
        return by_mass
    if mass is None:
        raise InputError("LAMMPS atom types do not determine the elements; add Masses, or symbols as Atom Type Labels")
    raise InputError(f"the mass {mass:.6g} does not determine an element; add the symbols as Atom Type Labels")


def read_dump(name: str) -> Iterator[Record]:
    """Yield a dump's frames. Only the first states the units, which ASE ignores, so they are passed on to the rest."""
    units = ""
    with open_text(name) as file:
        for index, lines in enumerate(split_after(file, "ITEM: TIMESTEP")):
            text = "".join(lines)
            if index:
                yield partial(_dump_frame, text.partition("\nITEM: TIME")[0], units)
            units = _units(extract(r"^ITEM: UNITS\s+(\w+)", text)) or units


def _dump_frame(text: str, units: str) -> Atoms:
    head, _, table = text.partition("ITEM: ATOMS")
    heading, *rows = table.partition("ITEM:")[0].strip().split("\n")
    if len(rows) != int(count := extract(r"NUMBER OF ATOMS\s+(\d+)", head, "0")) or not rows:
        raise InputError(f"it announces {count} atoms, but lists {len(rows)}")
    if not re.search(r"BOX BOUNDS.*( [pfsm]{2}){3}", head):
        raise InputError("its BOX BOUNDS line does not say which axes are periodic; add the flags, such as pp pp pp")
    columns = dict(zip(heading.split(), np.loadtxt(rows, dtype=str, ndmin=2).T.tolist(), strict=True))
    masses = _amu(np.array(columns["mass"], dtype=float), units) if "mass" in columns else None
    symbols = np.array(_dump_symbols(columns, masses))
    # ASE fails on columns of text, and on symbols such as D. It is given only the numbers, with every atom as H.
    numeric = {key: words for key, words in columns.items() if not words[0][0].isalpha() or words[0] in ("nan", "inf")}
    numeric["element"] = ["H"] * len(rows)
    table = "\n".join(map(" ".join, [numeric, *zip(*numeric.values(), strict=True)]))
    atoms = read_lammps_dump_text(io.StringIO(f"ITEM: TIMESTEP\n{head}ITEM: ATOMS {table}"), 0, units=units or "metal")
    order = np.argsort(np.array(columns["id"], dtype=int)) if "id" in columns else slice(None)
    set_symbols(atoms, symbols[order].tolist())
    if masses is None and set(symbols) == {"C"}:
        _check_carbon(atoms, columns.get("typelabel", columns.get("type", [])))
    if masses is not None:
        set_masses(atoms, masses[order])
    if atoms.calc:
        # ASE makes up an energy of 0. Forces in an unknown unit are no labels.
        forces, atoms.calc = atoms.calc.results["forces"], None
        if units:
            atoms.calc = SinglePointCalculator(atoms, forces=forces)
        else:
            atoms.arrays["lammps_forces"] = forces
    remedy = "put the lines `ITEM: UNITS` and `metal` or `real` first, as `dump_modify units yes` does"
    _check_velocities(atoms, units, remedy)
    return atoms


def _dump_symbols(columns: dict[str, list[str]], masses: np.ndarray | None) -> list[str]:
    elements, types = columns.get("element", []), columns.get("typelabel", columns.get("type", []))
    # Without `dump_modify element`, LAMMPS calls every atom C.
    is_default = set(elements) == {"C"} and (masses is not None or (bool(types) and NUMBERS.keys() >= set(types)))
    if elements and not is_default:
        return symbols_of_labels(elements)
    if types and NUMBERS.keys() >= set(types):
        return types
    if masses is not None:
        symbols = {mass: symbol_of_mass(mass) or "" for mass in set(masses)}
        if all(symbols.values()):
            return [symbols[mass] for mass in masses]
    raise InputError(f"it does not tell its elements; {_WITH_ELEMENTS}")


def _check_carbon(atoms: Atoms, types: list[str]) -> None:
    """Warn that C may be LAMMPS's default. Refuse it if several types come with ions, or with bonds to hydrogen."""
    if set(types) == {"C"}:
        return
    cause = "calls every atom C, as LAMMPS does by default"
    if len(set(types)) > 1 and (
        abs(atoms.get_initial_charges()).max() > 0.5 or len(neighbor_list("i", atoms, _SHORTEST_CARBON_BOND))
    ):
        raise InputError(f"it {cause}, but its distances or charges are not those of carbon; {_WITH_ELEMENTS}")
    remedy = "if it is not, write it again with `dump_modify element`"
    warnings.warn(f"a LAMMPS dump {cause}, and is read as pure carbon; {remedy}", stacklevel=1)


def _units(word: str) -> str:
    if word == "lj":
        raise InputError("reduced (lj) units do not give lengths in Å; write the file in metal or real units")
    return word if word in _UNITS else ""


def _amu(mass: Any, units: str) -> Any:
    return convert(mass, "mass", units or "metal", "metal")


def _check_velocities(atoms: Atoms, units: str, remedy: str) -> None:
    """Velocities need stated units: metal and real agree on lengths and masses, but differ a thousandfold here."""
    if atoms.has("momenta") and not units:
        keep_raw_velocities(atoms, convert(atoms.get_velocities(), "velocity", "ASE", "metal"), remedy)
