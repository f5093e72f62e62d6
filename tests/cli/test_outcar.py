"""VASP's OUTCAR, whose labels people fine-tune on."""

from pathlib import Path

import ase.io
import numpy as np
import pytest
from ase import units
from hypothesis import given, settings
from hypothesis import strategies as st
from structure_files import (
    EVERYTHING,
    assert_close,
    assert_deferred,
    assert_refused,
    changed,
    read,
    read_structures,
    saved,
)

from tripet.files.labels.rule import labels_of
from tripet.files.reading.formats.text import fixed_point_numbers
from tripet.files.reading.inputs import Inputs
from tripet.files.reading.requirements import Requirement
from tripet.files.reading.structures import read_entries

RULE = " " + "-" * 83 + "\n"
KILOBARS = np.array([1.0, 2, 3, 4, 5, 6])
"""xx, yy, zz, xy, yz and zx, positive for a pressure."""
STRESS = np.array([-0.1, -0.2, -0.3, -0.5, -0.6, -0.4]) * units.GPa
POSCAR = "x\n1\n5 0 0\n0 5 0\n0 0 5\nSi C\n1 1\nSelective\nDirect\n0 0 0 F F F\n.3 0 0 T T T\n"


def columns(values, style):
    return "".join(f"{value:{style}}" for value in values)


def lattice(side):
    rows = (f"   {columns(row * side, '13.9f')}   {columns(row / side, '13.9f')}\n" for row in np.eye(3))
    return "      direct lattice vectors                 reciprocal lattice vectors\n" + "".join(rows)


def header(labels=("Si", "C_s"), counts=(1, 1), isif=2):
    """The INCAR and the primitive cell come first, and a list of more than eight types is wrapped."""
    lists = "".join(
        f"   {key} = {columns(values[at : at + 8], '6.2f')}\n"
        for key, values in (("POMASS", 100.0 + np.arange(len(labels))), ("ZVAL  ", [4] * len(labels)))
        for at in range(0, len(labels), 8)
    )
    return (
        " vasp.6.4.2 20Jul23\n INCAR:\n   SYSTEM = Iteration 2\n   ISPIN=2\n   POMASS = 1.00 1.00\n"
        + "".join(f" POTCAR:    PAW_PBE {label} 05Jan2001\n" for label in labels) * 2
        + lattice(2.5)
        + f"   number of dos      NEDOS =    301   number of ions     NIONS = {sum(counts):6}\n"
        + f"   ions per type =            {columns(counts, '4')}\n{lists}"
        + f"   IBRION =      2    ionic relax\n   ISIF   =      {isif}    stress and relaxation\n"
        + f"   NELECT = {4 * sum(counts):12.4f}    total number of electrons\n"
        + lattice(5)
    )


