"""What a relaxing cell keeps: the crystal's space group in any supercell, and any vacuum."""

import numpy as np
import pytest
import spglib
from ase import Atoms
from ase.build import bulk, fcc111, graphene, make_supercell, molecule, nanotube
from ase.spacegroup import crystal
from toy import Toy

import tripet
from tripet.constraints.symmetry import find_symmetry
from tripet.constraints.vacuum import strained_directions

pytestmark = pytest.mark.filterwarnings("ignore:Set OLD_ERROR_HANDLING")


def group_of(atoms, tolerance=1e-6):
    return spglib.get_symmetry_dataset((atoms.cell, atoms.get_scaled_positions(), atoms.numbers), tolerance).number


def periodic(atoms, cell=None):
    return Atoms(atoms.numbers, atoms.positions, cell=atoms.cell if cell is None else cell, pbc=True)


@pytest.mark.parametrize("group", [5, 12, 15, 36, 43, 63, 70, 88, 141, 146, 152, 166, 194, 198, 206, 216, 227, 229])
def test_any_supercell_keeps_the_crystals_group(group):
    random = np.random.default_rng(group)
    angles = (90, 100 if group < 16 else 90, 120 if 143 <= group <= 194 else 90)
    lengths = (9, 9, 9) if group > 194 else (7, 7, 9) if group > 74 else (7, 8, 9)
    sites = [(0, 0, 0), (0.11, 0.11, 0.11) if group > 200 else (0.11, 0.23, 0.37)]
    atoms = crystal("CH", sites, spacegroup=group, cellpar=[*lengths, *angles], primitive_cell=True)
    while not 1.5 < np.linalg.det(repeats := random.integers(-2, 3, (3, 3))) < 3.5:
        pass
    atoms = make_supercell(atoms, repeats)
    atoms.rotate(40, random.normal(size=3), rotate_cell=True)
    atoms.translate(random.normal(size=3))
    expected = group_of(atoms)
    atoms.rattle(2e-5)
    symmetry = find_symmetry(atoms, np.ones((len(atoms), 3), bool), 1e-3)
    # Any forces and any stress, once projected, move it within its group.
    turned = np.einsum("ai,aij->aj", random.normal(size=(len(atoms), 3)), symmetry.to_orbit)
    means = np.array([turned[symmetry.orbits == orbit].mean(axis=0) for orbit in symmetry.orbits])
    atoms.cell, atoms.positions = symmetry.cell, symmetry.positions
    atoms.positions += 0.05 * np.einsum("aj,aij->ai", means, symmetry.to_orbit)
    strain = random.normal(scale=0.02, size=(3, 3))
    strain = ((strain + strain.T).ravel() @ symmetry.strain_projector).reshape(3, 3)
    atoms.set_cell(atoms.cell @ (np.eye(3) + strain), scale_atoms=True)
    assert group_of(atoms) == expected


def test_iron_stays_cubic_in_a_cell_that_is_not(demo):
    relaxed = tripet.relax(bulk("Fe", a=2.9) * (1, 1, 3), demo, cell=True, fmax=1e-3, smax=0.01)
    assert relaxed.info["converged"] and relaxed.info["relax_steps"] and group_of(relaxed) == 229


def frame(spacing):
    """Rods along the cube's edges, round a pore."""
    rods = [np.eye(3)[axis] * place for axis in range(3) for place in np.arange(1.5, spacing - 1, 1.5)]
    return Atoms(f"C{len(rods) + 1}", [[0, 0, 0], *rods], cell=[spacing] * 3, pbc=True)


