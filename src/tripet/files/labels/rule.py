"""The one rule that finds a structure's reference energy, forces and stress. docs/labels.md states it for users."""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from ase import Atoms
from ase.io.extxyz import per_atom_properties
from ase.stress import full_3x3_to_voigt_6_stress

from tripet.errors import InputError
from tripet.files.labels.names import PREFIX, FieldName, as_numbers, parse_name
from tripet.files.labels.units import conversion_factor, names_other_energy, names_pressure, unit_in_name, unit_words

_KINDS = {"energy": ("energy",), "forces": ("force", "grad"), "stress": ("stress", "virial")}
_SHAPES = {"energy": "one number", "forces": "three numbers for each atom", "stress": "six or nine numbers"}
_EXAMPLES = {"energy": "eV", "virial": "eV", "force": "eV/Ang", "grad": "eV/Ang", "stress": "eV/Ang^3"}
_SOURCES = ("ref", "dft", "")
_STRESS_GAP, _STRESS_ROUNDING = 0.02, 1e-4
"""A stress contradicts its virial if they differ by more than this fraction of the larger, plus this many eV/Å³."""


class LabelKeys(NamedTuple):
    """The fields that the user named. Without one, the usual names are tried."""

    energy: str | None = None
    forces: str | None = None
    stress: str | None = None


USUAL_KEYS = LabelKeys()


class Labels(NamedTuple):
    """A structure's labels, in eV and Å with ASE's signs. Each is None if there is none that can be used."""

    energy: float | None
    forces: np.ndarray | None
    stress: np.ndarray | None
    """In Voigt order."""
    fields: dict[str, str]
    """For each quantity that has a label, the name of the field that holds it."""
    notes: list[str]
    """Which fields were not used, and why. The texts name no structure, so that equal ones can be counted."""
    problems: list[str]
    """Why a label that was meant to be used could not be trusted."""


class _Field(NamedTuple):
    name: str
    """The field's name in the user's input, which messages use."""
    stored: str
    """Its name in these atoms, which may have gained the prefix `input_`."""
    per_atom: bool
    parsed: FieldName
    unit: tuple[str, ...] = ()
    """The words of the unit in the field's own name, as in `stress_GPa`."""
    units: tuple[str, ...] = ()
    """The fields that may state its unit, with the most specific first."""
    energy_units: tuple[str, ...] = ()
    """The fields that may state the energy's unit, which count if no field states this one's."""
    weights: tuple[str, ...] = ()


_Choice = tuple[list[_Field], list[_Field]]
"""The field that holds one quantity's label, or a stress and its virial; and the fields that only look like it."""


class _UnusableError(Exception):
    """A label is left out with a note. One that raises an `InputError` is left out with an error."""


def has_labels(atoms: Atoms) -> bool:
    """Whether any field is a label, or looks like one."""
    names = (*getattr(atoms.calc, "results", ()), *atoms.info, *atoms.arrays)
    return any(parse_name(name).role == "label" for name in names)


def labels_of(atoms: Atoms, keys: LabelKeys = USUAL_KEYS, is_output: bool = False) -> Labels:
    """Find the labels. With `is_output`, the atoms are a frame that `eval` wrote, and those of its input are found."""
    stores = dict(atoms.info), dict(atoms.arrays)
    for name, value in getattr(atoms.calc, "results", {}).items():
        stores[name in per_atom_properties][name] = value
    found: dict[str, Any] = dict.fromkeys(_KINDS)
    fields, notes, problems = dict[str, str](), list[str](), list[str]()
    for quantity, (used, others) in _choices(tuple(stores[0]), tuple(stores[1]), keys, is_output).items():
        if not used and (key := getattr(keys, quantity)):
            notes.append(f"there is no field {key}, which --{quantity}-key names")
        usable = []
        for field in used:
            try:
                usable.append(_converted(quantity, field, stores, atoms))
                fields.setdefault(quantity, field.stored)
            except (_UnusableError, InputError) as error:
                (problems if isinstance(error, InputError) else notes).append(f"{field.name} is left out: {error}")
        if len(usable) == 2 and _contradict(*usable):
            problems.append(
                f"{used[0].name} contradicts {used[1].name}, which should be minus the stress times the volume; "
                "both are left out until --stress-key picks one"
            )
            del fields[quantity]
        elif usable:
            found[quantity] = usable[0]
        for field in others:
            values = _shaped(quantity, stores[field.per_atom][field.stored], len(atoms))
            if values is not None and not (usable and np.array_equal(values, usable[0])):
                notes.append(f"{field.name} looks like a label and is not used; --{quantity}-key {field.name} picks it")
    energy = None if found["energy"] is None else float(found["energy"])
    return Labels(energy, found["forces"], found["stress"], fields, notes, problems)


