"""`tripet eval`."""

import argparse

from tripet.cli.run_options import add_run_options, start_session


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_options(parser)


def run(arguments: argparse.Namespace) -> int:
    session = start_session(arguments)

    from tripet.runs.batches import run_batches
    from tripet.runs.jobs import SinglePoint

    return run_batches(session, SinglePoint, {}, lambda tally: f"computed {tally.done - tally.failed} of {tally.done}")
