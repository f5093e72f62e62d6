"""The one rule that finds a structure's reference energy, forces and stress. docs/labels.md states it for users."""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from ase import Atoms
from ase.io.extxyz import per_atom_properties
from ase.stress import full_3x3_to_voigt_6_stress

from tripet.files.labels.names import PREFIX, Name, as_numbers, read_name
from tripet.files.labels.units import names_other_energy, names_pressure, size_of, unit_in_name, words_of

_KINDS = {"energy": ("energy",), "forces": ("force", "grad"), "stress": ("stress", "virial")}
_SHAPES = {"energy": "one number", "forces": "three numbers for each atom", "stress": "six or nine numbers"}
_EXAMPLES = {"energy": "eV", "virial": "eV", "force": "eV/Ang", "grad": "eV/Ang", "stress": "eV/Ang^3"}
_SOURCES = ("ref", "dft", "")
_STRESS_GAP, _STRESS_ROUNDING = 0.02, 1e-4
"""A stress contradicts its virial if they differ by more than this share of the larger, plus this many eV/Å³."""


class LabelKeys(NamedTuple):
    """The fields that the user named. Without one, the usual names are tried."""

    energy: str | None = None
    forces: str | None = None
    stress: str | None = None


USUAL_KEYS = LabelKeys()


class Labels(NamedTuple):
    """In eV and Å, with ASE's signs. Each is None if the structure has none that can be used."""

    energy: float | None
    forces: np.ndarray | None
    stress: np.ndarray | None
    """In Voigt order."""
    fields: dict[str, str]
    """Where each of those was found."""
    notes: list[str]
    """What was passed over. Structures that are alike give the same words, so that they can be counted."""
    problems: list[str]
    """Why a label that was meant to be used could not be trusted."""


class _Field(NamedTuple):
    name: str
    """In the input."""
    stored: str
    """In the atoms at hand."""
    per_atom: bool
    read: Name
    unit: tuple[str, ...] = ()
    """What its name states."""
    units: tuple[str, ...] = ()
    """The fields that may state its unit, with the closest first."""
    energy_units: tuple[str, ...] = ()
    weights: tuple[str, ...] = ()


class _Choice(NamedTuple):
    """For one quantity, from the names alone."""

    used: list[_Field]
    """One field, or a stress and its virial."""
    others: list[_Field]


class _UnusableError(Exception):
    def __init__(self, reason: str, is_problem: bool = False) -> None:
        self.reason, self.is_problem = reason, is_problem


def has_labels(atoms: Atoms) -> bool:
    """Or anything that looks like one."""
    names = (*getattr(atoms.calc, "results", ()), *atoms.info, *atoms.arrays)
    return any(read_name(name).role == "label" for name in names)


def labels_of(atoms: Atoms, keys: LabelKeys = USUAL_KEYS, is_output: bool = False) -> Labels:
    """With `is_output`, the atoms are a frame that `eval` wrote, and the labels are those of its input."""
    homes = dict(atoms.info), dict(atoms.arrays)
    for name, value in getattr(atoms.calc, "results", {}).items():
        homes[name in per_atom_properties][name] = value
    found: dict[str, Any] = dict.fromkeys(_KINDS)
    fields, notes, problems = dict[str, str](), list[str](), list[str]()
    for quantity, (used, others) in _choices(tuple(homes[0]), tuple(homes[1]), keys, is_output).items():
        if not used and (key := getattr(keys, quantity)):
            notes.append(f"there is no field {key}, which --{quantity}-key names")
        sound = []
        for field in used:
            try:
                sound.append(_converted(quantity, field, homes, atoms))
                fields.setdefault(quantity, field.stored)
            except _UnusableError as error:
                (problems if error.is_problem else notes).append(f"{field.name} is left out: {error.reason}")
        if len(sound) == 2 and _contradict(*sound):
            problems.append(
                f"{used[0].name} contradicts {used[1].name}, which should be minus the stress times the volume; "
                "both are left out until --stress-key picks one"
            )
            del fields[quantity]
        elif sound:
            found[quantity] = sound[0]
        for field in others:
            values = _shaped(quantity, homes[field.per_atom][field.stored], len(atoms))
            if values is not None and not (sound and np.array_equal(values, sound[0])):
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


def _converted(quantity: str, field: _Field, homes: tuple[Mapping[str, Any], ...], atoms: Atoms) -> np.ndarray:
    info = homes[0]
    for weight in field.weights:
        if isinstance(info[weight], bool | np.bool_) and not info[weight]:
            raise _UnusableError(f"{weight} is false")
        if (values := as_numbers(info[weight])) is not None and not values.any():
            raise _UnusableError(f"{weight} is 0")
    if (values := _shaped(quantity, homes[field.per_atom][field.stored], len(atoms))) is None:
        raise _UnusableError(f"it is not {_SHAPES[quantity]}")
    if not np.isfinite(values).all():
        raise _UnusableError("it is not finite")
    scale = _unit_size(field, info, len(atoms))
    if quantity == "stress":
        if not (volume := atoms.cell.volume):
            raise _UnusableError("the cell has no volume")
        scale /= -volume if field.read.kind == "virial" else 1
    return values * (-scale if field.read.kind == "grad" else scale)


