"""The input and the output of Quantum ESPRESSO's pw.x."""

import io
import re
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

import numpy as np
from ase import Atoms
from ase.io.espresso import (
    convert_constraint_flags,
    get_atomic_positions,
    get_atomic_species,
    get_cell_parameters,
    label_to_symbol,
    read_espresso_out,
    read_fortran_namelist,
    units,
)

from tripet.errors import InputError
from tripet.files.reading.elements import NUMBERS, set_symbols
from tripet.files.reading.formats.text import extract, read_text, with_plain_exponents
from tripet.files.reading.momenta import ATOMIC_VELOCITY, set_masses, set_velocities
from tripet.files.reading.requirements import defer_cell_error, defer_constraint_error

_CARDS = r"(?im)^\s*(atomic_species|atomic_positions|atomic_velocities|cell_parameters|constraints\b)"
_UPF_ELEMENT = r"^([a-z]{1,2})[^a-z]"
_LATTICE_KEYS = ("b", "c", "cosab", "cosac", "cosbc", *(f"celldm({index})" for index in range(2, 7)))


def read_input(name: str) -> Iterator[Atoms]:
    namelists, cards = read_fortran_namelist(io.StringIO(_plain(read_text(name))))
    system = namelists["system"]
    if system.get("space_group"):
        raise InputError("space_group is not supported; list all atoms, or pass pw.x's output")
    if not _card(cards, "ATOMIC_SPECIES") or not _card(cards, "ATOMIC_POSITIONS"):
        raise InputError("it needs the cards ATOMIC_SPECIES and ATOMIC_POSITIONS")
    count, species = system["nat"], get_atomic_species(cards, system["ntyp"])
    cell, alat = _cell(system, cards)
    labels, positions, flags = zip(*get_atomic_positions(cards, count, cell, alat), strict=True)
    after = _card(cards, "ATOMIC_POSITIONS")[count:]
    if after and re.match(r"\S+(\s+[-+.\d]\S*){3}", after[0]) and not after[0].startswith(("K_POINTS", "CELL")):
        raise InputError(f"nat is {count}, but ATOMIC_POSITIONS lists more atoms")
    moments = {
        label: system.get(f"starting_magnetization({index + 1})", 0.0) for index, (label, *_) in enumerate(species)
    }
    atoms = Atoms(positions=positions, cell=cell, pbc=True, magmoms=[moments[label] for label in labels])
    atoms.set_constraint(convert_constraint_flags(flags))
    if _card(cards, "CONSTRAINTS"):
        defer_constraint_error(atoms, "CONSTRAINTS")
    if str(namelists.get("cell", {}).get("cell_dofree", "all")).lower() not in ("all", "default"):
        defer_cell_error(atoms, "cell_dofree")
    symbols = {label: _symbol(label, extract(_UPF_ELEMENT, PurePath(file).name)) for label, _, file in species}
    _set_species(atoms, [*labels], symbols, {label: mass for label, mass, _ in species})
    if velocities := _card(cards, "ATOMIC_VELOCITIES")[:count]:
        # pw.x's atomic unit of time is Rydberg's, which is twice Hartree's.
        table = np.loadtxt(velocities, usecols=(1, 2, 3), ndmin=2)
        set_velocities(atoms, table * ATOMIC_VELOCITY / 2)
    if "tot_charge" in system:
        atoms.info["charge"] = system["tot_charge"]
    # -1 and -10000 are the defaults of different releases, and mean that the magnetisation is not fixed.
    if system.get("tot_magnetization", -1) not in (-1, -10000):
        atoms.info["tot_magnetization"] = system["tot_magnetization"]
    yield atoms


def _plain(text: str) -> str:
    """Rewrite an input in the one syntax that ASE knows, of the many that Fortran and pw.x accept."""
    # Remove comments, and the punctuation in strings, which could confuse ASE. Only cell_dofree is read from one.
    text = re.sub(
        r"""(['"])(.*?)\1|[!#].*""", lambda match: "'" + re.sub(r"\W", "", match[2]) + "'" if match[1] else "", text
    )
    head, *rest = re.split(_CARDS, with_plain_exponents(text))
    head = re.sub(r"\(\s*(\d+)\s*\)", r"(\1)", re.sub(r"(?i)&end\b", "/", head))
    head = re.sub(r"(?i)\bcelldm\s*(?:\((\d)(?::\d)?\))?\s*=((?:[\s,]*[-+.\d][-+.\dE]*)+)", _celldm, head)
    head = re.sub(r"[\s,]+([A-Za-z]\w*)\s*(\([^)]*\))?\s*=\s*", r"\n\1\2=", head)
    return head + "".join(f"\n{card.upper()}{body}" for card, body in zip(rest[::2], rest[1::2], strict=True))


