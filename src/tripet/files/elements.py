"""Refuse the files in which ASE would guess an element, or lose an atom."""

import re
from collections.abc import Iterable
from itertools import islice, takewhile

import numpy as np
from ase import Atoms
from ase.data import atomic_masses, atomic_numbers

from tripet.errors import InputError


def check_elements(atoms: Atoms, kind: str) -> None:
    if kind in ("lammps-data", "lammps-dump-binary"):
        _check_lammps(atoms)
    elif kind == "cif":
        for site in atoms.info.get("occupancy", {}).values():
            # A CIF writes "?" or "." for a value that it leaves at the default, 1.
            if len(site) > 1 or any(not isinstance(share, str) and abs(share - 1) > 1e-3 for share in site.values()):
                shares = ", ".join(f"{symbol} {share}" for symbol, share in site.items())
                raise InputError(f"a site has partial occupancy ({shares}); make an ordered structure first")
    elif kind == "proteindatabank":
        # Many programs write 0 where they mean nothing.
        shares = atoms.arrays.get("occupancy", np.ones(0))
        if len(partial := np.flatnonzero((shares > 0) & (shares < 1))):
            raise InputError(f"atom {partial[0]} has partial occupancy; keep one location, at occupancy 1")


def check_text(lines: Iterable[str], kind: str) -> None:
    """The guesses that leave no trace in what ASE returns."""
    if kind == "proteindatabank":
        for number, line in enumerate(lines, start=1):
            # ASE would skip the atom.
            if re.match(r"[^A-Z]+(ATOM|HETATM)", line):
                raise InputError(f"line {number} is an atom's record that does not start in column 1")
            # ASE would go by the atom's name, and make calcium of an alpha carbon, CA.
            if line.startswith(("ATOM", "HETATM")) and line[76:78].strip().capitalize() not in atomic_numbers:
                raise InputError(f"line {number} has no element symbol in columns 77-78")
    elif kind == "lammps-dump-text":
        if "element" not in next((line for line in lines if line.startswith("ITEM: ATOMS")), "").split():
            raise InputError("a LAMMPS dump needs an element column to determine the elements")
    elif kind == "vasp" and len(head := [line.split() for line in islice(lines, 6)]) == 6:
        # VASP 4 has no line of symbols. A title that is just that line will do; ASE would take any formula in it.
        title, counts = head[0], list(takewhile(str.isdecimal, head[5]))
        if counts and not (len(title) == len(counts) and atomic_numbers.keys() >= set(title)):
            raise InputError("it does not name its elements; add a line of symbols above the counts on line 6")


def _check_lammps(atoms: Atoms) -> None:
    """ASE takes the element of the nearest mass or, with no masses, the type for the atomic number."""
    if atoms.has("masses"):
        for mass in np.unique(atoms.get_masses()):
            # Narrow enough to tell CH2 from N, and a placeholder of 1.0 from H.
            if np.count_nonzero(np.abs(atomic_masses[1:] - mass) < min(0.015, 0.002 * mass)) != 1:
                raise InputError(f"the mass {mass:.6g} does not determine an element; give standard atomic weights")
    elif np.array_equal(atoms.numbers, atoms.arrays.get("type", ())):
        raise InputError("LAMMPS atom types do not determine the elements; add masses or element names to the file")