def _unit_size(field: _Field, info: Mapping[str, Any], atom_count: int) -> float:
    kind, words, statement = field.read.kind, field.unit, "the unit in its name"
    is_settled = True
    for name in () if words else (*field.units, *field.energy_units):
        is_pressure = kind == "stress" and names_pressure(info[name])
        if name in field.units or is_pressure or names_other_energy(info[name]):
            words, statement = words_of(info[name]), f"{name.replace(PREFIX, '')}={info[name]}"
            # Beside an energy in hartree, forces may be per bohr or per Å.
            is_energy = kind == "energy" or (kind == "virial" and "atom" not in words)
            is_settled = name in field.units or is_pressure or is_energy
            break
    is_per_atom = kind in ("energy", "virial") and ("atom" in words or "per_atom" in field.read.tail)
    size = size_of(tuple(word for word in words if word != "atom" or not is_per_atom), kind) if words else 1.0
    if size is None or not is_settled:
        raise _UnusableError(
            f"{statement} does not settle its unit and sign; state them as in {kind}_unit={_EXAMPLES[kind]}", True
        )
    return size * (atom_count if is_per_atom else 1)


def _contradict(first: np.ndarray, second: np.ndarray) -> bool:
    return abs(first - second).max() > _STRESS_GAP * max(abs(first).max(), abs(second).max()) + _STRESS_ROUNDING


@lru_cache(maxsize=256)
def _choices(info: tuple[str, ...], columns: tuple[str, ...], keys: LabelKeys, is_output: bool) -> dict[str, _Choice]:
    """All that follows from the names, which a file's frames mostly share."""
    fields = [*_fields(info, False, is_output), *_fields(columns, True, is_output)]
    names = {field.name for field in fields}
    # A virial beside a stress that tripet computed is an older label, and the two need not agree.
    is_ours = {PREFIX * is_output + "source_index", "energies"} <= names
    choices = {}
    for (quantity, kinds), key in zip(_KINDS.items(), keys, strict=True):
        # The column comes first for forces, and last for the others.
        ordered = fields[:: -1 if quantity == "forces" else 1]
        alike = [f for f in ordered if f.read.role == "label" and f.read.kind in kinds]
        alike = [f for f in alike if quantity == "forces" or not f.per_atom]
        if key:
            used = ([f for f in ordered if f.name == key] or [f for f in ordered if f.stored == key])[:1]
        else:
            usual = [f for f in alike if f.read.source is not None and not f.name.startswith(PREFIX)]
            used = sorted(usual, key=lambda f: _rank(f, quantity))[:1]
            if used and used[0].read.kind == "stress" and not (is_ours and used[0].name == "stress"):
                used += [f for f in usual if (f.read.kind, f.read.source) == ("virial", used[0].read.source)][:1]
        others = [field for field in alike if field not in used]
        choices[quantity] = _Choice([_described(field, kinds, info, columns) for field in used], others)
    return choices


def _fields(names: tuple[str, ...], per_atom: bool, is_output: bool) -> list[_Field]:
    """Where a result's plain name is free, or is the output's own, the newest that was renamed takes it back."""
    own = ("energy", "forces", "stress", "energies")
    stored = {name: name for name in names if isinstance(name, str) and not (is_output and name in own)}
    for plain in (*own, "free_energy", "virial"):
        if plain not in stored and (renamed := _generations(plain, stored)):
            stored[plain] = stored.pop(renamed[0])
    return [_Field(name, place, per_atom, read_name(place)) for name, place in stored.items()]


def _generations(plain: str, names: Iterable[str]) -> list[str]:
    """The names that commands have given to fields called `plain`, from the newest to the oldest."""
    return sorted((name for name in names if str(name).replace(PREFIX, "") == plain), key=len, reverse=True)


def _rank(field: _Field, quantity: str) -> tuple[Any, ...]:
    _, stem, _, kind, source, _ = field.read
    return _SOURCES.index(source or ""), kind == "virial", "free" in stem, field.name != quantity, field.name


def _described(field: _Field, kinds: tuple[str, ...], info: tuple[str, ...], columns: tuple[str, ...]) -> _Field:
    """With the fields that state its unit and its weight."""
    read = field.read if field.read.kind in kinds else field.read._replace(kind=kinds[0])
    # Each run of `eval` adds one result in eV and Å, and one prefix to the units that the older ones are in.
    plain = field.stored.replace(PREFIX, "")
    age = len(info)
    if plain in _KINDS:
        renamed = _generations(plain, columns if field.per_atom else info)
        age = 0 if field.stored == plain else 1 + renamed.index(field.stored)

    def stating(role: str, *stems: str) -> tuple[str, ...]:
        names = [name for name in info if read_name(name).role == role and read_name(name).prefixes <= age]
        return tuple(name for stem in stems for name in names if read_name(name).stem == stem)

    own = (read.stem, read.kind, *["force"] * (read.kind == "grad"))
    units = stating("unit", *own)
    weights = stating("weight", *own) or stating("weight", kinds[0])
    return field._replace(
        read=read,
        unit=unit_in_name(read.tail),
        units=units,
        energy_units=stating("unit", *[f"{read.source}_energy"] * bool(read.source), "energy", ""),
        weights=weights + stating("weight", ""),
    )
