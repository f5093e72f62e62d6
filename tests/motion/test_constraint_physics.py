"""Every kind of constraint, in skew cells, against the conditions that define it. No method of ASE's is the oracle."""

from itertools import product

import numpy as np
import pytest
import torch
from ase import Atoms
from ase import constraints as c
from ase.build import bulk, fcc111, molecule
from ase.stress import full_3x3_to_voigt_6_stress, voigt_6_to_full_3x3_strain
from scipy.linalg import null_space
from toy import Toy

import tripet
from tripet.errors import StructureError
from tripet.structures.system import Outputs

SHIFTS = np.array(list(product((-1, 0, 1), repeat=3)))
SITES = np.array([[0.03, 0.05, 0.04], [0.25, 0.1, 0.08], [0.3, 0.33, 0.15], [0.5, 0.35, 0.36], [0.72, 0.7, 0.65]])
AXIS = np.array([1.0, 2, -1])


class Springs(Toy):
    """Springs join each atom to the others and to their images, and are at rest in `relaxed`."""

    def __init__(self, relaxed):
        super().__init__()
        self._lengths = np.linalg.norm(self._vectors(relaxed.positions, relaxed.cell.array), axis=-1)

    def _vectors(self, positions, cell):
        return positions - positions[:, None] + (SHIFTS @ cell)[:, None, None]

    def compute(self, system):
        positions, cell = system.positions.numpy(), system.cells[0].numpy()
        vectors, volume = self._vectors(positions, cell), abs(np.linalg.det(cell))
        lengths = np.linalg.norm(vectors, axis=-1)
        stretches, stiffness = lengths - self._lengths, 8 * np.exp(-self._lengths / 2)
        pulls = vectors * (stiffness * stretches / lengths.clip(1e-9))[..., None]
        energies = (stiffness * stretches**2).sum(axis=(0, 2)) / 4
        stress = full_3x3_to_voigt_6_stress(np.einsum("sabi,sabj->ij", vectors, pulls)) / (2 * volume)
        results = ([energies.sum()], stress[None], [volume], energies, pulls.sum(axis=(0, 2)))
        return Outputs(torch.zeros(1, dtype=torch.int32), *(torch.tensor(np.array(r)) for r in results), None)


def scaled(atoms):
    return atoms.get_scaled_positions(wrap=False)


def bond(atoms, first, second):
    return atoms.get_distance(first, second, mic=True)


def internals(atoms):
    combination = bond(atoms, 0, 2) - bond(atoms, 2, 3) / 2
    return [bond(atoms, 0, 1), atoms.get_angle(0, 1, 2, True), atoms.get_dihedral(0, 1, 2, 3, True), combination]


def fix_internals(atoms):
    """With targets that the start does not meet."""
    parts = ([0, 1], [0, 1, 2], [0, 1, 2, 3], [[0, 2, 1.0], [2, 3, -0.5]])
    targets = np.add(internals(atoms), [0.3, 10, -20, 0.1])
    names = ("bonds", "angles_deg", "dihedrals_deg", "bondcombos")
    return [c.FixInternals(**{n: [[t, p]] for n, t, p in zip(names, targets, parts, strict=True)}, mic=True)]


def straighten(atoms):
    atoms.positions[1] = atoms.positions[0] + 0.4 * atoms.get_distance(0, 2, mic=True, vector=True)
    return [c.FixLinearTriatomic([(0, 1, 2)])]


def bend(atoms):
    return 0.6 * atoms.get_distance(1, 0, mic=True, vector=True) + 0.4 * atoms.get_distance(1, 2, mic=True, vector=True)


def invert(atoms):
    atoms.positions[2:] = [-atoms.positions[1], -atoms.positions[0], atoms.cell.sum(axis=0) / 2]
    return [c.FixSymmetry(atoms)]


def relate(kind, coordinates):
    """Atoms 0 and 1 share two parameters."""
    return [kind([0, 1], np.array([[1.0, 0], [1, 0], [0, 0], [-1, 0], [0, 1], [0, 2]]), coordinates[:2].ravel())]


def relations(coordinates):
    x = coordinates[:2].ravel()
    return [x[0] - x[1], x[2], x[0] + x[3], 2 * x[4] - x[5]]


def spring(length, rest):
    return 2 * max(length - rest, 0) ** 2


