"""The second line of an XYZ frame: extended XYZ's fields, i-PI's cell and units, or free text."""

import re
from typing import Any

import numpy as np
from ase import Atoms, units
from ase.cell import Cell
from ase.io.extxyz import key_val_str_to_dict, per_config_properties

from tripet.errors import InputError
from tripet.files.labels.names import PREFIX
from tripet.files.reading.charge import is_charge_or_spin, stated_in_text
from tripet.files.reading.requirements import Requirement, defer_error

_SPELLINGS = {key.lower(): key for key in ("Lattice", "Properties", "pbc")}
_CELL_NAMES = {"cell", "box", "unitcell", "unit_cell", "cellpar", "abc", "lattice_vectors", "cell_vectors", "box_size"}
_UNIT_NAMES = {"unit", "units", "length_unit", "length_units", "pos_unit", "position_unit", "positions_unit"}
_LENGTHS = {"angstrom": 1.0, "ase": 1.0, "atomic_unit": units.Bohr, "bohr": units.Bohr, "nanometer": 10.0}
_AS_LATTICE = 'write it in Å as Lattice="ax ay az bx by bz cx cy cz", or remove it'

_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_AS_ASE_WRITES = re.compile(r'Lattice="([-+.\deE ]+)" Properties=([\w:]+)(?: (.*))?')
_QUOTED_VALUE = r'(?<==)"(?:\\.|[^"\\])*"'
_SPECIAL_KEY = re.compile(rf'{_QUOTED_VALUE}|(?<![\w"-])(lattice|properties|pbc)(?=\s*=)', re.IGNORECASE)
_TENSOR_KEY = re.compile(rf"{_QUOTED_VALUE}|(?<![^\s\"])(stress|virial)(?![^\s=\"])")
_ENERGY_UNIT = r"m?ev|hartrees?|ha|eh|ry|a\.?u\.?|k(?:cal|j)/mol"
_ENERGY_WITH_UNIT = re.compile(rf"(?i){_QUOTED_VALUE}|\b(\w*energy)\s*=\s*{_NUMBER}\s+({_ENERGY_UNIT})(?!\S| *=)")
_NESTED_LIST = re.compile(r"=\s*\[\s*\[([-+.\deE\s,\[\]]*)\]\s*\]")
# Group 1 is a quoted value or an escape. Group 2 is a lone quote or bracket, which would swallow the rest of the line.
_QUOTES = re.compile(r"""(\\.|(?<![^\s=])"(?:\\.|[^"\\])*"|=\s*(?:'[^']*'(?!\w)|\{[^}]*\}|\[[^\]]*\]))|(["'{\[])""")
_CELL_IN_TEXT = re.compile(rf"(?i)(?:lattice|cell|box|abc|pbc)[a-z_\s]{{0,12}}\W+(?:{_NUMBER}[\s,x×\[\]]+){{2}}-?\d")
_IPI_CELL = re.compile(rf"CELL[(\[{{](abcABC|H|GENH)[)\]}}]:((?:\s+{_NUMBER})+)")


def title_fields(title: str) -> dict[str, Any]:
    """Parse a title's fields. Free text becomes `comment`, since ASE would read the word "charge" as charge=True."""
    if usual := _AS_ASE_WRITES.fullmatch(title):
        # ASE's parser goes by characters, and would spend most of a frame's time on Lattice and Properties.
        fields = {"Lattice": np.array(usual[1].split(), dtype=float), "Properties": usual[2]}
        # A Lattice implies pbc="T T T", so that need not be parsed either.
        rest = f" {usual[3] or ''}".removesuffix(' pbc="T T T"')
        return fields | _key_values(rest) if rest.strip() else fields
    if "=" not in title:
        return {"comment": title, **dict(stated_in_text(title))} if title else {}
    fields = _key_values(title)
    return fields if "Properties" in fields else fields | dict(stated_in_text(re.sub('".*?"', "", title)))


def _key_values(text: str) -> dict[str, Any]:
    # ASE knows Lattice, Properties and pbc in only one capitalisation. With another, a crystal would become a molecule.
    text = _SPECIAL_KEY.sub(lambda key: " " + _SPELLINGS[key[1].lower()] if key[1] else key[0], text)
    text = _NESTED_LIST.sub(lambda rows: '="' + re.sub(r"[][]", " ", rows[1]) + '"', text)
    text = _QUOTES.sub(lambda part: part[1] or "\\" + part[2], text)
    try:
        fields = key_val_str_to_dict(text)
    except ValueError:
        fields = _with_any_tensors(text)
    if any(value is True for value in fields.values()):
        # ASE takes the unit in "energy=-1.5 Ha" for a flag.
        fields |= {f"{name}_unit": unit for name, unit in _ENERGY_WITH_UNIT.findall(text) if name}
    if "Lattice" in fields:
        fields["Lattice"] = fields["Lattice"].T.ravel()
    return {key: value for key, value in fields.items() if value is not True or not _is_bare_quantity(key, text)}


def _with_any_tensors(text: str) -> dict[str, Any]:
    """Parse a title whose stress or virial is not nine numbers. ASE refuses that, so the keys are disguised for it."""
    fields = key_val_str_to_dict(_TENSOR_KEY.sub(lambda key: key[0] + "\0" if key[1] else key[0], text))
    for name in ("stress", "virial"):
        if (value := fields.pop(name + "\0", True)) is not True:
            size = value.size if isinstance(value, np.ndarray) else 0
            fields[name if size in (6, 9) else PREFIX + name] = value.reshape(3, 3, order="F") if size == 9 else value
    return fields


