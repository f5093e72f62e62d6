"""`tripet lammps`."""

import argparse

from tripet.checkpoint.hub import locate
from tripet.cli.model_options import add_model_options, add_precision_option, model_settings
from tripet.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--elements", nargs="+", required=True, metavar="SYMBOL", help="of each atom type, in order")
    parser.add_argument("--charge", type=int, help="for a model that takes it (default: 0)")
    parser.add_argument("--spin", type=int, help="the multiplicity, for a model that takes it (default: 1)")
    add_precision_option(parser)
    add_model_options(parser)


def run(arguments: argparse.Namespace) -> int:
    """The device is not checked, since the lines may be written on another machine than they run on."""
    from ase import Atoms
    from ase.data import atomic_numbers

    from tripet.adapters.lammps_script import input_lines
    from tripet.engine.options import Options
    from tripet.engine.potential import open_checkpoint
    from tripet.structures.checks import Checker
    from tripet.structures.packing import Structure

    if unknown := [symbol for symbol in arguments.elements if symbol not in atomic_numbers]:
        raise InputError(f"--elements takes chemical symbols, such as O or Si, not {unknown[0]!r}")
    options = model_settings(arguments) | {"precision": arguments.precision}
    # A path, so that ranks never download, and a run that resumes gets the same version.
    path = locate(options.pop("model"), options.pop("version")).absolute()
    checkpoint = open_checkpoint(path)
    checkpoint.select_targets(Options.of(options).variants or {})
    state = {name: value for name in ("charge", "spin") if (value := getattr(arguments, name)) is not None}
    Checker(checkpoint.elements, checkpoint.hypers)(Structure.of(Atoms(arguments.elements, info=state)))
    given = {"elements": arguments.elements, "model": str(path), **state}
    unset = (None, {"energy": None})
    print(input_lines({name: value for name, value in (given | options).items() if value not in unset}), end="")
    return 0
