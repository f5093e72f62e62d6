"""`tripet md`."""

import argparse
from functools import partial
from pathlib import Path

from tripet.cli.run_options import (
    PLOT_SUFFIXES,
    add_run_options,
    add_setting,
    check_suffix,
    given_settings,
    start_session,
    value_of,
)
from tripet.errors import InputError
from tripet.motion.settings import COUNT, ENSEMBLES, POSITIVE, POSITIVE_COUNT, MDSettings, ramp_settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_options(parser)
    group = parser.add_argument_group("dynamics")
    add, setting = group.add_argument, partial(add_setting, group, MDSettings)
    add("--ensemble", choices=ENSEMBLES, required=True)
    add("--steps", type=value_of(COUNT), required=True, metavar="N", help="the step to end at, also when resuming")
    setting("timestep", "FS")
    setting("interval", "N", "steps between frames")
    add(
        "--temperature",
        type=_temperature,
        metavar="K[:K]",
        help="of the thermostat, or the two ends of its ramp, and of new momenta drawn at the start",
    )
    setting("keep_momenta", help="start from the file's momenta even with --temperature")
    setting("free_momentum", help="let a thermostat move the centre of mass")
    setting("seed", "SEED", "for the momenta and the thermostat")
    setting("thermostat", "langevin|csvr")
    setting("thermostat_time", "FS", "1 / friction, or csvr's time constant")
    setting("pressure", "GPA", "for npt")
    setting("barostat", "iso|aniso|full", "scale the cell, each Cartesian axis, or shear it too")
    setting("barostat_time", "FS")
    setting("replicas", "N", "runs from each start, written to OUT-0.xyz, OUT-1.xyz and so on")
    add("--each-frame", action="store_true", default=None, help="start from every frame of the file, not the last")
    add = parser.add_argument_group("log").add_argument
    add("--log", type=Path, metavar="FILE.csv", help="time, energies, temperature, pressure, volume and density")
    add("--log-interval", type=value_of(POSITIVE_COUNT), default=10, metavar="N", help="steps (default: %(default)s)")
    add("--plot", type=Path, metavar="FILE.png", help="draw the log when the run ends")


def run(arguments: argparse.Namespace) -> int:
    ramp = ramp_settings(arguments.temperature, arguments.steps)
    settings = MDSettings(**given_settings(arguments, MDSettings) | ramp)
    if arguments.plot and not arguments.log:
        raise InputError("--plot needs --log")
    check_suffix(arguments.log, ".csv")
    check_suffix(arguments.plot, *PLOT_SUFFIXES)
    with start_session(arguments, arguments.plot, log=arguments.log) as session:
        from tripet.runs.dynamics import run_dynamics
        from tripet.runs.trajectories import RunOptions

        options = RunOptions(bool(arguments.each_frame), arguments.log, arguments.log_interval, arguments.plot)
        return run_dynamics(session, settings, arguments.steps, options)


def _temperature(text: str) -> float | tuple[float, ...]:
    ends = tuple(map(value_of(POSITIVE), text.split(":", 1)))
    return ends if len(ends) > 1 else ends[0]
