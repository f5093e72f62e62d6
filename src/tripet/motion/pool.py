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
from tripet.motion.band import Band
from tripet.motion.columns import NOTHING, Columns
from tripet.motion.host import Loops
from tripet.motion.relaxation import Relaxation
from tripet.motion.settings import BandSettings, RelaxSettings
from tripet.motion.single_point import Capacity, SinglePoint
from tripet.motion.state import columns_of

_MOST_BATCH_ATOMS = 16_384
"""This fills a GPU. A larger batch would leave more of it idle at the end of a job."""
_ROUND_STEPS, _ROUND_ATOMS = 8, 2**19
"""The most steps in a round, and the most atoms over all its steps, so that a signal does not wait long."""
_RESERVE = 1.5
"""The device holds this many batches, so that it has replacements for the structures that finish during a round."""


class Finished(NamedTuple):
    results: Columns
    problems: dict[int, str]
    """By index: why the other structures that have finished have no results."""


class Pool:
    """It relaxes structures or bands or, without settings, gives each one force call.

    A round is `admit`, `start`, `wait` and `collect`. On a GPU the host is free until `wait`, and may `add`.
    """

    def __init__(self, potential: Potential, settings: RelaxSettings | None) -> None:
        self._potential, self._settings = potential, settings
        self._batch_atoms = self._full_batch_atoms = max(min(potential.batch_atoms, _MOST_BATCH_ATOMS), 1)
        self._waiting: deque[Columns] = deque()
        self._constrained: dict[int, Atoms] = {}
        self._method: SinglePoint | None = None
        self._staying = NOTHING.sizes
        """The places of the unfinished structures on the device."""
        self._shortage: str | None = None
        """The message of a failure to get memory that has not been dealt with yet."""
        self._problems: dict[int, str] = {}
        self._is_running = self._step_was_cut_short = False

    @property
    def load(self) -> int:
        """The number of atoms that it holds, on the device or waiting. An empty structure counts as one."""
        held = [self._staying_sizes, *(part.sizes for part in self._waiting)]
        return len(self._problems) + sum(int(np.maximum(sizes, 1).sum()) for sizes in held)

    @property
    def wanted_load(self) -> int:
        """Enough to refill the device after a round. Before the first round, it is only enough to fill it."""
        return (2 if self._method else 1) * self._held_atoms + 1

    def add(self, starts: Columns, structures: Sequence[Atoms]) -> None:
        """`structures` may be empty, if no constraint needs the host and the model takes no charge or spin."""
        unused = Columns({}, dict.fromkeys(("charges", "spins"), np.zeros(len(starts))))
        self._waiting.append((columns_of(structures) if structures else unused).updated(starts))
        self._potential.untuned.warn_once([self._waiting[-1]["numbers"]])
        for place in np.flatnonzero(starts.per_structure.get("needs_host", ())).tolist():
            self._constrained[starts["index"][place]] = structures[place]

    def admit(self) -> None:
        """Give the places of the finished structures to those that wait."""
        newcomers = self._take_waiting()
        sizes = np.concatenate([self._staying_sizes, *(part.sizes for part in newcomers)])
        if not len(sizes):
            return
        if not (self._method and self._suits(self._method.capacity, sizes)):
            newcomers = [self._method.state.read(self._staying), *newcomers] if self._method else newcomers
            self._free_device()
            with self._noting_shortage():
                return self._build(newcomers, self._capacity_for(sizes))
            self._halve(newcomers, self._capacity_for(sizes))
        elif len(self._staying) < len(self._method.state.on_host) or newcomers:
            self._method.load(newcomers, self._staying, self._constrained)
            self._staying = np.arange(len(sizes))

    def start(self, should_stop: Callable[[], object]) -> None:
        """Begin a round. A GPU's steps are only queued. Others are taken here, and `should_stop` is asked between."""
        if not ((method := self._method) and len(self._staying)):
            return
        self._is_running, loop = True, self._loops.choose(method.constraints)
        steps = int(np.clip(_ROUND_ATOMS // method.capacity.batch_atoms, 1, _ROUND_STEPS)) if self._settings else 1
        with self._noting_shortage():
            if self._potential.device.type == "cuda" and not method.constraints:
                return loop.start(steps)
            for _ in range(steps):
                loop.run(1)
                if should_stop() or method.status.finished.all():
                    break

    def wait(self) -> None:
        if self._method and self._is_running:
            with self._noting_shortage():
                self._loops.choose(self._method.constraints).wait()

    def collect(self) -> Finished:
        results = self._end_round(self._method) if self._method and self._is_running else NOTHING
        problems, self._problems = self._problems, {}
        return Finished(results, problems)

    def under_way(self, *names: str) -> Columns:
        """After `collect`: these columns of the unfinished relaxations, or else all that resuming them needs."""
        if not (self._method and self._settings):
            return NOTHING
        return self._method.state.read(self._staying, names or self._method.state.saved_names)

    @property
    def _held_atoms(self) -> int:
        return int(self._batch_atoms * (_RESERVE if self._settings else 1))

    @property
    def _staying_sizes(self) -> np.ndarray:
        return (self._method.state.on_host if self._method else NOTHING).sizes[self._staying]

    def _end_round(self, method: SinglePoint) -> Columns:
        state, indices, self._is_running = method.state, method.state.on_host["index"], False
        status = download({name: tensor[: len(indices)] for name, tensor in vars(method.status).items()})
        problems = {}
        for place in np.flatnonzero(status["flags"]).tolist():
            problems[place] = method.explain(place, int(status["flags"][place]))
        problems |= method.constraints.problems if method.constraints else {}
        self._problems |= {int(indices[place]): reason for place, reason in problems.items()}
        status["finished"][list(problems)] = True
        self._staying, done = np.flatnonzero(~status["finished"]), np.flatnonzero(status["finished"])
        results = state.read(np.setdiff1d(done, list(problems)) if problems else done, method.result_names)
        if self._shortage:
            unfinished = state.read(self._staying)
            if self._step_was_cut_short and "force_calls" in unfinished.names:
                # The step may be half taken, so the optimiser begins anew from where the structure is.
                unfinished["force_calls"].fill(0)
            self._halve([unfinished], method.capacity)
        for index in indices[done] if self._constrained else ():
            self._constrained.pop(index, None)
        return results

    def _take_waiting(self) -> list[Columns]:
        """Take, in order, as many as there is space for. A structure that is larger than a batch goes alone."""

        def weights(sizes: np.ndarray) -> np.ndarray:
            return np.where(sizes > self._batch_atoms, self._held_atoms, np.maximum(sizes, 1))

        space, taken = self._held_atoms - weights(self._staying_sizes).sum(), list[Columns]()
        while self._waiting:
            part = self._waiting.popleft()
            totals = weights(part.sizes).cumsum()
            if (count := np.searchsorted(totals, space, side="right")) < len(part):
                self._waiting.appendleft(part.take(np.arange(count, len(part))))
                return [*taken, part.take(np.arange(count))] if count else taken
            taken.append(part)
            space -= totals.max(initial=0)
        return taken

    def _suits(self, capacity: Capacity, sizes: np.ndarray) -> bool:
        atoms, largest = max(sizes.sum(), 1), sizes.max()
        fits = atoms <= capacity.atoms and len(sizes) <= capacity.structures and largest <= capacity.batch_atoms
        # The last few structures of a job may take thousands of steps, and each step costs as much as a full one.
        is_drained = self._settings and not self._waiting and 16 * atoms < capacity.atoms
        return fits and not is_drained and (capacity.batch_atoms <= self._batch_atoms or largest > self._batch_atoms)

    def _capacity_for(self, sizes: np.ndarray) -> Capacity:
        atoms, count = max(int(sizes.sum()), 1), len(sizes)
        if self._waiting and sizes.max() <= self._batch_atoms:
            atoms, count = max(self._held_atoms, atoms), count + count // 4 + 8
        return Capacity(max(min(self._batch_atoms, atoms), int(sizes.max()), 1), atoms, count)

    def _build(self, newcomers: list[Columns], capacity: Capacity) -> None:
        potential, settings = self._potential, self._settings
        method: SinglePoint
        if isinstance(settings, BandSettings):
            method = Band(potential, capacity, settings)
        else:
            method = Relaxation(potential, capacity, settings) if settings else SinglePoint(potential, capacity)
        method.load(newcomers, self._staying, self._constrained)
        method.gather()  # The loop sizes its neighbour list for the system that it finds.
        self._loops = Loops(potential, method.system, method.step, method.state.changing.values())
        self._method, self._staying = method, np.arange(len(method.state.on_host))

    def _free_device(self) -> None:
        """Give back the device's memory, before more is asked for."""
        self._method, self._staying = None, self._staying[:0]
        vars(self).pop("_loops", None)

    def _halve(self, unfinished: list[Columns], capacity: Capacity) -> None:
        """After running out of memory, go on with half the batch. A structure that fails alone is given up."""
        unfinished = [part for part in unfinished if part]
        if sum(map(len, unfinished)) == 1 and capacity.atoms <= max(unfinished[0].atom_count, 1):
            (index,), self._batch_atoms = unfinished[0].indices, self._full_batch_atoms
            self._problems[index] = str(self._shortage)
            self._constrained.pop(index, None)
        else:
            self._waiting.extendleft(reversed(unfinished))
            self._batch_atoms = max(capacity.batch_atoms // 2, 1)
        self._shortage = None
        self._free_device()

    @contextmanager
    def _noting_shortage(self) -> Iterator[None]:
        """The engine raises `OutOfMemoryError` with the state whole. Any other allocation may fail in mid-step."""
        try:
            yield
        except Exception as error:
            self._step_was_cut_short = not isinstance(error, OutOfMemoryError)
            if self._step_was_cut_short and not is_allocation_failure(error):
                raise
            self._shortage = f"out of memory on {self._potential.device}" if self._step_was_cut_short else str(error)
