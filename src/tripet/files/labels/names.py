"""What a field's name says: whether it holds a label, or a label's unit or weight."""

import re
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from ase.calculators.calculator import all_properties

from tripet.files.labels.units import names_other_energy, names_pressure

PREFIX = "input_"
"""What a command puts before the name of an input's field that could be taken for one of its own."""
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
_SYNONYMS = {"e": "energy", "f": "force", "pressure": "stress"}
"""For the quantity in the name of a unit or a weight."""
_WEIGHT = re.compile(r"(?:config_)?(?:weight_(.+)|(.*?)_?weight)")
_NO_LABEL = re.compile(
    r"cut|(?<![a-z])tol|thr|conv(?!erged)|criteri|sigma$|field$|constant|mask|applied|external"
    r"|kinetic|conserved|uncertaint|_std"
)
"""Settings of a calculation, and what describes a result without being one."""
_OTHER_RESULT = re.compile(rf"(?i)(?:input_|ref_|dft_)+(?:{'|'.join(all_properties)})")


class Name(NamedTuple):
    prefixes: int
    stem: str
    """In lower case and the singular, without the prefixes. Of a unit or a weight, the stem of what it is for."""
    role: str
    """`label`, `unit`, `weight`, or nothing."""
    kind: str = ""
    """Of a label: `energy`, `force`, `grad`, `stress` or `virial`."""
    source: str | None = None
    """Of a label that needs no option to be used: `ref`, `dft`, or nothing."""
    tail: str = ""
    """What follows the kind, which may be a unit."""


@lru_cache(maxsize=4096)
def read_name(name: Any) -> Name:
    bare = re.sub(f"^(?:{PREFIX})*", "", str(name))
    prefixes = (len(str(name)) - len(bare)) // len(PREFIX)
    words = re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", "_", bare).lower())
    stem = _PLURALS.sub(lambda ending: "y" * (ending[0] == "ies"), "_".join(words))
    for role, pattern in (("unit", _UNIT), ("weight", _WEIGHT)):
        if match := pattern.fullmatch(stem):
            subject = match[1] or match[2]
            return Name(prefixes, _SYNONYMS.get(subject, subject), role)
    if stem == SCF_CONVERGED:
        return Name(prefixes, "", "weight")
    if match := _SHORT.fullmatch(stem):
        return Name(prefixes, stem, "label", str(match.lastgroup))
    if not (match := _KIND.match(stem)):
        return Name(prefixes, stem, "", tail=stem)
    usual = _USUAL.fullmatch(stem)
    source = usual and (usual[1] or usual[2] or "")
    return Name(prefixes, stem, "" if _NO_LABEL.search(stem) else "label", match[1], source, match[2])


def is_common_unit(name: Any, value: Any) -> bool:
    """Whether the field gives the unit of every energy, force or stress, and so would seem to give that of ours."""
    if (read := read_name(name)).role != "unit":
        return False
    if read.stem:
        return read.stem in ("energy", "force", "stress")
    return names_other_energy(value) or names_pressure(value)


def belongs_to_labels(name: Any, value: Any) -> bool:
    """Whether the field is a label or looks like one, is the unit or weight of one, or is another result."""
    _, stem, role, _, source, _ = read_name(name)
    if role == "label":
        return source is not None or as_numbers(value) is not None
    if role:
        return read_name(stem).role == "label" or is_common_unit(name, value) or SCF_CONVERGED in str(name).lower()
    return _is_other_result(name)


@lru_cache(maxsize=4096)
def _is_other_result(name: Any) -> bool:
    return bool(_OTHER_RESULT.fullmatch(str(name)))


def as_numbers(value: Any) -> np.ndarray | None:
    try:
        values = np.asarray(value)
    except ValueError:
        return None
    return values if values.dtype.kind in "fiu" else None