MODE = np.random.default_rng(0).normal(size=(5, 3))
HELD = {
    "FixAtoms": (lambda a: [c.FixAtoms([0, 3])], lambda a: a.positions[[0, 3]]),
    "FixCartesian": (lambda a: [c.FixCartesian([0, 2], [1, 0, 1])], lambda a: a.positions[[0, 2], ::2]),
    "FixScaled": (
        lambda a: [c.FixScaled([0, 1], [1, 1, 0]), c.FixScaled([2], [0, 1, 0])],
        lambda a: [*scaled(a)[:2, :2].ravel(), scaled(a)[2, 1]],
    ),
    "FixedLine": (lambda a: [c.FixedLine([0, 1], AXIS)], lambda a: np.cross(a.positions[:2], AXIS)),
    "FixedPlane": (
        lambda a: [c.FixedPlane([0, 1], AXIS), c.FixedPlane([0], [1, 0, 0])],
        lambda a: [*a.positions[:2] @ AXIS, a.positions[0, 0]],
    ),
    "FixedMode": (lambda a: [c.FixedMode(MODE)], lambda a: (a.positions * MODE).sum()),
    "FixCom": (lambda a: [c.FixAtoms([4]), c.FixCom()], lambda a: [a.get_center_of_mass(), a.positions[4]]),
    "FixSubsetCom": (lambda a: [c.FixSubsetCom([0, 1])], lambda a: a[:2].get_center_of_mass()),
    "FixBondLengths": (
        lambda a: [c.FixBondLengths([(0, 1), (1, 2)]), c.FixBondLength(1, 0), c.FixScaled([1])],
        lambda a: [bond(a, 0, 1), bond(a, 1, 2), *scaled(a)[1]],
    ),
    "FixInternals": (fix_internals, internals),
    "FixLinearTriatomic": (straighten, lambda a: [bond(a, 0, 2), *bend(a)]),
    "FixSymmetry": (invert, lambda a: scaled(a) + scaled(a)[[3, 2, 1, 0, 4]]),
    "FixScaledParametricRelations": (
        lambda a: relate(c.FixScaledParametricRelations, scaled(a)),
        lambda a: relations(scaled(a)),
    ),
    "FixCartesianParametricRelations": (
        lambda a: relate(c.FixCartesianParametricRelations, a.positions),
        lambda a: relations(a.positions),
    ),
    "Hookean": (lambda a: [c.FixAtoms([0]), c.Hookean(0, 1, 4, 0.5)], lambda a: scaled(a)[0]),
    "Hookean to a plane": (lambda a: [c.Hookean(4, (0, 0, 1, -2), 4)], lambda a: []),
    "ExternalForce": (lambda a: [c.ExternalForce(1, 2, 0.7)], lambda a: []),
}
"""For each kind: its constraints for a structure, and the quantities that they hold."""
RESTRAINTS = {
    "Hookean": lambda a: spring(bond(a, 0, 1), 0.5),
    "Hookean to a plane": lambda a: spring(a.positions[4, 2], 2),
    "ExternalForce": lambda a: -0.7 * a.get_distance(1, 2),
}
CARTESIAN = {"FixAtoms", "FixCartesian", "FixedLine", "FixedPlane", "FixedMode", "FixCom", "FixSubsetCom"}
"""A strain carries these along."""
WITHOUT_VIRIAL = {"Hookean to a plane", "FixCartesianParametricRelations"}
MIRRORS = [c.MirrorForce(0, 1), c.MirrorTorque(0, 1, 2, 3)]


def gradient(function, atoms):
    """By the 15 coordinates and the 6 strains."""

    def value(step):
        moved = Atoms(atoms.numbers, atoms.positions + step[:15].reshape(5, 3), cell=atoms.cell, pbc=True)
        moved.set_cell(atoms.cell @ voigt_6_to_full_3x3_strain(step[15:]), scale_atoms=True)
        return np.ravel(function(moved))

    return np.array([value(step) - value(-step) for step in 1e-5 * np.eye(21)]).T / 2e-5


def test_every_kind_of_constraint_is_covered():
    others = {"FixConstraint", "FixParametricRelations", "FixBondLength", "constrained_indices"}
    assert set(c.__all__) - others <= {*HELD, *(type(mirror).__name__ for mirror in MIRRORS)}


