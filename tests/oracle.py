"""Checkpoints with upstream's float64 answers: the subset kept here, and the full set where it is at hand."""

import json
import os
from pathlib import Path

import ase.io
import numpy as np

import tripet
from tripet.builtin import DEMO_MODEL

DATA = Path(__file__).parent / "data"
FULL_SET = Path(os.environ["TRIPET_FIXTURES"]).resolve() if "TRIPET_FIXTURES" in os.environ else None
VARIANTS = sorted(path.stem for path in (DATA / "checkpoints").glob("*.ckpt"))


def checkpoint_path(variant):
    return DATA / "checkpoints" / f"{variant}.ckpt"


def structure(name, folder=DATA):
    return ase.io.read(folder / "structures" / f"{name}.xyz")


def expected_files():
    return sorted(((FULL_SET or DATA) / "expected").glob("*.json"))


def read_cases(file):
    """The checkpoint's path, and for each energy variant its structures and their expected results."""
    expected, folder = json.loads(file.read_text()), file.parent.parent
    path = folder / expected["checkpoint"] if FULL_SET else checkpoint_path(file.stem)
    cases = {}
    for case in expected["cases"]:
        atoms = structure(case["structure"], folder)
        atoms.info.update(case["info"])
        cases.setdefault(case["variant"], []).append((atoms, case | case.get("zbl_in_float64", {})))
    return DEMO_MODEL if path.name == DEMO_MODEL.name else path, cases


def assert_same(result, expected, tolerance):
    expected = vars(expected) if isinstance(expected, tripet.Result) else expected
    for name in ("energy", "energies", "forces", "stress"):
        if expected[name] is None:
            assert getattr(result, name) is None
        else:
            np.testing.assert_allclose(getattr(result, name), expected[name], rtol=0, atol=tolerance, err_msg=name)
