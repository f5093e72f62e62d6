"""The units that a file may state for its labels."""

import re
from functools import lru_cache
from typing import Any

from ase import units

_ENERGIES = {"ev": 1.0, "electronvolt": 1.0, "mev": 1e-3, "kcal": units.kcal / units.mol, "kj": units.kJ / units.mol}
_ENERGIES |= dict.fromkeys(("hartree", "hartrees", "ha", "eh", "au", "atomic"), units.Hartree)
_ENERGIES |= dict.fromkeys(("rydberg", "ry", "ryd"), units.Rydberg)
_LENGTHS = dict.fromkeys(("å", "a", "aa", "ang", "angs", "angstrom", "angstroms", "ångström"), 1.0)
_LENGTHS |= {"bohr": units.Bohr, "au": units.Bohr, "nm": 10.0}
_PRESSURES = {"gpa": units.GPa, "mpa": units.GPa / 1000, "pa": units.Pascal}
_UNSAFE = {"kbar", "kb", "bar", "atm", "real"}
"""Units that are refused. VASP and LAMMPS use the pressures with the opposite sign, and `real` is a whole system."""
_POWERS = {"energy": 0, "virial": 0, "force": 1, "grad": 1, "stress": 3}
"""Each kind of label is an energy divided by a length to this power."""


def unit_words(unit: Any) -> tuple[str, ...]:
    """Split a unit into words, as in ("ev", "ang"). Slashes and powers are dropped, since the quantity implies them."""
    text = re.sub(r"\ba_?0", "bohr", str(unit).lower().replace(".", "").replace("e_h", "eh"))
    words = re.findall(r"[a-zåö]+", re.sub(r"(kcal|kj)(?=mol)", r"\1 ", text))
    return tuple(word for word in words if word not in ("per", "mol", "mole", "unit", "units"))


def unit_in_name(tail: str) -> tuple[str, ...]:
    """The words of the unit at the end of a name such as `stress_GPa`, or none."""
    words = unit_words(tail)
    for place, word in enumerate(words):
        if word != "atomic" and (word in _ENERGIES or word in _PRESSURES or word in _UNSAFE - {"real"}):
            return (word, *(length for length in words[place + 1 : place + 2] if length in _LENGTHS))
    return ()


def names_other_energy(unit: Any) -> bool:
    """Whether the text names a unit of energy other than eV, or a unit that is refused."""
    return any(_ENERGIES.get(word, 1) != 1 or word in _UNSAFE for word in unit_words(unit))


def names_pressure(unit: Any) -> bool:
    return not _PRESSURES.keys().isdisjoint(unit_words(unit))


@lru_cache(maxsize=256)
def conversion_factor(words: tuple[str, ...], kind: str) -> float | None:
    """The factor from this unit to eV and Å, or None if the words are no unit for this kind of label."""
    power = _POWERS[kind]
    match words:
        case ["ase"]:
            return 1.0
        case ["au" | "atomic"]:
            return units.Hartree / units.Bohr**power
        case [pressure] if kind == "stress":
            return _PRESSURES.get(pressure)
        case [energy] if not power:
            return _ENERGIES.get(energy)
        case [energy, length] if power and energy in _ENERGIES and length in _LENGTHS:
            return _ENERGIES[energy] / _LENGTHS[length] ** power
    return None
