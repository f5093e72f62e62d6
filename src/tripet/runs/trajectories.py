"""The files and messages of `tripet md`: read its starts, write its trajectories and log, save it, and report."""

import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from ase import Atoms

from tripet.errors import BAD_INPUT, InputError
from tripet.files.reading.requirements import Requirement, required_by_motion
from tripet.files.reading.structures import parse, parse_frame
from tripet.files.reading.summary import describe, describe_many
from tripet.files.restarts.leftovers import continues_frames
from tripet.files.restarts.output import Output, Stream
from tripet.files.restarts.restart import LOG, OUTPUT
from tripet.files.writing.frames import Frame, drop_fields, format_frames
from tripet.files.writing.log import continues_log, log_header, log_rows, plot_log
from tripet.motion.columns import Columns
from tripet.motion.integrator import PEAK_UNCERTAINTIES, thermodynamics
from tripet.motion.settings import MOST_REPLICAS, MDSettings
from tripet.runs.session import UNFINISHED, Session
from tripet.runs.tasks import trajectory_frame
from tripet.runs.workers import Pending, Workers, worker_count

if TYPE_CHECKING:
    from tripet.runs.dynamics import Simulation

_FORMATTING_SECONDS = 5e-6
"""The time to format one atom of a frame."""
_HIDDEN_INTERVAL = 10
"""From this many steps between frames, this process formats one in less time than a GPU takes for the next."""


class RunOptions(NamedTuple):
    """What the command takes beyond the settings."""

    each_frame: bool = False
    log: Path | None = None
    log_interval: int = 10
    plot: Path | None = None


class Snapshot(NamedTuple):
    step: int
    replicas: Columns
    are_lost: bool = False
    """Whether this is the last good state of replicas that blow up in the next step. If not, it has all the others."""

    def is_frame_due(self, interval: int) -> bool:
        """Lost replicas end with a frame of this state, unless the interval has given them that already."""
        return (self.step % interval == 0) != self.are_lost


def frames_of(simulation: "Simulation", snapshot: Snapshot, *quantities: str) -> Iterator[tuple[int, Frame]]:
    """Each replica's index and frame. `quantities` names more of its `thermodynamics` to add as fields."""
    replicas, values = snapshot.replicas, thermodynamics(snapshot.replicas, simulation.settings)
    for place, (index, replica) in enumerate(zip(replicas.indices, replicas.split(), strict=True)):
        fields: dict[str, Any] = {"step": snapshot.step, "time": snapshot.step * simulation.settings.timestep}
        fields |= {"replica": index} if len(simulation.starts) > 1 else {}
        fields |= {name: float(values[name][place]) for name in ("kinetic_energy", "temperature", *quantities)}
        yield index, trajectory_frame(simulation.starts[index], replica, fields)


def read_starts(session: Session, settings: MDSettings, each_frame: bool) -> list[Atoms | InputError]:
    required = session.required | Requirement.MASSES | required_by_motion(settings.ensemble == "npt")
    if settings.temperature is None or settings.keep_momenta:
        required |= Requirement.VELOCITIES
    if not each_frame:
        ((origin, entry),) = deque(session.inputs, maxlen=1)
        drop_fields(atoms := parse_frame(*origin, entry, required), session.label_keys)
        return [atoms]
    starts: list[Atoms | InputError] = []
    for _, entry in islice(session.inputs, MOST_REPLICAS + 1):
        try:
            drop_fields(atoms := parse(entry, required), session.label_keys)
            starts.append(atoms)
        except InputError as error:
            starts.append(error)
    return starts


def streams_of(paths: dict[str, Path], interval: int, log: Path | None) -> dict[str, Stream]:
    def are_our_frames(state: dict[str, Any] | None, lines: Iterable[bytes]) -> bool:
        # A last frame that is off the interval comes after the save.
        return continues_frames(lines, state["step"] + (state["step"] % interval == 0) if state else 0, interval)

    def are_our_rows(state: dict[str, Any] | None, lines: Iterable[bytes]) -> bool:
        return continues_log(lines, state["step"] if state else 0)

    streams = {name: Stream(path, are_our_frames) for name, path in paths.items()}
    return streams | ({LOG: Stream(log, are_our_rows)} if log else {})


