import numpy as np
import pytest
import spglib
import torch
from ase import Atoms
from ase.build import bulk, molecule
from ase.constraints import FixAtoms, FixBondLengths, FixCartesian, FixedLine, FixedPlane, FixScaled, Hookean
from ase.filters import UnitCellFilter
from ase.optimize import FIRE2
from ase.spacegroup import crystal
from ase.spacegroup.symmetrize import prep_symmetry, symmetrize_rank1
from ase.units import GPa
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import structure
from toy import Toy

import tripet
from tripet.ase import PETCalculator
from tripet.bench.workloads import crystals, hard_starts
from tripet.constraints.symmetry import find_symmetry
from tripet.errors import OutOfMemoryError, StructureError
from tripet.motion.algebra import Segments
from tripet.motion.lbfgs import Lbfgs

pytestmark = pytest.mark.filterwarnings("ignore:Set OLD_ERROR_HANDLING")

AS_ASE = {"optimizer": "fire2", "symmetry": False, "smax": np.inf, "keep_torque": True}
BOWL = Toy(lambda positions: (positions.square() * torch.tensor([0.5, 3, 20])).sum(1))
CRYSTALS = {
    227: bulk("Si", a=5.3, cubic=True),
    225: bulk("NaCl", "rocksalt", 5.8),
    186: bulk("SiC", "wurtzite", a=3.15, c=5.0, u=0.36),
    194: bulk("Co", a=2.55, c=4.2) * (2, 2, 1),
}


def group_of(atoms, tolerance=1e-4):
    return spglib.get_symmetry_dataset((atoms.cell, atoms.get_scaled_positions(), atoms.numbers), tolerance).number


def cloud(size, seed=0):
    return Atoms(f"H{size}", np.random.default_rng(seed).normal(size=(size, 3)))


@pytest.mark.parametrize("cell", [False, True])
def test_fire2_takes_the_steps_of_ase_under_constraints(tiny, cell):
    starts = [structure("chno_periodic") for _ in range(3)]
    starts[0].constraints = [FixAtoms([0]), FixCartesian([1, 2], [0, 1, 0])]
    # ASE leaves out the virial of bonds and springs.
    starts[1].constraints = [FixScaled([1])] if cell else [FixBondLengths([(0, 1)]), Hookean(2, 3, 3, 0.5)]
    starts[2].constraints = [FixedPlane([0], [1, 1, 0]), FixedLine([1], [1, 0, 2])]
    options = {"cell": True, "pressure": 1} if cell else {}
    for atoms, relaxed in zip(starts, tripet.relax(starts, tiny, steps=8, **AS_ASE, **options), strict=True):
        atoms.calc = PETCalculator(tiny)
        FIRE2(UnitCellFilter(atoms, scalar_pressure=GPa) if cell else atoms, logfile=None).run(0.05, 8)
        np.testing.assert_allclose(relaxed.positions, atoms.positions, rtol=0, atol=1e-9)
        np.testing.assert_allclose(relaxed.cell, atoms.cell, rtol=0, atol=1e-9)


def test_lbfgs_needs_few_calls_and_bounds_the_stress(demo):
    relaxed = tripet.relax(crystals(6, most_repeats=1), demo, cell=True, fmax=0.02, pressure=1)
    assert np.mean([atoms.info["relax_steps"] + 1 for atoms in relaxed]) <= 20
    for atoms in relaxed:
        assert atoms.info["converged"]
        assert abs(atoms.get_stress() / GPa + [1, 1, 1, 0, 0, 0]).max() < 0.1


def test_lbfgs_converges_from_hard_starts(demo):
    for kind, starts in hard_starts(3).items():
        starts = starts[: 1 if kind == "slabs" else 3]
        relaxed = tripet.relax(starts, demo, cell="crystals" in kind, steps=150)
        for atoms, start in zip(relaxed, demo.evaluate(starts), strict=True):
            assert atoms.info["converged"], kind
            assert atoms.get_potential_energy() < start.energy


