"""Output files that only grow, kept in step with their restart file."""

import os
import sys
import time
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from io import BytesIO, FileIO
from pathlib import Path
from typing import Any, NamedTuple

from tripet.errors import InputError
from tripet.files.restarts.leftovers import refuse_leftovers, replicas_beside, trajectory_paths
from tripet.files.restarts.migrations import removed_empty_output
from tripet.files.restarts.restart import LOG, Restart, restart_path_of

_HASHED = {
    "input": "different; the files, their contents, their order and the frames picked with @ must all be the same",
    "model": "one with other weights",
}
"""How to say that these settings differ, since their hashes would tell a user nothing."""


class Stream(NamedTuple):
    """One of a run's files."""

    path: Path
    is_ours: Callable[[dict[str, Any] | None, Iterable[bytes]], bool]
    """It takes the saved state and the lines that follow the save, and says whether the run wrote them."""


@dataclass(frozen=True)
class Destination:
    """Where a run writes, and what it may do to files that are there."""

    path: Path
    inputs: Callable[[], Iterable[Path]]
    overwrite: bool
    resume: bool
    save_seconds: float
    derived: Sequence[Path] = ()
    """What is made from the finished output, such as a table. With `overwrite`, these go with the old output."""
    is_table: bool = False

    @property
    def restart_path(self) -> Path:
        return restart_path_of(self.path)

    def check(self, *others: Path) -> None:
        """Refuse, before any work is done, to write the output or these other files where that is not safe."""
        if self.is_table and self.path.suffix.lower() != ".csv":
            raise InputError(f"the output is a table, so its name must end in .csv, unlike {self.path}")
        if not self.is_table and self.path.suffix.lower() not in (".xyz", ".extxyz"):
            raise InputError(f"the output is extended XYZ, so its name must end in .xyz or .extxyz, unlike {self.path}")
        for path in (self.path, *others, self.restart_path):
            if not path.parent.is_dir():
                raise InputError(f"cannot write {path}: there is no folder {path.parent}")
            if path.is_dir():
                raise InputError(f"cannot write {path}: it is a folder")
            if path.exists() and any(read.exists() and path.samefile(read) for read in self.inputs()):
                raise InputError(f"{path} is an input, and is never overwritten; choose another output")
        for path in (self.path, *others):
            # An empty output with a restart file is a relaxation under way.
            if path.exists() and (path.stat().st_size or self.restart_path.exists()):
                self._require_permission(path)

    def check_folder(self, folder: Path) -> None:
        """Do the same for a folder that the run will fill."""
        if not (folder if folder.exists() else folder.parent).is_dir():
            raise InputError(f"cannot write into {folder}: it is a file, or there is no folder {folder.parent}")
        if folder.exists():
            if any(read.exists() and folder.samefile(read.resolve().parent) for read in self.inputs()):
                raise InputError(f"{folder} holds an input, which is never overwritten; choose another folder")
            if any(folder.iterdir()):
                self._require_permission(folder)

    def _require_permission(self, path: Path) -> None:
        if not (self.overwrite or self.resume):
            raise InputError(f"{path} exists; pass --overwrite to replace it or --resume to continue it")
        if not (self.overwrite or self.restart_path.exists()):
            raise InputError(f"cannot resume {path}: {self.restart_path} is missing")

    def _leftovers(self, paths: list[Path], is_dynamics: bool) -> list[Path]:
        """Find the trajectories of an earlier run to this output, other than `paths`."""
        earlier, ours = {self.path}, set(paths)
        try:
            if self.restart_path.exists():
                count = len(Restart.read(self.restart_path).streams.keys() - {LOG})
                earlier.update(trajectory_paths(self.path, count).values())
        except InputError:
            if not self.overwrite:
                raise
        if is_dynamics:
            earlier.update(replicas_beside(self.path, ours | earlier))
        return sorted(path for path in earlier - ours if path.exists())

    def _check_owners(self, paths: list[Path]) -> None:
        """`--overwrite` permits replacing the run that it names, and no other."""
        for path in paths:
            if path != self.path and path.exists() and restart_path_of(path).exists():
                raise InputError(f"{path} is another run's output; move it away, or choose another output")

    @contextmanager
    def open(
        self, settings: dict[str, Any], streams: Mapping[str, Stream], given: Collection[str] = ()
    ) -> Iterator["Output"]:
        """`given` names the settings that the user chose. The first stream's file holds the lock."""
        paths = [stream.path for stream in streams.values()]
        is_dynamics = settings.get("command") == "md"
        if not (self.overwrite or self.resume):
            # Neither option would help with these, so they are named before `check` recommends one.
            refuse_leftovers(self._leftovers(paths, is_dynamics), "output")
        self.check(*paths)
        self._check_owners(paths)
        was_there = any(stream.path.exists() for name, stream in streams.items() if name != LOG)
        is_new, output = not paths[0].exists(), None
        with FileIO(str(paths[0]), "a") as file:
            _lock(file)
            try:
                output = Output(self, streams, settings)
                # This follows the lock, so that of two runs that start together, one sees the other's first file.
                leftovers = self._leftovers(paths, is_dynamics)
                if self.resume and self.restart_path.exists():
                    output.resume(was_there or removed_empty_output(self.restart_path), bool(leftovers), given)
                if output.resumed_state is None:
                    refuse_leftovers(leftovers, "output")
                yield output
            finally:
                if is_new and not (output and output.started):
                    file.close()
                    paths[0].unlink(missing_ok=True)


