"""Find what an earlier run left where a new one will write, so that the files of two runs are never mixed."""

import glob
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from tripet.errors import InputError
from tripet.files.restarts.restart import OUTPUT, restart_path_of

_EXPORTED = re.compile(r"\d+-.*\.(?:cif|vasp)")
_REPLICA = re.compile(rb'\d+\n.* pbc="[TF ]+" energy=\S+ step=\d+ (?:.* )?replica=(\d+)\s')


def trajectory_paths(output: Path, count: int) -> dict[str, Path]:
    """By the names of their streams, in the replicas' order."""
    if count == 1:
        return {OUTPUT: output}
    return {str(index): output.with_stem(f"{output.stem}-{index:0{len(str(count - 1))}}") for index in range(count)}


def replicas_beside(output: Path, known: set[Path]) -> Iterator[Path]:
    """Other trajectories than `known` that replicas wrote for this output, whose restart file may be gone."""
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
    """Those of the files to be exported that are there already. Other exported files are refused."""
    old = sorted(path for path in folder.glob("*") if _EXPORTED.fullmatch(path.name) and path.is_file())
    # Only now, since the names take a pass over the inputs.
    new = {Path(name).stem if any_format else name for name in names} if old else set()
    refuse_leftovers([path for path in old if (path.stem if any_format else path.name) not in new], "export folder")
    return old


def refuse_leftovers(paths: Sequence[Path], option: str) -> None:
    if paths:
        others = f" and {len(paths) - 1:,} more" * (len(paths) > 1)
        raise InputError(
            f"an earlier run's files would be left among the new ones: {paths[0]}{others}; "
            f"move them away, or choose another {option}"
        )
