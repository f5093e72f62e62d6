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
from tripet.files.reading.requirements import Requirement, required_by_motion
from tripet.files.reading.structures import Entry, parse
from tripet.files.writing.frames import Frame, drop_fields, format_frame, without_labels
from tripet.motion.columns import Columns
from tripet.motion.settings import RelaxSettings
from tripet.motion.starts import relaxation_start, single_point_start
from tripet.structures.extras import PER_ATOM, PER_STRUCTURE, UNCERTAINTIES

T = TypeVar("T")

CHUNK_ATOMS = 2048


class Chunk(NamedTuple):
    """Consecutive structures of the input, ready for the device. The dictionaries' keys are their indices."""

    starts: Columns
    structures: dict[int, bytes]
    """They stay pickled, so that passing them on for formatting costs nothing."""
    problems: dict[int, str]
    elements: set[int]
    has_labels: bool


class Outcome(NamedTuple):
    """What became of one structure: a frame, or a problem."""

    frame: str
    problem: str
    fields: dict[str, Any]
    peak_uncertainty: float = 0.0
    """The largest uncertainty of its atoms' energies."""


def in_chunks(entries: Iterable[tuple[int, T]], atoms: int) -> Iterator[dict[int, T]]:
    chunk: dict[int, T] = {}
    size = 0
    for index, entry in entries:
        chunk[index] = entry
        size += max(len(entry), 1) if isinstance(entry, Sized) else 1
        if size >= atoms:
            yield chunk
            chunk, size = {}, 0
    if chunk:
        yield chunk


def relax_defaults(non_conservative: bool | str) -> dict[str, Any]:
    """Direct forces are not the energy's gradient, and L-BFGS judges its steps by the energy, so they use FIRE2."""
    return {"optimizer": "fire2"} if non_conservative else {}


def starts_of(settings: RelaxSettings | None, structures: dict[int, Atoms]) -> tuple[Columns, dict[int, str]]:
    """The columns that a pool takes, and why any of the structures are not among them."""
    parts, problems = [], dict[int, str]()
    for index, atoms in structures.items():
        with noting_problem(problems, index):
            columns = relaxation_start(atoms, settings) if settings else single_point_start(atoms)
            columns.per_structure["index"] = np.array([index])
            parts.append(columns)
    return Columns.join(parts), problems


def prepare(settings: RelaxSettings | None, required: Requirement, keys: LabelKeys, entries: dict[int, Entry]) -> Chunk:
    required |= required_by_motion(settings.cell) if settings else Requirement.NOTHING
    structures, unread, elements = {}, dict[int, str](), set()
    for index, entry in entries.items():
        with noting_problem(unread, index):
            structures[index] = atoms = parse(entry, required)
            if settings:
                drop_fields(atoms, keys)
            elements.update(atoms.numbers.tolist())
    starts, problems = starts_of(settings, structures)
    pickled = {index: pickle.dumps(atoms, 5) for index, atoms in structures.items() if index not in problems}
    is_labelled = not settings and any(map(has_labels, structures.values()))
    return Chunk(starts, pickled, unread | problems, elements, is_labelled)


def finished_frame(atoms: Atoms, result: Columns, origin: Origin | None = None) -> Frame:
    """Make a frame from an input structure and a pool's results for it."""
    own = {name: column[0] for name, column in result.per_structure.items()}
    fields = {"source_index": int(own["index"]), **(origin._asdict() if origin else {})}
    if "converged" in own:
        atoms = _moved(atoms, result["accepted_positions"], own["accepted_cells"])
        fields |= {name: own[name].item() for name in ("converged", "relax_steps", "fmax")}
    return _frame(atoms, result, fields, has_volume=own["volumes"])


def finish(results: Columns, structures: list[bytes], origins: dict[int, Origin]) -> dict[int, Outcome]:
    outcomes, problems = {}, dict[int, str]()
    for index, result, pickled in zip(results.indices, results.split(), structures, strict=True):
        with noting_problem(problems, index):
            frame = finished_frame(pickle.loads(pickled), result, origins[index])
            peak = frame.columns[UNCERTAINTIES].max(initial=0) if UNCERTAINTIES in frame.columns else 0
            outcomes[index] = Outcome(format_frame(frame), "", frame.fields, float(peak))
    return outcomes | failures(problems, origins)


def failures(problems: dict[int, str], origins: dict[int, Origin]) -> dict[int, Outcome]:
    return {index: Outcome("", problem, origins[index]._asdict()) for index, problem in problems.items()}


def trajectory_frame(start: Atoms, replica: Columns, fields: dict[str, Any]) -> Frame:
    atoms = _moved(start, replica["positions"], replica["cells"][0])
    atoms.set_array("momenta", replica["momenta"], float, (3,))
    return _frame(atoms, replica, fields, has_volume=replica["has_volume"][0])


def _frame(atoms: Atoms, columns: Columns, fields: dict[str, Any], has_volume: bool) -> Frame:
    per_atom, own = columns.per_atom, columns.per_structure
    results = {"energy": float(own["energy"][0])} | {n: per_atom[n] for n in ("forces", "energies") if n in per_atom}
    results |= {"stress": own["stress"][0]} if has_volume else {}
    fields = fields | {name: float(own[name][0]) for name in PER_STRUCTURE if name in own}
    return Frame(atoms, results, fields, {name: per_atom[name] for name in PER_ATOM if name in per_atom})


def _moved(atoms: Atoms, positions: np.ndarray, cell: np.ndarray) -> Atoms:
    atoms = without_labels(atoms)
    atoms.positions, atoms.cell.array[:] = positions, cell
    return atoms


@contextmanager
def noting_problem(problems: dict[int, str], index: int, *fatal: type[Exception]) -> Iterator[None]:
    """Turn whatever one structure raises, other than the `fatal` errors, into its problem, so that the others go on."""
    try:
        yield
    except fatal:
        raise
    except Exception as error:
        problems[index] = str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
