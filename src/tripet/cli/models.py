"""`tripet models`: list, describe, check and download models."""

import argparse
import shutil
from pathlib import Path

from tripet.atomic import replacing
from tripet.checkpoint import hub
from tripet.cli.model_options import add_precision_option
from tripet.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", metavar="ACTION")
    actions.add_parser("list", help="published and cached models (the default)")
    describe = actions.add_parser("describe", help="what a checkpoint holds")
    describe.add_argument("model", help="a checkpoint file, a published name, or demo")
    check = actions.add_parser("check", help="its errors against float64 on this machine, beside upet's")
    check.add_argument("model", help="a checkpoint file, a published name, or demo")
    check.add_argument("--variant", help="which of several energy heads, such as pbe0")
    check.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    add_precision_option(check)
    download = actions.add_parser("download", help="fetch a published model, and print its path")
    download.add_argument("model", help="such as pet-mad-s, for its newest version, or pet-mad-s-v1.5.0")
    download.add_argument("-o", "--output", type=Path, metavar="FOLDER", help="also copy it there, to take offline")


def run(arguments: argparse.Namespace) -> int:
    if arguments.action == "check":
        return _check(arguments)
    if arguments.action == "describe":
        _describe(arguments.model)
    elif arguments.action == "download":
        print(_download(arguments.model, arguments.output))
    else:
        _list()
    return 0


def _list() -> None:
    cached = hub.cached_models()
    try:
        published = hub.published_models(has_copy=bool(cached))
    except InputError as error:
        published = {}
        print(f"Listing only what is here, since {error}.")
    print(f"{'demo':28}built in; for tests, not for science")
    for model, version in sorted({*cached, *published}):
        print(f"{f'{model}-v{version}':28}{cached.get((model, version), 'not downloaded')}")


def _describe(model: str) -> None:
    from ase.data import chemical_symbols

    from tripet.checkpoint.reader import read_checkpoint
    from tripet.engine.llpr import Llpr

    path = hub.locate(model)
    checkpoint = read_checkpoint(path)
    energies = [name for name in checkpoint.targets if name.partition("/")[0] == "energy"]
    facts = {
        "file": path,
        "fingerprint": checkpoint.fingerprint,
        "elements": " ".join(chemical_symbols[number] for number in checkpoint.elements),
        "targets": ", ".join(checkpoint.targets),
        "uncertainty": ", ".join(name for name in checkpoint.targets if Llpr(checkpoint, name).exists) or "none",
        # An energy has one scale for all elements. Fine-tuning needs it to start from this model's forces.
        **{f"scale of {name}": checkpoint.targets[name].scales[0].item() for name in energies},
    }
    if tuning := checkpoint.tuning:
        facts |= {
            "tuned from": tuning.base_name,
            "base fingerprint": tuning.base_fingerprint,
            "tuning method": tuning.method,
            "tuned on elements": " ".join(chemical_symbols[number] for number in tuning.elements),
        }
    for name, value in (facts | vars(checkpoint.hypers)).items():
        print(f"{name:27} {value}")


def _check(arguments: argparse.Namespace) -> int:
    from tripet.bench.model_check import check_model
    from tripet.bench.tables import print_results
    from tripet.hardware import describe
    from tripet.numerics.selection import select_device

    device, path = select_device(arguments.device), hub.locate(arguments.model)
    settings = {"device": device, "precision": arguments.precision, "variants": {"energy": arguments.variant}}
    rows = list(check_model(path, settings))
    print_results({"benchmark": "check", "hardware": {"model": path.name} | describe(device), "rows": rows})
    problems = [f"FAIL, {row['case']}: {row['problem']}." for row in rows if "problem" in row]
    print(*problems or ["PASS: every error is within its limit."], sep="\n")
    return 1 if problems else 0


def _download(model: str, folder: Path | None) -> Path:
    path = hub.locate(model, refresh=True)
    if folder is None:
        return path
    if (copy := folder / path.name).exists():
        raise InputError(f"{copy} exists, and is never overwritten")
    folder.mkdir(parents=True, exist_ok=True)
    with replacing(copy) as draft:
        shutil.copyfile(path, draft)
    return copy
