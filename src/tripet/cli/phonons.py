"""`tripet phonons`."""

import argparse

from tripet.cli.property_options import add_crystal_options, run_property_command
from tripet.cli.run_options import given_settings
from tripet.motion.settings import PhononSettings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = add_crystal_options(parser, PhononSettings, plots=True)
    add("supercell_length", "Å", "the least length of each of the supercell's vectors")
    add("displacement", "Å", "how far each atom is moved")
    add("mesh_length", "Å", "the wave vectors for sums are at most the inverse of this apart")
    add("temperature", "K", "for the table's thermal properties")


def run(arguments: argparse.Namespace) -> int:
    from tripet.properties.phonons import Phonons

    job = Phonons(PhononSettings(**given_settings(arguments, PhononSettings)))
    return run_property_command(arguments, job, arguments.files)
