"""`tripet relax`."""

import argparse
from dataclasses import asdict
from functools import partial

from tripet.cli.run_options import add_run_options, count, finite, positive, start_session
from tripet.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_options(parser)
    add = parser.add_argument_group("relaxation").add_argument
    add("--fmax", type=positive, default=0.05, metavar="F", help="largest force left, eV/Å (default: %(default)g)")
    add("--steps", type=count, default=2000, metavar="N", help="most steps for a structure (default: %(default)s)")
    add("--cell", action="store_true", help="relax the cell too")
    add("--pressure", type=finite, default=0.0, metavar="GPA", help="with --cell (default: %(default)g)")


def run(arguments: argparse.Namespace) -> int:
    if arguments.pressure and not arguments.cell:
        raise InputError("--pressure needs --cell")
    session = start_session(arguments)

    from tripet.runs.batches import Tally, run_batches
    from tripet.runs.jobs import Relaxation, RelaxSettings

    def summary(tally: Tally) -> str:
        return f"converged {tally.done - tally.failed - tally.unconverged} of {tally.done} in {tally.steps} steps"

    settings = RelaxSettings(arguments.fmax, arguments.steps, arguments.cell, arguments.pressure)
    return run_batches(session, partial(Relaxation, settings), asdict(settings), summary)
