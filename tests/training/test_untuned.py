"""An element that the tuning data lacked gives one warning, in every interface."""

import warnings

import ase.io
import pytest
import torch
from ase.build import molecule
from oracle import DATA, checkpoint_path

import tripet
from tripet.ase import PETCalculator
from tripet.cli import main
from tripet.structures.packing import pack

TUNED_ON_WATER = DATA / "tuned-format-1.ckpt.gz"


def as_tensors(potential, atoms):
    system = pack([atoms], torch.device("cpu"))
    potential.evaluate_tensors(system.positions, system.numbers, system.cells, system.periodic, system.starts.diff())


USES = {
    "ase": lambda potential, atoms: PETCalculator(potential).get_forces(atoms),
    "evaluate": lambda potential, atoms: potential.evaluate([molecule("H2O"), atoms]),
    "tensors": as_tensors,
    "ensembles": lambda potential, atoms: potential.ensembles.energies(atoms),
    "relax": lambda potential, atoms: tripet.relax(atoms, potential, steps=1),
    "md": lambda potential, atoms: list(tripet.md(atoms, potential, ensemble="nve", steps=1, temperature=10)),
}


def warned(use):
    with warnings.catch_warnings(record=True, action="always") as caught:
        use()
    return [str(warning.message) for warning in caught if "fine-tuned" in str(warning.message)]


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_the_first_use_warns(use):
    potential = tripet.load(TUNED_ON_WATER, device="cpu")
    assert warned(lambda: use(potential, molecule("H2O"))) == []
    (message,) = warned(lambda: [use(potential, molecule(name)) for name in ("HCN", "CH4")])
    assert "only H, O, so its results for C, N " in message


def test_eval_warns_only_for_a_tuned_model(tmp_path):
    ase.io.write(tmp_path / "in.xyz", [molecule(name) for name in ("H2O", "CH4", "CH4")])
    command = ["eval", str(tmp_path / "in.xyz"), "-o", str(tmp_path / "out.xyz"), "--overwrite", "--model"]
    assert len(warned(lambda: main([*command, str(TUNED_ON_WATER)]))) == 1
    assert warned(lambda: main([*command, str(checkpoint_path("solver"))])) == []
