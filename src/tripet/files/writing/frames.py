"""Format a structure and its results as one frame of extended XYZ."""

import re
from collections.abc import Iterable
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from ase import Atoms
from ase.io.extxyz import key_val_dict_to_str, output_column_format, per_atom_properties
from ase.io.jsonio import encode
from ase.stress import voigt_6_to_full_3x3_stress

from tripet.constraints.freedom import MASKS, move_mask
from tripet.files.labels.names import PREFIX, PREFIXES, as_numbers, belongs_to_labels, is_common_unit
from tripet.files.reading.formats.xyz import CONSTRAINTS_KEY
from tripet.structures.extras import PER_ATOM, PER_STRUCTURE

# Names that a reader of the output would take for this frame's own results or geometry.
_RESERVED = ("energy", "free_energy", "energies", "forces", "stress", "Lattice", "Properties", "pbc", "move_mask")
_EXTRAS = {*PER_STRUCTURE, *PER_ATOM} - {"features"}
"""tripet's optional results. `features` may be the user's own field, so `_RUN_FIELDS` decides about that."""
_SOURCE_FIELDS = ("source_index", "source_file", "source_frame")
_WORD = re.compile(r"[\w./-]+")
_MD_FIELDS = ("step", "time", "replica", "kinetic_energy", "temperature")
"""The fields of a frame of `md` that stay true when `eval` computes the frame again with another model."""
_RUN_FIELDS = {
    ("converged", "relax_steps"): ("converged", "relax_steps", "fmax"),
    ("converged", "error"): ("converged", "error"),
    ("step", "kinetic_energy"): (*_MD_FIELDS, "features"),
    ("source_index",): ("features",),
    ("step", "conserved_energy"): ("conserved_energy", "pressure"),
}
"""What tripet's commands write. If a frame has all the fields in a key, those in its value are not the user's."""


class Frame(NamedTuple):
    atoms: Atoms
    results: dict[str, Any]
    """As an ASE calculator names them: `energy` and `forces`, and perhaps `energies` and `stress`. Or none."""
    fields: dict[str, Any]
    columns: dict[str, np.ndarray]
    """Further results for each atom."""


def without_labels(atoms: Atoms) -> Atoms:
    """A copy for `relax` or `md` to move, without the labels and results that describe the old geometry."""
    copy = atoms.copy()
    prefixes = {prefix for name in copy.info for prefix in PREFIXES.findall(str(name))}
    stale = {prefix + name for prefix in prefixes for name in _run_fields(copy, prefix)}
    for fields in (copy.info, copy.arrays):
        for name in [name for name, value in fields.items() if name in stale or _is_result(str(name), value)]:
            del fields[name]
    # After a chain of runs, keep only the source in the first file, and not those in between.
    for name in _SOURCE_FIELDS:
        if f"input_{name}" in copy.info:
            copy.info.pop(name, None)
    return copy


def drop_fields(atoms: Atoms, names: Iterable[str | None]) -> None:
    """Remove the fields that the user named as labels, such as with `--energy-key`."""
    for name in {*names} - {None, "numbers", "positions"}:
        atoms.info.pop(name, None)
        atoms.arrays.pop(name, None)


def _is_result(name: str, value: Any) -> bool:
    return PREFIXES.sub("", name) in _EXTRAS or belongs_to_labels(name, value)


def _run_fields(atoms: Atoms, prefix: str = "") -> set[str]:
    """The fields that an earlier command wrote and that now have `prefix`. They are returned without it."""
    added = (names for marks, names in _RUN_FIELDS.items() if all(prefix + mark in atoms.info for mark in marks))
    return set(chain.from_iterable(added))


def format_frames(frames: dict[str, Frame]) -> dict[str, str]:
    return {name: format_frame(frame) for name, frame in frames.items()}