@given(st.integers(0, 1000), st.integers(0, 12))
def test_lbfgs_never_ends_above_its_start(seed, steps):
    def rugged(positions):
        return torch.where(positions[:, 0] < 2.5, (25 * positions).sin().sum(1) - positions[:, 0], torch.nan)

    atoms = cloud(3, seed)
    atoms.positions[:, 0] = 2.49 - abs(atoms.positions[:, 0]) / 10
    relaxed = tripet.relax(atoms, Toy(rugged), steps=steps, keep_torque=True)
    energy, start = (rugged(torch.tensor(each.positions)).sum().item() for each in (relaxed, atoms))
    assert relaxed.get_potential_energy() == pytest.approx(energy)
    assert energy <= start + 2e-6


def test_lbfgs_keeps_converging_once_its_ring_of_pairs_is_full():
    stiffness = torch.logspace(-1, 2, 90, dtype=torch.float64).view(30, 3)
    valley = Toy(lambda positions: (stiffness * positions.square()).sum(1))
    relaxed = tripet.relax(cloud(30), valley, fmax=1e-6, keep_torque=True)
    assert 60 < relaxed.info["relax_steps"] < 330


def test_crystals_keep_their_space_groups(demo):
    starts = [atoms.copy() for atoms in CRYSTALS.values()]
    for atoms in starts:
        atoms.rotate(25, (1, 2, 3), rotate_cell=True)
        atoms.rattle(1e-4)
    relaxed = tripet.relax(starts, demo, cell=True, fmax=1e-3, smax=0.01)
    assert [(group_of(atoms), atoms.info["converged"]) for atoms in relaxed] == [(group, True) for group in CRYSTALS]
    assert group_of(tripet.relax(starts[2], demo, cell=True, steps=5, symmetry=False)) == 1


@pytest.mark.parametrize("group", [2, 14, 62, 136, 152, 167, 194, 205])
def test_the_projectors_average_over_the_whole_group(group):
    angles = {2: (80, 95, 105), 14: (90, 100, 90)}.get(group, (90, 90, 120 if 143 <= group <= 194 else 90))
    lengths = (7, 7, 7) if group > 194 else (7, 7, 9) if group > 74 else (7, 8, 9)
    atoms = crystal("CH", [(0, 0, 0), (0.11, 0.23, 0.37)], spacegroup=group, cellpar=[*lengths, *angles])
    atoms *= 2 if group < 100 else 1
    forces = np.random.default_rng(0).normal(size=(len(atoms), 3))
    expected = symmetrize_rank1(atoms.cell, np.linalg.inv(atoms.cell), forces, *prep_symmetry(atoms, 1e-3))
    atoms.rattle(2e-5)
    symmetry = find_symmetry(atoms, np.ones((len(atoms), 3), bool), 1e-3)
    turned = np.einsum("ai,aij->aj", forces, symmetry.to_orbit)
    means = np.array([turned[symmetry.orbits == orbit].mean(axis=0) for orbit in symmetry.orbits])
    np.testing.assert_allclose(np.einsum("aj,aij->ai", means, symmetry.to_orbit), expected, rtol=0, atol=1e-12)
    atoms.positions = symmetry.positions
    assert group_of(atoms, 1e-9) == group


def test_symmetry_keeps_what_is_fixed(tiny):
    atoms = bulk("Si", cubic=True)
    atoms.numbers[:] = [8] + [6] * 7
    atoms.constraints = [FixAtoms([1]), FixCartesian([0], [1, 0, 0])]
    relaxed = tripet.relax(atoms, tiny, steps=5)
    moved = relaxed.positions != atoms.positions
    assert moved[2:].any() and not moved[1].any() and not moved[0, 0]
    assert 1 < group_of(relaxed) < group_of(atoms)


def test_one_vacancy_in_a_large_cell_is_analysed_quickly():
    """spglib alone takes half a minute."""
    atoms = (bulk("Si", cubic=True) * 6)[1:]
    assert len(set(find_symmetry(atoms, np.ones((len(atoms), 3), bool), 1e-3).orbits)) == 115


