import pytest

pytest.importorskip("nvalchemi")

import os

import ase.io
import numpy as np
import torch
from ase.build import molecule
from engines import reference
from engines.reference import CONDITIONED, EXACT, FP32, assert_matches_ase, moved, potential
from nvalchemi.data import AtomicData, Batch
from nvalchemi.dynamics import FIRE2, NVE, ConvergenceHook, FIRE2VariableCell

from tripet.adapters.alchemi import PETModel
from tripet.builtin import STRUCTURES
from tripet.errors import InputError


def data_of(atoms, dtype=torch.float64):
    return AtomicData.from_atoms(atoms, dtype=dtype)


def batch_of(structures, dtype=torch.float64):
    return Batch.from_data_list([data_of(atoms, dtype) for atoms in structures])


def final_state(start, data):
    positions, cell, forces, stress = (
        x.numpy(force=True) for x in (data.positions, data.cell, data.forces, data.stress)
    )
    return moved(start, positions, cell[0]), data.energy.item(), forces, stress[0]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, EXACT), (torch.float32, FP32)])
def test_nve_of_a_batch(dtype, tolerance):
    starts = [reference.compressed(), reference.triclinic()]
    starts[1].rotate(40, (1, 2, 3), rotate_cell=True)
    batch = NVE(PETModel(potential()), dt=1.0, n_steps=10).run(batch_of(starts, dtype))
    assert (batch.energy.dtype, batch.forces.dtype) == (torch.float64, dtype)
    for start, data in zip(starts, batch.to_data_list(), strict=True):
        reference.assert_compressed_run(start, *final_state(start, data), tolerance)


@reference.each_crystal
def test_a_compressed_cell_expands(crystal):
    start = crystal()
    batch = FIRE2VariableCell(PETModel(potential()), dt=0.05, n_steps=10).run(batch_of([start]))
    end, *results = final_state(start, batch)
    assert_matches_ase(end, *results)
    assert end.cell.volume > start.cell.volume
    assert reference.pressure(end) < reference.pressure(start)


def test_fire2_relaxes_a_slab():
    start = ase.io.read(STRUCTURES[os.environ.get("TRIPET_SLAB", "co_pt111")])
    optimizer = FIRE2(PETModel("demo"), dt=0.05, n_steps=500, convergence_hook=ConvergenceHook.from_fmax(1e-3))
    end, *results = final_state(start, optimizer.run(batch_of([start])))
    print(f"FIRE2 took {optimizer.step_count} steps")
    assert optimizer.step_count < 500
    assert_matches_ase(end, *results, tolerance=FP32)
    assert np.linalg.norm(reference.calculator().get_forces(end), axis=1).max() < 1e-3 + FP32


def test_a_lone_molecule():
    water = molecule("H2O")
    outputs = PETModel(potential())(data_of(water))
    assert outputs["energy"].shape == (1, 1)
    assert_matches_ase(water, outputs["energy"].item(), outputs["forces"])


def test_a_molecule_and_a_crystal_in_one_batch():
    water, crystal = molecule("H2O"), reference.triclinic()
    first = data_of(water)
    first.cell, first.pbc = torch.zeros(1, 3, 3, dtype=torch.float64), torch.zeros(1, 3, dtype=torch.bool)
    outputs = PETModel(potential())(Batch.from_data_list([first, data_of(crystal)]))
    assert_matches_ase(water, outputs["energy"][0].item(), outputs["forces"][:3])
    assert_matches_ase(crystal, outputs["energy"][1].item(), outputs["forces"][3:], outputs["stress"][1])


@pytest.mark.parametrize("name", ["spin", "mult"])
def test_charge_and_spin(name):
    ion = reference.ion()
    data = data_of(ion)
    data.add_system_property(name, torch.tensor([[2.0]], dtype=torch.float64))
    outputs = PETModel(potential(CONDITIONED))(data)
    assert_matches_ase(ion, outputs["energy"].item(), outputs["forces"], model=CONDITIONED)


def test_models_add_up():
    atoms = reference.triclinic()
    outputs = (PETModel(potential()) + PETModel(potential()))(batch_of([atoms]))
    assert_matches_ase(atoms, outputs["energy"].item() / 2, outputs["forces"] / 2, outputs["stress"][0] / 2)


def test_only_active_outputs_are_returned():
    model = PETModel(potential())
    model.set_config("active_outputs", {"energy"})
    assert list(model(batch_of([reference.compressed()]))) == ["energy"]


def test_a_cell_without_pbc_is_refused():
    data = data_of(reference.compressed())
    data.pbc = None
    with pytest.raises(InputError, match="no pbc"):
        PETModel(potential())(data)


def test_example():
    variables = reference.run_example("alchemi")
    end, energy, forces, stress = final_state(variables["slab"], variables["relaxed"])
    assert_matches_ase(end, energy, forces, stress, tolerance=FP32)
    assert np.linalg.norm(forces, axis=1).max() <= 0.01
