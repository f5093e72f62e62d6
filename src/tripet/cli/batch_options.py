"""The options that `eval` and `relax` share beyond those of `md`, and the run that they describe."""

import argparse
from pathlib import Path

from tripet.cli.run_options import add_run_options, check_suffix, start_session
from tripet.errors import InputError
from tripet.motion.settings import RelaxSettings


def add_batch_options(parser: argparse.ArgumentParser) -> None:
    add_run_options(parser, takes_many=True)
    add = parser.add_argument_group("screening").add_argument
    add("--table", type=Path, metavar="FILE.csv", help="a row for each structure")
    add("--references", type=Path, metavar="FILE", help="the pure elements, for formation energies in the table")
    add("--export", type=Path, metavar="FOLDER", help="a file for each structure")
    add("--export-format", choices=("cif", "poscar"), help="(default: cif)")


def run_batch_command(arguments: argparse.Namespace, settings: RelaxSettings | None, plot: Path | None = None) -> int:
    check_suffix(arguments.table, ".csv")
    if arguments.export_format and not arguments.export:
        raise InputError("--export-format needs --export")
    if arguments.references and not arguments.table:
        raise InputError("--references needs --table")
    kind = arguments.export_format or "cif"
    with start_session(
        arguments, arguments.table, plot, export=arguments.export and (arguments.export, kind)
    ) as session:
        from tripet.runs.batches import run_batches
        from tripet.runs.derived import DerivedFiles

        derived = DerivedFiles(arguments.table, arguments.export, kind, plot)
        return run_batches(session, settings, derived, arguments.references)
