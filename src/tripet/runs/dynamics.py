"""`tripet md`: write a simulation's trajectories and log, and save it."""

import time
from collections import deque
from collections.abc import Iterable
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from ase import Atoms

from tripet.errors import BAD_INPUT, InputError
from tripet.files.reading.contents import describe, describe_many
from tripet.files.reading.needs import Need, needs_of_motion
from tripet.files.reading.structures import parse, parse_frame
from tripet.files.restarts.leftovers import trajectory_paths
from tripet.files.restarts.output import Output, Stream
from tripet.files.restarts.restart import LOG, OUTPUT
from tripet.files.restarts.unsaved import continues_frames
from tripet.files.writing.frames import Frame, drop_fields, format_frames
from tripet.files.writing.log import continues_log, log_header, log_rows, plot_log
from tripet.motion.integrator import PEAK_UNCERTAINTIES, thermodynamics
from tripet.motion.settings import MOST_REPLICAS, MDSettings
from tripet.runs.session import UNFINISHED, Session
from tripet.runs.simulation import Moment, Simulation
from tripet.runs.workers import Pending, Workers, worker_count

_FORMATTING_SECONDS = 5e-6
"""For each atom of a frame."""
_HIDDEN_INTERVAL = 10
"""From this many steps between frames, this process formats one in less time than a GPU takes for the next."""


class RunOptions(NamedTuple):
    """What the command takes beyond the settings."""

    each_frame: bool = False
    log: Path | None = None
    log_interval: int = 10
    plot: Path | None = None


def run_dynamics(session: Session, settings: MDSettings, steps: int, options: RunOptions) -> int:
    """Run until step `steps`, and give the exit code. Every rank integrates, and the leader writes."""
    team, output = session.team, None
    with session.stopwatch.timed("reading"):
        starts = _read_starts(session, settings, options.each_frame)
    for start in starts:
        if isinstance(start, Atoms):
            drop_fields(start, session.label_keys)
    paths = trajectory_paths(session.destination.path, settings.replica_count(len(starts)))
    with ExitStack() as stack:
        stack.enter_context(session.deferring_signals())
        if team.leads:
            streams = _streams(paths, settings.interval, options.log)
            output = stack.enter_context(session.open_output(settings, streams, each_frame=options.each_frame))
        settings, saved = team.broadcast(output and (output.settled(settings), output.resumed_state))
        with session.stopwatch.timed("launching"):
            simulation = Simulation(session.potential, starts, settings, saved, session.stopwatch)
        if steps < simulation.step:
            raise InputError(f"the run is already at step {simulation.step}; --steps counts from its start")
        if len(paths) == 1 and simulation.failures:
            raise InputError(simulation.failures[0].reason)
        frames = (steps - simulation.step) // settings.interval * (settings.interval < _HIDDEN_INTERVAL)
        seconds = frames * simulation.replicas.atom_count * _FORMATTING_SECONDS * team.leads
        workers = stack.enter_context(Workers(worker_count(session.potential.device.type, seconds)))
        writer = _Writer(session, simulation, settings, options, output, workers)
        speed = _advance(session, simulation, settings, steps, options, writer, is_new=not saved)
    if output and options.log and options.plot and output.has_written(LOG):
        plot_log(options.log, options.plot)
    code = _report(
        session, simulation, steps, list(paths.values()), f"({steps * settings.timestep / 1000:g} ps){speed}"
    )
    # torchrun ends every rank once one fails, perhaps before the leader has said why.
    return code if team.leads else 0


def _read_starts(session: Session, settings: MDSettings, each_frame: bool) -> list[Atoms | InputError]:
    needs = session.needs | Need.MASSES | needs_of_motion(settings.ensemble == "npt")
    if settings.temperature is None or settings.keep_momenta:
        needs |= Need.VELOCITIES
    if not each_frame:
        ((origin, entry),) = deque(session.inputs, maxlen=1)
        return [parse_frame(*origin, entry, needs)]
    starts: list[Atoms | InputError] = []
    for _, entry in islice(session.inputs, MOST_REPLICAS + 1):
        try:
            starts.append(parse(entry, needs))
        except InputError as error:
            starts.append(error)
    return starts


def _streams(paths: dict[str, Path], interval: int, log: Path | None) -> dict[str, Stream]:
    def are_our_frames(state: dict[str, Any] | None, lines: Iterable[bytes]) -> bool:
        # A last frame that is off the interval comes after the save.
        return continues_frames(lines, state["step"] + (state["step"] % interval == 0) if state else 0, interval)

    def are_our_rows(state: dict[str, Any] | None, lines: Iterable[bytes]) -> bool:
        return continues_log(lines, state["step"] if state else 0)

    streams = {name: Stream(path, are_our_frames) for name, path in paths.items()}
    return streams | ({LOG: Stream(log, are_our_rows)} if log else {})


