"""Steps of training: on a GPU as replayed graphs, and otherwise on the plain backend."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from fused import DEVICE, UncheckedPotential
from motion.test_capture import Watch
from oracle import checkpoint_path, structure

import tripet
from tripet.engine.options import Options
from tripet.engine.potential import open_checkpoint
from tripet.errors import InputError
from tripet.structures.packing import Batch, Structure
from tripet.structures.voigt import from_voigt
from tripet.training.dataset import Dataset, DeviceDataset
from tripet.training.settings import TrainingSettings
from tripet.training.trainer import Trainer

devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])

BASE = open_checkpoint(checkpoint_path("like_mad_1p5"))
FRAMES = [structure(name) for name in ("chno_periodic", "molecule", "skewed_triclinic", "dimer", "left_handed")]


def dataset(frames=FRAMES):
    """Labelled by a model that differs a little from the base. One frame has no energy, and one no forces."""
    weights = {name: 1.05 * x if "heads" in name else x for name, x in BASE.weights.items()}
    results = tripet.load(replace(BASE, weights=weights), device="cpu").evaluate(frames)
    stresses = [
        result.stress if atoms.pbc.all() else [np.nan] * 6 for result, atoms in zip(results, frames, strict=True)
    ]
    energies, forces = np.array([result.energy for result in results]), np.concatenate([x.forces for x in results])
    energies[1], forces[: len(frames[0])] = np.nan, np.nan
    return Dataset(Batch.of([*map(Structure.of, frames)]), energies, forces, np.array(stresses))


DATA = dataset()


def trainer(device, data=DATA, options=None, **settings):
    settings = TrainingSettings(**{"epochs": 10, "batch_size": 3, "learning_rate": 1e-3} | settings)
    return Trainer(BASE, Options(device=device, **options or {}), data, settings)


@pytest.mark.parametrize(("method", "loss"), [("full", "mse"), ("lora", "mae"), ("heads", "huber")])
@devices
def test_it_starts_as_the_base_and_lowers_the_loss(device, method, loss):
    own = trainer(device, method=method, loss=loss)
    assert own.heads == ("energy", "forces", "stress")
    assert all(torch.equal(x.cpu(), BASE.weights[name]) for name, x in own.weights().items() if x.is_floating_point())
    first, _, last = own.run(4), own.run(10), own.run(4)
    assert last < 0.9 * first and own.step == 18
    changed = {name for name, x in own.weights().items() if not torch.equal(x.cpu(), BASE.weights[name])}
    in_trunk = {name for name in changed if "_heads." not in name and "_last_layers." not in name}
    assert bool(in_trunk) == (method != "heads") and all("attention." in x for x in in_trunk) == (method != "full")
    tuned = tripet.load(replace(BASE, weights=own.weights()), precision="fp64", device="cpu").evaluate(FRAMES)
    np.testing.assert_allclose(own.predict(DATA).forces, np.concatenate([x.forces for x in tuned]), atol=2e-5)


@devices
def test_a_saved_state_goes_on_with_the_same_bits(device):
    whole, resumed = trainer(device), trainer(device)
    whole.run(3)
    resumed.load_state({name: values.cpu().clone() for name, values in whole.state().items()})
    assert whole.run(4) == resumed.run(4)
    assert all(torch.equal(values, resumed.state()[name]) for name, values in whole.state().items())


@devices
def test_pieces_add_up_to_the_whole_batch(device, monkeypatch):
    gradients = []
    for pieces in (1, 2):
        monkeypatch.setattr(Trainer, "_pieces_of", lambda *_, pieces=pieces: pieces)
        own = trainer(device, batch_size=5)
        gradients.append((own.run(1), own.state()["adam_exp_avg"]))
    (loss, whole), (other_loss, in_pieces) = gradients
    assert other_loss == pytest.approx(loss, rel=1e-5) and (whole - in_pieces).norm() < 1e-3 * whole.norm()


@devices
def test_a_loss_that_is_not_finite_leaves_the_last_good_weights(device):
    own = trainer(device, DATA._replace(energies=np.array([0, 0, 0, 1e200, 0])), batch_size=1)
    with pytest.raises(InputError, match="not finite at step"):
        own.run(5)
    assert own.step < 5 and all(values.isfinite().all() for values in own.state().values())


@devices
def test_batches_of_very_different_densities(device):
    dense = structure("fcc_primitive").repeat(3)
    dense.numbers[:], frames = 6, [structure("cluster_and_far_atom")] * 6
    dense.set_cell(0.55 * dense.cell, scale_atoms=True)
    own = trainer(device, dataset([*frames, dense]), batch_size=1)
    assert np.isfinite(own.run(14)) and own.state()["adam_step"] == 14


@devices
def test_labels_turn_with_their_structures(device):
    data, turn = DeviceDataset(DATA, torch.device(device)), -np.linalg.qr(np.arange(9.0).reshape(3, 3) ** 2)[0]
    system, labels = data.take(
        torch.tensor([4, 5, 2], device=device), torch.tensor(np.array([turn] * 3)).to(device), 16
    )
    rows = np.concatenate([np.arange(*DATA.batch.starts[index:][:2]) for index in (4, 2)])
    assert system.starts.tolist() == [0, 5, 5, 10] and labels.forces[10:].isnan().all()
    np.testing.assert_allclose(system.positions[:10].cpu(), DATA.batch.positions[rows] @ turn)
    np.testing.assert_allclose(system.cells[2].cpu(), DATA.batch.cells[2] @ turn)
    np.testing.assert_allclose(labels.forces[:10].cpu(), DATA.forces[rows] @ turn)
    stress = from_voigt(torch.from_numpy(DATA.stresses[4])).numpy()
    np.testing.assert_allclose(from_voigt(labels.stresses[0]).cpu(), turn.T @ stress @ turn)


@devices
def test_a_piece_may_be_empty_or_have_no_edges(device, monkeypatch):
    monkeypatch.setattr(Trainer, "_pieces_of", lambda *_: 2)
    own = trainer(device, dataset([structure("isolated_atom"), structure("isolated_atom"), FRAMES[0]]), batch_size=2)
    assert np.isfinite(own.run(4)) and own.state()["adam_step"] == 4


@pytest.mark.kernels
def test_a_fused_step_reads_nothing_and_recovers_from_an_overflow(monkeypatch):
    from tripet.backends.kernels.launch import launches

    plain = trainer(
        "cpu", data := dataset([structure("isolated_atom"), structure("skewed_triclinic")[:2]]), method="lora"
    )
    monkeypatch.setattr("tripet.training.trainer.Potential", UncheckedPotential)
    own = trainer(DEVICE, data, {"precision": "fp16x3"}, method="lora")
    own._replays, own._room.edges = [own._whole_step], 2
    first = own.run(1)
    assert own._room.edges > 2 and own.state()["adam_step"] == 1
    assert first == pytest.approx(plain.run(1), rel=1e-4)
    with own._running(), launches("skip"), Watch() as watch:
        own._whole_step()
    assert watch.kernels  # It has seen the step, and would have raised at a read.