@pytest.mark.parametrize(("seed", "kind"), list(enumerate(HELD)))
def test_a_constraint_gives_a_minimum_a_conserved_energy_and_the_temperature(seed, kind):
    random, (constrain, held) = np.random.default_rng(seed), HELD[kind]
    cell = np.array([[6, 0, 0], [2.5, 6, 0], [2, -1.5, 6]]) + random.normal(scale=0.3, size=(3, 3))
    relaxed = Atoms("HOOHSi", scaled_positions=SITES, cell=cell, pbc=True)
    relaxed.positions[0] += cell[0]  # Its bonds cross the boundary.
    atoms = relaxed.copy()
    atoms.constraints = constrain(atoms)
    relaxed.positions = atoms.positions + random.normal(scale=0.15, size=(5, 3))
    relaxed.set_cell(cell @ (np.eye(3) + random.normal(scale=0.03, size=(3, 3))), scale_atoms=True)
    springs, expected = Springs(relaxed), np.ravel(held(atoms))
    expected = expected + ([0.3, 10, -20, 0.1] if kind == "FixInternals" else 0)

    for cell_moves in (False, True):
        if cell_moves and kind in WITHOUT_VIRIAL:
            with pytest.raises(StructureError, match=f"cell cannot honour {kind.split()[0]}"):
                tripet.relax(atoms, springs, cell=True)
            continue
        end = tripet.relax(atoms, springs, cell=cell_moves, fmax=1e-4, steps=200, symmetry=False)
        assert end.info["converged"]
        slopes = np.append(-end.calc.results["forces"], end.calc.results["stress"] * end.get_volume())
        slopes += gradient(RESTRAINTS.get(kind, lambda a: 0), end)[0]
        rows, count = gradient(held, end), 21 if cell_moves else 15
        if cell_moves and kind in CARTESIAN:
            rows[:, 15:] = 0
        else:
            np.testing.assert_allclose(np.ravel(held(end)), expected, rtol=0, atol=1e-8)
        free = null_space(rows[:, :count], rcond=1e-7)
        assert abs(slopes[:count] @ free).max() < 2e-3

    frames = list(tripet.md(atoms, springs, ensemble="nve", temperature=600, timestep=0.25, steps=40, interval=4))
    kinetic, conserved = ([frame.info[name] for frame in frames] for name in ("kinetic_energy", "conserved_energy"))
    assert np.ptp(conserved) < 5e-3 * np.ptp(kinetic)
    np.testing.assert_allclose(np.ravel(held(frames[-1])), expected, rtol=0, atol=1e-8)

    # At this friction each step draws new momenta, of which every free direction must get its share.
    options = {"temperature": 300, "thermostat_time": 0.01, "timestep": 0.1, "interval": 1, "free_momentum": True}
    frames = list(tripet.md(atoms, Toy(), ensemble="nvt", steps=120, **options))
    kinetic, temperatures = (np.array([f.info[name] for f in frames[1:]]) for name in ("kinetic_energy", "temperature"))
    freedom = null_space(gradient(held, frames[0])[:, :15], rcond=1e-7).shape[1]
    np.testing.assert_allclose(2 * kinetic / (temperatures * 8.617333e-5), freedom, rtol=1e-5)
    assert temperatures.mean() == pytest.approx(300, rel=4 * (2 / (freedom * 120)) ** 0.5)


@pytest.mark.parametrize("thermostat", ["langevin", "csvr"])
def test_a_molecule_with_fixed_internals_turns_and_keeps_its_temperature(thermostat):
    atoms = molecule("H2O")
    atoms.constraints = c.FixInternals(bonds=[[None, [0, 1]]])
    options = {"temperature": 300, "thermostat": thermostat, "thermostat_time": 0.2, "timestep": 0.2, "interval": 1}
    frames = list(tripet.md(atoms, Toy(), ensemble="nvt", steps=200, **options))
    assert np.mean([frame.info["temperature"] for frame in frames]) == pytest.approx(300, rel=0.2)
    assert np.linalg.norm(frames[-1].get_angular_momentum()) > 1e-3


def test_selective_dynamics_is_a_fixed_line_along_a_tilted_vector(demo):
    slab = fcc111("Pt", (1, 1, 2), vacuum=5, periodic=True)
    slab.cell[2] += [4, 2, 0]
    slab.positions[1] += [0.3, 0.1, 0.2]
    starts = [slab.copy(), slab.copy()]
    for atoms, free in zip(starts, (c.FixScaled([1], [1, 1, 0]), c.FixedLine([1], slab.cell[2])), strict=True):
        atoms.constraints = [c.FixAtoms([0]), free]
    one, other = tripet.relax(starts, demo, fmax=1e-3)
    np.testing.assert_allclose(one.positions, other.positions, rtol=0, atol=1e-5)
    assert abs(one.calc.results["forces"][1] @ slab.cell[2]) < 1e-3 * slab.cell.lengths()[2]


def test_a_bond_that_another_image_outruns_is_refused(demo):
    atoms = bulk("Si", a=5.7)
    atoms.constraints = c.FixBondLength(0, 1)
    with pytest.raises(StructureError, match=r"FixBondLengths.*another image of atom 1.*repeat the cell"):
        tripet.relax(atoms, demo, cell=True)


@pytest.mark.parametrize("mirror", MIRRORS, ids=lambda mirror: type(mirror).__name__)
def test_forces_without_an_energy_are_refused_by_name(mirror):
    atoms, name = bulk("Si", cubic=True), type(mirror).__name__
    atoms.constraints = mirror
    with pytest.raises(StructureError, match=f"cell cannot honour {name}"):
        tripet.relax(atoms, Toy(), cell=True, optimizer="fire2")
    with pytest.raises(StructureError, match=f"dynamics cannot honour {name}"):
        tripet.md(atoms, Toy(), ensemble="nve", steps=1)


def test_a_subclass_keeps_its_own_methods():
    class Frozen(c.FixedPlane):
        def adjust_positions(self, atoms, new):
            new[self.index] = atoms.positions[self.index]

        def adjust_forces(self, atoms, forces):
            forces[self.index] = 0

    atoms = Atoms("H2", [[1, 1, 1], [2, 2, 2]], constraint=Frozen([0], AXIS))
    end = tripet.relax(atoms, Toy(lambda positions: positions.square().sum(1)), fmax=1e-6)
    np.testing.assert_allclose(end.positions, [[1, 1, 1], [0, 0, 0]], atol=1e-6)
