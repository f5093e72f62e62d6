"""The real `lmp`, run from its own input script."""

import pytest

pytest.importorskip("lammps")

import shutil
from pathlib import Path

import ase.io
import numpy as np
from ase import Atoms
from engines import reference

from tripet.builtin import DEMO_MODEL
from tripet.cli import main

BAR = 1 / 1.6021765e6
"""In eV/Å³, as LAMMPS has it."""

SCRIPT = """
variable round loop 2
label again
clear
processors * 1 1
units metal
if "${round} == 1" then "read_data atoms.data" else "read_restart state.restart"
fix md all npt temp 300 300 0.1 tri 0 0 0.5
include pet.in
compute virial all pressure NULL virial
compute energy all pe/atom
compute stress all stress/atom NULL virial
thermo_style custom step pe c_virial[*]
if "${round} == 1" then "minimize 0 0 1 3" "velocity all create 300 1"
run 1
run 2
write_dump all custom atoms.${round} proc x y z fx fy fz c_energy c_stress[*] modify sort id format float %.17g
print "$(pe) $(lx) $(ly) $(lz) $(xy) $(xz) $(yz) &
$(c_virial[1]) $(c_virial[2]) $(c_virial[3]) $(c_virial[4]) $(c_virial[5]) $(c_virial[6])" file totals.${round}
write_restart state.restart
next round
jump in.test again
"""

FAIL_ON_THE_SECOND_RANK = '''
python source here """
import os, tripet
if os.environ["OMPI_COMM_WORLD_RANK"] == "1":
    def evaluate(self, structures):
        raise tripet.errors.OutOfMemoryError("no room on this card")
    tripet.Potential.evaluate = evaluate
"""
run 10
print finished
'''


@pytest.fixture
def write_pet_in(capsys):
    def write(*arguments):
        assert main(["lammps", *arguments]) == 0
        Path("pet.in").write_text(capsys.readouterr().out)

    return write


def run_lmp(script, ranks=1):
    Path("in.test").write_text(script)
    return reference.mpirun(ranks, "lmp", "-in", "in.test")


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_a_whole_script(ranks, write_pet_in):
    start = reference.triclinic()
    start.cell[0, 0] = 22  # The last rank's part of the box is empty.
    start.positions[:, 0] += 6
    ase.io.write("atoms.data", start, format="lammps-data", specorder=["Na", "Cl"], masses=True)
    model = shutil.copy(DEMO_MODEL, '''it's """ ${a} $b #1 é &.ckpt''')
    write_pet_in("--model", model, "--elements", "Na", "Cl", "--precision", "fp64", "--device", "cpu")
    outcome = run_lmp(SCRIPT, ranks)
    assert outcome.returncode == 0, outcome.stdout[-2000:] + outcome.stderr
    for round_ in (1, 2):
        rows = np.loadtxt(f"atoms.{round_}", skiprows=9)
        energy, lx, ly, lz, xy, xz, yz, *pressures = np.loadtxt(f"totals.{round_}")
        end = Atoms(start.numbers, rows[:, 1:4], cell=[[lx, 0, 0], [xy, ly, 0], [xz, yz, lz]], pbc=True)
        assert np.abs(end.cell - start.cell)[np.tril_indices(3)].min() > 1e-7
        assert set(rows[:, 0]) == set(range(max(1, ranks - 1)))
        (expected,) = reference.potential().evaluate([end])
        stress = -BAR * np.array(pressures)[[[0, 3, 4], [3, 1, 5], [4, 5, 2]]]
        reference.assert_matches_ase(end, energy, rows[:, 4:7], stress)
        assert energy == pytest.approx(expected.energy, rel=0, abs=reference.EXACT)
        stresses = BAR * rows[:, [8, 9, 10, 13, 12, 11]] / end.cell.volume
        np.testing.assert_allclose(rows[:, 7], expected.energies, rtol=0, atol=reference.EXACT)
        np.testing.assert_allclose(stresses, expected.stresses, rtol=0, atol=reference.EXACT)


def test_the_example_runs_until_one_rank_fails_and_ends_both(write_pet_in):
    write_pet_in(*reference.example("lammps-commands").partition(">")[0].split()[2:])
    outcome = run_lmp(reference.example("in.silicon") + FAIL_ON_THE_SECOND_RANK, ranks=2)
    assert outcome.returncode != 0 and "ERROR on rank 1: tripet: no room on this card" in outcome.stderr
    assert "for 10 steps with 64 atoms" in outcome.stdout and "finished" not in outcome.stdout


def test_a_refusal_ends_lmp_with_its_message(write_pet_in):
    write_pet_in("--model", "demo", "--elements", "Si")
    outcome = run_lmp(reference.example("in.silicon").replace("include", "fix frozen all setforce 0 0 0\ninclude"))
    assert outcome.returncode == 1 and "Traceback" not in outcome.stderr
    assert "frozen (setforce) after" in outcome.stderr


CRYSTAL = """
units metal
lattice diamond 5.43
region box prism 0 2 0 2 0 1 0 0 0
create_box 2 box
create_atoms 1 box
mass 1 28.085
mass 2 12.011
displace_atoms all random 0.05 0.05 0.05 7 units box
include pet.in
"""


@pytest.mark.parametrize(
    ("commands", "ranks", "message"),
    [
        ("pair_style zero 6.0\npair_coeff * *", 1, "pair_style hybrid zero"),
        ("compute v all pressure NULL virial\ncompute b all born/matrix numdiff 1e-4 v", 2, "compute b (born/matrix)"),
    ],
)
def test_a_run_that_would_miss_the_model_prints_no_number(commands, ranks, message, write_pet_in):
    write_pet_in("--model", "demo", "--elements", "Si", "C")
    outcome = run_lmp(f"{CRYSTAL}{commands}\nrun 0", ranks)
    assert outcome.returncode != 0 and message in outcome.stderr and "TotEng" not in outcome.stdout


def test_with_the_manuals_longer_cutoff_widom_sees_the_model_and_a_restart_alone_stops(write_pet_in):
    write_pet_in("--model", "demo", "--elements", "Si", "C")
    widom = """
        fix w all widom 1 10 1 29 2000
        fix md all nve
        run 2
        print $(f_w[1]) file mu.txt
        write_restart state.restart
        clear
        read_restart state.restart
        run 2
    """
    outcome = run_lmp(CRYSTAL + reference.example("lammps-cutoff") + widom)
    assert np.loadtxt("mu.txt") == pytest.approx(-3.63, abs=0.01)
    assert outcome.returncode != 0 and "All pair coeffs are not set" in outcome.stdout
