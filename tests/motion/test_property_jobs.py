"""`tripet.elastic`, `tripet.phonons` and `tripet.neb` give the science that ASE and phonopy give."""

import numpy as np
import pytest
import torch
from ase import Atoms
from ase.build import bulk, fcc111, make_supercell, molecule
from ase.calculators.calculator import Calculator
from ase.constraints import FixAtoms, FixBondLengths
from ase.mep import NEB
from ase.optimize import FIRE2
from ase.stress import voigt_6_to_full_3x3_strain
from ase.units import GPa
from hops import adatom_hop
from toy import Toy

import tripet
from tripet.ase import PETCalculator
from tripet.errors import InputError, StructureError
from tripet.properties.elastic import ElasticResult

pytestmark = pytest.mark.filterwarnings("error:a step could not be captured")
POINTS = [[0, 0, 0], [0.5, 0, 0.5], [0.5, 0.5, 0.5], [0.1, 0.2, 0.3]]


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def potential(request, demo):
    return demo if request.param == "cpu" else tripet.load("demo", device="cuda")


@pytest.fixture(scope="module")
def exact():
    return tripet.load("demo", device="cpu", precision="fp64")


def triclinic_alloy():
    alloy = bulk("Ni") * (3, 1, 1)
    alloy.symbols = "NiCoCu"
    alloy.rattle(0.05)
    return alloy


def turned(atoms):
    atoms = atoms.copy()
    atoms.rotate(37, (1, 2, 3), rotate_cell=True)
    return atoms


def test_silicon_has_the_c44_of_relaxed_atoms_and_cubic_symmetry(potential):
    """With the atoms held, C44 is 72.9 GPa."""
    result, other = tripet.elastic([bulk("Si"), turned(bulk("Si"))], potential)
    c11, c12, c44 = result.tensor[0, 0], result.tensor[0, 1], result.tensor[3, 3]
    assert c44 == pytest.approx(49.5, abs=0.2) and result.stable and result.space_group == "Fd-3m (227)"
    cubic = np.diag([c11 - c12] * 3 + [c44] * 3) + np.pad(np.full((3, 3), c12), (0, 3))
    np.testing.assert_allclose(result.tensor, cubic, atol=1e-9)
    assert result.bulk_modulus == pytest.approx([(c11 + 2 * c12) / 3] * 3)
    shear = (c11 - c12 + 3 * c44) / 5, 5 * (c11 - c12) * c44 / (4 * c44 + 3 * (c11 - c12))
    assert result.shear_modulus == pytest.approx([*shear, np.mean(shear)])
    # PET's own dependence on orientation remains.
    np.testing.assert_allclose(other.standard_tensor, cubic, atol=0.05 * c11)
    assert abs(other.tensor - cubic).max() > 0.1 * c11


def test_an_isotropic_tensor_gives_its_own_moduli_and_a_soft_shear_is_unstable():
    lame, shear = 60.0, 40.0
    tensor = np.diag([2 * shear] * 3 + [shear] * 3) + np.pad(np.full((3, 3), lame), (0, 3))
    result = ElasticResult(tensor, tensor, Atoms(), "")
    assert (result.youngs_modulus, result.poisson_ratio) == pytest.approx((104, 0.3))
    assert not ElasticResult(tensor - np.diag([0, 0, 0, 0, 0, 41]), tensor, Atoms(), "").stable


def test_a_triclinic_tensor_is_that_of_tight_relaxations_in_float64(potential, exact):
    result, strained = tripet.elastic(triclinic_alloy(), potential), []
    for strain in np.concatenate([np.eye(6), -np.eye(6)]) * 1e-3:
        strained.append(result.atoms.copy())
        strained[-1].set_cell(result.atoms.cell @ voigt_6_to_full_3x3_strain(strain), scale_atoms=True)
    stresses = np.array([one.get_stress() for one in tripet.relax(strained, exact, fmax=1e-5, symmetry=False)])
    expected = (stresses[:6] - stresses[6:]) / 2e-3 / GPa
    assert result.space_group == "P1 (1)"
    np.testing.assert_allclose(result.tensor, (expected + expected.T) / 2, atol=0.5)