def step(number, *, learned=False, forces=True, side=5, atoms=2, kilobars=KILOBARS):
    """Its labels all follow from its number."""
    ml = "ML " * learned
    text = "" if learned else f"{RULE[:-1]} Iteration {number:6}(   1)  {RULE}  free energy    TOTEN  =  99.0 eV\n"
    if forces:
        text += f"  {ml}FORCE on cell =-STRESS in cart. coord.\n  in kB  {columns(number * kilobars, '12.5f')}\n"
        text += (
            lattice(side) if side else ""
        ) + f" POSITION{' ' * 39}TOTAL-FORCE (eV/Angst){' (ML)' * learned}\n{RULE}"
        for atom in range(atoms):
            position = [atom % 12 * 0.4, atom // 12 % 12 * 0.4, atom // 144 * 0.4 + number / 100]
            text += f"{columns(position, '13.5f')}   {columns([number, -number, atom], '14.6f')}\n"
        text += RULE
    return text + (
        f"\n  {ml}FREE ENERGIE OF THE ION-ELECTRON SYSTEM (eV)\n{RULE}  free  energy {ml or '  '}TOTEN  = "
        f"{-number - 0.5:18.8f} eV\n\n  {ml}energy  without entropy={-number:18.8f}  {ml}energy(sigma->0) ="
        f"{-number - 0.25:18.8f}\n\n"
    )


def assert_steps(text, numbers, name="OUTCAR"):
    frames = list(read_structures(saved(name, text), EVERYTHING))
    for atoms, number in zip(frames, numbers, strict=True):
        results = atoms.calc.results
        assert (results["energy"], results["free_energy"]) == (-number - 0.25, -number - 0.5)
        assert_close(results["forces"], [[number, -number, atom] for atom in range(len(atoms))])
        assert_close(results["stress"], number * STRESS)
        assert_close(atoms.positions[0], [0, 0, number / 100])
    return frames


@pytest.mark.parametrize("name", ["OUTCAR", "OUTCAR_3", "si.outcar", "relaxation.txt"])
def test_the_labels_of_each_step(name):
    frames = assert_steps(header(isif=3) + step(1) + step(2, side=6), [1, 2], name)
    assert [(str(atoms.symbols), atoms.cell[0, 0]) for atoms in frames] == [("SiC", 5), ("SiC", 6)]


def test_machine_learned_steps_are_left_out():
    guess = step(9, learned=True, side=7)
    frames = assert_steps(header() + guess + step(1) + guess + guess + step(2) + guess, [1, 2])
    assert [atoms.cell[0, 0] for atoms in frames] == [5, 5]
    assert_refused("OUTCAR", header() + guess, "machine-learned.*XDATCAR")


def test_a_step_without_positions_is_left_out():
    assert_steps(header() + step(1) + step(2, forces=False) + step(3), [1, 3])


def test_a_step_without_a_cell_has_the_first_one_only_if_that_stays():
    assert assert_steps(header() + step(1, side=0) + step(2, side=0), [1, 2])[1].cell[0, 0] == 5
    assert_refused("OUTCAR", header(isif=3) + step(1) + step(2, side=0), "this step's cell")


def test_the_values_without_dispersion_are_not_the_labels():
    text = changed(step(1), "-1.50000000 eV", "-1.50000000 eV    w/o vdW =  -7.00000000 eV")
    text = changed(text, "-1.00000000  ", "-1.00000000 eV    w/o vdW =  -7.00000000  ")
    text = changed(text, "-1.25000000", "-1.25000000 eV    w/o vdW =  -7.00000000")
    text = changed(text, "(eV/Angst)", "(eV/Angst),      FORCE-w/o vdW (eV/Angst)")
    assert_steps(header() + changed(text, ".000000\n", ".000000   7.000000  7.000000  7.000000\n"), [1])


def test_a_killed_run_keeps_its_whole_steps_wherever_it_ends():
    for end in range(0, len(step(2).rstrip()), 7):
        assert_steps(header() + step(1) + step(2)[:end], [1])


def test_runs_that_were_joined_keep_their_own_elements():
    frames = assert_steps(header() + step(1) + header(["H1.25", "O_h"], [2, 1]) + step(2, atoms=3), [1, 2])
    assert [str(atoms.symbols) for atoms in frames] == ["SiC", "H2O"]


def test_a_run_that_was_killed_in_its_header_lends_the_next_one_no_elements():
    killed = header(["Ga", "N"]).partition("      direct")[0]
    assert str(assert_steps(killed + header() + step(1), [1])[0].symbols) == "SiC"


def test_many_types_and_counts_that_touch():
    labels, counts = ["Fe_pv", "Ni", "Cr"] * 4, [12, 1000] + [1] * 10
    (atoms,) = assert_steps(header(labels, counts) + step(1, atoms=1022), [1])
    assert atoms.get_chemical_formula() == "Cr4Fe15Ni1003"
    assert_close(atoms.get_masses(), np.repeat(100 + np.arange(12), counts))
    assert "charge" not in atoms.info


def test_the_counts_beyond_ten_types_that_vasp_prints_as_dimensions():
    again = (
        "\n\n\n Dimension of arrays:\n   k-points  NKPTS =      2   k-points in BZ  NKDIM =      3   number of bands"
    )
    text = changed(header(["Si"] * 10 + ["C", "O"], [1] * 10 + [2, 3]), "   2   3\n", f"{again}\n SYSTEM =  15 atoms\n")
    assert assert_steps(text + step(1, atoms=15), [1])[0].get_chemical_formula() == "C2O3Si10"
    assert_refused("OUTCAR", text.replace(again, "\n") + step(1, atoms=15), "does not count all ions")


def test_a_stress_whose_numbers_touch():
    assert_close(read("OUTCAR", header() + step(1, kilobars=-1e4 * KILOBARS)).get_stress(), -1e4 * STRESS)


@pytest.mark.parametrize(
    ("text", "lost"),
    [
        (header() + changed(step(1), "     3.00000", "*" * 12), "stress"),
        (header() + changed(step(1), "     -1.000000 ", "*" * 14 + " "), "forces"),
        (header(isif=1) + step(1), "stress"),
    ],
    ids=["stress overflows", "force overflows", "only the trace"],
)
def test_a_label_that_is_not_known_is_left_out(text, lost):
    assert read("OUTCAR", text).calc.results.keys() == {"energy", "free_energy", "forces", "stress"} - {lost}


def with_loop(text, iterations, change, verdict="because EDIFF is reached"):
    """A step whose electronic loop ends in this way."""
    end = f" total energy-change (2. order) :-{change}  (-0.1000000E-08)\n{RULE[:25]} aborting loop {verdict} {RULE}"
    return changed(changed(text, "(   1)", f"({iterations:4})"), "  FORCE on", f"{end}  FORCE on")


LOOP = "   NELM   =     60;   NELMIN=  2; NELMDL= -5\n   EDIFF  = 0.1E-03   stopping-criterion\n   ICHARG =      2\n"


def test_the_steps_of_an_unconverged_loop_are_no_labels(cli):
    loops = [(59, "0.2000000E-04"), (60, "0.2000000E-03"), (60, "0.2000000E-04")]
    loops.append((9, "0.2000000E+00", "EDIFF was not reached (unconverged)"))
    text = header(["C", "H"]) + LOOP + "".join(with_loop(step(number), *loop) for number, loop in enumerate(loops, 1))
    frames = assert_steps(text + step(5), [1, 2, 3, 4, 5])
    assert [labels_of(atoms).energy for atoms in frames] == [-1.25, None, -3.25, None, -5.25]
    run = cli("eval OUTCAR -o out.xyz")
    assert "forces is left out: scf_converged is false (structure 1 and 1 more)" in run.err
    assert " 3  input_forces" in run.out
    cli("relax OUTCAR@1 --steps 0 -o moved.xyz", 1)
    assert "scf_converged" not in ase.io.read("moved.xyz").info
    assert labels_of(read("OUTCAR", header() + changed(LOOP, "      2\n", "     11\n") + step(1))).forces is None


@pytest.mark.parametrize(("last", "is_label"), [([], True), ([-2.00001], True), ([-2.1], False), (["****", -2], False)])
def test_vasprun_marks_an_unconverged_loop_too(last, is_label):
    cell = '<crystal><varray name="basis"><v>5 0 0</v><v>0 5 0</v><v>0 0 5</v></varray></crystal>'
    structure = f'<structure name="initialpos">{cell}<varray name="positions"><v>0 0 0</v></varray></structure>'
    energy = '<energy><i name="e_fr_energy"> {0} </i><i name="e_0_energy"> {0} </i></energy>'.format
    loop = "".join(f"<scstep>{energy(value)}</scstep>" for value in [-1, -2, *last][-3:])
    text = (
        '<modeling><kpoints/><parameters><i name="EDIFF"> 0.0001</i><i type="int" name="NELM"> 3</i>'
        '<i type="int" name="NELM"> 1</i></parameters><atominfo>'
        '<array name="atoms"><set><rc><c>C</c></rc></set></array>'
        '<array name="atomtypes"><set><rc><c>1</c><c>C</c><c>12.0</c><c>4.0</c></rc></set></array></atominfo>'
        f"{structure}<calculation>{loop}{structure}{energy(-2)}</calculation></modeling>"
    )
    assert labels_of(read("vasprun.xml", text)).energy == (-2 if is_label else None)


def test_a_folder_stands_for_its_outcars_or_says_that_it_does_not(recwarn):
    names = ["runs/2/OUTCAR", "runs/10/hot/OUTCAR", "runs/OUTCAR_old"]
    for name in [*names, "runs/2/POSCAR", "runs/.trash/OUTCAR", "runs/plots/a.png"]:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        saved(name, POSCAR if "POSCAR" in name else header() + step(1))
    inputs = Inputs(["runs"])
    assert [origin.source_file for origin, _ in inputs] == names and inputs.passed_over == ["runs/plots"]
    assert Inputs(["runs/2", "runs/2/OUTCAR"]).count() == 2 and not recwarn
    with pytest.warns(UserWarning, match="passed over .* runs/2/OUTCAR, .* name them"):
        assert [*map(str, Inputs(["runs/2"]).paths())] == ["runs/2/POSCAR"]
    saved("runs/start.vasp", POSCAR)
    with pytest.warns(UserWarning, match="runs/2/OUTCAR and 1 more"):
        assert Inputs(["runs"]).count() == 1


def test_a_bad_step_costs_only_itself():
    bad, good = read_entries(saved("OUTCAR", header() + changed(step(1), "0.01000", "*******") + step(2)))
    assert "three numbers" in str(bad)
    assert good.get_potential_energy() == -2.25


@pytest.mark.parametrize(("axes", "moments"), [("x", [0.5, -1]), ("xyz", [[0.5] * 3, [-1] * 3])])
def test_magnetic_moments(axes, moments):
    rows = f"\n# of ion       s       p       tot\n{RULE}    1  0.100  0.400  0.500\n    2 -0.200 -0.800 -1.000\n{RULE}"
    text = " number of electron       8.0000000 magnetization      -0.5000000\n"
    text += "".join(f" magnetization ({axis})\n{rows}" for axis in axes)
    results = read("OUTCAR", header() + changed(step(1), "  FORCE on", f"{text}  FORCE on")).calc.results
    assert results["magmom"] == -0.5
    assert_close(results["magmoms"], moments)


def test_selective_dynamics_comes_from_the_poscar_of_the_same_atoms():
    saved("CONTCAR", "")
    saved("POSCAR", changed(POSCAR, ".3 0 0 ", ".3, 0,0, "))
    assert assert_steps(header() + step(1), [1])[0].constraints[0].index.tolist() == [0]
    saved("POSCAR", changed(POSCAR, "Si C", "Ga N"))
    assert not read("OUTCAR", header() + step(1)).constraints
    saved("POSCAR", changed(POSCAR, "T T T", ""))
    assert len(assert_deferred("OUTCAR", header() + step(1), Requirement.MOVING_ATOMS, "POSCAR beside it")) == 2


@settings(derandomize=True, deadline=None)
@given(st.lists(st.floats(-99999, 999999), max_size=6))
def test_numbers_in_fortrans_columns(values):
    assert fixed_point_numbers(columns(values, "12.5f")) == [float(f"{value:.5f}") for value in values]
