"""`tripet neb`."""

import argparse

from tripet.cli.property_options import add_property_options, run_property_command
from tripet.cli.run_options import given_settings
from tripet.motion.settings import NebSettings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("initial", metavar="INITIAL", help="a structure file, or a folder; FILE@0:10 picks frames")
    parser.add_argument("final", metavar="FINAL", help="as many structures, which are paired with those in order")
    add = add_property_options(parser, NebSettings, plots=True)
    add("images", "N", "counting the two ends")
    add("spring", "K", "between the images, eV/Å²")
    add("trust_order", help="accept ends between which like atoms change places")


def run(arguments: argparse.Namespace) -> int:
    from tripet.properties.neb import Neb

    job = Neb(NebSettings(**given_settings(arguments, NebSettings)))
    return run_property_command(arguments, job, [arguments.initial], [arguments.final])
