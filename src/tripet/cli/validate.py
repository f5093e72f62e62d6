"""`tripet validate`"""

import argparse
import shlex
import sys
from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tripet.cli.model_options import add_model_options, model_settings
from tripet.errors import InputError
from tripet.numerics.precisions import PRECISIONS

if TYPE_CHECKING:
    from tripet.validate import Candidate, Report

CHECK_FAILED = 1
_CHECKS = "single-point,gradient,scan,curvature,nve,relax,profile,cost"
_LABELS = ("energy", "forces", "stress")


def _list_of(kind: Callable[[str], Any]) -> Callable[[str], list[Any]]:
    def comma_separated(text: str) -> list[Any]:
        try:
            return [kind(item.strip()) for item in text.split(",")]
        except ValueError:
            numbers = "whole numbers" if kind is int else "numbers"
            raise argparse.ArgumentTypeError(f"needs {numbers} with commas between them, not {text!r}") from None

    return comma_separated


_SETTINGS: dict[str, tuple[Callable[[str], Any], str, str]] = {
    "gradient_components": (_list_of(str), "0x,5z", "atoms and axes whose forces are differenced"),
    "gradient_steps": (_list_of(float), "H,H,H", "steps of the central differences, in Å and as strains"),
    "scan_atoms": (_list_of(int), "I,J", "atoms that the scan moves, counted from 0"),
    "scan_direction": (_list_of(float), "X,Y,Z", "the way they move"),
    "scan_range": (_list_of(float), "FROM,TO", "in Å; write a negative start as --scan-range=-0.3,4"),
    "scan_points": (int, "N", "an odd number"),
    "curvature_atoms": (int, "N", "how many of the first atoms vibrate; each takes six force calls"),
    "nve_replicas": (int, "N", "NVE runs to pool; a finished validation can gain more"),
    "nve_ps": (float, "PS", "length of the NVE run; a finished run can be lengthened"),
    "timestep_fs": (float, "FS", "of the NVE run"),
    "temperature_k": (float, "K", "of the starting momenta, if the structure has none"),
    "relax_fmax": (float, "F", "the tolerance, in eV/Å"),
    "relax_max_steps": (int, "N", "steps before a relaxation is given up"),
    "relax_replicates": (int, "N", "relaxations per candidate"),
    "timed_steps": (int, "N", "steps of dynamics that the cost is taken over"),
}


