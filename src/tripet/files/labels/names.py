"""What a field's name says: whether it holds a label, or a label's unit or weight."""

import re
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from ase.calculators.calculator import all_properties

from tripet.files.labels.units import names_other_energy, names_pressure

PREFIX = "input_"
"""What a command puts before the name of an input's field that could be taken for one of its own."""
PREFIXES = re.compile(f"^(?:{PREFIX})*")
SCF_CONVERGED = "scf_converged"
"""A field that is false if the electronic loop behind a structure's labels did not converge."""

_PLURALS = re.compile(r"(?<=energ)ies|(?<=stress)es|(?<=force)s|(?<=virial)s|(?<=gradient)s|(?<=unit)s")
_KIND = re.compile(r".*(energy|force|stress|virial|grad)(?:ient|s)?(?![a-z])(.*)")
_METHOD = r"(?:ref|dft|qm|lda|pbe|pbe0|pbesol|scan|r2scan|hse|hse06|b3lyp|mp2|ccsd|ccsd_t)"
_SHORT = re.compile(
    rf"(?:{_METHOD}_)?(?:(?P<energy>e|e0|e_?(?:tot|pot|scf)|toten|ener)|(?P<force>f[xyz]?|frc)|(?P<virial>vir))"
    rf"(?:_{_METHOD})?"
)
_USUAL = re.compile(r"(?:(ref|dft)_?)?(?:free_energy|energy|force|stress|virial)(?:_(ref|dft))?")
_UNIT = re.compile(r"unit_(?:of_|for_)?(.+)|(.*?)_?unit")
_SYNONYMS = {"e": "energy", "f": "force"}
"""Other words for a quantity in the name of a unit or a weight, as in `e_unit`."""
_WEIGHT = re.compile(r"(?:config_)?(?:weight_(.+)|(.*?)_?weight)")
_NO_LABEL = re.compile(
    r"cut|(?<![a-z])tol|thr|conv(?!erged)|criteri|sigma$|field$|constant|mask|applied|external"
    r"|kinetic|conserved|uncertaint|_std"
)
"""Matches the names of settings, such as `energy_cutoff`, and of values that are no reference, such as `energy_std`."""
_OTHER_RESULT = re.compile(rf"(?i)(?:input_|ref_|dft_)+(?:{'|'.join(all_properties)})")


class FieldName(NamedTuple):
    """The parts of a field's name. `prefixes` counts how often it starts with `input_`."""

    prefixes: int
    stem: str
    """The name in lower case and the singular, without prefixes. For a unit or a weight, the stem of its label."""
    role: str
    """`label`, `unit`, `weight`, `result` (of another quantity, as in `dft_dipole`), or empty for any other field."""
    kind: str = ""
    """For a label, its quantity: `energy`, `force`, `grad`, `stress` or `virial`."""
    source: str | None = None
    """`ref`, `dft` or empty for a usual name, which is used by default. None if only an option selects the field."""
    tail: str = ""
    """The rest of the name after the quantity, which may be a unit."""


@lru_cache(maxsize=4096)
def parse_name(name: Any) -> FieldName:
    bare = PREFIXES.sub("", str(name))
    prefixes = (len(str(name)) - len(bare)) // len(PREFIX)
    words = re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", "_", bare).lower())
    stem = _PLURALS.sub(lambda ending: "y" if ending[0] == "ies" else "", "_".join(words))
    for role, pattern in (("unit", _UNIT), ("weight", _WEIGHT)):
        if match := pattern.fullmatch(stem):
            subject = match[1] or match[2]
            return FieldName(prefixes, _SYNONYMS.get(subject, subject), role)
    if stem == SCF_CONVERGED:
        return FieldName(prefixes, "", "weight")
    if match := _SHORT.fullmatch(stem):
        return FieldName(prefixes, stem, "label", str(match.lastgroup))
    if not (match := _KIND.match(stem)):
        return FieldName(prefixes, stem, "result" if _OTHER_RESULT.fullmatch(str(name)) else "", tail=stem)
    usual = _USUAL.fullmatch(stem)
    source = usual and (usual[1] or usual[2] or "")
    return FieldName(prefixes, stem, "" if _NO_LABEL.search(stem) else "label", match[1], source, match[2])


def is_common_unit(name: Any, value: Any) -> bool:
    """Whether the field gives a unit for all energies, forces or stresses, and so would seem to cover tripet's too."""
    if (parsed := parse_name(name)).role != "unit":
        return False
    if parsed.stem:
        return parsed.stem in ("energy", "force", "stress")
    return names_other_energy(value) or names_pressure(value)


def belongs_to_labels(name: Any, value: Any) -> bool:
    """Whether the field is or resembles a label, gives a label's unit or weight, or is another result."""
    _, stem, role, _, source, _ = parse_name(name)
    if role == "label":
        return source is not None or as_numbers(value) is not None
    if role in ("unit", "weight"):
        return parse_name(stem).role == "label" or is_common_unit(name, value) or SCF_CONVERGED in str(name).lower()
    return role == "result"


def as_numbers(value: Any) -> np.ndarray | None:
    try:
        values = np.asarray(value)
    except ValueError:
        return None
    return values if values.dtype.kind in "fiu" else None