def _advance(
    session: Session,
    simulation: Simulation,
    settings: MDSettings,
    steps: int,
    options: RunOptions,
    writer: "_Writer",
    is_new: bool,
) -> str:
    """Gives the speed, in words."""
    intervals = [settings.interval, *[options.log_interval] * bool(options.log)]
    first, started, shown, speed = 0, 0.0, 0.0, ""
    if is_new and simulation.replicas.indices:
        writer.moments.append(Moment(0, simulation.replicas))
        _check_uncertainty(session, writer.moments[0])
    with session.progress_bar() as bar:
        row = bar.add_task("steps", total=steps, completed=simulation.step, note="")
        try:
            for moment in simulation.moments(steps, intervals, writer.catch_up):
                writer.moments.append(moment)
                _check_uncertainty(session, moment)
                now = time.perf_counter()
                if not started:
                    first, started = moment.step, now  # The first step may compile kernels.
                elif moment.step > first and (now - shown > 0.25 or moment.step == steps):
                    shown, session.stopwatch.per_step = now, (seconds := (now - started) / (moment.step - first))
                    note = f"{settings.timestep * 0.0864 / seconds:.3g} ns/day, {seconds * 1000:.3f} ms/step"
                    speed = f" at {note}"
                    if not bar.disable:
                        temperature = thermodynamics(moment.replicas, settings)["temperature"].mean()
                        bar.update(row, completed=moment.step, note=f"{note}, {temperature:.0f} K")
                if session.agree_to_stop():
                    break
        except MemoryError:
            writer.close(ends=False)
            raise
    writer.close(ends=simulation.step == steps)
    return speed


def _check_uncertainty(session: Session, moment: Moment) -> None:
    if (peaks := moment.replicas.per_atom.get(PEAK_UNCERTAINTIES)) is not None:
        place = np.searchsorted(moment.replicas.starts, peaks.argmax(), side="right") - 1
        which = f"replica {moment.replicas.indices[place]}" if len(moment.replicas.sizes) > 1 else "the run"
        session.check_uncertainty(peaks.max(), f"{which}, by step {moment.step},")


def _report(session: Session, simulation: Simulation, steps: int, paths: list[Path], detail: str) -> int:
    failures, sound = simulation.failures, simulation.replicas.indices
    for index, failure in sorted(failures.items()):
        advice = (
            f". {paths[index]} ends with the last good frame; try a shorter --timestep, or relax the structure first"
        )
        subject = f"replica {index}: " * (len(paths) > 1)
        session.warn(f"error: {subject}{simulation.complaint(index)}{advice * bool(failure.step)}")
    if sound and simulation.step < steps:
        return session.stopped(f"at step {simulation.step}")
    if sound:
        starts = {id(start): start for start in simulation.starts}.values()
        numbers = simulation.replicas.per_atom["numbers"].tolist()
        read = describe_many(len(starts), numbers) if len(starts) > 1 else describe(simulation.starts[0])
        session.say(f"read {read}")
        wrote = f"{paths[0]} to {paths[-1]}" if len(paths) > 1 else paths[0]
        session.say(f"reached step {steps} {detail}; wrote {wrote}")
    return 0 if not failures else UNFINISHED if all(failure.step for failure in failures.values()) else BAD_INPUT


class _Writer:
    """It takes `moments` when the host has time, which is during the next run. Without an output it drops them."""

    def __init__(
        self,
        session: Session,
        simulation: Simulation,
        settings: MDSettings,
        options: RunOptions,
        output: Output | None,
        workers: Workers,
    ) -> None:
        self._simulation, self._settings, self._options = simulation, settings, options
        self._output, self._workers, self._timed = output, workers, session.stopwatch.timed
        self.moments: deque[Moment] = deque()
        self._formatting: deque[Pending] = deque()

    def catch_up(self) -> None:
        with self._timed("writing"):
            while self.moments and self._output:
                moment = self.moments.popleft()
                if moment.is_frame_due(self._settings.interval):
                    self._format(moment)
                if not moment.are_lost and self._options.log and moment.step % self._options.log_interval == 0:
                    header = "" if self._output.has_written(LOG) else log_header()
                    values = thermodynamics(moment.replicas, self._settings)
                    rows = log_rows(moment.step, self._settings.timestep, moment.replicas.indices, values)
                    self._output.append(LOG, header + rows)
                if not moment.are_lost and self._output.save_is_due:
                    self._save(moment)
            self.moments.clear()
            self._append(2 * self._workers.count)

    def close(self, ends: bool) -> None:
        self.catch_up()
        moment = Moment(self._simulation.step, self._simulation.replicas)
        with self._timed("writing"):
            if self._output and moment.replicas.indices:
                self._save(moment)
                # After the save, so that a run which is extended drops this frame and keeps its even spacing.
                if ends and moment.step % self._settings.interval:
                    self._format(moment)
            self._append(0)

    def _format(self, moment: Moment) -> None:
        is_alone = len(self._simulation.starts) == 1
        frames: dict[str, Frame] = {OUTPUT if is_alone else str(i): f for i, f in self._simulation.frames(moment)}
        self._formatting.append(self._workers.submit(format_frames, frames))

    def _append(self, backlog: int) -> None:
        while self._output and self._formatting and (len(self._formatting) > backlog or self._formatting[0].is_done()):
            for name, text in self._formatting.popleft().result().items():
                self._output.append(name, text)

    def _save(self, moment: Moment) -> None:
        assert self._output
        self._append(0)
        self._output.save(self._simulation.state(moment))
