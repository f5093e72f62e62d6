"""D3 at its full reach, in the replayed step."""

import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk, fcc111
from d3 import TINY, differences
from gate import broken_limits, pooled_errors, workload
from oracle import assert_same, checkpoint_path, structure

import tripet
from tripet.bench.workloads import crystals
from tripet.files.reading.structures import read_structure

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:a step could not be captured")]
pytest.importorskip("tad_dftd3")

D3 = {"dispersion": "r2scan"}


def d3_of(frames, model=TINY, **options):
    return differences(*(tripet.load(model, **options, **d3).evaluate(frames) for d3 in (D3, {})))


def assert_near(found, expected):
    for name in ("energies", "forces", "stress"):
        if name in expected:
            tolerance = 1e-5 * max(np.abs(expected[name]).max(), 0.01)
            np.testing.assert_allclose(found[name], expected[name], rtol=0, atol=tolerance, err_msg=name)


@pytest.mark.parametrize("name", ["water192", "cantor539", "co_pt111"])
def test_the_accuracy_gate(name):
    frames = workload(name, 4)
    exact = tripet.load("demo", precision="fp64", **D3).evaluate(frames)
    baseline = pooled_errors(tripet.load("demo", precision="fp32", fused=False, **D3).evaluate(frames), exact)
    errors = pooled_errors(tripet.load("demo", precision="fp16x3", **D3).evaluate(frames), exact)
    print(name, errors, baseline)
    assert not broken_limits(errors, baseline)


def test_a_batch_of_every_kind_of_cell():
    names = ["cluster_and_far_atom", "isolated_atom", "wire_tff", "slab_ttf_zero_c", "skewed_triclinic", "unwrapped"]
    slab = fcc111("Pt", (20, 20, 3), vacuum=10)
    slab.rattle(0.05, seed=0)
    frames = [*map(structure, names), bulk("W"), Atoms(), bulk("CfO", "rocksalt", 5.0), slab, *crystals(8)]
    for found, expected in zip(d3_of(frames), d3_of(frames, precision="fp64"), strict=True):
        if len(expected["forces"]):
            assert_near(found, expected)


@pytest.mark.parametrize("repeat", [(3, 5, 6), (9, 9, 9)], ids=["several_blocks", "more_blocks_than_lanes"])
def test_a_supercell_repeats_its_cell(repeat):
    water = read_structure("water192")
    (cell,), (found,), copies = d3_of([water], precision="fp64"), d3_of([water.repeat(repeat)]), np.prod(repeat)
    assert_near(found, cell | {name: np.concatenate([cell[name]] * copies) for name in ("energies", "forces")})


def test_direct_heads():
    frames, model = [structure("water_24")], checkpoint_path("like_mad_1p5")
    assert_near(*d3_of(frames, model, non_conservative=True), *d3_of(frames, precision="fp64"))


def test_bits_do_not_depend_on_what_came_before_or_on_replay(monkeypatch):
    water = read_structure("water192")
    frames = [*crystals(6), water[:-3], water, water.repeat(3)]
    forward, backward, unreplayed = (tripet.load("demo", **D3) for _ in range(3))
    monkeypatch.setattr(unreplayed._engine.replayer, "_pool", None)
    later = [backward.evaluate([atoms])[0] for atoms in frames[::-1]][::-1]
    for atoms, expected in zip(frames, later, strict=True):
        assert_same(forward.evaluate([atoms])[0], expected, 0)
        assert_same(unreplayed.evaluate([atoms])[0], expected, 0)
    assert forward.statistics["captures"] > 0
