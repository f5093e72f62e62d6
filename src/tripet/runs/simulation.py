"""Dynamics of a batch of replicas, in runs of steps between which the host sees the state."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from ase import Atoms

from tripet.engine.potential import Potential
from tripet.errors import InputError, OutOfMemoryError
from tripet.files.writing.frames import Frame
from tripet.motion.integrator import Integrator, thermodynamics
from tripet.motion.results import extras_of
from tripet.motion.settings import MDSettings
from tripet.motion.starts import dynamics_start
from tripet.motion.systems import system_of, table_of
from tripet.motion.table import NOTHING, Table
from tripet.runs.stopwatch import Stopwatch
from tripet.runs.tasks import trajectory_frame

_RUN_SECONDS = 0.5
"""Long enough to hide the host's turn, and short enough to answer a signal. The bits do not depend on it."""


class Failure(NamedTuple):
    step: int
    """The one that went wrong. At 0, the replica could not start."""
    reason: str


class Moment(NamedTuple):
    step: int
    replicas: Table
    """Those that are sound, by their `index`."""
    are_lost: bool = False
    """Whether this is the last good state of replicas that blow up in the next step."""

    def is_frame_due(self, interval: int) -> bool:
        """Lost replicas end with this state, unless the interval has given them its frame already."""
        return (self.step % interval == 0) != self.are_lost


class Simulation:
    """Each start has `settings.replicas` replicas, in a row. One that fails is left behind, and the others go on."""

    def __init__(
        self,
        potential: Potential,
        starts: Sequence[Atoms | InputError],
        settings: MDSettings,
        saved: dict[str, Any] | None = None,
        stopwatch: Stopwatch | None = None,
    ) -> None:
        self._potential, self._settings, self._timed = potential, settings, (stopwatch or Stopwatch()).timed
        self.starts = [starts[index // settings.replicas] for index in range(settings.replica_count(len(starts)))]
        self.step = saved["step"] if saved else 0
        self.failures = {index: Failure(*failure) for index, *failure in saved["failures"]} if saved else {}
        tables = [NOTHING]
        for index, start in enumerate(self.starts):
            try:
                if isinstance(start, InputError):
                    raise start
                if index not in self.failures:
                    tables.append(table_of([start]).updated(dynamics_start(start, settings, index)))
            except InputError as error:
                self.failures[index] = Failure(0, str(error))
        self.replicas = Table.join(tables).updated(Table(**saved["replicas"]) if saved else Table({}, {}))
        self._build()
        while self.replicas.indices and "forces" not in self.replicas.per_atom:
            self._integrator.observe(potential.compute(self._integrator.system))
            self._accept(*self._integrator.read(), self.step)

    def state(self, moment: Moment) -> dict[str, Any]:
        """What a new simulation needs, to go on from a moment of this one."""
        names = {*self._integrator.state_names, "index", "sizes"}
        table = Table(*({name: c for name, c in columns.items() if name in names} for columns in moment.replicas))
        failures = [[index, *failure] for index, failure in self.failures.items() if index not in table.indices]
        return {"step": moment.step, "replicas": table._asdict(), "failures": failures}

    def frames(self, moment: Moment, *quantities: str) -> Iterator[tuple[int, Frame]]:
        """Each replica's, with these of its `thermodynamics` beside the usual fields."""
        values = thermodynamics(moment.replicas, self._settings)
        for place, (index, replica) in enumerate(zip(moment.replicas.indices, moment.replicas.split(), strict=True)):
            fields: dict[str, Any] = {"step": moment.step, "time": moment.step * self._settings.timestep}
            fields |= {"replica": index} if len(self.starts) > 1 else {}
            fields |= {name: float(values[name][place]) for name in ("kinetic_energy", "temperature", *quantities)}
            yield index, trajectory_frame(self.starts[index], replica, fields)

    def moments(self, last: int, intervals: Sequence[int], meanwhile: Callable[[], object] = bool) -> Iterator[Moment]:
        """One after each run, and so at every multiple of the intervals. `meanwhile` is called while a GPU works."""

        def plan(step: int) -> tuple[int, np.ndarray | None]:
            count = min(longest, last - step, *(interval - step % interval for interval in intervals))
            count = min(count, 1) if step < suspect else count
            noise = self._integrator.noise
            return count, noise.rows(step, count) if noise and count else None

        longest, suspect, planned = 1, 0, None
        while self.step < last and self.replicas.indices:
            (count, noise), planned, began = planned or plan(self.step), None, time.perf_counter()
            # A run that goes on through a blow-up may ask for any amount of memory.
            with suppress(*[OutOfMemoryError] * (count > 1)):
                self._start(count, noise)
                meanwhile()
                with self._timed("noise"):
                    upcoming = plan(self.step + count)
                with self._timed("waiting"):
                    self._loop.wait()
                planned = upcoming
            with self._timed("exchanging"):
                state, faults = self._integrator.read()
            if count > 1 and (faults or not planned):
                # Take these steps again one by one, to find the last good one.
                self._integrator.restore(self.replicas)
                suspect, planned = self.step + count, None
            elif (lost := self._accept(state, faults, self.step + count)) is not None:
                planned = None
                yield Moment(self.step, lost, are_lost=True)
            else:
                self.step += count
                # Ranks that split a system must cut their runs alike, so not by their clocks.
                if not self._potential.options.distributed:
                    fitting = int(_RUN_SECONDS * count / (time.perf_counter() - began))
                    longest = max(min(fitting, self._integrator.most_steps), 1)
                yield Moment(self.step, self.replicas)

    def _start(self, count: int, noise: np.ndarray | None) -> None:
        integrator = self._integrator
        with self._timed("exchanging"):
            integrator.begin(noise)
        with self._timed("launching"):
            if not integrator.host:
                return self._loop.start(count)
            for _ in range(count):
                integrator.step(lambda: self._potential.compute(integrator.system))

    def _accept(self, state: Table, faults: dict[int, int | str], step: int) -> Table | None:
        """Take the new state. If some replicas have faults, give those up instead, and give their last state."""
        if not faults:
            self.replicas = self.replicas.updated(state)
            return None
        for place, fault in faults.items():
            reason = fault if isinstance(fault, str) else self._potential.explain(self._integrator.system, place, fault)
            self.failures[self.replicas.indices[place]] = Failure(step, reason)
        is_lost = np.isin(np.arange(len(state.sizes)), list(faults))
        lost, self.replicas = (self.replicas.take(np.flatnonzero(which)) for which in (is_lost, ~is_lost))
        self._build()
        return lost

    def _build(self) -> None:
        if self.replicas.indices:
            starts = [self.starts[index] for index in self.replicas.indices]
            system = system_of(self.replicas, self._potential.device)
            integrator = self._integrator = Integrator(
                self.replicas, starts, system, self._settings, extras_of(self._potential)
            )
            self._loop = self._potential.loop(system, integrator.step, integrator.tensors)

    def complaint(self, index: int) -> str:
        step, reason = self.failures[index]
        return f"the run blew up at step {step}: {reason}" if step else reason
