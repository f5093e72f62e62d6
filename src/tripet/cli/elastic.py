"""`tripet elastic`."""

import argparse

from tripet.cli.property_options import add_crystal_options, run_property_command
from tripet.cli.run_options import given_settings
from tripet.motion.settings import ElasticSettings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = add_crystal_options(parser, ElasticSettings, plots=False)
    add("strain", "E", "the size of each strain")


def run(arguments: argparse.Namespace) -> int:
    from tripet.properties.elastic import Elastic

    job = Elastic(ElasticSettings(**given_settings(arguments, ElasticSettings)))
    return run_property_command(arguments, job, arguments.files)
