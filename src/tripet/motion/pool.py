"""Feed structures to the device and take their results back, while it computes or relaxes them a batch at a time."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from ase import Atoms

from tripet.engine.potential import Potential
from tripet.errors import OutOfMemoryError
from tripet.host_memory import is_allocation_failure
from tripet.motion.algebra import download
from tripet.motion.host import HostConstraints
from tripet.motion.relaxation import Relaxation, SinglePoint
from tripet.motion.residents import Residents, Room
from tripet.motion.results import extras_of
from tripet.motion.settings import RelaxSettings
from tripet.motion.systems import system_of, table_of
from tripet.motion.table import NOTHING, Table

MOST_BATCH_ATOMS = 16_384
"""Enough to fill a GPU. A larger batch would leave more of it idle at the end of a job."""

_ROUND_STEPS = 8
_ROUND_ATOMS = 2**19
"""Large structures have shorter rounds, so that a signal does not wait long."""
_RESERVE = 1.5
"""The device holds this many batches, so that it has replacements for those that finish during a round."""


class Harvest(NamedTuple):
    results: Table
    """Of the structures that have finished, by their `index`."""
    problems: dict[int, str]
    """Why others have none."""


class Pool:
    """A round is `admit`, `start`, `wait` and `collect`. On a GPU the host is free until `wait`, and may `add`.

    Without settings, each structure gets one force call.
    """

    def __init__(self, potential: Potential, settings: RelaxSettings | None) -> None:
        self._potential, self._settings = potential, settings
        self._limit = self._full_limit = max(min(potential.batch_atoms, MOST_BATCH_ATOMS), 1)
        self._waiting: deque[Table] = deque()
        self._hosted: dict[int, Atoms] = {}
        self._residents: Residents | None = None
        self._staying = np.zeros(0, dtype=np.int64)
        self._host: HostConstraints | None = None
        self._shortage: str | None = None
        self._refused: dict[int, str] = {}
        self._is_running = self._broke_off = False

    @property
    def load(self) -> int:
        """The atoms that it holds. A structure with none counts as one."""
        held = [table.sizes for table in self._waiting]
        if self._residents:
            held.append(self._residents.roster.sizes[self._staying])
        return len(self._refused) + sum(int(np.maximum(sizes, 1).sum()) for sizes in held)

    @property
    def appetite(self) -> int:
        """The load with which it will not run short in the next round. The first one waits for no more than fits."""
        return (2 if self._residents else 1) * self._capacity + 1

    def add(self, starts: Table, structures: Sequence[Atoms]) -> None:
        """`starts` has an `index` for each structure, and what `single_point_start` or `relaxation_start` gives.

        `structures` may be empty, if none is `hosted` and the model takes no charge or spin.
        """
        self._waiting.append(table_of(structures).updated(starts) if structures else starts)
        for place in np.flatnonzero(starts.per_structure.get("hosted", ())).tolist():
            self._hosted[starts.per_structure["index"][place]] = structures[place]

    def admit(self) -> None:
        """Give the places of the finished structures to those that wait."""
        residents, staying = self._residents, self._staying
        held = residents.roster.sizes[staying] if residents else staying
        newcomers = self._take_waiting(held)
        sizes = np.append(held, newcomers.sizes)
        if not len(sizes):
            return
        if not (residents and self._suits(residents.room, sizes)):
            newcomers = Table.join([residents.read(staying), newcomers]) if residents else newcomers
            del residents
            self._vacate()
            with self._noting_shortage():
                return self._build(newcomers)
            self._back_off(newcomers, self._room_for(sizes))
        elif len(staying) < len(residents.roster.sizes) or len(newcomers.sizes):
            self._rearrange(residents, newcomers)

    def start(self, should_stop: Callable[[], object] = bool) -> None:
        """`should_stop` is asked between steps, where the host takes them."""
        if not ((residents := self._residents) and len(self._staying)):
            return
        self._is_running = True
        steps = int(np.clip(_ROUND_ATOMS // residents.room.batch_atoms, 1, _ROUND_STEPS)) if self._settings else 1
        with self._noting_shortage():
            if residents.device.type == "cuda" and not self._host:
                return self._loop.start(steps)
            for _ in range(steps):
                if self._host:
                    self._method.step(lambda: self._potential.compute(residents.system))
                    residents.finished[list(self._host.problems)] = True
                else:
                    self._loop.run(1)
                if should_stop() or residents.finished.all():
                    break

    def wait(self) -> None:
        if self._is_running:
            with self._noting_shortage():
                self._loop.wait()

    def collect(self) -> Harvest:
        residents = self._residents
        if not (residents and self._is_running):
            return Harvest(NOTHING, self._take_refused())
        self._is_running, indices = False, residents.roster.per_structure["index"]
        status = download({"finished": residents.finished[: len(indices)], "flags": residents.flags[: len(indices)]})
        flagged = np.flatnonzero(status["flags"]).tolist()
        problems = {place: self._explain(place, status["flags"][place]) for place in flagged}
        problems |= self._host.problems if self._host else {}
        status["finished"][list(problems)] = True
        self._staying, done = np.flatnonzero(~status["finished"]), np.flatnonzero(status["finished"])
        results = residents.read(np.setdiff1d(done, list(problems)) if problems else done, self._method.results)
        if self._shortage:
            unfinished = residents.read(self._staying)
            if self._broke_off:
                # The step may be half taken, so the optimiser begins anew from where the structure is.
                unfinished.per_structure.pop("calls", None)
            self._back_off(unfinished, residents.room)
        for index in indices[done] if self._hosted else ():
            self._hosted.pop(index, None)
        return Harvest(results, {int(indices[at]): why for at, why in problems.items()} | self._take_refused())

    def under_way(self, *names: str) -> Table:
        """After `collect`: these columns of the unfinished residents, or else all that their steps have changed."""
        if not (self._residents and self._settings):
            return NOTHING
        return self._residents.read(self._staying, names or self._residents.changing)

    @property
    def _capacity(self) -> int:
        return int(self._limit * (_RESERVE if self._settings else 1))

    def _take_waiting(self, held: np.ndarray) -> Table:
        """In order, as many as there is space for. One that is larger than a batch is on its own."""

        def weights(sizes: np.ndarray) -> np.ndarray:
            return np.where(sizes > self._limit, self._capacity, np.maximum(sizes, 1))

        space, taken = self._capacity - weights(held).sum(), [NOTHING]
        while self._waiting:
            table = self._waiting.popleft()
            needs = weights(table.sizes).cumsum()
            if (count := np.searchsorted(needs, space, side="right")) < len(needs):
                self._waiting.appendleft(table.take(np.arange(count, len(needs))))
                return Table.join([*taken, table.take(np.arange(count))])
            taken.append(table)
            space -= needs.max(initial=0)
        return Table.join(taken)

    def _suits(self, room: Room, sizes: np.ndarray) -> bool:
        atoms = max(sizes.sum(), 1)
        fits = atoms <= room.atoms and len(sizes) <= room.structures and sizes.max() <= room.batch_atoms
        # The last few of a large job may take thousands of steps, each of which pays for all the room.
        is_drained = self._settings and not self._waiting and 16 * atoms < room.atoms
        return fits and not is_drained and (room.batch_atoms <= self._limit or sizes.max() > self._limit)

    def _room_for(self, sizes: np.ndarray) -> Room:
        atoms, count = max(int(sizes.sum()), 1), len(sizes)
        if self._waiting and sizes.max() <= self._limit:
            atoms, count = max(self._capacity, atoms), count + count // 4 + 8
        return Room(max(min(self._limit, atoms), int(sizes.max()), 1), atoms, count)

    def _build(self, newcomers: Table) -> None:
        room, potential = self._room_for(newcomers.sizes), self._potential
        self._residents = residents = Residents(room, potential.device, extras_of(potential))
        self._method = Relaxation(residents, self._settings) if self._settings else SinglePoint(residents)
        self._rearrange(residents, newcomers)
        residents.gather()  # The loop fits its room for pairs and edges to the system that it finds.
        self._loop = potential.loop(residents.system, self._method.step, list(residents.changing.values()))

    def _rearrange(self, residents: Residents, newcomers: Table) -> None:
        residents.rearrange(self._staying, newcomers)
        self._staying = np.arange(len(residents.roster.sizes))
        indices = enumerate(residents.roster.per_structure["index"] if self._hosted else ())
        hosted = {place: self._hosted[index] for place, index in indices if index in self._hosted}
        self._host = HostConstraints(residents.roster, hosted) if hosted else None
        self._method.rearrange(self._host)

    def _vacate(self) -> None:
        """Give back the device's memory, before more is asked for."""
        self._residents, self._host, self._staying = None, None, self._staying[:0]
        for name in ("_method", "_loop"):
            vars(self).pop(name, None)

    def _back_off(self, unfinished: Table, room: Room) -> None:
        """After running out of memory. Halving bounds the repeated work, and ends with the one at fault on its own."""
        if len(unfinished.sizes) == 1 and room.atoms <= max(unfinished.atom_count, 1):
            self._refused[unfinished.indices[0]], self._limit = str(self._shortage), self._full_limit
            self._hosted.pop(unfinished.indices[0], None)
        else:
            self._waiting.appendleft(unfinished)
            self._limit = max(room.batch_atoms // 2, 1)
        self._shortage = None
        self._vacate()

    def _take_refused(self) -> dict[int, str]:
        refused, self._refused = self._refused, {}
        return refused

    def _explain(self, place: int, flags: int) -> str:
        assert self._residents
        system = system_of(self._residents.read(np.array([place])), self._potential.device)
        return self._potential.explain(system, 0, int(flags))

    @contextmanager
    def _noting_shortage(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._broke_off = not isinstance(error, OutOfMemoryError)
            if self._broke_off and not is_allocation_failure(error):
                raise
            self._shortage = f"out of memory on {self._potential.device}" if self._broke_off else str(error)
