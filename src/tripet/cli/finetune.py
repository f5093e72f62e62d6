"""`tripet finetune`."""

import argparse

from tripet.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", metavar="FILE")


def run(arguments: argparse.Namespace) -> int:
    raise InputError("this command is not written yet")
