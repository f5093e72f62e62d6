"""Properties of the potential that hold for any structure."""

from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import assert_same, checkpoint_path
from strategies import seeds, structures

import tripet

models = st.sampled_from(["solver", "grid", "legacy"])


@cache
def potential(variant, precision="fp64"):
    return tripet.load(checkpoint_path(variant), precision=precision)


@given(models, structures(), seeds)
def test_permutation_translation_and_choice_of_cell(variant, atoms, seed):
    random = np.random.default_rng(seed)
    order = random.permutation(len(atoms))
    other = atoms[order]
    other.translate(random.normal(0, 20, 3))
    periodic = np.outer(atoms.pbc, atoms.pbc)
    other.set_cell((np.eye(3) + np.tril(random.integers(-2, 3, (3, 3)), -1) * periodic) @ atoms.cell)
    first, second = potential(variant).evaluate([atoms, other])
    assert_same(second, vars(first) | {"energies": first.energies[order], "forces": first.forces[order]}, 1e-8)


@given(models, structures(most_atoms=3), st.integers(0, 2))
def test_supercell(variant, atoms, axis):
    repeat = np.where((np.arange(3) == axis) & atoms.pbc, 2, 1)
    small, large = potential(variant).evaluate([atoms, atoms.repeat(repeat) if repeat.max() > 1 else atoms])
    copies = repeat.prod()
    tiled = {"energy": copies * small.energy, "energies": np.tile(small.energies, copies)}
    assert_same(large, vars(small) | tiled | {"forces": np.tile(small.forces, (copies, 1))}, 1e-8)


def change(atoms, kind, random):
    if kind == "nudge":
        atoms.rattle(0.03, rng=random)
    elif kind == "jump":
        atoms.rattle(0.5, rng=random)
    elif kind == "wrap":
        atoms.wrap()
    elif kind == "strain":
        atoms.set_cell(atoms.cell @ (np.eye(3) + random.normal(0, 0.02, (3, 3))))
    elif kind == "open":
        atoms.pbc[random.integers(3)] = False
    elif kind == "element":
        atoms.numbers[random.integers(len(atoms))] = random.choice([7, 14, 78])
    elif kind == "grow":
        atoms.append("O")
        atoms.positions[-1] = atoms.positions[0] + random.normal(0, 1.5, 3)
    else:
        atoms.info[kind] = int(random.integers(1, 4))


@pytest.mark.parametrize("precision", ["auto", "fp64"])
@settings(max_examples=12)
@given(
    structures(),
    st.lists(
        st.sampled_from(["nudge"] * 4 + ["jump", "wrap", "strain", "open", "element", "grow", "charge", "spin"]),
        max_size=8,
    ),
    seeds,
)
def test_a_calculator_with_history_gives_a_fresh_ones_bits(precision, atoms, changes, seed):
    from tripet.ase import PETCalculator

    random, checkpoint = np.random.default_rng(seed), potential("conditioning").checkpoint
    atoms.calc = PETCalculator(checkpoint, precision=precision)
    for kind in changes:
        atoms.get_forces()
        change(atoms, kind, random)
    (fresh,) = tripet.load(checkpoint, precision=precision).evaluate([atoms])
    assert atoms.get_potential_energy() == fresh.energy
    np.testing.assert_array_equal(atoms.get_forces(), fresh.forces)
