"""Read structures from a file, or by a built-in name."""

import os
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeAlias

from ase import Atoms

from tripet.builtin import STRUCTURES
from tripet.errors import InputError
from tripet.files.reading.charge import standardise_charge_and_spin
from tripet.files.reading.formats import read_records
from tripet.files.reading.formats.xyz import FrameText
from tripet.files.reading.momenta import standardise_momenta
from tripet.files.reading.overlaps import refuse_overlaps
from tripet.files.reading.requirements import Requirement, raise_deferred_errors

Source = str | os.PathLike[str]
Entry: TypeAlias = Atoms | FrameText | InputError
"""A structure, the text of one, or the error in its place. Each must go through `parse` before it is used."""


class CutShortError(InputError):
    """A file breaks off or is corrupt, so that no later structure in it can be located."""


def read_structure(source: Source, required: Requirement = Requirement.GEOMETRY) -> Atoms:
    """Read the last frame of a file."""
    ((index, entry),) = deque(enumerate(read_entries(source)), maxlen=1)
    return parse_frame(source, index, entry, required)


def parse_frame(source: Source, index: int, entry: Entry, required: Requirement) -> Atoms:
    """Like `parse`, but an error names the file and the frame."""
    with _as_input_error(f"{source}, structure {index}"):
        return parse(entry, required)


def read_entries(source: Source) -> Iterator[Entry]:
    """Yield a file's entries, of which there is at least one. If the file breaks off, the last is a `CutShortError`."""
    path, started = locate(source), False
    try:
        with _as_input_error(f"cannot read {source}"):
            for entry in _entries(path):
                started = True
                yield entry
    except InputError as error:
        if not started:
            raise
        yield CutShortError(f"{error}; nothing after this was read")
    if not started:
        raise InputError(f"{source} holds no structures")


def count_entries(source: Source) -> int:
    """Count what `read_entries` would yield. A file that cannot be read counts as 1."""
    count = 0
    try:
        for _ in read_records(str(locate(source).absolute())):
            count += 1
    except Exception:  # Parsers raise every kind on a bad file.
        count += 1
    return max(count, 1)


def parse(entry: Entry, required: Requirement = Requirement.GEOMETRY) -> Atoms:
    """Make a checked structure of an entry, and raise an `InputError` if it does not meet what the job requires."""
    if isinstance(entry, InputError):
        raise entry
    with _as_input_error():
        atoms = entry.parse() if isinstance(entry, FrameText) else entry
        standardise_momenta(atoms)
        standardise_charge_and_spin(atoms)
        raise_deferred_errors(atoms, required)
        if Requirement.GEOMETRY in required:
            refuse_overlaps(atoms)
    return atoms


def locate(source: Source) -> Path:
    """Find a file, or else a built-in structure of that name."""
    path = Path(source)
    if path.is_file():
        return path
    if os.fspath(source) in STRUCTURES:
        return STRUCTURES[os.fspath(source)]
    raise InputError(f"{source} is not a file, nor a built-in structure ({', '.join(STRUCTURES)})")


def _entries(path: Path) -> Iterator[Entry]:
    if not path.stat().st_size:
        raise InputError("it is empty")
    for record in read_records(str(path.absolute())):
        try:
            with _as_input_error():
                entry = record() if callable(record) else record
        except InputError as error:
            entry = error
        yield entry


@contextmanager
def _as_input_error(subject: str = "") -> Iterator[None]:
    """Turn any exception into an `InputError` about `subject`, since parsers raise every kind on a bad file."""
    prefix = f"{subject}: " if subject else ""
    try:
        yield
    except (InputError, OSError) as error:
        raise InputError(f"{prefix}{error}") from None
    except KeyError as error:
        raise InputError(f"{prefix}unknown element or missing entry {error}") from error
    except Exception as error:
        is_cut_short = isinstance(error.__cause__ or error, StopIteration)
        detail = "it ends too early" if is_cut_short else " ".join(str(error).split()) or type(error).__name__
        raise InputError(f"{prefix}malformed ({detail})") from error