def _shaped(quantity: str, value: Any, atom_count: int) -> np.ndarray | None:
    if (values := as_numbers(value)) is None:
        return None
    if quantity == "energy":
        return values.reshape(()) if values.size == 1 else None
    if quantity == "forces":
        return values.reshape(-1, 3) if values.shape in ((atom_count, 3), (3 * atom_count,)) else None
    if values.shape in ((9,), (3, 3)):
        return full_3x3_to_voigt_6_stress(values.reshape(3, 3))
    return values if values.shape == (6,) else None


def _converted(quantity: str, field: _Field, stores: tuple[Mapping[str, Any], ...], atoms: Atoms) -> np.ndarray:
    info = stores[0]
    for weight in field.weights:
        if isinstance(info[weight], bool | np.bool_) and not info[weight]:
            raise _UnusableError(f"{weight} is false")
        if (values := as_numbers(info[weight])) is not None and not values.any():
            raise _UnusableError(f"{weight} is 0")
    if (values := _shaped(quantity, stores[field.per_atom][field.stored], len(atoms))) is None:
        raise _UnusableError(f"it is not {_SHAPES[quantity]}")
    if not np.isfinite(values).all():
        raise _UnusableError("it is not finite")
    scale = _unit_factor(field, info, len(atoms))
    if quantity == "stress":
        if not (volume := atoms.cell.volume):
            raise _UnusableError("the cell has no volume")
        scale /= -volume if field.parsed.kind == "virial" else 1
    return values * (-scale if field.parsed.kind == "grad" else scale)


def _unit_factor(field: _Field, info: Mapping[str, Any], atom_count: int) -> float:
    kind, words, statement, is_settled = field.parsed.kind, field.unit, "the unit in its name", True
    for name in () if words else (*field.units, *field.energy_units):
        is_pressure = kind == "stress" and names_pressure(info[name])
        if name in field.units or is_pressure or names_other_energy(info[name]):
            words, statement = unit_words(info[name]), f"{name.replace(PREFIX, '')}={info[name]}"
            # Beside an energy in hartree, forces may be per bohr or per Å.
            is_energy = kind == "energy" or (kind == "virial" and "atom" not in words)
            is_settled = name in field.units or is_pressure or is_energy
            break
    is_per_atom = kind in ("energy", "virial") and ("atom" in words or "per_atom" in field.parsed.tail)
    size = conversion_factor(tuple(word for word in words if word != "atom" or not is_per_atom), kind) if words else 1.0
    if size is None or not is_settled:
        remedy = f"state them as in {kind}_unit={_EXAMPLES[kind]}"
        raise InputError(f"{statement} does not settle its unit and sign; {remedy}")
    return size * (atom_count if is_per_atom else 1)


def _contradict(first: np.ndarray, second: np.ndarray) -> bool:
    return abs(first - second).max() > _STRESS_GAP * max(abs(first).max(), abs(second).max()) + _STRESS_ROUNDING


