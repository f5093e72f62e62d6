"""Read structures from a file, or by a built-in name."""

import io
import os
import re
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TypeAlias

import ase.io
from ase import Atoms
from ase.io.formats import UnknownFileTypeError, filetype, get_compression, get_ioformat, open_with_compression

from tripet.builtin import STRUCTURES
from tripet.errors import InputError
from tripet.files.elements import check_elements, check_text
from tripet.files.xyz import FrameText, split_frames

Source = str | os.PathLike[str]
Entry: TypeAlias = Atoms | FrameText | InputError
"""A structure, one not parsed yet, or why there is none."""

_FORMATS = {".xyz": "extxyz", ".extxyz": "extxyz", ".data": "lammps-data", ".lmp": "lammps-data"}


def read_structures(source: Source) -> Iterator[Atoms]:
    """Every frame, one at a time."""
    for index, entry in enumerate(read_entries(source)):
        with _blaming(f"{source}, structure {index}"):
            atoms = parse(entry)
        yield atoms


def read_structure(source: Source) -> Atoms:
    """The last frame."""
    ((index, entry),) = deque(enumerate(read_entries(source)), maxlen=1)
    with _blaming(f"{source}, structure {index}"):
        return parse(entry)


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
        yield InputError(f"{error}; nothing after this was read")
    if not started:
        raise InputError(f"{source} holds no structures")


def parse(entry: Entry) -> Atoms:
    if isinstance(entry, InputError):
        raise entry
    if isinstance(entry, Atoms):
        return entry
    with _blaming("cannot read the frame"):
        return entry.parse()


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
    name = str(path.absolute())
    kind = _format_of(name)
    if kind == "extxyz":
        with _open_text(name) as file:
            yield from split_frames(file)
        return
    for atoms in _read_with_ase(name, kind):
        try:
            check_elements(atoms, kind)
        except InputError as error:
            yield error
        else:
            yield atoms


def _format_of(name: str) -> str:
    plain = Path(get_compression(name)[0].lower())
    try:
        return _FORMATS.get(plain.suffix) or get_ioformat(filetype(name)).name
    except UnknownFileTypeError:
        if plain.stem == "data":
            return "lammps-data"
        raise InputError("its name does not tell its format (.xyz, .cif, .pdb, POSCAR, ...)") from None


def _read_with_ase(name: str, kind: str) -> Iterator[Atoms]:
    form = get_ioformat(kind)
    if kind != "cif" and (form.isbinary or not form.acceptsfd):
        yield from ase.io.iread(name, format=kind, do_not_split_by_at_sign=True)
        return
    with _open_text(name) as file:
        # LAMMPS names its units in the title, and velocities depend on them.
        units = re.search(r"units = (\w+)", file.readline()) if kind == "lammps-data" else None
        file.seek(0)
        check_text(file, kind)
        file.seek(0)
        text = io.BytesIO(file.read().encode()) if kind == "cif" else file
        frames = ase.io.iread(text, format=kind, **({"units": units[1]} if units else {}))
        yield from _mend_pdb(frames) if kind == "proteindatabank" else frames


def _mend_pdb(frames: Iterator[Atoms]) -> Iterator[Atoms]:
    """ASE makes an empty frame of the END after the last model, and a crystal of the 1 Å cell that means "none"."""
    for atoms in filter(len, frames):
        if atoms.cell.lengths().round(3).tolist() == [1, 1, 1]:
            atoms.cell, atoms.pbc = None, False
        yield atoms


def _open_text(name: str) -> IO[str]:
    return io.TextIOWrapper(open_with_compression(name, "rb"), encoding="utf-8-sig", errors="backslashreplace")


@contextmanager
def _blaming(subject: str) -> Iterator[None]:
    """ASE's parsers raise every kind of exception on a bad file."""
    try:
        yield
    except (InputError, OSError) as error:
        raise InputError(f"{subject}: {error}") from None
    except KeyError as error:
        raise InputError(f"{subject}: unknown element or missing entry {error}") from error
    except Exception as error:
        is_cut_short = isinstance(error.__cause__ or error, StopIteration)
        detail = "it ends too early" if is_cut_short else str(error) or type(error).__name__
        raise InputError(f"{subject}: malformed ({detail})") from error
