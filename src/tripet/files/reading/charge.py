"""A structure's charge and spin multiplicity, however a file spells them."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from ase import Atoms

from tripet.files.reading.requirements import Requirement, defer_error

# The names of fields, in lower case and without blanks, hyphens or underscores.
_CHARGES = {"charge", "totalcharge", "totcharge", "netcharge", "formalcharge", "molecularcharge", "chrg", "chg"}
_MULTIPLICITIES = {"spinmultiplicity", "spinmult", "multiplicity", "mult", "multi", "spin"}
_UNPAIRED = {"uhf", "unpaired", "unpairedelectrons", "numunpairedelectrons", "nupdown", "totmagnetization"}
_SPINS = {"totalspin", "totspin"}
"""A field with one of these names could hold S, 2S or 2S + 1."""
_NAMES = _CHARGES | _MULTIPLICITIES | _UNPAIRED | _SPINS

_IN_TEXT = re.compile(
    rf"(?<![\w-])({'|'.join('[ _-]?'.join(name) for name in sorted(_NAMES, key=len, reverse=True))})"
    r"\s*([:= ])\s*([-+]?\d+(?:\.\d+)?(?:/2)?)([-+]?)(?!\w)",
    re.IGNORECASE,
)


def stated_in_text(text: str) -> Iterator[tuple[str, float]]:
    """Yield the fields that a free-text title such as "charge: -1, mult 2" states."""
    for name, mark, number, sign in _IN_TEXT.findall(" ".join(text.split()).replace("−", "-")):
        value = float(number.removesuffix("/2")) / (2 if number.endswith("/2") else 1)
        value = -abs(value) if sign == "-" else value
        # `spin=2` is a multiplicity by convention, but "spin 2" in a sentence could be S or 2S.
        name = "total_spin" if name.lower() == "spin" and mark != "=" else re.sub("[ -]", "_", name)
        yield name, int(value) if value.is_integer() else value


def is_charge_or_spin(name: str) -> bool:
    return _plain(name) in _NAMES


def standardise_charge_and_spin(atoms: Atoms) -> None:
    """Set the fields that the engine reads, `charge` and `spin_multiplicity`."""
    stated = [(_plain(name), name, _number(value)) for name, value in atoms.info.items() if is_charge_or_spin(name)]
    charges = {name: value for plain, name, value in stated if plain in _CHARGES}
    spins = {name: value for plain, name, value in stated if plain in _MULTIPLICITIES}
    spins |= {name: abs(value) + 1 for plain, name, value in stated if plain in _UNPAIRED}
    if "spin_multiplicity" in spins:
        spins.pop("spin", None)
    if charges:
        _set_if_consistent(atoms, "charge", charges)
    elif abs(total := _total(atoms, ("initial_charges", "charges"))) > 0.05:
        _defer_unclear(atoms, f"its atoms' charges add up to {total:.3g}", "charge")
    if spins:
        _set_if_consistent(atoms, "spin_multiplicity", spins)
    elif unclear := [(name, value) for plain, name, value in stated if plain in _SPINS]:
        _set_by_parity(atoms, *unclear[0])
    elif abs(total := _total(atoms, ("initial_magmoms", "magmom", "magmoms"))) > 0.5:
        _defer_unclear(atoms, f"its magnetic moments add up to {total:.3g}", "spin_multiplicity")


def _set_if_consistent(atoms: Atoms, field: str, values: dict[str, float]) -> None:
    first, *others = values.values()
    if np.isnan(first) or any(other != first for other in others):
        stated = ", ".join(f"{name}={atoms.info[name]}" for name in values)
        _defer_unclear(atoms, f"it states {stated}, which is not one number", field)
    elif [*values] != ["spin"]:
        atoms.info[field] = int(first) if first.is_integer() else first


def _set_by_parity(atoms: Atoms, name: str, value: float) -> None:
    """Tell S, 2S and 2S + 1 apart, if possible: an even number of electrons has an odd multiplicity."""
    electrons = atoms.numbers.sum() - _number(atoms.info.get("charge", 0))
    possible = {count for count in (value, value + 1, 2 * value + 1) if count >= 1 and (count + electrons) % 2 == 1}
    if len(possible) == 1:
        atoms.info["spin_multiplicity"] = int(possible.pop())
    else:
        _defer_unclear(atoms, f"{name}={atoms.info[name]} could be S, 2S or 2S + 1", "spin_multiplicity")


def _defer_unclear(atoms: Atoms, cause: str, field: str) -> None:
    remedy = f"state it once, as the field {field}=N of an extended XYZ file"
    defer_error(
        atoms, Requirement.CHARGE_AND_SPIN, f"this model takes a {field.replace('_', ' ')}, and {cause}; {remedy}"
    )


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
