"""The recipes give the right science. tests/test_docs.py only runs those that need no metatrain."""

import re
import shutil

import ase.io
import numpy as np
import pytest
from ase.calculators.emt import EMT
from oracle import checkpoint_path, structure
from test_docs import ROOT, examples, run

import tripet
from tripet.errors import ModelError

PAGE = ROOT / "docs/recipes.md"


def test_the_elastic_constants_of_silicon_are_those_with_relaxed_atoms():
    """With the atoms held, C44 is 72.9 GPa."""
    imports, *recipes = (code for _, code in examples(PAGE))
    variables = {}
    exec(imports + next(code for code in recipes if "C44" in code), variables)
    assert variables["elastic"][3, 3] == pytest.approx(49.5, abs=0.1)


def test_fine_tuning_starts_from_the_base_models_forces(tmp_path):
    upet = pytest.importorskip("upet.calculator")
    base = tripet.load(shutil.copy(checkpoint_path("solver"), tmp_path / "base.ckpt"))
    assert base.checkpoint.targets["energy"].scales[0] != 1
    frames = [structure("water_24")[:3] for _ in range(5)]
    for seed, atoms in enumerate(frames):
        atoms.rattle(0.05, seed)
        atoms.calc = EMT()
        atoms.get_forces()
    ase.io.write(tmp_path / "labelled.xyz", frames)
    script = re.search(r'title="fine-tuning"\n(.*?)^```', PAGE.read_text(), re.DOTALL | re.MULTILINE)[1]
    # With no learning, the tuned model is the one that training starts from.
    run(["bash", "-euc", re.sub("learning_rate: .*", "learning_rate: 0.0", script)], tmp_path, OMP_NUM_THREADS="1")
    assert tripet.load(tmp_path / "tuned.ckpt").variant == "mine"
    theirs = upet.UPETCalculator(checkpoint_path=str(tmp_path / "tuned.ckpt"), variants={"energy": "mine"})
    *_, predicted = tuned = ase.io.read(tmp_path / "predicted.xyz", ":")
    np.testing.assert_allclose(predicted.get_forces(), theirs.get_forces(predicted), atol=1e-3)
    np.testing.assert_allclose(predicted.get_forces(), base.evaluate([predicted])[0].forces, atol=1e-4)
    errors = [a.get_potential_energy() - b.get_potential_energy() for a, b in zip(frames, tuned, strict=True)]
    assert abs(np.mean(errors)) < 1e-4
    with pytest.raises(ModelError, match="TorchScript"):
        tripet.load(tmp_path / "tuned.pt")