def test_small_molecules_converge_tightly(demo):
    starts = [molecule(name) for name in ("H2O", "CO2", "CH3CH2OH")]
    for start, atoms in zip(starts, tripet.relax(starts, demo, fmax=0.002, steps=60), strict=True):
        assert atoms.info["converged"] and atoms.info["fmax"] < 0.002
        np.testing.assert_allclose(atoms.positions.mean(axis=0), start.positions.mean(axis=0), atol=1e-9)


@settings(max_examples=10)
@given(st.lists(st.integers(0, 30), min_size=1, max_size=12), st.integers(1, 40), st.sampled_from(["lbfgs", "fire2"]))
def test_a_structures_path_does_not_depend_on_its_batch(sizes, batch_atoms, optimizer):
    starts, small = [cloud(size, seed) for seed, size in enumerate(sizes)], Toy(BOWL._field)
    small.batch_atoms = batch_atoms
    options = {"optimizer": optimizer, "fmax": 30, "steps": 11}
    for one, other in zip(*(tripet.relax(starts, toy, **options) for toy in (small, BOWL)), strict=True):
        assert one.info == pytest.approx(other.info)
        np.testing.assert_allclose(one.positions, other.positions, rtol=0, atol=1e-12)


def test_a_finished_structure_is_replaced_at_the_next_call():
    batches, toy = [], Toy(BOWL._field)
    toy.batch_atoms, compute = 12, toy.compute
    toy.compute = lambda system: batches.append([n for n in system.starts.diff().tolist() if n]) or compute(system)
    tripet.relax([cloud(9), *[Atoms("H")] * 7], toy, steps=3)
    assert batches == [[9, 1, 1, 1], [9, 1, 1, 1], [9, 1], [9]]


def test_bad_structures_cost_no_others():
    def compute(system):
        if 7 in system.starts.diff():
            raise OutOfMemoryError("7 atoms are too many")
        return BOWL.compute(system)

    toy, starts = Toy(), [cloud(size) for size in (3, 7, 4, 2, 5)]
    toy.compute, starts[2].positions[0], starts[3].constraints = compute, np.nan, FixAtoms([9])
    with pytest.warns(UserWarning, match="was not relaxed"):
        relaxed = tripet.relax(iter(starts), toy, keep_torque=True)
    assert [atoms.info["converged"] for atoms in relaxed] == [True, False, False, False, True]
    for atoms, cause in zip(relaxed[1:4], ("too many", "not finite", "constraints"), strict=True):
        assert cause in atoms.info["error"]
    with pytest.raises(StructureError, match="too many"):
        tripet.relax(starts[1], toy)


@pytest.mark.parametrize("method", ["__init__", "_direction"])
def test_the_optimiser_running_out_of_memory_costs_no_other_structures(monkeypatch, method):
    def short_of_memory(optimizer, *arguments):
        result = original(optimizer, *arguments)
        if len(optimizer._state.forces) > 60:
            raise torch.OutOfMemoryError
        return result

    original = getattr(Lbfgs, method)
    monkeypatch.setattr(Lbfgs, method, short_of_memory)
    with pytest.warns(UserWarning, match="structure 1 was not relaxed: out of memory"):
        relaxed = tripet.relax([cloud(size) for size in (3, 70, 4, 30, 30)], BOWL, keep_torque=True)
    assert [atoms.info["converged"] for atoms in relaxed] == [True, False, True, True, True]


@given(st.lists(st.integers(0, 300), min_size=1, max_size=5))
def test_sums_and_maxima_stay_within_their_segments(sizes):
    rows, segments = torch.rand(1600, 2, dtype=torch.float64), Segments(1600, 7, torch.device("cpu"))
    rows[sum(sizes) :] = torch.nan
    segments.cut(np.array(sizes))
    parts = rows[: sum(sizes)].split([*sizes, *[0] * (7 - len(sizes))])
    torch.testing.assert_close(segments.sum(rows), torch.stack([part.sum(0) for part in parts]))
    assert segments.max(rows[:, 0]).tolist() == [max(part[:, 0].tolist(), default=0) for part in parts]