class Recorder:
    """It queues snapshots, and writes them during the next round. A rank that has no output drops them."""

    def __init__(
        self,
        session: Session,
        simulation: "Simulation",
        steps: int,
        options: RunOptions,
        output: Output | None,
        stack: ExitStack,
    ) -> None:
        """Its workers and its progress bar last as long as `stack`."""
        self._session, self._simulation, self._steps = session, simulation, steps
        self._settings, self._options, self._output = simulation.settings, options, output
        interval = simulation.settings.interval
        self.intervals = [interval, options.log_interval] if options.log else [interval]
        frames = (steps - simulation.step) // interval if interval < _HIDDEN_INTERVAL and output else 0
        seconds = frames * simulation.replicas.atom_count * _FORMATTING_SECONDS
        self._workers = stack.enter_context(Workers(worker_count(session.potential.device.type, seconds)))
        self._bar = stack.enter_context(session.progress_bar())
        self._row = self._bar.add_task("steps", total=steps, completed=simulation.step, note="")
        self._queued: deque[Snapshot] = deque()
        self._formatting: deque[Pending] = deque()
        self._timed_step, self._timed_from, self._shown_at, self._speed = simulation.step, 0.0, 0.0, ""

    def add(self, snapshot: Snapshot) -> None:
        self._queued.append(snapshot)
        step, replicas, now = snapshot.step, snapshot.replicas, time.perf_counter()
        if (peaks := replicas.per_atom.get(PEAK_UNCERTAINTIES)) is not None:
            place = np.searchsorted(replicas.starts, peaks.argmax(), side="right") - 1
            which = f"replica {replicas.indices[place]}" if len(replicas) > 1 else "the run"
            self._session.check_uncertainty(peaks.max(), f"{which}, by step {step},")
        if step > self._timed_step and not self._timed_from:
            self._timed_step, self._timed_from = step, now  # The first step is not timed, as it may compile kernels.
        elif step > self._timed_step and (now - self._shown_at > 0.25 or step == self._steps):
            seconds = self._session.stopwatch.per_step = (now - self._timed_from) / (step - self._timed_step)
            self._speed = f"{self._settings.timestep * 0.0864 / seconds:.3g} ns/day, {seconds * 1000:.3f} ms/step"
            self._shown_at = now
            if not self._bar.disable:
                temperature = thermodynamics(replicas, self._settings)["temperature"].mean()
                self._bar.update(self._row, completed=step, note=f"{self._speed}, {temperature:.0f} K")

    def catch_up(self) -> None:
        with self._session.stopwatch.timed("writing"):
            while self._queued and self._output:
                snapshot = self._queued.popleft()
                if snapshot.is_frame_due(self._settings.interval):
                    self._format(snapshot)
                if not snapshot.are_lost and self._options.log and snapshot.step % self._options.log_interval == 0:
                    header = "" if self._output.has_written(LOG) else log_header()
                    values = thermodynamics(snapshot.replicas, self._settings)
                    rows = log_rows(snapshot.step, self._settings.timestep, snapshot.replicas.indices, values)
                    self._output.append(LOG, header + rows)
                if not snapshot.are_lost and self._output.save_is_due:
                    self._save(self._output, snapshot)
            self._queued.clear()
            self._append(2 * self._workers.count)

    def close(self, ends: bool) -> None:
        self.catch_up()
        with self._session.stopwatch.timed("writing"):
            if self._output and (snapshot := self._simulation.snapshot).replicas:
                self._save(self._output, snapshot)
                # This frame follows the save, so that a run which is extended drops it and keeps its even spacing.
                if ends and snapshot.step % self._settings.interval:
                    self._format(snapshot)
            self._append(0)

    def report(self, paths: list[Path]) -> int:
        """Draw the log, say how the run ended, and give the exit code."""
        session, simulation, options, steps = self._session, self._simulation, self._options, self._steps
        if self._output and options.log and options.plot and self._output.has_written(LOG):
            plot_log(options.log, options.plot)
        for index, failure in sorted(simulation.failures.items()):
            subject = f"replica {index}: " if len(paths) > 1 else ""
            advice = "ends with the last good frame; try a shorter --timestep, or relax the structure first"
            session.warn(f"error: {subject}{failure}" + (f". {paths[index]} {advice}" if failure.step else ""))
        if simulation.replicas and simulation.step < steps:
            return session.stopped(f"at step {simulation.step}")
        if simulation.replicas:
            count, numbers = len(set(map(id, simulation.starts))), simulation.replicas["numbers"].tolist()
            session.say(f"read {describe_many(count, numbers) if count > 1 else describe(simulation.starts[0])}")
            wrote = f"{paths[0]} to {paths[-1]}" if len(paths) > 1 else paths[0]
            speed = f" at {self._speed}" if self._speed else ""
            session.say(f"reached step {steps} ({steps * self._settings.timestep / 1000:g} ps){speed}; wrote {wrote}")
        if not simulation.failures:
            return 0
        return UNFINISHED if all(failure.step for failure in simulation.failures.values()) else BAD_INPUT

    def _format(self, snapshot: Snapshot) -> None:
        is_alone = len(self._simulation.starts) == 1
        frames = {OUTPUT if is_alone else str(index): frame for index, frame in frames_of(self._simulation, snapshot)}
        self._formatting.append(self._workers.submit(format_frames, frames))

    def _append(self, backlog: int) -> None:
        while self._output and self._formatting and (len(self._formatting) > backlog or self._formatting[0].is_done()):
            for name, text in self._formatting.popleft().result().items():
                self._output.append(name, text)

    def _save(self, output: Output, snapshot: Snapshot) -> None:
        self._append(0)
        output.save(self._simulation.saved_state(snapshot))
