"""`tripet bench`: time force calls, whole jobs or matrix products, beside upet if it is installed."""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tripet.cli.model_options import add_model_options, model_settings
from tripet.cli.run_options import value_of
from tripet.errors import InputError
from tripet.motion.settings import NOT_NEGATIVE
from tripet.numerics.precisions import named_precision

if TYPE_CHECKING:
    from tripet.bench.cases import Case

FORMAT_VERSION = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--cases",
        metavar="A,B",
        help="cases such as S-192, or the suites headline (the default on a GPU), wide, large, changing, dispersion "
        "and cpu (the default on a CPU)",
    )
    parser.add_argument("--structure", metavar="FILE", help="time --model on this file or built-in structure instead")
    parser.add_argument("--precision", default="auto", metavar="A,B", help="one or more (default: %(default)s)")
    parser.add_argument(
        "--seconds", type=value_of(NOT_NEGATIVE), default=2.0, help="to time each row for (default: %(default)s)"
    )
    parser.add_argument("--no-peers", action="store_true", help="leave upet and metatrain out")
    parser.add_argument("-o", "--output", type=Path, metavar="FILE.json", help="write the results as JSON")
    parser.add_argument("--overwrite", action="store_true", help="replace the output if it exists")
    mode = parser.add_argument_group("other benchmarks").add_mutually_exclusive_group()
    for name, summary in (
        ("gemm", "single matrix products, in each scheme"),
        ("jobs", "whole eval, relax and md jobs, each beside its force calls alone; --cases names some"),
        ("training", "whole epochs of fine-tuning the S model, or --model, beside metatrain if it is installed"),
        ("profile", "the kernels of one call, by time"),
        ("drop-in", "upstream's network under tripet.nn.convert"),
        ("adapters", "each installed engine adapter beside the bare engine"),
    ):
        mode.add_argument(f"--{name}", dest="mode", action="store_const", const=name, help=summary)
    parser.set_defaults(mode="steps")
    add_model_options(parser, default_model=None)


def run(arguments: argparse.Namespace) -> int:
    from tripet.bench.tables import print_results
    from tripet.hardware import describe
    from tripet.numerics.selection import select_device

    precisions = arguments.precision.split(",")
    for name in set(precisions) - {"auto"}:
        named_precision(name)
    device = select_device(arguments.device)
    if arguments.mode == "jobs":
        coming = _job_rows(arguments, _job_names(arguments, device), precisions, device)
    elif arguments.mode == "training":
        from tripet.bench.training import run_training

        if arguments.cases or arguments.structure or arguments.dispersion:
            raise InputError("--training has its own structures, and takes no --cases, --structure or --dispersion")
        coming = run_training(model_settings(arguments), precisions, device, not arguments.no_peers)
    else:
        coming = _rows(arguments, _cases(arguments, "headline" if device.type == "cuda" else "cpu"), precisions, device)
    if arguments.output and arguments.output.exists() and not arguments.overwrite:
        raise InputError(f"{arguments.output} exists; pass --overwrite to replace it")
    if arguments.output and not arguments.output.parent.is_dir():
        raise InputError(f"cannot write {arguments.output}: there is no folder {arguments.output.parent}")
    results = {"version": FORMAT_VERSION, "benchmark": arguments.mode, "hardware": describe(device), "rows": []}
    rows: list[dict[str, Any]] = []
    try:
        for row in coming:
            rows.append(row)
            if arguments.output:
                arguments.output.write_text(json.dumps(results | {"rows": rows}, indent=1) + "\n")
    finally:
        if rows:
            print_results(results | {"rows": rows})
    return 0 if all(row.get("correct", True) for row in rows) else 1


def _cases(arguments: argparse.Namespace, default_suite: str) -> dict[str, "Case"]:
    from tripet.bench.cases import CASES, SUITES, Case
    from tripet.files.reading.structures import read_structure

    if arguments.model or arguments.structure:
        if arguments.cases:
            raise InputError("--cases have their own models and structures, so leave out --model and --structure")
        if not arguments.model:
            raise InputError("--structure needs --model, such as --model demo")
        structure = arguments.structure or "water192"
        if not len(atoms := read_structure(structure)):
            raise InputError(f"{structure} has no atoms")
        return {Path(structure).name: Case(arguments.model, atoms.copy)}
    names = [name for entry in (arguments.cases or default_suite).split(",") for name in SUITES.get(entry, [entry])]
    if unknown := [name for name in names if name not in CASES]:
        raise InputError(f"unknown case {unknown[0]!r}; choose from {', '.join([*SUITES, *CASES])}")
    return {name: CASES[name] for name in names}


def _job_names(arguments: argparse.Namespace, device: Any) -> list[str]:
    from tripet.bench.jobs import CPU_JOBS, JOBS

    if arguments.model or arguments.structure:
        raise InputError("--jobs has its own models and structures; choose among them with --cases")
    names = arguments.cases.split(",") if arguments.cases else list(JOBS) if device.type == "cuda" else CPU_JOBS
    if unknown := [name for name in names if name not in JOBS]:
        raise InputError(f"unknown job {unknown[0]!r}; choose from {', '.join(JOBS)}")
    return names


def _job_rows(
    arguments: argparse.Namespace, names: list[str], precisions: list[str], device: Any
) -> Iterator[dict[str, Any]]:
    from tripet.bench import jobs, peer

    has_peer = peer.is_installed() and not (arguments.no_peers or arguments.dispersion)
    for name in names:
        for precision in precisions:
            with_peer = precision == precisions[-1] and has_peer
            yield from jobs.run_job(name, model_settings(arguments) | {"precision": precision}, device, with_peer)


def _rows(
    arguments: argparse.Namespace, cases: dict[str, "Case"], precisions: list[str], device: Any
) -> Iterator[dict[str, Any]]:
    from rich.console import Console

    from tripet.bench import drop_in, gemm, peer, steps

    if arguments.mode == "gemm":
        yield from gemm.run_gemm(device, arguments.seconds / 10)
        return
    if arguments.mode == "drop-in" and not peer.is_installed():
        raise InputError("--drop-in converts upstream's network, so it needs upet installed")
    given = {name: value for name, value in model_settings(arguments).items() if name != "model"}
    for name, case in cases.items():
        settings = given | {"dispersion": arguments.dispersion or case.dispersion}
        if arguments.mode == "drop-in" and settings["dispersion"]:
            raise InputError("--drop-in times upstream's network, which has no dispersion")
        with Console(stderr=True).status(f"timing case {list(cases).index(name) + 1} of {len(cases)}"):
            if arguments.mode == "drop-in":
                rows = drop_in.run_drop_in(name, case, precisions, settings, arguments.seconds)
            elif arguments.mode == "adapters":
                rows = steps.run_adapters(name, case, precisions, settings)
            elif arguments.mode == "profile":
                rows = steps.run_profile(name, case, precisions, settings)
            else:
                with_peer = peer.is_installed() and not (arguments.no_peers or settings["dispersion"])
                rows = steps.run_case(name, case, precisions, settings, with_peer, arguments.seconds)
            yield from rows
