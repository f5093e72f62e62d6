"""The options that `eval`, `relax` and `md` share, and the session that they describe."""

import argparse
import math
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import fields, replace
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tripet.builtin import STRUCTURES
from tripet.cli.model_options import add_model_options, add_precision_option, model_settings
from tripet.errors import InputError
from tripet.motion.settings import NOT_NEGATIVE, POSITIVE, POSITIVE_COUNT, Rule

if TYPE_CHECKING:
    from tripet.runs.session import Session

PLOT_SUFFIXES = (".png", ".svg", ".pdf")
_THRESHOLD = 0.1


def value_of(rule: Rule) -> Callable[[str], Any]:
    """A `type` for argparse."""

    def convert(text: str) -> Any:
        with suppress(ValueError):
            if rule.accepts(value := rule.kind(text)):
                return value
        raise argparse.ArgumentTypeError(f"needs {rule.wanted}, not {text!r}")

    return convert


def add_setting(group: Any, settings: type, name: str, metavar: str = "", help: str = "") -> None:
    """The option for one field of a dataclass of settings. Where it is not given, it is None."""
    (option,) = (option for option in fields(settings) if option.name == name)
    flag = name.replace("_", "-")
    if isinstance(option.default, bool):
        flag = f"no-{flag}" if option.default else flag
        group.add_argument(f"--{flag}", dest=name, action="store_const", const=not option.default, help=help)
    else:
        help = f"{help} (default: {option.default})".strip()
        group.add_argument(f"--{flag}", type=value_of(option.metadata["rule"]), metavar=metavar, help=help)


def given_settings(arguments: argparse.Namespace, settings: type) -> dict[str, Any]:
    values = {option.name: getattr(arguments, option.name, None) for option in fields(settings)}
    return {name: value for name, value in values.items() if value is not None}


def check_suffix(path: Path | None, *suffixes: str) -> None:
    if path and path.suffix.lower() not in suffixes:
        raise InputError(f"the name {path} must end in {' or '.join(suffixes)}")


def add_run_options(parser: argparse.ArgumentParser, takes_many: bool = False) -> None:
    kinds = "structure files, folders of them" if takes_many else "a structure file"
    help = f"{kinds}, or one of {', '.join(STRUCTURES)}; FILE@0:10 picks frames"
    parser.add_argument("files", nargs="+" if takes_many else 1, metavar="FILE", help=help)
    add_model_options(parser)
    add_precision_option(parser)
    _add_result_options(parser)
    group = parser.add_argument_group("labels, which eval compares with and the other commands drop")
    for quantity in ("energy", "forces", "stress"):
        group.add_argument(f"--{quantity}-key", metavar="NAME", help=f"the field with the reference {quantity}")
    add_output_options(parser, "OUT.xyz", "written as extended XYZ")


def add_output_options(parser: argparse.ArgumentParser, name: str, help: str) -> None:
    group = parser.add_argument_group("output")
    group.add_argument("-o", "--output", type=Path, required=True, metavar=name, help=help)
    existing = group.add_mutually_exclusive_group()
    existing.add_argument("--overwrite", action="store_true", help="replace the output if it exists")
    existing.add_argument("--resume", action="store_true", help="continue the output if it exists")
    group.add_argument(
        "--save-every",
        type=value_of(NOT_NEGATIVE),
        default=30.0,
        metavar="SECONDS",
        help=f"time between updates of {name}.restart (default: %(default)g)",
    )


def _add_result_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("results")
    group.add_argument("--features", action="store_true", help="write each atom's descriptor")
    group.add_argument(
        "--rotational-average", type=value_of(POSITIVE_COUNT), metavar="ORDER", help="over a grid of rotations"
    )
    group.add_argument(
        "--non-conservative",
        nargs="?",
        choices=("forces", "stress"),
        const=True,
        default=False,
        help="take both from the model's direct heads, or the one named",
    )
    uncertainty = group.add_mutually_exclusive_group()
    uncertainty.add_argument(
        "--uncertainty-threshold",
        type=value_of(POSITIVE),
        metavar="EV",
        help=f"warn of an atom's energy uncertainty above this, if the model has one (default: {_THRESHOLD})",
    )
    uncertainty.add_argument("--no-uncertainty", action="store_true", help="do not compute it")


def start_session(
    arguments: argparse.Namespace,
    *derived: Path | None,
    log: Path | None = None,
    export: tuple[Path, str] | None = None,
) -> AbstractContextManager["Session"]:
    """`derived` are the files to be made from the finished output. `export` is a folder and a format."""
    from tripet.files.labels.rule import LabelKeys
    from tripet.files.reading.inputs import Inputs
    from tripet.files.restarts.output import Destination
    from tripet.runs.opening import open_session

    inputs = Inputs(arguments.files, arguments.output)
    if inputs.has_folder and arguments.command == "md":
        raise InputError(f"md takes one file, and {arguments.files[0]} is a folder")
    destination = Destination(
        arguments.output,
        lambda: chain(inputs.paths(), [Path(arguments.model)], filter(None, [vars(arguments).get("references")])),
        arguments.overwrite,
        arguments.resume,
        arguments.save_every,
        [path for path in derived if path],
    )
    # Before torch and the model, which take seconds to load.
    destination.check(*filter(None, (log, *derived)))
    if export:
        from tripet.files.restarts.leftovers import old_exports
        from tripet.files.writing.export import export_names

        folder, kind = export
        destination.check_folder(folder)
        old = old_exports(folder, export_names(inputs, kind), any_format=arguments.resume)
        destination = replace(destination, derived=[*destination.derived, *old])
    model = model_settings(arguments) | {"rotational_average_order": arguments.rotational_average}
    model |= {name: getattr(arguments, name) for name in ("precision", "features", "non_conservative")}
    given = {name for name, value in vars(arguments).items() if value is not None}
    threshold = math.inf if arguments.no_uncertainty else arguments.uncertainty_threshold or _THRESHOLD
    keys = LabelKeys(arguments.energy_key, arguments.forces_key, arguments.stress_key)
    return open_session(arguments.command, inputs, destination, model, given, threshold, keys)
