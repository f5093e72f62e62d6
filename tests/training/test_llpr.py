"""The fit of LLPR, against metatrain's own."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from ase.build import molecule
from oracle import checkpoint_path

import tripet
from tripet.checkpoint.reader import read_checkpoint
from tripet.checkpoint.seeded import seeded_checkpoint
from tripet.checkpoint.writer import write_checkpoint
from tripet.engine.potential import Potential
from tripet.errors import InputError
from tripet.training.llpr import fit_llpr


def frames(count, seed):
    names = ("H2O", "NH3", "CH4", "HCN", "H2CO")
    structures = [molecule(names[index % len(names)]) for index in range(count)]
    for index, atoms in enumerate(structures):
        atoms.rattle(0.2, 1000 * seed + index)
    return structures


TRAINING, VALIDATION = frames(100, 0), frames(6, 1)


def labels_for(checkpoint, **options):
    energies = [result.energy for result in tripet.load(checkpoint, **options).evaluate(VALIDATION)]
    return energies + np.random.default_rng(0).normal(0, 0.1, len(energies))


def test_the_fit_is_metatrains(tmp_path):
    pytest.importorskip("metatrain")
    from metatensor.torch import Labels, TensorBlock, TensorMap
    from metatomic.torch import systems_to_torch
    from metatrain.llpr.model import LLPRUncertaintyModel
    from metatrain.utils.data import Dataset
    from metatrain.utils.io import load_model

    def dataset(structures, energies):
        blocks = [
            TensorBlock(
                torch.tensor([[energy]]), Labels("system", torch.tensor([[index]])), [], Labels.range("energy", 1)
            )
            for index, energy in enumerate(energies)
        ]
        systems = systems_to_torch(structures, dtype=torch.float64)
        return [Dataset.from_dict({"system": systems, "energy": [TensorMap(Labels.single(), [b]) for b in blocks]})]

    # In float64 and with few features, so that rounding does not choose the ridge. It has two readouts.
    hypers = replace(read_checkpoint(checkpoint_path("legacy")).hypers, d_head=4)
    checkpoint = replace(seeded_checkpoint(hypers, elements=(1, 6, 7, 8)), rms_epsilon=torch.finfo(torch.float64).eps)
    write_checkpoint(checkpoint, tmp_path / "base.ckpt")
    network, energies = load_model(tmp_path / "base.ckpt"), labels_for(checkpoint)
    theirs = LLPRUncertaintyModel({"num_ensemble_members": {}}, network.dataset_info)
    theirs.set_wrapped_model(network)
    theirs.compute_covariance(dataset(TRAINING, np.zeros(len(TRAINING))), 50, False)
    theirs.compute_cholesky_decomposition()
    theirs.calibrate(dataset(VALIDATION, energies), 6, False, "absolute_residuals")
    ours = fit_llpr(checkpoint, TRAINING, VALIDATION, energies, 0, 0, precision="fp64")
    expected = {name: value for name, value in theirs.state_dict().items() if not name.startswith("model.")}
    torch.testing.assert_close(ours, expected, rtol=1e-5, atol=1e-7)


def test_a_variants_uncertainty_is_calibrated_and_its_ensemble_spreads_as_far(tmp_path):
    checkpoint, options = read_checkpoint(checkpoint_path("energy_variant")), {"variants": {"energy": "pbe0"}}
    energies = labels_for(checkpoint, **options)
    llpr = fit_llpr(checkpoint, TRAINING, VALIDATION, energies, 2000, 0, **options)
    write_checkpoint(replace(checkpoint, llpr=llpr), tmp_path / "tuned.ckpt")
    tuned = tripet.load(tmp_path / "tuned.ckpt", uncertainty=True, **options)
    results = tuned.evaluate(VALIDATION)
    ratios = [
        abs(result.energy - energy) / result.uncertainty for result, energy in zip(results, energies, strict=True)
    ]
    assert np.mean(ratios) == pytest.approx(np.sqrt(2 / np.pi), rel=1e-3)
    assert tuned.ensembles.energies(VALIDATION[0]).std() == pytest.approx(results[0].uncertainty, rel=0.05)


def test_batches_and_missing_energies_change_nothing(monkeypatch):
    checkpoint = read_checkpoint(checkpoint_path("like_mad_1p5"))
    energies = labels_for(checkpoint)
    whole = fit_llpr(checkpoint, TRAINING, VALIDATION, energies, 4, 7, precision="fp64")
    assert len(whole) == 4 and not [name for name in whole if "non_conservative" in name]
    monkeypatch.setattr(Potential, "batch_atoms", 16)
    with_gaps = [TRAINING[0], *VALIDATION], np.array([np.nan, *energies])
    torch.testing.assert_close(fit_llpr(checkpoint, TRAINING, *with_gaps, 4, 7, precision="fp64"), whole)
    with pytest.raises(InputError, match="validation structures that have an energy"):
        fit_llpr(checkpoint, TRAINING, VALIDATION, energies * np.nan, 0, 0)
