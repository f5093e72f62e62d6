# ruff: noqa: E402
import pytest

ts = pytest.importorskip("torch_sim")

import numpy as np
import torch
from ase.build import fcc111, molecule
from engines import reference
from engines.reference import CONDITIONED, FP32, assert_matches_ase, potential
from torch_sim.models.interface import validate_model_outputs

from tripet.adapters.torchsim import PETModel
from tripet.checkpoint.seeded import SHAPES, seeded_checkpoint
from tripet.errors import InputError

FEMTOSECOND = 0.001 * ts.units.MetalUnits.time


def state_of(structures, **options):
    return ts.io.atoms_to_state(structures, torch.device("cpu"), torch.float64, **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_conformance(dtype):
    # The validator uses Mg, which the trained models here lack.
    model = PETModel(seeded_checkpoint(SHAPES["xs"]), dtype=dtype, device="cpu")
    validate_model_outputs(model, model.device, dtype)


def test_npt_of_a_batch():
    starts = [reference.compressed(), reference.triclinic()]
    starts[1].rotate(40, (1, 2, 3), rotate_cell=True)
    state = state_of(starts)
    state.rng = 0
    model = PETModel(potential())
    state = ts.integrate(
        state,
        model,
        integrator=ts.Integrator.npt_nose_hoover,
        n_steps=10,
        temperature=300,
        timestep=0.001,
        external_pressure=0.0,
        b_tau=500 * FEMTOSECOND,
    )
    for start, end in zip(starts, state.split(), strict=True):
        (atoms,) = end.to_atoms()
        reference.assert_compressed_run(start, atoms, end.energy.item(), end.forces, end.stress[0].numpy())
        assert atoms.cell.volume > start.cell.volume


def test_mixed_periodicity():
    structures = [molecule("H2O"), fcc111("Pt", (2, 2, 2), vacuum=1.0), reference.compressed()]
    outputs = PETModel(potential())(state_of(structures))
    forces = outputs["forces"].split([len(atoms) for atoms in structures])
    for index, atoms in enumerate(structures):
        assert_matches_ase(atoms, outputs["energy"][index].item(), forces[index])
    assert not outputs["stress"][0].any()


@pytest.mark.parametrize(("charge", "spin"), [("charge", "spin"), ("total_charge", "spin_multiplicity")])
def test_charge_and_spin(charge, spin):
    ion = reference.ion()
    outputs = PETModel(potential(CONDITIONED))(state_of([ion], system_extras_map={charge: "charge", spin: "spin"}))
    assert_matches_ase(ion, outputs["energy"].item(), outputs["forces"], model=CONDITIONED)


def test_refusals():
    with pytest.raises(InputError, match="total_spin"):
        PETModel(potential(CONDITIONED))(state_of([reference.ion()], system_extras_map={"total_spin": "spin"}))
    with pytest.raises(InputError, match="float16"):
        PETModel(potential(), dtype=torch.float16)


def test_example():
    for state in reference.run_example("torchsim")["relaxed"].split():
        (atoms,) = state.to_atoms()
        assert_matches_ase(atoms, state.energy.item(), state.forces.cpu(), state.stress[0].cpu(), tolerance=FP32)
        assert np.abs(reference.pressure(atoms)) < 1e-3
