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
from tripet.files.reading.charge import adopt_charge_and_spin
from tripet.files.reading.formats import read_records
from tripet.files.reading.formats.xyz import FrameText
from tripet.files.reading.momenta import adopt_columns
from tripet.files.reading.needs import Need, refuse_doubts
from tripet.files.reading.overlaps import refuse_overlaps

Source = str | os.PathLike[str]
Entry: TypeAlias = Atoms | FrameText | InputError
"""A structure, one not parsed yet, or why there is none. Only `parse` makes it fit to use."""


class CutShortError(InputError):
    """A file cannot be followed to its end."""


def read_structures(source: Source, needs: Need = Need.GEOMETRY) -> Iterator[Atoms]:
    """Every frame, one at a time."""
    for index, entry in enumerate(read_entries(source)):
        yield parse_frame(source, index, entry, needs)


def read_structure(source: Source, needs: Need = Need.GEOMETRY) -> Atoms:
    """The last frame."""
    ((index, entry),) = deque(enumerate(read_entries(source)), maxlen=1)
    return parse_frame(source, index, entry, needs)


def parse_frame(source: Source, index: int, entry: Entry, needs: Need) -> Atoms:
    """`parse`, with errors that say where the entry is."""
    with _blaming(f"{source}, structure {index}"):
        return parse(entry, needs)


def read_entries(source: Source) -> Iterator[Entry]:
    """At least one entry. Where a file cannot be followed to its end, the last entry is the reason."""
    path, started = locate(source), False
    try:
        with _blaming(f"cannot read {source}"):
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
    """As many as `read_entries` gives, and 1 for a file that cannot be read."""
    count = 0
    try:
        with _blaming():
            for _ in read_records(str(locate(source).absolute())):
                count += 1
    except InputError:
        count += 1
    return max(count, 1)


def parse(entry: Entry, needs: Need = Need.GEOMETRY) -> Atoms:
    """Refuses a structure whose file leaves one of `needs` in doubt."""
    if isinstance(entry, InputError):
        raise entry
    with _blaming():
        atoms = entry.parse() if isinstance(entry, FrameText) else entry
        adopt_columns(atoms)
        adopt_charge_and_spin(atoms)
        refuse_doubts(atoms, needs)
        if Need.GEOMETRY in needs:
            refuse_overlaps(atoms)
    return atoms


def locate(source: Source) -> Path:
    """A file of the user's comes before a built-in structure of the same name."""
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
            with _blaming():
                entry = record() if callable(record) else record
        except InputError as error:
            entry = error
        yield entry


@contextmanager
def _blaming(subject: str = "") -> Iterator[None]:
    """Parsers raise every kind of exception on a bad file."""
    prefix = subject and f"{subject}: "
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
