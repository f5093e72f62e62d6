"""The host's work on each structure, before and after the device's. Workers run it, so it must not import torch."""

import pickle
from collections.abc import Iterable, Iterator, Sized
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import numpy as np
from ase import Atoms

from tripet.errors import InputError
from tripet.files.labels.rule import LabelKeys, has_labels
from tripet.files.reading.inputs import Origin
from tripet.files.reading.needs import Need, needs_of_motion
from tripet.files.reading.structures import Entry, parse
from tripet.files.writing.frames import Frame, drop_fields, format_frame, without_labels
from tripet.motion.settings import RelaxSettings
from tripet.motion.starts import relaxation_start, single_point_start
from tripet.motion.table import NOTHING, Table
from tripet.structures.extras import PER_ATOM, PER_STRUCTURE, UNCERTAINTIES

T = TypeVar("T")

PARCEL_ATOMS = 2048


class Parcel(NamedTuple):
    """Some structures of a file, ready for the device. All is by their index in the file."""

    starts: Table
    structures: dict[int, bytes]
    """Pickled, so that passing them on for formatting costs nothing."""
    problems: dict[int, str]
    elements: set[int]
    has_labels: bool


class Outcome(NamedTuple):
    """What became of one structure: a frame, or a problem."""

    frame: str
    problem: str
    fields: dict[str, Any]
    peak_uncertainty: float = 0.0
    """Of its atoms' energies."""


def in_parcels(entries: Iterable[tuple[int, T]], atoms: int) -> Iterator[dict[int, T]]:
    parcel: dict[int, T] = {}
    size = 0
    for index, entry in entries:
        parcel[index] = entry
        size += max(len(entry), 1) if isinstance(entry, Sized) else 1
        if size >= atoms:
            yield parcel
            parcel, size = {}, 0
    if parcel:
        yield parcel


def relax_defaults(non_conservative: bool | str) -> dict[str, Any]:
    """L-BFGS judges each step by the energy, of which direct forces are not the gradient."""
    return {"optimizer": "fire2"} if non_conservative else {}


def starts_of(settings: RelaxSettings | None, structures: dict[int, Atoms]) -> tuple[Table, dict[int, str]]:
    """The table that a pool takes, and the problems of the structures that are not in it."""
    tables, problems = [NOTHING], dict[int, str]()
    for index, atoms in structures.items():
        with _noting(problems, index):
            table = relaxation_start(atoms, settings) if settings else single_point_start(atoms)
            table.per_structure["index"] = np.array([index])
            tables.append(table)
    return Table.join(tables), problems


def prepare(settings: RelaxSettings | None, needs: Need, keys: LabelKeys, entries: dict[int, Entry]) -> Parcel:
    needs |= needs_of_motion(settings.cell) if settings else Need.NOTHING
    structures, unread, elements = {}, dict[int, str](), set()
    for index, entry in entries.items():
        with _noting(unread, index):
            structures[index] = atoms = parse(entry, needs)
            if settings:
                drop_fields(atoms, keys)
            elements.update(atoms.numbers.tolist())
    starts, problems = starts_of(settings, structures)
    pickled = {index: pickle.dumps(atoms, 5) for index, atoms in structures.items() if index not in problems}
    return Parcel(
        starts, pickled, unread | problems, elements, not settings and any(map(has_labels, structures.values()))
    )


def finished_frame(atoms: Atoms, result: Table, origin: Origin | None = None) -> Frame:
    """From the input and a pool's results for it."""
    own = {name: column[0] for name, column in result.per_structure.items()}
    results = {"energy": float(own["kept_energy"]), "forces": result.per_atom["kept_forces"]}
    results |= {"energies": result.per_atom["kept_energies"]}
    results |= {"stress": own["kept_stress"]} if own["kept_volumes"] else {}
    fields = {"source_index": int(own["index"]), **(origin._asdict() if origin else {})}
    if "converged" in own:
        atoms = _moved(atoms, result.per_atom["kept_positions"], own["kept_cells"])
        fields |= {name: own[name].item() for name in ("converged", "relax_steps", "fmax")}
    return _with_extras(atoms, results, fields, result, "kept_")


def finish(results: Table, structures: list[bytes], origins: dict[int, Origin]) -> dict[int, Outcome]:
    outcomes, problems = {}, dict[int, str]()
    for index, result, pickled in zip(results.indices, results.split(), structures, strict=True):
        with _noting(problems, index):
            frame = finished_frame(pickle.loads(pickled), result, origins[index])
            peak = frame.columns[UNCERTAINTIES].max(initial=0) if UNCERTAINTIES in frame.columns else 0
            outcomes[index] = Outcome(format_frame(frame), "", frame.fields, float(peak))
    return outcomes | failures(problems, origins)


def failures(problems: dict[int, str], origins: dict[int, Origin]) -> dict[int, Outcome]:
    return {index: Outcome("", problem, origins[index]._asdict()) for index, problem in problems.items()}


def trajectory_frame(start: Atoms, replica: Table, fields: dict[str, Any]) -> Frame:
    own = {name: column[0] for name, column in replica.per_structure.items()}
    atoms = _moved(start, replica.per_atom["positions"], own["cells"])
    atoms.set_array("momenta", replica.per_atom["momenta"], float, (3,))
    results = {"energy": float(own["energy"]), "forces": replica.per_atom["forces"]}
    results |= {"stress": own["stress"]} if own["has_volume"] else {}
    return _with_extras(atoms, results, fields, replica)


def _with_extras(
    atoms: Atoms, results: dict[str, Any], fields: dict[str, Any], table: Table, prefix: str = ""
) -> Frame:
    """`prefix` is that of the extras' columns in the table."""
    per_atom, own = table
    fields = fields | {name: float(own[prefix + name][0]) for name in PER_STRUCTURE if prefix + name in own}
    return Frame(
        atoms, results, fields, {name: per_atom[prefix + name] for name in PER_ATOM if prefix + name in per_atom}
    )


def _moved(atoms: Atoms, positions: np.ndarray, cell: np.ndarray) -> Atoms:
    atoms = without_labels(atoms)
    atoms.positions, atoms.cell.array[:] = positions, cell
    return atoms


@contextmanager
def _noting(problems: dict[int, str], index: int) -> Iterator[None]:
    """Whatever one structure raises, the others go on."""
    try:
        yield
    except Exception as error:
        problems[index] = str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
