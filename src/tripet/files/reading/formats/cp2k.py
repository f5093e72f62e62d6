"""CP2K's restart files. Hand-written inputs are not read, since they may have includes, variables and units."""

import io
import re
from collections.abc import Iterator

import numpy as np
from ase import Atoms
from ase.io.cp2k import read_cp2k_restart

from tripet.errors import InputError
from tripet.files.reading.elements import set_symbols, symbols_of_labels
from tripet.files.reading.formats.text import extract, read_text
from tripet.files.reading.momenta import ATOMIC_VELOCITY, set_masses, set_velocities
from tripet.files.reading.requirements import Requirement, defer_cell_error, defer_constraint_error, defer_error

_EXPORT = "have CP2K print the structure as PDB or extended XYZ"


def read_restart(name: str) -> Iterator[Atoms]:
    text = read_text(name)
    system = _section(text, "SUBSYS")
    cell, coordinates = re.sub(r"(?s)&CELL_REF.*?&END.*?\n", "", _section(system, "CELL")), _section(system, "COORD")
    vectors = re.findall(r"(?m)^ *[ABC](?: +[-+.\dE]+){3} *\n", cell)
    rows = re.findall(r"(?im)^ *(?!UNIT|SCALED)(\S+)( .*\n)", coordinates)
    if len(vectors) != 3 or not rows or text.count("&SUBSYS") > 1:
        raise InputError(f"it is not a restart file of CP2K with one cell and one set of coordinates; {_EXPORT}")
    if extract(r"^ *UNIT +(\S+)", coordinates, "angstrom").lower() != "angstrom":
        raise InputError(f"its coordinates are not in Å; {_EXPORT}")
    if re.search(r"(?m)^ *(GHOST +T|MULTIPLE_UNIT_CELL.*[02-9])", text):
        raise InputError(f"its ghost atoms or repeated cell would be lost; {_EXPORT}")
    # ASE hangs on a section that does not end, and takes keywords for atoms. So it is given only these lines.
    lines = ["&SUBSYS\n&CELL\n", *vectors, "&END\n&COORD\n", *(f"H{rest}" for _, rest in rows), "&END\n&END\n"]
    atoms = read_cp2k_restart(io.StringIO("".join(lines)))
    if re.search(r"(?im)^ *SCALED *(\.?T.*)?$", coordinates):
        atoms.set_scaled_positions(atoms.positions)
    atoms.pbc = [axis in extract(r"^ *PERIODIC +(\w+)", cell, "XYZ").upper() for axis in "XYZ"]

    _set_kinds(atoms, [label for label, _ in rows], system)
    if velocities := _section(system, "VELOCITY"):
        set_velocities(atoms, np.loadtxt(io.StringIO(velocities)).reshape(len(atoms), 3) * ATOMIC_VELOCITY)
    if held := extract(r"^ *(&(?:FIXED_ATOMS|COLLECTIVE|G3X3|G4X6|HBONDS|VIRTUAL_SITE))\b", text):
        defer_constraint_error(atoms, f"constraints in {held}")
    if held := extract(r"^ *(CONSTRAINT(?= +[XYZ])|KEEP_(?:ANGLES|VOLUME)(?! +\.?F))", _section(text, "CELL_OPT")):
        defer_cell_error(atoms, f"{held} in &CELL_OPT")
    # Stop at the first subsection of &DFT, since those have keywords of the same names.
    method = _section(text, "DFT").partition("&")[0]
    for field, key in (("charge", "CHARGE"), ("spin_multiplicity", "MULTIP(?:LICITY)?")):
        if value := int(extract(rf"^ *{key} +([-+]?\d+)", method, "0")):
            atoms.info[field] = value
    yield atoms


def _set_kinds(atoms: Atoms, labels: list[str], system: str) -> None:
    kinds = dict(re.findall(r'(?s)&KIND +"?([^\s"]+)(.*?)&END KIND', system))
    elements = {name: extract(r'^ *ELEMENT +"?(\w+)', kind, name) for name, kind in kinds.items()}
    set_symbols(atoms, symbols_of_labels([elements.get(label, label) for label in labels]))
    stated = {name: float(extract(r"^ *MASS +(\S+)", kind, "0")) for name, kind in kinds.items()}
    masses = atoms.get_masses()
    for label in set(labels):
        # CP2K may write an atom's element in place of its kind.
        names = [label] if label in kinds else [name for name in kinds if elements[name] == label]
        if len(choices := {stated[name] for name in names}) > 1:
            defer_error(
                atoms, Requirement.MASSES, f"its kinds of {label} differ in mass; name each atom's kind in &COORD"
            )
        elif any(choices):
            masses[np.array(labels) == label] = choices.pop()
    if any(stated.values()):
        set_masses(atoms, masses)


def _section(text: str, heading: str) -> str:
    return extract(rf"^ *&{heading} *\n((?s:.*?))^ *&END {heading}\b", text)
