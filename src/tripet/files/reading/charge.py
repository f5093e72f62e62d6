"""A structure's charge and spin multiplicity, however a file spells them."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from ase import Atoms

from tripet.files.reading.needs import Need, doubt

# Without case, blanks, hyphens and underscores.
_CHARGES = {"charge", "totalcharge", "totcharge", "netcharge", "formalcharge", "molecularcharge", "chrg", "chg"}
_MULTIPLICITIES = {"spinmultiplicity", "spinmult", "multiplicity", "mult", "multi", "spin"}
_UNPAIRED = {"uhf", "unpaired", "unpairedelectrons", "numunpairedelectrons", "nupdown", "totmagnetization"}
_SPINS = {"totalspin", "totspin"}
"""These could hold S, 2S or 2S + 1."""
_NAMES = _CHARGES | _MULTIPLICITIES | _UNPAIRED | _SPINS

_IN_TEXT = re.compile(
    rf"(?<![\w-])({'|'.join('[ _-]?'.join(name) for name in sorted(_NAMES, key=len, reverse=True))})"
    r"\s*([:= ])\s*([-+]?\d+(?:\.\d+)?(?:/2)?)([-+]?)(?!\w)",
    re.IGNORECASE,
)


def stated_in_text(text: str) -> Iterator[tuple[str, float]]:
    """What a title such as "charge: -1, mult 2" states."""
    for name, mark, number, sign in _IN_TEXT.findall(" ".join(text.split()).replace("−", "-")):
        value = float(number.removesuffix("/2")) / (2 if number.endswith("/2") else 1)
        value = -abs(value) if sign == "-" else value
        # Only as a field is `spin` known to be a multiplicity.
        name = "total_spin" if name.lower() == "spin" and mark != "=" else re.sub("[ -]", "_", name)
        yield name, int(value) if value.is_integer() else value


def is_charge_or_spin(name: str) -> bool:
    return _plain(name) in _NAMES


def adopt_charge_and_spin(atoms: Atoms) -> None:
    """Set the fields that the engine reads, `charge` and `spin_multiplicity`."""
    stated = [(_plain(name), name, _number(value)) for name, value in atoms.info.items() if is_charge_or_spin(name)]
    charges = {name: value for plain, name, value in stated if plain in _CHARGES}
    spins = {name: value for plain, name, value in stated if plain in _MULTIPLICITIES}
    spins |= {name: abs(value) + 1 for plain, name, value in stated if plain in _UNPAIRED}
    if "spin_multiplicity" in spins:
        spins.pop("spin", None)
    if charges:
        _adopt(atoms, "charge", charges)
    elif abs(total := _total(atoms, ("initial_charges", "charges"))) > 0.05:
        _doubt(atoms, f"its atoms' charges add up to {total:.3g}", "charge")
    if spins:
        _adopt(atoms, "spin_multiplicity", spins)
    elif unclear := [(name, value) for plain, name, value in stated if plain in _SPINS]:
        _adopt_by_parity(atoms, *unclear[0])
    elif abs(total := _total(atoms, ("initial_magmoms", "magmom", "magmoms"))) > 0.5:
        _doubt(atoms, f"its magnetic moments add up to {total:.3g}", "spin_multiplicity")


def _adopt(atoms: Atoms, field: str, values: dict[str, float]) -> None:
    first, *others = values.values()
    if np.isnan(first) or any(other != first for other in others):
        stated = ", ".join(f"{name}={atoms.info[name]}" for name in values)
        _doubt(atoms, f"it states {stated}, which is not one number", field)
    elif [*values] != ["spin"]:
        atoms.info[field] = int(first) if first.is_integer() else first


def _adopt_by_parity(atoms: Atoms, name: str, value: float) -> None:
    """An even number of electrons has an odd multiplicity, and that often leaves one reading."""
    electrons = atoms.numbers.sum() - _number(atoms.info.get("charge", 0))
    readings = {count for count in (value, value + 1, 2 * value + 1) if count >= 1 and (count + electrons) % 2 == 1}
    if len(readings) == 1:
        atoms.info["spin_multiplicity"] = int(readings.pop())
    else:
        _doubt(atoms, f"{name}={atoms.info[name]} could be S, 2S or 2S + 1", "spin_multiplicity")


def _doubt(atoms: Atoms, cause: str, field: str) -> None:
    remedy = f"state it once, as the field {field}=N of an extended XYZ file"
    doubt(atoms, Need.CHARGE_AND_SPIN, f"this model takes a {field.replace('_', ' ')}, and {cause}; {remedy}")


def _total(atoms: Atoms, names: Iterable[str]) -> float:
    """The sum over the first of these columns or labels that the atoms have."""
    fields = getattr(atoms.calc, "results", {}) | atoms.arrays
    return next((float(np.sum(fields[name])) for name in names if name in fields), 0.0)


def _plain(name: str) -> str:
    return str(name).lower().replace("_", "").replace("-", "")


def _number(value: Any) -> float:
    try:
        value = np.asarray(value).item()
        return np.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError):
        return np.nan
