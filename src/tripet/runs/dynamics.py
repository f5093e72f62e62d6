"""Run the dynamics of a batch of replicas in rounds of steps, between which the host sees the state."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
from ase import Atoms

from tripet.engine.potential import Potential
from tripet.errors import InputError, OutOfMemoryError
from tripet.files.restarts.leftovers import trajectory_paths
from tripet.motion.columns import Columns
from tripet.motion.host import Loops
from tripet.motion.integrator import Integrator
from tripet.motion.settings import MDSettings
from tripet.motion.starts import dynamics_start
from tripet.motion.state import columns_of
from tripet.runs.session import Session
from tripet.runs.stopwatch import Stopwatch
from tripet.runs.trajectories import Recorder, RunOptions, Snapshot, read_starts, streams_of

_ROUND_SECONDS = 0.5
"""Long enough to hide the host's turn, and short enough to answer a signal. The bits do not depend on it."""


def run_dynamics(session: Session, settings: MDSettings, steps: int, options: RunOptions) -> int:
    """`tripet md`: run until step `steps`, and give the exit code. Every rank integrates, and the leader writes."""
    ranks, output = session.ranks, None
    with session.stopwatch.timed("reading"):
        starts = read_starts(session, settings, options.each_frame)
    paths = trajectory_paths(session.destination.path, settings.replica_count(len(starts)))
    with ExitStack() as stack:
        stack.enter_context(session.deferring_signals())
        if ranks.leads:
            streams = streams_of(paths, settings.interval, options.log)
            output = stack.enter_context(session.open_output(settings, streams, each_frame=options.each_frame))
        settings, saved = ranks.broadcast(output and (output.with_implied(settings), output.resumed_state))
        with session.stopwatch.timed("launching"):
            simulation = Simulation(session.potential, starts, settings, saved, session.stopwatch)
        if steps < simulation.step:
            raise InputError(f"the run is already at step {simulation.step}; --steps counts from its start")
        if len(paths) == 1 and simulation.failures:
            raise InputError(simulation.failures[0].reason)
        recorder = Recorder(session, simulation, steps, options, output, stack)
        if not saved and simulation.replicas:
            recorder.add(simulation.snapshot)
        try:
            for snapshot in simulation.run(steps, recorder.intervals, recorder.catch_up):
                recorder.add(snapshot)
                if session.agree_to_stop():
                    break
        except MemoryError:
            recorder.close(ends=False)
            raise
        recorder.close(ends=simulation.step == steps)
    code = recorder.report(list(paths.values()))
    # torchrun ends every rank once one fails, perhaps before the leader has said why.
    return code if ranks.leads else 0


class Failure(NamedTuple):
    step: int
    """The step that went wrong. At 0, the replica could not start."""
    reason: str

    def __str__(self) -> str:
        return f"the run blew up at step {self.step}: {self.reason}" if self.step else self.reason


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
        self._potential, self.settings, self._timed = potential, settings, (stopwatch or Stopwatch()).timed
        self.starts = [starts[index // settings.replicas] for index in range(settings.replica_count(len(starts)))]
        self.step = saved["step"] if saved else 0
        self.failures = {index: Failure(*failure) for index, *failure in saved["failures"]} if saved else {}
        potential.untuned.warn_once(start.numbers for start in starts if isinstance(start, Atoms))
        parts = []
        for index, start in enumerate(self.starts):
            try:
                if isinstance(start, InputError):
                    raise start
                if index not in self.failures:
                    parts.append(columns_of([start]).updated(dynamics_start(start, settings, index)))
            except InputError as error:
                self.failures[index] = Failure(0, str(error))
        self.replicas = Columns.join(parts).updated(Columns.from_saved(saved["replicas"]) if saved else Columns({}, {}))
        self._build()
        # A new run has no forces yet, and a restart file may leave its results out.
        while self.replicas and not self.replicas.names.issuperset(self._integrator.state.saved_names):
            self._integrator.take_results(potential.compute(self._integrator.system))
            self._accept(*self._integrator.read(), self.step)

    @property
    def snapshot(self) -> Snapshot:
        return Snapshot(self.step, self.replicas)

    def saved_state(self, snapshot: Snapshot) -> dict[str, Any]:
        """What a new simulation needs, to go on from a snapshot of this one."""
        replicas = snapshot.replicas.only(self._integrator.state.saved_names)
        failures = [[index, *failure] for index, failure in self.failures.items() if index not in replicas.indices]
        return {"step": snapshot.step, "replicas": replicas.saved(), "failures": failures}

    def run(self, last: int, intervals: Sequence[int], meanwhile: Callable[[], object] = bool) -> Iterator[Snapshot]:
        """Yield a snapshot after each round. Rounds end at every multiple of the intervals, and at step `last`.

        `meanwhile` is called while a GPU works, and so is the drawing of the next round's noise.
        """

        def plan(step: int) -> tuple[int, np.ndarray | None]:
            count = min(longest, last - step, *(interval - step % interval for interval in intervals))
            count = min(count, 1) if step < singly_until else count
            noise = self._integrator.noise
            return count, noise.rows(step, count) if noise and count else None

        longest, singly_until, planned = 1, 0, None
        while self.step < last and self.replicas:
            (count, noise), planned, began = planned or plan(self.step), None, time.perf_counter()
            try:
                with self._timed("exchanging"):
                    self._integrator.begin(noise)
                with self._timed("launching"):
                    self._loop.start(count)
                meanwhile()
                with self._timed("noise"):
                    upcoming = plan(self.step + count)
                with self._timed("waiting"):
                    self._loop.wait()
                planned = upcoming
            except OutOfMemoryError:
                # A round that goes on through a blow-up may ask for any amount of memory.
                if count == 1:
                    raise
            with self._timed("exchanging"):
                replicas, faults = self._integrator.read()
            if count > 1 and (faults or not planned):
                # Take these steps again one by one, to find the last good one.
                self._integrator.state.write(self.replicas)
                singly_until, planned = self.step + count, None
            elif lost := self._accept(replicas, faults, self.step + count):
                planned = None
                yield Snapshot(self.step, lost, are_lost=True)
            else:
                self.step += count
                # Ranks that split a system must end their rounds at the same steps, so they cannot use their clocks.
                if not self._potential.options.distributed:
                    fitting = int(_ROUND_SECONDS * count / (time.perf_counter() - began))
                    longest = max(min(fitting, self._integrator.most_steps), 1)
                yield self.snapshot

    def _accept(self, replicas: Columns, faults: dict[int, int | str], step: int) -> Columns | None:
        """Take the new state. If some replicas have faults, drop those instead, and give their last good state."""
        if not faults:
            self.replicas = replicas
            return None
        for place, fault in faults.items():
            reason = fault if isinstance(fault, str) else self._potential.explain(self._integrator.system, place, fault)
            self.failures[self.replicas.indices[place]] = Failure(step, reason)
        is_lost = np.isin(np.arange(len(replicas)), list(faults))
        lost, self.replicas = (self.replicas.take(np.flatnonzero(which)) for which in (is_lost, ~is_lost))
        self._build()
        return lost

    def _build(self) -> None:
        if self.replicas:
            integrator = Integrator(self._potential, self.replicas, dict(enumerate(self.starts)), self.settings)
            loops = Loops(self._potential, integrator.system, integrator.step, integrator.tensors)
            self._integrator, self._loop = integrator, loops.choose(integrator.constraints)