class Output:
    """Existing files stay untouched until the first `append` or `save`, so a run that cannot start loses nothing."""

    def __init__(self, destination: Destination, streams: Mapping[str, Stream], settings: dict[str, Any]) -> None:
        self._destination, self._streams = destination, streams
        self._restart = Restart(settings, streams={name: [0, 0] for name in streams})
        self._unsynced: set[str] = set()
        self.resumed_state: dict[str, Any] | None = None
        self.started, self._saved_at = False, time.monotonic()

    @property
    def save_is_due(self) -> bool:
        return time.monotonic() - self._saved_at >= self._destination.save_seconds

    def has_written(self, name: str) -> bool:
        return self._restart.streams[name][0] > 0

    def with_implied(self, settings: Any) -> Any:
        """A copy of this dataclass, with the values of the options that the restart file's release lacked."""
        implied = {name: self._restart.settings[name] for name in self._restart.implied if hasattr(settings, name)}
        return replace(settings, **implied)

    def append(self, name: str, text: str) -> None:
        """Write all the text or, if the disk fills, none of it. Resuming drops what came after the last `save`."""
        data, (size, crc32) = text.encode(), self._restart.streams[name]
        # The file is opened each time, because there may be more replicas than a process may have open files.
        with self._writing(name), FileIO(str(self._streams[name].path), "a") as file:
            rest = memoryview(data)
            while rest:
                rest = rest[file.write(rest) :]
        self._restart.streams[name] = [size + len(data), zlib.crc32(data, crc32)]
        self._unsynced.add(name)

    def save(self, state: dict[str, Any]) -> None:
        with self._writing(next(iter(self._streams))):
            # The frames must reach the disk before the restart file that vouches for them.
            while self._unsynced:
                with FileIO(str(self._streams[self._unsynced.pop()].path), "a") as file:
                    os.fsync(file.fileno())
            self._restart.state = state
            self._restart.write(self._destination.restart_path)
        self._saved_at = time.monotonic()

    def resume(self, was_there: bool, has_leftovers: bool, given: Collection[str]) -> None:
        """Go on from the restart file, unless the frames are gone. Never cut what the run did not write."""
        filled = [name for name, stream in self._streams.items() if stream.path.exists() and stream.path.stat().st_size]
        if not (was_there or filled or has_leftovers):
            return
        restart = Restart.read(self._destination.restart_path)
        had_frames = any(size for name, (size, _) in restart.streams.items() if name != LOG)
        is_gone = set(filled) <= {LOG} and (had_frames or not was_there) and not has_leftovers
        for name, value in () if is_gone else self._restart.settings.items():
            before = restart.settings.get(name, "not stated")
            if before != value and (name in given or name not in restart.implied):
                was = _HASHED.get(name, f"{before}, and is now {value}")
                raise InputError(f"cannot resume {self._destination.path}: its {name} was {was}")
        # A log may begin at any step.
        extents = {name: restart.streams.get(name, [0, 0]) for name in self._streams if name != LOG or LOG in filled}
        for name in filled if is_gone else extents:
            _check_stream(self._streams[name], extents[name], restart.state)
        if not is_gone:
            restart.streams = self._restart.streams | extents
            self._restart, self.resumed_state = restart, restart.state

    @contextmanager
    def _writing(self, name: str) -> Iterator[None]:
        try:
            if not self.started:
                self._restart.write(self._destination.restart_path)
                self.started = True
                for each in self._streams:
                    self._cut(each)
                if self._destination.overwrite:
                    for path in self._destination.derived:
                        path.unlink(missing_ok=True)
            yield
        except OSError as error:
            advice = "fix that"
            if self.started:
                advice += ", then continue with --resume"
                with suppress(OSError):
                    self._cut(name)
            raise OSError(f"cannot write {self._streams[name].path}: {error.strerror}; {advice}") from error

    def _cut(self, name: str) -> None:
        with suppress(FileNotFoundError):
            os.truncate(self._streams[name].path, self._restart.streams[name][0])


def _check_stream(stream: Stream, extent: list[int], state: dict[str, Any] | None) -> None:
    path, (size, saved_crc32) = stream.path, extent
    with path.open("rb") if path.exists() else BytesIO() as file:
        crc32, left = 0, size
        while block := file.read(min(left, 1 << 20)):
            crc32, left = zlib.crc32(block, crc32), left - len(block)
        if left or crc32 != saved_crc32:
            raise InputError(f"cannot resume {path}: it was changed or removed after its restart file was written")
        if not stream.is_ours(state, file):
            raise InputError(
                f"cannot resume {path}: what follows its first {size} bytes is not all from this run, and would be "
                "lost; move that to another file"
            )


def _lock(file: FileIO) -> None:
    """A requeued job may start while the first still runs. The lock ends with its process."""
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"another run is writing {file.name}") from None
        except OSError:
            pass  # Some cluster file systems have no locks.
