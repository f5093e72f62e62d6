"""The `tripet` command. Each subcommand's module has `add_arguments` and `run`, and imports torch only in `run`."""

import argparse
import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

import tripet
from tripet.errors import BAD_INPUT, InputError, OutOfMemoryError

_COMMANDS = {
    "eval": "compute energy, forces and stress for every structure in some files",
    "relax": "minimise the energy of every structure in some files",
    "md": "run molecular dynamics",
    "finetune": "train a model further on structures with your own energies, forces and stress",
    "elastic": "compute the elastic constants of every crystal in some files",
    "phonons": "compute the phonons of every crystal in some files",
    "neb": "find the barriers between pairs of structures, by the nudged elastic band",
    "lammps": "print the lines that give a LAMMPS input script a model's forces",
    "validate": "show whether a faster arithmetic or calculator keeps the physics",
    "bench": "time force calls, whole jobs or matrix products, beside upet if it is installed",
    "models": "list, describe, check and download models",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(BAD_INPUT, f"{self.prog}: error: {message}\n")


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = _Parser(prog="tripet", description=tripet.__doc__)
    parser.add_argument("--version", action="version", version=f"tripet {tripet.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if name in argv[:1]:
            module = import_module(f"tripet.cli.{name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    arguments = parser.parse_args(argv)
    # Otherwise torch's profiler logs each start and stop to the terminal.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    warnings.formatwarning = lambda message, *_: f"tripet {arguments.command}: warning: {message}\n"  # type: ignore[assignment]
    try:
        return arguments.run(arguments)
    except (InputError, OutOfMemoryError, OSError) as error:
        print(f"tripet {arguments.command}: error: {' '.join(str(error).split())}", file=sys.stderr)
        return BAD_INPUT
    except KeyboardInterrupt:
        return 130
