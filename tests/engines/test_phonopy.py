import pytest

pytest.importorskip("phonopy")

import numpy as np
from ase import units
from ase.vibrations import Vibrations
from engines import reference


def gamma_frequencies(atoms):
    """In THz, from ASE's own finite differences."""
    atoms = atoms.copy()
    atoms.calc = reference.calculator()
    vibrations = Vibrations(atoms, delta=0.001)
    vibrations.run()
    return vibrations.get_energies().real * units._e / units._hplanck / 1e12


def test_example():
    variables = reference.run_example("phonopy")
    acoustic, optical = np.split(variables["frequencies"], 2)
    assert np.abs(acoustic).max() < 0.05
    np.testing.assert_allclose(optical, gamma_frequencies(variables["crystal"])[3:], rtol=2e-3)
