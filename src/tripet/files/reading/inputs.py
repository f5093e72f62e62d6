"""A command's inputs: files, folders of them, and ASE's `file@0:10`."""

import hashlib
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from tripet.errors import InputError
from tripet.files.reading.formats import is_named_as_structures
from tripet.files.reading.structures import CutShortError, Entry, count_entries, locate, read_entries
from tripet.files.restarts.restart import restart_path_of

_SELECTION = re.compile(r"(.+)@(-?\d+|(?:-?\d+)?(?::(?:-?\d+)?){1,2})", re.DOTALL)
_ALL = slice(None)
_OUTCAR = re.compile(r"(?i)outcar.*|[^.].*\.outcar(\.(gz|bz2|xz))?")
# File names that a spreadsheet would take for a formula, or a reader of extended XYZ for a number or a flag.
_NOT_TEXT = re.compile(r"(?is)[\s=+\-@].*|(?:[\d\s.,+\-_etf]|true|false|nan|inf(?:inity)?)+")


class Origin(NamedTuple):
    """Where a structure came from. The attributes are written to the output as fields of the same names."""

    source_file: str
    source_frame: int


class _File(NamedTuple):
    name: str
    frames: slice


class Inputs:
    """The structures of all input files, as one sequence. Among several files, a bad one is one bad structure."""

    def __init__(self, names: Sequence[str], output: Path | None = None) -> None:
        """`output` is the run's output file, which is not read as an input when it lies in an input folder."""
        self._files: list[_File] = []
        self.passed_over: list[str] = []
        """The files and inner folders, in the input folders, that are not read."""
        self.has_folder = False
        self._unread_outcars: list[str] = []
        for given in names:
            name, frames = _split(given)
            if Path(name).is_dir():
                self._add_folder(name, frames, output)
            else:
                locate(name)
                self._files.append(_File(name, frames))
        if self._unread_outcars:
            self._warn_of_outcars()
        self.is_one_whole_file = not self.has_folder and [file.frames for file in self._files] == [_ALL]

    def __iter__(self) -> Iterator[tuple[Origin, Entry]]:
        return chain.from_iterable(map(self._entries, self._files))

    def paths(self) -> Iterator[Path]:
        """Yield the input files that exist, which a broken link in a folder does not."""
        for file in self._files:
            with suppress(InputError):
                yield locate(file.name)

    def count(self) -> int:
        """Count the structures, good and bad, without parsing them where the format allows."""
        return sum(max(len(range(count_entries(name))[frames]), 1) for name, frames in self._files)

    def digest(self) -> str:
        """A hash of the files' contents and the chosen frames. For one whole file it is that file's SHA-256."""
        if self.is_one_whole_file:
            return _digest(self._files[0].name)
        whole = hashlib.sha256()
        for name, frames in self._files:
            whole.update(f"{frames.start}:{frames.stop}:{frames.step} ".encode())
            with suppress(OSError, InputError):
                whole.update(_digest(name).encode())
        return whole.hexdigest()

    def _add_folder(self, folder: str, frames: slice, output: Path | None) -> None:
        """Add the files that are named like structures or, if there are none, the OUTCARs at any depth."""
        self.has_folder = True
        own, structures, others = set(), list[str](), list[str]()
        if output and output.parent.is_dir() and output.parent.samefile(folder):
            restart = restart_path_of(output)
            if restart.exists() or (output.is_file() and not output.stat().st_size):
                own = {output.name, restart.name}
        for name in sorted({path.name for path in Path(folder).iterdir()} - own, key=_by_numbers):
            path = os.path.join(folder, name)  # noqa: PTH118, since a Path would intern every name.
            if name.startswith("."):
                continue
            (structures if is_named_as_structures(name) and not Path(path).is_dir() else others).append(path)
        if structures:
            # Only one level is searched, since an inner folder may be a huge tree that has nothing to do with the run.
            self._unread_outcars += [outcar for path in others for outcar in _outcars(path, at_any_depth=False)]
        else:
            outcars = {path: _outcars(path, at_any_depth=True) for path in others}
            structures, others = [*chain(*outcars.values())], [path for path in others if not outcars[path]]
        if not structures:
            raise InputError(
                f"the folder {folder} has no file that is named like a structure's (.cif, .xyz, POSCAR, OUTCAR, ...)"
            )
        self._files += [_File(path, frames) for path in structures]
        self.passed_over += others

    def _warn_of_outcars(self) -> None:
        named = {os.path.normpath(file.name) for file in self._files}
        if unread := [path for path in self._unread_outcars if os.path.normpath(path) not in named]:
            shown = f"{unread[0]} and {len(unread) - 1:,} more" if unread[1:] else unread[0]
            warnings.warn(
                f"passed over the steps and labels in {shown}, since a folder with other structure files does not "
                "stand for its OUTCARs; to read those, name them, as in runs/*/OUTCAR",
                stacklevel=1,
            )

    def _entries(self, file: _File) -> Iterator[tuple[Origin, Entry]]:
        label, frame = _as_text(file.name), 0
        try:
            for frame, entry in _selected(*file):
                yield Origin(label, frame), entry
        except InputError as error:
            if len(self._files) == 1:
                raise
            yield Origin(label, frame), error


def _outcars(path: str, at_any_depth: bool) -> list[str]:
    """The OUTCARs in the folder `path`, or `path` itself if it is one."""
    paths = [] if os.path.isdir(path) else [path]  # noqa: PTH112
    for folder, inner, names in os.walk(path):
        inner[:] = [name for name in inner if at_any_depth and not name.startswith(".")]
        paths += [f"{folder}{os.sep}{name}" for name in names]
    return sorted((path for path in paths if _OUTCAR.fullmatch(path.rpartition(os.sep)[2])), key=_by_numbers)


def _split(given: str) -> _File:
    """Split `name@frames`, unless the whole argument is the name of an existing file."""
    if os.path.lexists(given) or not (match := _SELECTION.fullmatch(given)):
        return _File(given, _ALL)
    numbers = [int(word) if word else None for word in match[2].split(":")]
    if len(numbers) == 1:
        return _File(match[1], slice(int(match[2]), int(match[2]) + 1 or None))
    if (frames := slice(*numbers)).step is not None and frames.step < 1:
        raise InputError(f"the step in {given} must be 1 or more")
    return _File(match[1], frames)


def _selected(name: str, frames: slice) -> Iterator[tuple[int, Entry]]:
    counts_back = min(frames.start or 0, frames.stop or 0) < 0
    wanted, is_empty = range(count_entries(name) if counts_back else 2**62)[frames], True
    # The range is zip's first argument, so that no frame beyond it is read.
    for frame, entry in zip(range(max(wanted.stop, 1)), read_entries(name), strict=False):
        if frame in wanted or isinstance(entry, CutShortError):
            is_empty = False
            yield frame, entry
    if is_empty:
        raise InputError(f"{name} has none of the frames that follow the @; they count from 0")


def _digest(name: str) -> str:
    with locate(name).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _by_numbers(name: str) -> tuple[str, str]:
    """A sort key that puts 2.cif before 10.cif."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name), name


def _as_text(name: str) -> str:
    """Put ./ before a name that would otherwise be read back as a number, a flag or a formula."""
    name = os.fsencode(name).decode(errors="replace")
    return f"./{name}" if _NOT_TEXT.fullmatch(name) else name