def format_frame(frame: Frame) -> str:
    """Format one frame. ASE makes the header, but not the rows, because it rounds them to eight decimals."""
    atoms, results, fields, extras = frame
    earlier = _run_fields(atoms).difference(_MD_FIELDS)
    info, arrays = _input_fields(atoms, {*_RESERVED, *_EXTRAS, *earlier, *fields, *extras})
    info = {"energy": results["energy"], **fields, **info} if results else fields | info
    if "stress" in results:
        info["stress"] = voigt_6_to_full_3x3_stress(results["stress"])
    columns = {"symbols": np.array(atoms.get_chemical_symbols(), dtype=str), "positions": atoms.positions}
    columns |= arrays | {name: results[name] for name in ("forces", "energies") if name in results} | extras
    if not (movable := move_mask(atoms)).all():
        columns["move_mask"] = movable[:, 0] if (movable == movable[:, :1]).all() else movable
    if others := [c for c in atoms.constraints if not isinstance(c, MASKS)]:
        info[CONSTRAINTS_KEY] = encode([constraint.todict() for constraint in others])
    header, *_ = output_column_format(atoms, list(columns), columns, write_info=False)
    rows = map(" ".join, zip(*chain.from_iterable(map(_words, columns.values())), strict=True))
    return "\n".join([str(len(atoms)), " ".join([header, *map(_pair, info.items())]), *rows, ""])


def _input_fields(atoms: Atoms, ours: set[str]) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The input's fields and columns to carry over. Its labels, and any name in `ours`, get the prefix `input_`."""
    info = {PREFIX + name if is_common_unit(name, value) else name: value for name, value in atoms.info.items()}
    if "virial" in info:
        # ASE reads nothing but nine numbers under this name.
        if (virial := as_numbers(info["virial"])) is None or virial.shape not in ((6,), (9,), (3, 3)):
            ours = ours | {"virial"}
        else:
            info["virial"] = voigt_6_to_full_3x3_stress(virial) if virial.size == 6 else virial
    arrays = {name: array for name, array in atoms.arrays.items() if name not in ("numbers", "positions")}
    labels = getattr(atoms.calc, "results", {})
    taken = {*info, *arrays}

    def renamed(name: str) -> str:
        name = PREFIX + name
        return renamed(name) if name in taken else name

    for fields in (info, arrays):
        for name in sorted(ours & fields.keys()):
            fields[new_name := renamed(name)] = fields.pop(name)
            taken.add(new_name)
    # The calculator's labels are renamed last, so that they get the most prefixes. `labels_of` relies on that.
    for name, value in labels.items():
        fields = arrays if name in per_atom_properties else info
        fields[new_name := renamed(name)] = value
        taken.add(new_name)
    return info, {name: _as_column(array) for name, array in arrays.items()}


def _as_column(array: np.ndarray) -> np.ndarray:
    array = np.asarray(array)
    if array.ndim > 2:
        array = array.reshape(len(array), np.prod(array.shape[1:]))
    if array.dtype.kind in "OSU":
        # A blank or an empty word would shift the columns after it.
        words = [re.sub(r"\s+", "_", word.strip()) or "_" for word in array.astype(str).flat]
        return np.array(words, dtype=str).reshape(array.shape)
    return array.astype(np.int64) if array.dtype.kind == "u" else array


def _words(array: np.ndarray) -> list[list[str]]:
    """Format an array as a list of words for each column. `str` gives the shortest digits that read back exactly."""
    array = np.where(array, "T", "F") if array.dtype == bool else array
    return [list(map(str, column)) for column in np.atleast_2d(array.T).tolist()]


def _pair(item: tuple[str, Any]) -> str:
    """Format `key=value` as ASE does, but corrected where ASE's own reader would not get the value back."""
    key, value = item
    if (type(value) in (int, float) or (type(value) is str and _WORD.fullmatch(value))) and key.isidentifier():
        return f"{key}={value}"  # ASE would give the same, more slowly.
    if isinstance(value, dict | list | tuple) or (isinstance(value, str) and re.match(r"_JSON\s", value)):
        value = f"_JSON {encode(value)}"
    if isinstance(value, str):
        value = re.sub(r"\s", " ", value).replace("\\", "\\\\")
    pair = key_val_dict_to_str({key: value})
    # An empty value would swallow the next key.
    return f'{pair}" "' if pair.endswith("=") else pair
