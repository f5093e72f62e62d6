"""The options that `eval`, `relax` and `md` share, and the session that they describe."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from tripet.builtin import STRUCTURES
from tripet.cli.model_options import add_model_options, add_precision_option, model_settings

if TYPE_CHECKING:
    from tripet.runs.session import Session


def _number(kind: type, wanted: str, accepts: Callable[[float], bool]) -> Callable[[str], float]:
    def convert(text: str) -> float:
        try:
            if math.isfinite(value := kind(text)) and accepts(value):
                return value
        except (ValueError, OverflowError):
            pass
        raise argparse.ArgumentTypeError(f"needs {wanted}, not {text!r}")

    return convert


finite = _number(float, "a finite number", lambda value: True)
positive = _number(float, "a number above 0", lambda value: value > 0)
not_negative = _number(float, "a number, 0 or more", lambda value: value >= 0)
count = _number(int, "a whole number, 0 or more", lambda value: value >= 0)
positive_count = _number(int, "a whole number above 0", lambda value: value > 0)


def add_run_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help=f"a structure file, or one of {', '.join(STRUCTURES)}")
    add_model_options(parser)
    add_precision_option(parser)
    group = parser.add_argument_group("output")
    group.add_argument("-o", "--output", type=Path, required=True, metavar="OUT.xyz", help="written as extended XYZ")
    existing = group.add_mutually_exclusive_group()
    existing.add_argument("--overwrite", action="store_true", help="replace the output if it exists")
    existing.add_argument("--resume", action="store_true", help="continue the output if it exists")
    group.add_argument(
        "--save-every",
        type=not_negative,
        default=30.0,
        metavar="SECONDS",
        help="time between updates of OUT.xyz.restart (default: %(default)g)",
    )


def start_session(arguments: argparse.Namespace, split_system: bool = False) -> "Session":
    """Under `torchrun`, `split_system` has all ranks compute each structure together."""
    from tripet.files.output import Destination
    from tripet.files.reading import locate

    inputs = [locate(arguments.file), Path(arguments.model)]
    destination = Destination(arguments.output, inputs, arguments.overwrite, arguments.resume, arguments.save_every)
    # Before torch and the model, which take seconds to load.
    destination.check()

    from tripet.engine.potential import load
    from tripet.engine.ranks import join_ranks
    from tripet.runs.session import Session
    from tripet.runs.team import Team

    settings, team = model_settings(arguments), Team()
    if ranks := join_ranks(arguments.device):
        settings |= {"device": ranks.device, "distributed": split_system}
        team = Team(ranks.rank, ranks.size)
    potential = load(**settings, precision=arguments.precision)
    return Session(arguments.command, arguments.file, destination, potential, team)