def _celldm(array: re.Match[str]) -> str:
    values = enumerate(array[2].replace(",", " ").split(), int(array[1] or 1))
    return " ".join(f"celldm({index})={value}" for index, value in values)


def _cell(system: dict[str, Any], cards: list[str]) -> tuple[np.ndarray, float]:
    """Return the cell, and the length `alat` in Å."""
    alat = system.get("celldm(1)", 0) * units["Bohr"] or system.get("a") or None
    if system.get("celldm(1)") and system.get("a"):
        raise InputError("it gives both celldm(1) and A; keep one of them")
    cell, stated = get_cell_parameters(cards, alat)
    if (cell is None) == (system.get("ibrav", 0) == 0):
        raise InputError("give either ibrav = 0 and CELL_PARAMETERS, or another ibrav and no CELL_PARAMETERS")
    if cell is None:
        cell = _bravais_cell(system)
    return cell, stated or alat or float(np.linalg.norm(cell[0]))


def _bravais_cell(system: dict[str, Any]) -> np.ndarray:
    from qe_tools.exceptions import InputValidationError
    from qe_tools.parsers import PwInputFile

    # qe-tools accepts little of pw.x's syntax, so it is given only the lattice. As in pw.x, a missing value is 0.
    keys = ("celldm(1)" if system.get("celldm(1)") else "a", *_LATTICE_KEYS)
    lattice = "".join(f"{key}={float(system.get(key, 0)):.17f}\n" for key in keys)
    cards = "ATOMIC_SPECIES\nH 1.0 H.UPF\nATOMIC_POSITIONS crystal\nH 0.0 0.0 0.0\nK_POINTS gamma\n"
    try:
        with np.errstate(all="ignore"):
            cell = np.array(PwInputFile(f"&system\nibrav={system['ibrav']}\n{lattice}/\n{cards}").structure["cell"])
    except (InputValidationError, ZeroDivisionError):
        cell = np.zeros((3, 3))
    if not abs(np.linalg.det(cell)) > 0:
        raise InputError(f"ibrav = {system['ibrav']} is unknown, or lacks some of its celldm, or of A, B and C")
    # For this lattice, qe-tools has the first two vectors in the other order than pw.x.
    return cell[[1, 0, 2]] if system["ibrav"] == -9 and cell[0, 1] > 0 else cell


def read_output(name: str) -> Iterator[Atoms]:
    for run in re.split(r"(?=Program PWSCF)", read_text(name))[1:]:
        table = extract(r"atomic species +valence +mass +pseudopotential\n((?:.+\n)+)", run)
        species = re.findall(r"(\S+) +(\S+) +(\S+) +([A-Za-z]+)", table)
        count = int(extract(r"number of atoms/cell *= *(\d+)", run, "0"))
        labels = re.findall(r"(?m)^ +\d+ +(\S+) +tau\(", run)[:count]
        symbols = {label: _symbol(label, element) for label, _, _, element in species}
        valences = {label: float(valence) for label, valence, *_ in species}
        electrons = float(extract(r"number of electrons *= *([\d.]+)", run, "nan"))
        charge = round(sum(valences[label] for label in labels) - electrons, 2)
        for atoms in read_espresso_out(io.StringIO(run), slice(None)):
            _set_species(atoms, labels, symbols, {label: float(mass) for label, _, mass, _ in species})
            if abs(charge) > 0:
                atoms.info["charge"] = charge
            if spins := re.search(r"\(up: *([\d.]+), down: *([\d.]+)\)", run):
                atoms.info["unpaired_electrons"] = abs(float(spins[1]) - float(spins[2]))
            yield atoms


def _card(cards: list[str], name: str) -> list[str]:
    """All lines after the card's heading."""
    return next((cards[index + 1 :] for index, line in enumerate(cards) if line.startswith(name)), [])


def _symbol(label: str, pseudopotential: str) -> str:
    """A species' element. The pseudopotential decides, since a label such as Os may mean a surface oxygen."""
    symbol = label[0] if re.fullmatch(r"[DT]\d*", label) else label_to_symbol(label)
    element = pseudopotential.capitalize()
    if element not in NUMBERS or NUMBERS[element] == NUMBERS.get(symbol):
        return symbol
    if element != label[0].upper():
        raise InputError(f"the species {label} has a pseudopotential for {element}; label it with its element")
    return element


def _set_species(atoms: Atoms, labels: list[str], symbols: dict[str, str], masses: dict[str, float]) -> None:
    set_symbols(atoms, [symbols[label] for label in labels])
    # pw.x takes the standard mass for one of 0 or less.
    stated = np.array([masses[label] for label in labels])
    set_masses(atoms, np.where(stated > 0, stated, atoms.get_masses()))
