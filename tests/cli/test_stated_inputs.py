"""Files that other readers get wrong without a word, through the commands."""

import ase.io
import numpy as np
import pytest
from oracle import checkpoint_path
from structure_files import DATA, assert_close, saved, speeds

from tripet.files.reading.structures import read_structure

INPUTS = DATA / "inputs"
CONDITIONED = checkpoint_path("conditioning")
WATER = "O 0 0 0.119\nH 0 0.763 -0.477\nH 0 -0.763 -0.477\n"


@pytest.mark.parametrize(
    ("name", "formulas", "side"),
    [
        ("cif_capitals.cif", "Cl4Na4", 5.64),
        ("cif_rounded.cif", "Co2", 2.507),
        ("cif_origin2.cif", "Si8", 5.431),
        ("nacl_hall.cif", "Cl4Na4", 5.64),
        ("nacl_fm3m.pdb", "Cl4Na4", 5.64),
        ("nacl.gro", "H2ClNaO", 15),
        ("three.sdf", "H2O CH4 H3N", 0),
        ("apostrophe.xyz", "H2O", 5),
        ("ipi.xyz", "H2O", 5.0007),
    ],
)
def test_eval_computes_what_the_file_means(cli, name, formulas, side):
    cli(f"eval {INPUTS / name} --model demo -o out.xyz")
    frames = ase.io.read("out.xyz", ":")
    assert [atoms.get_chemical_formula() for atoms in frames] == formulas.split()
    for atoms in frames:
        assert_close(atoms.cell.lengths()[0], side)
        assert atoms.pbc.tolist() == [side > 0] * 3


@pytest.mark.parametrize(
    ("name", "bond"),
    [("cif_capitals.cif", 2.82), ("cif_origin2.cif", 2.3517), ("nacl_fm3m.pdb", 2.82), ("ipi.xyz", 0.9683)],
)
def test_every_atom_has_its_nearest_neighbour_at_the_bond_length(name, bond):
    distances = read_structure(INPUTS / name).get_all_distances(mic=True)
    assert_close(np.sort(distances)[:, 1], bond)


def test_a_shared_site_is_refused(refused):
    refused(f"eval {INPUTS}/cif_shared_site.cif -o out.xyz", "(Fe) and 1 (Ni) are within 0.05 Å")


def test_total_charge_gives_the_cation(cli):
    cli(f"eval {INPUTS}/total_charge.xyz --model {CONDITIONED} -o out.xyz")
    assert ase.io.read("out.xyz").get_potential_energy() == pytest.approx(-15.540, abs=1e-3)


@pytest.mark.parametrize("command", ["eval", "md --ensemble nve --steps 0"])
def test_an_unclear_spin_stops_only_a_model_that_takes_one(cli, refused, command):
    saved("in.xyz", f"3\ntotal_spin=1\n{WATER}")
    refused(f"{command} in.xyz --model {CONDITIONED} -o out.xyz", "could be S, 2S or 2S + 1")
    cli(f"{command} in.xyz -o out.xyz")
    refused(f"{command} out.xyz --model {CONDITIONED} -o again.xyz", "could be S, 2S or 2S + 1")


@pytest.mark.parametrize(
    ("name", "masses", "velocities"),
    [
        ("dump_real.lammpstrj", [22.99, 35.45], [[0.002, 0, 0], [-0.001, 0, 0]]),
        ("gpumd_vel_mass.xyz", [15.999, 2.014, 2.014], np.diag([0.001, 0.01, 0.01])),
        ("labels_d2o.data", [15.999, 2.014, 2.014], np.zeros((3, 3))),
    ],
)
def test_md_starts_from_the_masses_and_velocities_of_the_file(cli, name, masses, velocities):
    cli(f"md {INPUTS / name} --model demo --ensemble nve --steps 1 -o out.xyz")
    start = ase.io.read("out.xyz", 0)
    assert_close(start.get_masses(), masses)
    assert_close(speeds(start), velocities)
    assert_close(speeds(read_structure("out.xyz")), speeds(ase.io.read("out.xyz")))


def test_velocities_of_no_unit_stop_only_a_run_that_starts_from_them(cli, refused):
    source = DATA / "programs" / "lammps_labels.dump"
    refused(f"md {source} --ensemble nve --steps 0 -o out.xyz", "ITEM: UNITS")
    refused(f"md {source} --ensemble nvt --temperature 9 --keep-momenta --steps 0 -o out.xyz", "ITEM: UNITS")
    cli(f"md {source} --ensemble nvt --temperature 9 --steps 0 -o drawn.xyz")
    cli("md drawn.xyz --ensemble nve --steps 0 -o more.xyz")
    cli(f"eval {source} -o labelled.xyz")
    refused("md labelled.xyz --ensemble nve --steps 0 -o out.xyz", "velocity_unit=")


def test_atoms_far_apart_cost_no_frame(cli):
    cli(f"eval {INPUTS}/far.xyz --model demo -o out.xyz")
    assert [len(atoms) for atoms in ase.io.read("out.xyz", ":")] == [3, 2, 3]


SILICON_CELL = (
    "%BLOCK LATTICE_CART\n0 2.7 2.7\n2.7 0 2.7\n2.7 2.7 0\n%ENDBLOCK LATTICE_CART\n"
    "%BLOCK POSITIONS_FRAC\nSi 0 0 0\nSi .25 .25 .28\n%ENDBLOCK POSITIONS_FRAC\n"
)


def test_castep_may_fix_all_ions_while_the_cell_relaxes(cli):
    start = read_structure(saved("si.cell", f"{SILICON_CELL}FIX_ALL_IONS : true\n"))
    cli("relax si.cell --cell --model demo -o out.xyz")
    end = ase.io.read("out.xyz")
    assert abs(end.cell - start.cell).max() > 0.01
    assert_close(end.get_scaled_positions(wrap=False), start.get_scaled_positions())


@pytest.mark.parametrize(
    ("keyword", "rows", "allowed", "forbidden"),
    [
        ("CELL_CONSTRAINTS", "1 1 0\n0 0 0", "md --ensemble nve --steps 0", "relax --cell"),
        ("CELL_CONSTRAINTS", "1 1 0\n0 0 0", "relax --fmax 100", "md --ensemble npt --temperature 300 --steps 0"),
        ("IONIC_CONSTRAINTS", "1 Si 1 1 0 0\n1 Si 2 -1 0 0", "eval", "relax"),
        ("IONIC_CONSTRAINTS", "1 Si 1 1 0 0\n1 Si 2 -1 0 0", "eval", "md --ensemble nve --steps 0"),
    ],
)
def test_a_constraint_stops_only_the_runs_that_would_break_it(cli, refused, keyword, rows, allowed, forbidden):
    saved("si.cell", f"{SILICON_CELL}%BLOCK {keyword}\n{rows}\n%ENDBLOCK {keyword}\n")
    refused(f"{forbidden} si.cell --model demo -o out.xyz", keyword)
    cli(f"{allowed} si.cell --model demo -o out.xyz")
