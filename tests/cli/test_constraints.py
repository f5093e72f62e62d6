from itertools import combinations
from pathlib import Path

import ase.io
import pytest
from ase import units
from ase.build import molecule
from ase.constraints import (
    FixAtoms,
    FixBondLengths,
    FixCartesian,
    FixCom,
    FixedLine,
    FixedPlane,
    FixInternals,
    FixScaled,
    Hookean,
)

from tripet.constraints.freedom import degrees_of_freedom

BAD = Path(__file__).parent / "data/bad"


@pytest.mark.parametrize("command", ["relax --fmax 0.2", "eval"])
def test_constraints_that_fail_cost_only_their_structure(cli, command):
    (line,) = cli(f"{command} {BAD}/bad_index.traj --model demo -o out.xyz", 2).err.splitlines()
    assert "structure 1: its constraints cannot be applied" in line
    assert [atoms.info["source_index"] for atoms in ase.io.read("out.xyz", ":")] == [0, 2]


def test_three_bonds_hold_a_nearly_straight_molecule(cli):
    cli(f"relax {BAD}/rigid_batch.traj --fmax 0.2 --model demo -o out.xyz")
    before, after = (ase.io.read(path, 1).get_all_distances() for path in (BAD / "rigid_batch.traj", "out.xyz"))
    assert after == pytest.approx(before, abs=1e-9)


def test_targets_that_cannot_be_met_are_refused_by_name(refused):
    atoms = molecule("H2O")
    atoms.constraints = FixInternals(bonds=[[1, [0, 1]], [1, [0, 2]], [3, [1, 2]]])
    ase.io.write("in.traj", atoms)
    refused("relax in.traj -o out.xyz", "no positions nearby satisfy FixInternals")


def test_md_refuses_a_bad_index(refused):
    ase.io.write("in.traj", ase.io.read(BAD / "bad_index.traj", 1))
    refused("md in.traj --ensemble nve --steps 1 -o out.xyz", "index 5 is out of bounds")


def test_bonds_that_cannot_be_held_are_a_blow_up(cli):
    atoms = molecule("H2O")
    atoms.set_velocities([[0, 0, 0], [30, 0, 0], [0, 0, 0]])
    atoms.constraints = FixBondLengths([(0, 1)])
    ase.io.write("in.traj", atoms)
    assert "blew up at step 1: its constraints" in cli("md in.traj --ensemble nve --steps 3 -o out.xyz", 1).err
    assert ase.io.read("out.xyz").info["step"] == 0


def test_an_atom_that_is_fixed_twice_counts_once(cli):
    cli(f"md {BAD}/overlapping_fixatoms.traj --model demo --ensemble nvt --temperature 300 --steps 1 -o out.xyz")
    info = ase.io.read("out.xyz").info
    assert info["temperature"] == pytest.approx(2 * info["kinetic_energy"] / (12 * units.kB))


@pytest.mark.parametrize(
    ("constraints", "removed"),
    [
        ([FixAtoms([0, 1]), FixCartesian([1, 2], [1, 0, 0])], 7),
        ([FixedPlane([0], [1, 1, 0]), FixedLine([0], [0, 0, 1]), FixScaled([0, 1], [1, 0, 0])], 3),
        ([FixBondLengths([(0, 1), (1, 0)]), FixBondLengths([(0, 1), (2, 3)]), FixAtoms([2, 3])], 7),
        ([FixBondLengths(list(combinations(range(5), 2)))], 9),
        ([FixCom(), FixCom(), Hookean(0, 1, 1.0, 1.0)], 3),
    ],
)
def test_each_degree_of_freedom_is_removed_once(constraints, removed):
    atoms = molecule("CH4", cell=[8, 8, 8])
    atoms.constraints = constraints
    assert degrees_of_freedom(atoms) == 15 - removed


def test_summaries_say_what_was_read(cli, crystal, mixture):
    for command in ("eval", "relax --fmax 99", "md --ensemble nve --steps 1"):
        assert f"read {crystal.get_chemical_formula()}" in cli(f"{command} crystal.xyz -o out.xyz --overwrite").out
    assert "read 10 structures" in cli("eval mixture.xyz -o out.xyz --overwrite").out