class _Once(argparse.Action):
    """Refuse a second value, which argparse would silently prefer. The first is noted as `first_NAME`."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, value: Any, option: str | None = None) -> None:
        if str(first := vars(namespace).setdefault(f"first_{self.dest}", value)) != str(value):
            raise argparse.ArgumentError(self, f"given as both {first} and {value}, but a validation takes one")
        setattr(namespace, self.dest, value)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.register("action", None, _Once)
    names: dict[str, Any] = {"type": _list_of(str), "action": "extend", "metavar": "A,B"}
    add_model_options(parser, default_model=None)
    add = parser.add_argument_group("candidates").add_argument
    add("--precision", **names, help=f"of --model: {', '.join(PRECISIONS)} (default: fp16x3)")
    add("--calculator", action="append", default=[], metavar="MODULE:FACTORY", help="an ASE calculator; may repeat")
    add("--reference", metavar="MODULE:FACTORY", help="the baseline (default: --model in fp32, if given)")

    add = parser.add_argument_group("study").add_argument
    add("--preset", choices=("quick", "full"), default="quick", help="(default: %(default)s)")
    add("--structure", metavar="FILE", help="your own frames: a file, a folder, or FILE@0:10")
    for quantity in _LABELS:
        add(f"--{quantity}-key", metavar="NAME", help=f"the field of --structure with the reference {quantity}")
    add("--checks", **names, help=_CHECKS.replace(",", ", "))
    add("--thresholds", metavar="FILE", help="a TOML file of limits to use in place of the defaults")
    add("--jobs", type=int, default=1, metavar="N", help="candidates to run side by side; timings are taken alone")

    add = parser.add_argument_group("files").add_argument
    add("-o", "--output", default="validation", metavar="DIR", help="for results; resumes (default: %(default)s)")
    add("--restart", action="store_true", help="replace the results in DIR instead of resuming them")
    add("--save-reference", metavar="FILE", help="save the single points of the most exact calculator")
    add("--reference-set", metavar="FILE", help="check single points against a saved set")
    add("--render", metavar="REPORT.json", help="measure nothing: write its page, tables and plots to DIR")

    add = parser.add_argument_group("settings (default: the preset's)").add_argument
    for name, (kind, metavar, meaning) in _SETTINGS.items():
        add(f"--{name.replace('_', '-')}", type=kind, metavar=metavar, help=meaning)


def run(arguments: argparse.Namespace) -> int:
    from rich.console import Console

    from tripet.validate.output.terminal import show

    report = _render(arguments) if arguments.render else _measure(arguments)
    show(report.data, Console())
    print(f"Report: {Path(arguments.output, 'report.html')}")
    if not (arguments.render or report.failed or report.recommended):
        print(_next_step(arguments, report.data))
    return CHECK_FAILED if report.failed and not arguments.render else 0


def _next_step(arguments: argparse.Namespace, report: dict[str, Any]) -> str:
    """The same command with every check, and with the settings that its inconclusive results ask for."""
    if report["baseline"] is None or report["candidates"] == [report["baseline"]]:
        return "A recommendation takes a candidate and a different baseline; see --precision and --reference."
    given = {name.removeprefix("first_"): value for name, value in vars(arguments).items() if name.startswith("first_")}
    lead, changes, calculators = "To settle it, run", report["remedy"], report["calculators"].values()
    if changes is None:
        return "A longer run would not lead to a recommendation; the lines above say why."
    if "nve" not in report["checks"] and "nve_ps" not in given:
        changes = changes | {"nve_ps": 15}  # As in the full preset, since the quick one's run cannot pass.
    if is_emulated := any(one["emulated"] for one in calculators):
        lead, changes = "To settle it, run on an NVIDIA GPU", changes | {"device": "cuda"}
    if arguments.preset == "quick" and (is_emulated or any("cuda" in str(one["device"]) for one in calculators)):
        # The quick preset is too small to time a GPU. The full one lengthens every setting that the user left alone.
        changes = {name: changes[name] for name in changes if name in (*given, "device")} | {"preset": "full"}
    if changes.keys() - {"nve_ps"}:  # Only an NVE run can grow in place, and finished results are never replaced.
        folders = (Path(arguments.output, f"run-{number}") for number in count(2))
        changes = changes | {"output": next(folder for folder in folders if not folder.exists())}
    # With a reference set, the other checks run only if they are named.
    given |= {"precision": arguments.precision, "checks": _CHECKS if arguments.reference_set else None}
    words = ["tripet", "validate"]
    for name, value in [*(("calculator", one) for one in arguments.calculator), *(given | changes).items()]:
        if value is not None and name != "save_reference":
            option, text = f"--{name.replace('_', '-')}", ",".join(map(str, value)) if type(value) is list else value
            words += [f"{option}={text}"] if str(text).startswith("-") else [option, str(text)]
    return f"{lead}: {shlex.join(words)}"


def _render(arguments: argparse.Namespace) -> "Report":
    from jinja2 import UndefinedError

    from tripet.validate import Report

    try:
        report = Report.read(arguments.render)
        report.render(arguments.output)
    except (LookupError, TypeError, AttributeError, StopIteration, UndefinedError) as error:
        raise InputError(f"{arguments.render} is a damaged report: {type(error).__name__}: {error}") from None
    return report


def _measure(arguments: argparse.Namespace) -> "Report":
    from tripet.validate import Thresholds, make_plan, validate

    candidates, baseline, exact = _calculators(arguments)
    names = (*_SETTINGS, *(f"{quantity}_key" for quantity in _LABELS))
    settings = {name: value for name in names if (value := getattr(arguments, name)) is not None}
    return validate(
        candidates,
        baseline,
        exact=exact,
        plan=make_plan(arguments.preset, arguments.structure, **settings),
        checks=arguments.checks,
        thresholds=Thresholds.read(arguments.thresholds) if arguments.thresholds else None,
        directory=arguments.output,
        restart=arguments.restart,
        reference_set=arguments.reference_set,
        save_reference=arguments.save_reference,
        jobs=arguments.jobs,
        log=lambda line: print(line, file=sys.stderr),
    )


def _calculators(arguments: argparse.Namespace) -> tuple[list["Candidate"], "Candidate | None", "Candidate | None"]:
    """The candidates, the baseline and the exact calculator."""
    from tripet.validate import Candidate

    if not arguments.model and (arguments.precision or not arguments.calculator):
        raise InputError("give --model, such as --model demo" + ("" if arguments.precision else ", or --calculator"))
    precisions = arguments.precision or ([] if arguments.calculator else ["fp16x3"])
    if unknown := [name for name in precisions if name not in PRECISIONS]:
        raise InputError(f"unknown precision {unknown[0]!r}; choose from {', '.join(PRECISIONS)}")
    if arguments.calculator or arguments.reference:
        # An installed command does not look for modules beside the user, as `python -m` does.
        sys.path.append(str(Path.cwd()))
    own = {name: Candidate.of_precision(name, **model_settings(arguments)) for name in PRECISIONS if arguments.model}
    candidates = [own[name] for name in dict.fromkeys(precisions)]
    candidates += map(Candidate.of_factory, dict.fromkeys(arguments.calculator))
    baseline = Candidate.of_factory(arguments.reference, "reference") if arguments.reference else own.get("fp32")
    return candidates, baseline, own.get("fp64")
