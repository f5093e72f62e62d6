import numpy as np
import pytest
from ase.build import molecule
from engines.reference import calculator, each_crystal, potential

from tripet.adapters.shared import as_potential, virial
from tripet.errors import InputError, StructureError


def test_a_loaded_potential_is_used_as_it_is():
    assert as_potential(potential(), {}) is potential()
    with pytest.raises(InputError, match="precision cannot be set"):
        as_potential(potential(), {"precision": "fp32"})


def test_options_reach_load():
    assert as_potential("demo", {"device": "cpu", "precision": "fp64"}).precision == "fp64"


@each_crystal
def test_the_virial_gives_minus_de_dv(crystal):
    atoms, energies, volumes = crystal(), [], []
    for scale in (1 - 1e-6, 1 + 1e-6):
        scaled = atoms.copy()
        scaled.set_cell(atoms.cell * scale, scale_atoms=True)
        energies.append(calculator().get_potential_energy(scaled))
        volumes.append(scaled.cell.volume)
    pressure = np.trace(virial(atoms, *potential().evaluate([atoms]))) / (3 * atoms.cell.volume)
    assert pressure > 0.01
    assert pressure == pytest.approx(-(energies[1] - energies[0]) / (volumes[1] - volumes[0]), rel=1e-6)


def test_there_is_no_virial_without_a_volume():
    water = molecule("H2O")
    with pytest.raises(StructureError, match="no volume"):
        virial(water, *potential().evaluate([water]))