def test_phonons_keep_degeneracies_and_are_those_of_phonopy_in_float64(potential, exact):
    phonopy = pytest.importorskip("phonopy")
    ours = tripet.phonons(bulk("Si"), potential, supercell_length=5)
    frequencies = ours.run_qpoints(POINTS).frequencies
    assert abs(frequencies[0, :3]).max() < 1e-3 and np.ptp(frequencies[0, 3:]) < 1e-6
    np.testing.assert_allclose(frequencies[1, ::2], frequencies[1, 1::2], atol=1e-6)

    theirs = phonopy.Phonopy(ours.unitcell, ours.supercell_matrix, primitive_matrix="F")
    theirs.generate_displacements(0.01, is_plusminus=True)
    cells = [Atoms(c.numbers, c.positions, cell=c.cell, pbc=True) for c in theirs.supercells_with_displacements]
    theirs.forces = [PETCalculator(exact).get_forces(cell) for cell in cells]
    theirs.produce_force_constants()
    np.testing.assert_allclose(theirs.run_qpoints(POINTS).frequencies, frequencies, atol=0.02)
    assert abs(PETCalculator(exact).get_stress(cells[0])[:3].mean()) < 0.01 * GPa


@pytest.mark.parametrize(
    "crystal", [bulk("Si"), bulk("Co"), triclinic_alloy()], ids=["cubic", "hexagonal", "triclinic"]
)
def test_phonons_do_not_depend_on_the_inputs_orientation_cell_or_order(demo, crystal):
    pytest.importorskip("phonopy")
    inputs = [crystal, turned(crystal)[::-1], turned(make_supercell(crystal, [[0, 1, 1], [2, 0, 0], [0, 0, -1]]))]
    first, *others = (one.run_qpoints(POINTS).frequencies for one in tripet.phonons(inputs, demo, supercell_length=4))
    np.testing.assert_allclose(others, [first, first], atol=0.001)


def test_phonons_take_the_structures_masses(demo):
    pytest.importorskip("phonopy")
    light, heavy = bulk("Cu"), bulk("Cu")
    heavy.set_masses(4 * light.get_masses())
    pair = tripet.phonons([light, heavy], demo, supercell_length=3)
    first, second = (one.run_qpoints(POINTS[1:]).frequencies for one in pair)
    np.testing.assert_allclose(first, 2 * second, atol=1e-3)


def fixed_crystal():
    atoms = bulk("Si")
    atoms.constraints = FixAtoms([0])
    return atoms


@pytest.mark.parametrize(
    ("atoms", "cause"),
    [
        (molecule("H2O"), "it is a molecule"),
        (molecule("H2O", vacuum=5, pbc=True), "it is a molecule"),
        (fcc111("Cu", (1, 1, 3), vacuum=6), "it is a slab"),
        (fcc111("Cu", (1, 1, 3), vacuum=6, periodic=True), "it is a slab"),
        (fixed_crystal(), "it has constraints"),
        (Atoms("Cu", pbc=True), "no volume"),
    ],
)
def test_what_is_no_crystal_is_refused_by_name(demo, atoms, cause):
    with pytest.raises(StructureError, match=cause):
        tripet.elastic(atoms, demo)


def test_a_relaxation_that_has_not_converged_gives_no_number(demo):
    with pytest.raises(StructureError, match="relaxation of the cell has not converged"):
        tripet.elastic(bulk("Si"), demo, steps=1)
    with pytest.warns(UserWarning, match="structure 0 has no result: it is a molecule"):
        failed, copper = tripet.elastic([molecule("CO"), bulk("Cu")], demo)
    assert failed is None and copper.stable
    with pytest.raises(InputError, match="strain needs"):
        tripet.elastic(bulk("Cu"), demo, strain=0)


def ases_band(ends, images, calculator, fmax):
    band = [*(ends[0].copy() for _ in range(images - 1)), ends[-1].copy()]
    neb = NEB(band, climb=True, method="improvedtangent")
    neb.interpolate()
    calculator(band)
    optimizer = FIRE2(neb, logfile=None)
    assert optimizer.run(fmax, 500)
    return band, optimizer.nsteps


def test_a_barrier_with_fixed_atoms_is_ases(potential, demo):
    result = tripet.neb(*adatom_hop("Cu"), potential, images=4, fmax=0.05)
    band, _ = ases_band(result.images, 4, lambda images: tripet.batch_images(images, demo), 0.05)
    energies = np.array([image.get_potential_energy() for image in band])
    assert (result.barrier, result.reverse_barrier) == pytest.approx(energies.max() - energies[[0, -1]], abs=0.005)
    assert 0.2 < result.barrier < 1
    assert result.images[-1].positions[-1, 0] - result.images[0].positions[-1, 0] == pytest.approx(-2.55, abs=0.1)
    assert all((image.positions[:6] == adatom_hop("Cu")[0].positions[:6]).all() for image in result.images)