@lru_cache(maxsize=256)
def _choices(info: tuple[str, ...], columns: tuple[str, ...], keys: LabelKeys, is_output: bool) -> dict[str, _Choice]:
    """Choose each quantity's fields by name alone. It is cached, since a file's frames mostly have the same names."""
    fields = [*_fields(info, False, is_output), *_fields(columns, True, is_output)]
    names = {field.name for field in fields}
    # In a file that tripet wrote, `stress` is the model's and `virial` an older label, so the two need not agree.
    is_ours = {f"{PREFIX}source_index" if is_output else "source_index", "energies"} <= names
    choices = {}
    for (quantity, kinds), key in zip(_KINDS.items(), keys, strict=True):
        # If a per-atom and a per-structure field share a name, forces prefer the first, and the others the second.
        ordered = fields[:: -1 if quantity == "forces" else 1]
        alike = [f for f in ordered if f.parsed.role == "label" and f.parsed.kind in kinds]
        alike = [f for f in alike if quantity == "forces" or not f.per_atom]
        if key:
            used = ([f for f in ordered if f.name == key] or [f for f in ordered if f.stored == key])[:1]
        else:
            usual = [f for f in alike if f.parsed.source is not None and not f.name.startswith(PREFIX)]
            used = sorted(usual, key=lambda f: _rank(f, quantity))[:1]
            if used and used[0].parsed.kind == "stress" and not (is_ours and used[0].name == "stress"):
                used += [f for f in usual if (f.parsed.kind, f.parsed.source) == ("virial", used[0].parsed.source)][:1]
        others = [field for field in alike if field not in used]
        choices[quantity] = [_with_units(field, kinds, info, columns) for field in used], others
    return choices


def _fields(names: tuple[str, ...], per_atom: bool, is_output: bool) -> list[_Field]:
    """Give each field its name in the input, so that the latest `input_energy` is `energy` again if that is free."""
    own = ("energy", "forces", "stress", "energies")
    stored = {name: name for name in names if isinstance(name, str) and not (is_output and name in own)}
    for plain in (*own, "free_energy", "virial"):
        if plain not in stored and (renamed := _prefixed_names(plain, stored)):
            stored[plain] = stored.pop(renamed[0])
    return [_Field(name, place, per_atom, parse_name(place)) for name, place in stored.items()]


def _prefixed_names(plain: str, names: Iterable[str]) -> list[str]:
    """The names that `eval` has given to fields called `plain`, such as `input_energy`, with the newest first."""
    return sorted((name for name in names if str(name).replace(PREFIX, "") == plain), key=len, reverse=True)


def _rank(field: _Field, quantity: str) -> tuple[Any, ...]:
    _, stem, _, kind, source, _ = field.parsed
    return _SOURCES.index(source or ""), kind == "virial", "free" in stem, field.name != quantity, field.name


def _with_units(field: _Field, kinds: tuple[str, ...], info: tuple[str, ...], columns: tuple[str, ...]) -> _Field:
    """Complete a field with the names of those that state its unit and its weight."""
    parsed = field.parsed if field.parsed.kind in kinds else field.parsed._replace(kind=kinds[0])
    # Each `eval` adds a result in eV, and a prefix to the unit fields. So a result from `age` runs ago is in the
    # units of the fields that have at most `age` prefixes.
    plain, age = field.stored.replace(PREFIX, ""), len(info)
    if plain in _KINDS:
        renamed = _prefixed_names(plain, columns if field.per_atom else info)
        age = 0 if field.stored == plain else 1 + renamed.index(field.stored)

    def fields_with(role: str, *stems: str) -> tuple[str, ...]:
        names = [name for name in info if parse_name(name).role == role and parse_name(name).prefixes <= age]
        return tuple(name for stem in stems for name in names if parse_name(name).stem == stem)

    own = (parsed.stem, parsed.kind, "force") if parsed.kind == "grad" else (parsed.stem, parsed.kind)
    units, unit = fields_with("unit", *own), unit_in_name(parsed.tail)
    energy_units = fields_with("unit", f"{parsed.source}_energy" if parsed.source else "energy", "energy", "")
    weights = (fields_with("weight", *own) or fields_with("weight", kinds[0])) + fields_with("weight", "")
    return field._replace(parsed=parsed, unit=unit, units=units, energy_units=energy_units, weights=weights)
