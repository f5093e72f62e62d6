"""Recognise the files and frames that an earlier run left, so that two runs are never mixed and nothing else is cut."""

import glob
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

from tripet.errors import InputError
from tripet.files.restarts.restart import OUTPUT, restart_path_of

_EXPORTED = re.compile(r"\d+-.*\.(?:cif|vasp)")
# These patterns follow `format_frame`: its order of fields, and its rows without padding.
_HEADER = re.compile(rb' pbc="[TF ]+" energy=\S+ (?:step|source_index)=(\d+)\s')
_ROW = re.compile(rb"[A-Z][a-z]*(?: \S+){6,}\n")
_REPLICA = re.compile(rb'\d+\n.* pbc="[TF ]+" energy=\S+ step=\d+ (?:.* )?replica=(\d+)\s')


def trajectory_paths(output: Path, count: int) -> dict[str, Path]:
    """Each replica's file, in order, under the name that the restart file gives it."""
    if count == 1:
        return {OUTPUT: output}
    return {str(index): output.with_stem(f"{output.stem}-{index:0{len(str(count - 1))}}") for index in range(count)}


def replicas_beside(output: Path, known: set[Path]) -> Iterator[Path]:
    """Find trajectories of this output's replicas beyond those `known`, even if their restart file is gone."""
    for path in output.parent.glob(f"{glob.escape(output.stem)}-[0-9]*{output.suffix}"):
        number = path.stem.removeprefix(f"{output.stem}-")
        if path not in known and number.isdecimal() and path.is_file() and not restart_path_of(path).exists():
            with path.open("rb") as file:
                start = file.readline(100) + file.readline(1 << 16)
            # The first replica's file is empty while its run is starting.
            match = _REPLICA.match(start)
            if int(number) == (int(match[1]) if match else None if start else 0):
                yield path


def old_exports(folder: Path, names: Iterable[str], any_format: bool) -> list[Path]:
    """Find the exported files that this run will replace, and refuse a folder that holds any others."""
    old = sorted(path for path in folder.glob("*") if _EXPORTED.fullmatch(path.name) and path.is_file())
    # The names cost a pass over the inputs, so they are made only if there are old files.
    new = {Path(name).stem if any_format else name for name in names} if old else set()
    refuse_leftovers([path for path in old if (path.stem if any_format else path.name) not in new], "export folder")
    return old


def folder_beside(table: Path) -> Path:
    """Where `elastic`, `phonons` and `neb` keep each item's files."""
    return table.with_name(f"{table.stem}-files")


def item_files(folder: Path, suffixes: tuple[str, ...]) -> list[Path]:
    return sorted(path for path in folder.glob("[0-9]*-*") if path.name.endswith(suffixes) and path.is_file())


def refuse_leftovers(paths: Sequence[Path], option: str) -> None:
    if paths:
        others = f" and {len(paths) - 1:,} more" * (len(paths) > 1)
        raise InputError(
            f"an earlier run's files would be left among the new ones: {paths[0]}{others}; "
            f"move them away, or choose another {option}"
        )


def continues_frames(lines: Iterable[bytes], first: int, stride: float = math.inf) -> bool:
    """Whether tripet wrote these frames, with steps or indices that rise from `first` by at most `stride`.

    The last frame may be half written.
    """
    lines, last = (line for line in lines if line.endswith(b"\n")), first - 1
    for count in lines:
        if not count[:-1].isdigit():
            return False
        if (header := next(lines, None)) is None:
            break
        if not (match := _HEADER.search(header)) or not last < int(match[1]) <= last + 1 + stride:
            return False
        if not all(map(_ROW.fullmatch, islice(lines, int(count)))):
            return False
        last = int(match[1])
    return True
