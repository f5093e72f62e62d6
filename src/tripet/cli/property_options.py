"""The options that `elastic`, `phonons` and `neb` share, and the run that they describe."""

import argparse
from collections.abc import Callable
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

from tripet.cli.model_options import add_model_options, add_precision_option, model_settings
from tripet.cli.run_options import add_output_options, add_setting

if TYPE_CHECKING:
    from tripet.properties.protocol import Property


def add_property_options(parser: argparse.ArgumentParser, settings: type, plots: bool) -> Callable[..., None]:
    """It returns a function that adds the option for another of the settings."""
    add_model_options(parser)
    add_precision_option(parser)
    add_output_options(parser, "OUT.csv", "the table; each structure's own files go into OUT-files/")
    group = parser.add_argument_group("method")
    if plots:
        help = "draw each result (default: for up to 20 structures)"
        group.add_argument("--plot", action=argparse.BooleanOptionalAction, help=help)
    add = partial(add_setting, group, settings)
    add("fmax", "F", "largest force left by a relaxation, eV/Å")
    add("steps", "N", "most steps for a relaxation")
    return add


def add_crystal_options(parser: argparse.ArgumentParser, settings: type, plots: bool) -> Callable[..., None]:
    parser.add_argument("files", nargs="+", metavar="FILE", help="crystals, or folders of them; FILE@0:10 picks frames")
    add = add_property_options(parser, settings, plots)
    add("symprec", "Å", "the tolerance for finding the space group")
    return add


def run_property_command(arguments: argparse.Namespace, job: "Property", *names: list[str]) -> int:
    """An item has one structure from each list of `names`."""
    from tripet.files.reading.inputs import Inputs
    from tripet.files.restarts.leftovers import folder_beside
    from tripet.files.restarts.output import Destination
    from tripet.runs.opening import open_session

    sources = [Inputs(own, arguments.output) for own in names]
    inputs = Inputs([*chain(*names)], arguments.output) if names[1:] else sources[0]
    destination = Destination(
        arguments.output,
        lambda: chain(inputs.paths(), [Path(arguments.model)]),
        arguments.overwrite,
        arguments.resume,
        arguments.save_every,
        is_table=True,
    )
    destination.check()
    destination.check_folder(folder_beside(arguments.output))
    model = model_settings(arguments) | {"precision": arguments.precision}
    with open_session(arguments.command, inputs, destination, model) as session:
        from tripet.runs.properties import run_property

        return run_property(session, job, sources, getattr(arguments, "plot", None))