def _is_bare_quantity(key: str, text: str) -> bool:
    """Whether the key is only a word in a sentence, such as "energy", which ASE has taken for a flag."""
    return (key in per_config_properties or is_charge_or_spin(key)) and not re.search(rf"\b{key}\s*=", text)


def apply_title(atoms: Atoms, title: str) -> None:
    """Move the cell from `atoms.info`, which holds the title's fields, to the atoms."""
    info = atoms.info
    flags = info.pop("pbc", None)
    if "Lattice" in info:
        if (lattice := info.pop("Lattice")).size != 9:
            raise InputError(f"its Lattice has {lattice.size} numbers; {_AS_LATTICE}")
        atoms.cell.array[:], atoms.pbc = lattice.reshape(3, 3), True
    elif not atoms.pbc.any() and (flags is None or _periodic_axes(flags).any()):
        _find_cell(atoms, title)
    if flags is not None:
        atoms.pbc = _periodic_axes(flags)
    for key, value in [*info.items()]:
        if key.lower() in _UNIT_NAMES and re.match(r"(?i)bohr|a\.?u\b|atomic|nm|nanom|frac|crystal", str(value)):
            defer_error(atoms, Requirement.GEOMETRY, f"it states {key}={value}; give lengths in Å")
    if info.get("comment") == title:
        _check_free_text(atoms, title)


def _periodic_axes(flags: Any) -> np.ndarray:
    if isinstance(flags, str):
        words = re.findall(r"[^\s,]+", flags.upper()) if flags.strip("TFtf") else flags.upper()
        if not (words and set(words) <= {"T", "F", "TRUE", "FALSE"}):
            raise InputError(f'pbc={flags!r} is not understood; write it as pbc="T T F"')
        flags = [word[0] == "T" for word in words]
    return np.array(flags, dtype=bool)


def _find_cell(atoms: Atoms, title: str) -> None:
    """Set the cell from a title that has no Lattice: from i-PI's form, or from a field such as `cell` or `box`."""
    if apply_ipi_title(atoms, title):
        return
    for key, value in atoms.info.items():
        if key.lower() in _CELL_NAMES and isinstance(value, np.ndarray) and value.size in (3, 6, 9):
            atoms.cell, atoms.pbc = Cell.new(value.reshape(3, 3) if value.size == 9 else value), True
            del atoms.info[key]
            return
    if _CELL_IN_TEXT.search(title) or re.search(r"(?i)(?<![a-z])(?:lattice|cell|box|a)\s*[=:]\s*\W?\d+\.\d", title):
        defer_error(atoms, Requirement.GEOMETRY, f"its title seems to state a cell; {_AS_LATTICE}")


def _check_free_text(atoms: Atoms, title: str) -> None:
    if re.search(r"(?i)(?<![/\w])bohrs?\b", title) and not re.search("(?i)ang|å", title):
        defer_error(
            atoms, Requirement.GEOMETRY, "its title says that it is in bohr; give lengths in Å, and remove that word"
        )
    if not all(re.fullmatch(_NUMBER, word) for word in title.split()):
        return
    numbers = np.array(title.split(), dtype=float)
    # PLUMED and many scripts write only the box's numbers as the title, without a unit.
    if not atoms.pbc.any() and (len(numbers) == 9 or (len(numbers) in (3, 6) and (numbers > 0).all())):
        defer_error(atoms, Requirement.GEOMETRY, f"the numbers in its title could be a cell; {_AS_LATTICE}")
    if re.fullmatch(r"[-+]?\d\s+[1-9]", title) and numbers.tolist() != [0, 1]:
        remedy = f"if so, write charge={numbers[0]:g} spin_multiplicity={numbers[1]:g}"
        defer_error(atoms, Requirement.CHARGE_AND_SPIN, f"its title could be a charge and a multiplicity; {remedy}")


def apply_ipi_title(atoms: Atoms, title: str, default_unit: str = "") -> bool:
    """Apply a title of i-PI's, such as "# CELL(abcABC): ... positions{bohr} cell{bohr}". Return whether it is one."""
    cell, stated = _IPI_CELL.search(title), dict(re.findall(r"([a-z_]+)\{(\w*)\}", title))
    if not cell and not stated.keys() & {"cell", "positions"}:
        return False
    if cell:
        numbers = np.array(cell[2].split(), dtype=float)
        # In the form H, the vectors are the columns.
        rows = numbers[:6] if cell[1] == "abcABC" else numbers[:9].reshape(3, 3, order="F" if cell[1] == "H" else "C")
        atoms.cell, atoms.pbc = Cell.new(rows), True
    cell_unit = stated.pop("cell", default_unit if cell else "angstrom")
    quantity, unit = next(iter(stated.items()), ("positions", default_unit))
    if quantity not in ("positions", "x_centroid"):
        defer_error(atoms, Requirement.GEOMETRY, f"it holds i-PI's {quantity}, not positions")
    elif unit in _LENGTHS and cell_unit in _LENGTHS:
        atoms.positions *= _LENGTHS[unit]
        atoms.cell.array *= _LENGTHS[cell_unit]
        atoms.info.pop("comment", None)
    else:
        remedy = "add positions{angstrom} cell{angstrom} to the title, or the same with atomic_unit"
        defer_error(atoms, Requirement.GEOMETRY, f"i-PI's title does not give its units of length; {remedy}")
    return True
