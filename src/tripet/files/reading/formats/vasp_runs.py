"""VASP's vasprun.xml and XDATCAR."""

import io
import re
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np
from ase import Atoms
from ase.io.vasp import read_vasp_xml

from tripet.errors import InputError
from tripet.files.labels.names import SCF_CONVERGED
from tripet.files.reading.elements import set_symbols
from tripet.files.reading.formats import Record
from tripet.files.reading.formats.poscar import read_species
from tripet.files.reading.formats.text import extract, fixed_point_numbers, read_text
from tripet.files.reading.momenta import set_masses
from tripet.files.reading.requirements import Requirement, defer_error

_ROW = re.compile(r"\s*[-+]?\.?\d")


class Convergence(NamedTuple):
    """The settings of VASP's electronic loop. Each is negative if the file does not state it."""

    nelm: float
    ediff: float
    icharg: float

    def is_missed(self, iterations: int, changes: Sequence[float]) -> bool:
        """Whether a loop ended without self-consistency, given the changes of the energy in its last iteration.

        VASP 5 prints that EDIFF was reached even when NELM stopped the loop. From ICHARG = 10 on, the density is fixed.
        """
        met_ediff = len(changes) > 0 and max(map(abs, changes)) <= self.ediff
        return self.icharg >= 10 or (0 < self.nelm <= iterations and not met_ediff)


def read_vasprun(name: str) -> Iterator[Atoms]:
    text = read_text(name)
    table = next(node for _, node in ElementTree.iterparse(io.StringIO(text)) if node.get("name") == "atomtypes")
    counts, _, masses, valences, *_ = zip(*([cell.text for cell in row] for row in table.iter("rc")), strict=True)
    # ASE keeps the last NELM among the parameters, which is that of the response functions.
    convergence = Convergence(
        *(float(extract(rf'name="{key}" *> *([-+.\dE]+)', text, "-1")) for key in ("NELM", "EDIFF", "ICHARG"))
    )
    steps = text.split("<calculation>")[1:] or [""]
    for atoms, step in zip(read_vasp_xml(io.StringIO(text), slice(None)), steps, strict=False):
        # Each electronic iteration lists its energy. One that overflowed is not a number.
        iterations = [extract(r'"e_fr_energy"> *([-.\d]+)', part, "nan") for part in step.split("<scstep>")[1:]]
        if convergence.is_missed(len(iterations), np.diff(np.array(iterations[-2:], dtype=float)).tolist()):
            atoms.info[SCF_CONVERGED] = False
        settings = getattr(atoms.calc, "parameters", {})
        electrons, unpaired = settings.get("nelect", -1), settings.get("nupdown", -1)
        apply_settings(atoms, np.array(counts, dtype=int), masses, valences, electrons, unpaired)
        yield atoms


def apply_settings(
    atoms: Atoms, counts: np.ndarray, masses: Sequence, valences: Sequence, electrons: float, unpaired: float
) -> None:
    """Set the masses, charge and spin from POMASS, ZVAL, NELECT and NUPDOWN. A negative value means "not set"."""
    if len(masses) == len(counts):
        set_masses(atoms, np.repeat(np.array(masses, dtype=float), counts))
    if electrons >= 0 and len(valences) != len(counts):
        defer_error(atoms, Requirement.CHARGE_AND_SPIN, "it does not give each type's valence, ZVAL; pass vasprun.xml")
    elif electrons >= 0 and (charge := round(counts @ np.array(valences, dtype=float) - electrons, 3)):
        atoms.info["charge"] = charge
    if unpaired >= 0:
        atoms.info["nupdown"] = unpaired


def read_xdatcar(name: str) -> Iterator[Record]:
    """A frame follows a heading, a blank line or, if the cell changes, a whole header. ASE reads only some of these."""
    lines = read_text(name).rstrip().split("\n")
    index, symbols, cell = 0, list[str](), np.zeros((3, 3))
    while index < len(lines):
        scale = fixed_point_numbers("".join(lines[index + 1 : index + 2]))
        if not index or (len(scale) == 1 and index + 7 < len(lines)):
            if len(scale) != 1 or scale[0] <= 0:
                raise InputError("an XDATCAR needs a positive scale on line 2, and the elements' symbols on line 6")
            cell = scale[0] * np.array([*map(fixed_point_numbers, lines[index + 2 : index + 5])])
            symbols, index = read_species(lines, index)
        elif lines[index].strip().lower().startswith("cart"):
            raise InputError("each frame of an XDATCAR must follow a blank line, or 'Direct configuration='")
        elif _ROW.match(lines[index]):
            rows, index = lines[index : index + len(symbols)], index + len(symbols)
            after = "".join(lines[index : index + 1])
            if not all(map(_ROW.match, rows)) or (len(fixed_point_numbers(after)) == 3 and after != lines[0]):
                raise InputError(f"its counts add up to {len(symbols)}, but a frame has another number of positions")
            yield partial(_xdatcar_frame, symbols, cell, rows)
        else:
            index += 1


def _xdatcar_frame(symbols: list[str], cell: np.ndarray, rows: list[str]) -> Atoms:
    fractions = [numbers for row in rows if len(numbers := fixed_point_numbers(row)) == 3]
    if len(fractions) < len(symbols):
        raise InputError(f"it has {len(symbols)} atoms, but lists {len(fractions)} positions")
    atoms = Atoms(positions=fractions @ cell, cell=cell, pbc=True)
    set_symbols(atoms, symbols)
    return atoms
