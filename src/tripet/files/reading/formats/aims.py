"""FHI-aims's geometry.in."""

import re
from collections.abc import Iterator

import numpy as np
from ase import Atoms
from ase.io.aims import parse_geometry_lines

from tripet.errors import InputError
from tripet.files.reading.elements import set_symbols, symbols_of_labels
from tripet.files.reading.formats.text import CONVERT, read_text, with_plain_exponents
from tripet.files.reading.requirements import defer_cell_error, defer_constraint_error


def read_geometry(name: str) -> Iterator[Atoms]:
    text = with_plain_exponents(re.sub("#.*", "", read_text(name)))
    # ASE knows only .true. as true.
    text = re.sub(r"(?i)(constrain_relaxation\s+)\.?t\S*", r"\1.true.", text)
    rows = [[words[0].lower(), *words[1:]] for line in text.split("\n") if (words := line.split())]
    if not (labels := [row[4] for row in rows if row[0] in ("atom", "atom_frac") and len(row) > 4]):
        raise InputError(f"a file named .in must be an input of FHI-aims or pw.x with atoms in it; {CONVERT}")
    cell = np.array([row[1:4] for row in rows if row[0] == "lattice_vector"], dtype=float)
    lines, velocities, owner, holds_cell = [], [], "", False
    # A line belongs to the last site or lattice vector above it, where ASE would give it to the last atom.
    for key, *values in rows:
        if key in ("atom", "atom_frac", "lattice_vector", "empty", "pseudocore"):
            owner = key
        if key == "atom_frac" and len(cell) != 3:
            raise InputError("atom_frac needs three lines lattice_vector")
        if key in ("atom", "atom_frac"):
            # ASE takes only one kind of coordinates in a file, and only the elements as species.
            position = np.array(values[:3], dtype=float) @ (cell if key == "atom_frac" else np.eye(3))
            lines.append("atom {} {} {} H".format(*position))
            velocities.append("velocity 0 0 0")
        elif key == "constrain_relaxation" and owner == "lattice_vector":
            holds_cell |= not values[0].lower().lstrip(".").startswith("f")
        elif key == "velocity" and owner.startswith("atom"):
            velocities[-1] = " ".join([key, *values])
        elif key == "lattice_vector" or key.startswith("symmetry_") or owner.startswith("atom"):
            lines.append(" ".join([key, *values]).lower())
    # An atom without a velocity is at rest.
    atoms = parse_geometry_lines(lines + (velocities if any(row[0] == "velocity" for row in rows) else []))
    set_symbols(atoms, symbols_of_labels(labels))
    if holds_cell:
        defer_cell_error(atoms, "constrain_relaxation after a lattice_vector")
    if 0 < sum(row[0].startswith("symmetry_") for row in rows) <= 5:
        defer_constraint_error(atoms, "incomplete symmetry_ lines")
    yield atoms