SLAB = fcc111("Pt", (2, 1, 3), vacuum=4, periodic=True)
TUBE = periodic(nanotube(8, 8), [[19, 0, 0], [-9.5, 16.45, 0], [0, 0, 2.46]])
SHAPES = {
    "slab": (SLAB, [1, 1, 0]),
    "tilted slab": (periodic(SLAB, SLAB.cell + np.outer([0, 0, 1], [4, 2, 0])), [1, 1, 0]),
    "slab under a molecule": (periodic(SLAB + Atoms("H", [[0, 0, 16]]), SLAB.cell * [1, 1, 2]), [1, 1, 0]),
    "sheet": (periodic(graphene(vacuum=5)), [1, 1, 0]),
    "tube in a hexagonal cell": (TUBE, [0, 0, 1]),
    "chain along a diagonal": (Atoms("C", cell=[[0, 0, 1.3], [9, 0, 4], [3, 9, 5]], pbc=True), [0, 0, 1]),
    "molecule": (molecule("C6H6", vacuum=4, pbc=True), [0, 0, 0]),
    "sheet in a vast cell": (periodic(graphene(vacuum=1500)), [1, 1, 0]),
    "molecule in a vast box": (molecule("H2O", vacuum=200, pbc=True), [0, 0, 0]),
    "pores": (frame(18), [1, 1, 1]),
    "swollen graphite": (periodic(graphene(vacuum=2.5)) * (3, 3, 2), [1, 1, 1]),
    "swollen caesium": (bulk("Cs", a=7.5, cubic=True), [1, 1, 1]),
    "molecular crystal": (molecule("C6H6", vacuum=2, pbc=True), [1, 1, 1]),
}


@pytest.mark.parametrize("name", SHAPES)
def test_vacuum_is_found_however_the_cell_is_drawn(name):
    (shape, axes), random = SHAPES[name], np.random.default_rng(0)
    for mixing in range(4):
        atoms, turn = shape.copy(), np.linalg.qr(random.normal(size=(3, 3)))[0]
        upper, lower = (np.eye(3) + np.triu(random.integers(-mixing, mixing + 1, (3, 3)), 1) for _ in range(2))
        atoms.cell, atoms.positions = upper @ lower.T @ atoms.cell @ turn, atoms.positions @ turn
        atoms.translate(random.normal(scale=9, size=3))
        atoms.wrap()
        np.testing.assert_allclose(strained_directions(atoms, False), turn.T * axes @ turn, atol=1e-9)


@pytest.mark.parametrize("pbc", [True, (True, True, False)])
@pytest.mark.parametrize("options", [{}, {"optimizer": "fire2", "pressure": 1, "steps": 10}])
def test_a_slab_keeps_its_height_in_any_orientation(demo, pbc, options):
    atoms = fcc111("Pt", (1, 1, 3), a=4.1, vacuum=5)
    atoms.pbc = pbc
    atoms.rotate(35, (1, 2, 0), rotate_cell=True)
    relaxed = tripet.relax(atoms, demo, cell=True, **options)
    np.testing.assert_allclose(relaxed.cell[2], atoms.cell[2], rtol=0, atol=1e-10)
    np.testing.assert_allclose(relaxed.cell[:2] @ atoms.cell[2], 0, atol=1e-10)
    assert abs(relaxed.cell.area(2) / atoms.cell.area(2) - 1) > 1e-3
    assert options or relaxed.info["converged"]


def test_a_molecules_box_stays_unless_it_is_under_pressure(demo):
    atoms = molecule("H2O", vacuum=4, pbc=True)
    relaxed = tripet.relax(atoms, demo, cell=True)
    assert relaxed.info["converged"] and (relaxed.cell == atoms.cell).all()
    assert tripet.relax(atoms, demo, cell=True, pressure=1, steps=3).get_volume() < 0.99 * atoms.get_volume()


@pytest.mark.parametrize("barostat", ["iso", "aniso", "full"])
def test_a_piston_leaves_a_slabs_vacuum_and_compresses_a_gas(barostat):
    gas = Atoms("Ar2", [[0, 0, 0], [5, 0, 0]], cell=[10, 20, 20], pbc=True)
    options = {"temperature": 300, "pressure": 0.1, "barostat": barostat, "barostat_time": 100}
    *_, slab, compressed = tripet.md([SLAB, gas], Toy(), ensemble="npt", steps=10, **options)
    np.testing.assert_allclose(slab.cell[2], SLAB.cell[2], rtol=0, atol=1e-12)
    assert abs(slab.cell[0, 0] - SLAB.cell[0, 0]) > 1e-4
    assert (compressed.cell.lengths() < gas.cell.lengths() - 1e-3).all()