def valley(positions):
    """Two unequal wells near x = ±1, joined by a curved valley."""
    x, y, z = positions.T
    return (x * x - 1) ** 2 + 0.2 * x + 2 * (y - 0.5 * (1 - x * x)) ** 2 + z * z


def well_hop(numbers):
    """The first atom changes wells, and the others stay."""
    initial = Atoms(numbers, [[-1, 0, 0.7 * place] for place in range(len(numbers))], cell=[20] * 3, pbc=True)
    final = initial.copy()
    final.positions[0, 0] = 1
    return initial, final


def test_bands_of_several_sizes_take_ases_steps_while_they_share_batches(demo):
    class Valley(Calculator):
        implemented_properties = ("energy", "forces")

        def calculate(self, atoms, *_):
            super().calculate(atoms)
            (energy := valley(positions := torch.tensor(atoms.positions, requires_grad=True)).sum()).backward()
            self.results = {"energy": energy.item(), "forces": -positions.grad.numpy()}

    def attach(images):
        for image in images:
            image.calc = Valley()

    toy, hops = Toy(valley), [well_hop(numbers) for numbers in ([1], [1, 2], [1], [1, 2, 3], [1])]
    toy.batch_atoms, toy.checkpoint = 16, demo.checkpoint
    results = tripet.neb(*zip(*hops, strict=True), toy, fmax=0.02)
    for result in results[:2]:
        band, steps = ases_band(result.images, 7, attach, 0.02)
        assert result.steps == steps
        np.testing.assert_allclose([i.positions for i in result.images], [i.positions for i in band], atol=1e-6)
    assert [result.barrier for result in results] == pytest.approx([1.2075] * 5, abs=1e-3)


def test_a_band_whose_force_call_fails_costs_only_itself(demo):
    def holed(positions):
        x, _, z = positions.T
        return (x * x - 1) ** 2 + torch.where((x.abs() < 0.1) & (z > 3), torch.nan, 0.0)

    toy = Toy(holed)
    toy.checkpoint, (good, bad) = demo.checkpoint, (well_hop([1]), well_hop([1]))
    for end in bad:
        end.positions[0, 2] = 4
    with pytest.warns(UserWarning, match="structure 0 has no result: the band failed: image 3: the result is not"):
        failed, result = tripet.neb(*zip(bad, good, strict=True), toy)
    assert failed is None and result.barrier == pytest.approx(1)


def test_a_molecules_band_does_not_depend_on_where_its_final_end_lies(demo):
    initial = molecule("NH3")
    final = initial.copy()
    final.positions[:, 2] *= -1
    final.rotate(50, "x")
    final.translate(3)
    result = tripet.neb(initial, final, demo, images=3, fmax=0.03)
    middle = result.images[1]
    assert sum(middle.get_angle(i, 0, j) for i, j in ((1, 2), (2, 3), (3, 1))) == pytest.approx(360, abs=1)
    assert result.barrier > 0.05


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda atoms: atoms.pop(), "different atoms"),
        (lambda atoms: atoms.set_atomic_numbers(atoms.numbers[::-1]), "atom 0 is Cu in one and Pt"),
        (lambda atoms: atoms.set_positions(atoms.positions[[*range(6), 7, 6, *range(8, 13)]]), "pass trust_order"),
        (lambda atoms: atoms.set_cell(atoms.cell * 1.01), "different cells"),
        (lambda atoms: atoms.set_constraint(), "fix different atoms"),
        (lambda atoms: atoms.set_constraint(FixBondLengths([(0, 1)])), "no other constraint"),
        (lambda atoms: atoms.translate(0.1), "atom . is fixed"),
        (lambda atoms: atoms.set_positions(adatom_hop("Pt")[0].positions), "relax to the same"),
    ],
)
def test_ends_that_do_not_match_are_refused(demo, change, cause):
    initial, final = adatom_hop("Pt")
    change(final)
    with pytest.raises(StructureError, match=cause):
        tripet.neb(initial, final, demo, fmax=10)
