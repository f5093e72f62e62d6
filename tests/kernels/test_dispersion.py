"""D3's kernels against plain torch. The reach is short, since the interpreter is slow."""

import numpy as np
import pytest
import torch
from ase import Atoms
from ase.build import bulk
from d3 import TINY, assert_close, differences
from fused import DEVICE, load_fused
from oracle import structure

import tripet
from tripet.structures.output_buffer import COLUMNS
from tripet.structures.packing import pack

pytestmark = pytest.mark.kernels
pytest.importorskip("tad_dftd3")

D3 = {"dispersion": "pbe", "dispersion_reach": 6.5}


def rows_of_d3(potential, system):
    core = potential._engine.core
    with core.backend.running():
        pairs = potential._engine.planner.fitted_pairs(system, core.neighbor_list(system))
        per_atom = torch.zeros(len(system.positions), COLUMNS, dtype=torch.float64, device=DEVICE)
        core._dispersion.add_to(per_atom, pairs, None)
    return per_atom.numpy(force=True)


def test_a_structure_has_the_same_bits_alone_and_among_flagged_structures_and_spare_atoms():
    skewed = structure("skewed_triclinic")[:3]
    skewed.set_cell([[1, 0, 0], [7, 1, 0], [-3, 5, 1]] @ skewed.cell.array)
    skewed.positions += [4e4, 0, -300]
    broken, dense = Atoms("H", [(np.nan, 0, 0)]), Atoms("H", cell=[0.05] * 3, pbc=True)
    cluster = structure("molecule_zero_cell") + Atoms("Pu", [(1e6, 0, 0)])
    wire = Atoms("CSi", [(0, 0, 0), (1, 1.5, 0)], cell=[(2, 2, 1), (0, 0, 0), (0, 0, 0)], pbc=(True, False, False))
    system = pack([broken, bulk("Pt"), Atoms(), skewed, dense, cluster, wire, Atoms("O2")], DEVICE)
    system.starts[-1] = system.starts[-2]
    fused = load_fused(TINY, **D3)
    found, expected = rows_of_d3(fused, system), rows_of_d3(tripet.load(TINY, precision="fp64", **D3), system)
    assert np.count_nonzero(expected[:, 0]) == 15
    np.testing.assert_allclose(found, expected, rtol=2e-6, atol=2e-7)
    np.testing.assert_array_equal(rows_of_d3(fused, pack([skewed], DEVICE)), found[2:5])


def test_in_a_whole_step():
    frames = [structure("dimer")]
    (found,) = differences(load_fused(TINY, **D3).evaluate(frames), load_fused(TINY).evaluate(frames))
    exact = (tripet.load(TINY, precision="fp64", **options).evaluate(frames) for options in (D3, {}))
    assert_close(found, *differences(*exact), 1e-7)
