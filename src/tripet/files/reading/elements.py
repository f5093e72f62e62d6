"""Tell elements from symbols, names and masses, and refuse where that would be a guess."""

import re
from collections.abc import Sequence

import gemmi
import numpy as np
from ase import Atoms
from ase.data import atomic_masses, atomic_numbers, chemical_symbols

from tripet.errors import InputError
from tripet.files.reading.momenta import set_velocities

_HYDROGEN_MASSES = {"D": 2.01410177812, "T": 3.01604928}
NUMBERS = {symbol: number for symbol, number in atomic_numbers.items() if number} | dict.fromkeys(_HYDROGEN_MASSES, 1)
"""The atomic number of each symbol, including D and T."""

# These symbols are also usual names of atoms: CA is the alpha carbon, and HO the hydrogen on an oxygen.
_ALSO_ATOM_NAMES = {"CA", "CD", "CE", "CO", "HE", "HF", "HG", "HO", "HS", "NA", "NB", "ND", "NE", "NH", "OS", "PB"}
_WATER_NAMES = {"OW": "O", "OH": "O", "Ow": "O", "Oh": "O", "HW": "H", "Hw": "H"}
_ION_NAMES = {"SOD": "Na", "POT": "K", "CLA": "Cl", "CAL": "Ca", "LIT": "Li", "CES": "Cs"}


def set_symbols(atoms: Atoms, symbols: Sequence[str]) -> None:
    """Set the elements, keeping the velocities. D and T get their own masses, unless the atoms have masses already."""
    velocities = atoms.get_velocities() if atoms.has("momenta") else None
    try:
        atoms.numbers = [NUMBERS[symbol] for symbol in symbols]
    except KeyError as error:
        raise _unknown(error.args[0]) from None
    if not atoms.has("masses") and not _HYDROGEN_MASSES.keys().isdisjoint(symbols):
        atoms.set_masses([_HYDROGEN_MASSES.get(symbol) for symbol in symbols])
    if velocities is not None:
        set_velocities(atoms, velocities)


def symbols_of_labels(labels: Sequence[str], known: Sequence[str] = ()) -> list[str]:
    """Read labels that should be symbols, in upper or lower case. If any is not one, all are read as atom names."""
    symbols = {label: label.capitalize() for label in dict.fromkeys(labels)}
    if not NUMBERS.keys() >= set(symbols.values()):
        return symbols_of_names(labels, known)
    return [symbols[label] for label in labels]


def symbols_of_names(names: Sequence[str], known: Sequence[str] = ()) -> list[str]:
    """Read atom names such as Fe2, O1W, CL1 or Mn3+. `known` are the structure's elements, if the file lists them."""
    stems = {name: re.split("[^A-Za-z]", name)[0] for name in dict.fromkeys(names)}
    letters = {stem.upper() for stem in stems.values() if len(stem) == 1}
    symbols = {}
    for name, stem in stems.items():
        symbol, initial = _WATER_NAMES.get(stem, stem.capitalize()), stem[:1].upper()
        if symbol not in known and initial in known and (symbol not in NUMBERS or stem.upper() in _ALSO_ATOM_NAMES):
            symbol = initial
        elif symbol not in NUMBERS:
            raise _unknown(name)
        elif symbol not in known and stem in _ALSO_ATOM_NAMES and letters & {initial, "C"}:
            raise InputError(f"{name!r} could be {symbol} or {initial}; write the element's symbol in its own case")
        symbols[name] = symbol
    return [symbols[name] for name in names]


def symbol_in_residue(name: str, residue: str) -> str | None:
    """Read a force field's atom name, or give None. Only the residue tells calcium from an alpha carbon."""
    stem, residue = re.split("[^A-Za-z]", name.lstrip("0123456789"))[0], residue.rstrip("+-0123456789")
    if stem.upper() == residue.upper() and (ion := _ION_NAMES.get(stem, stem.capitalize())) in NUMBERS:
        return ion
    table = gemmi.find_tabulated_residue(residue)
    if table and (table.is_amino_acid() or table.is_nucleic_acid()) and table.is_standard() and stem != "SE":
        return stem[0] if stem.startswith(tuple("HCNOSP")) else None
    return stem if stem in NUMBERS else _WATER_NAMES.get(stem)


def symbols_of_numbers(labels: Sequence[str]) -> list[str]:
    numbers = {label: int(label) for label in dict.fromkeys(labels)}
    for label, number in numbers.items():
        if not 0 < number < len(chemical_symbols):
            raise _unknown(label)
    return [chemical_symbols[numbers[label]] for label in labels]


def symbol_of_mass(mass: float) -> str | None:
    """The symbol of the element (or D) with this standard atomic weight, or None unless exactly one matches."""
    weights = np.append(atomic_masses[1:], _HYDROGEN_MASSES["D"])
    # The tolerance is narrow enough to tell a united CH2 from N, and a placeholder of 1.0 from H.
    (matches,) = np.nonzero(np.abs(weights - mass) < min(0.015, 0.002 * mass))
    return [*chemical_symbols[1:], "D"][matches[0]] if len(matches) == 1 else None


def _unknown(label: str) -> InputError:
    return InputError(f"unknown element {label!r}; give each atom its element's symbol")
