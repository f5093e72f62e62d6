"""The files of simulation programs, and ASE's own."""

import gzip
from pathlib import Path

import ase.db
import ase.io
import numpy as np
import pytest
from ase import units
from ase.build import bulk, molecule
from rdkit import Chem
from rdkit.Chem import AllChem
from structure_files import (
    DATA,
    EVERYTHING,
    D,
    assert_close,
    assert_deferred,
    assert_refused,
    changed,
    charge_and_spin,
    program_file,
    read,
    read_structures,
    saved,
    speeds,
)

from tripet.errors import InputError
from tripet.files.reading.requirements import Requirement
from tripet.files.reading.structures import read_entries, read_structure

HEAVY_WATER = [15.999, 2.014, 2.014]
POSCAR = "ice\n1.0\n5 0 0\n0 6 0\n0 0 7\nO H\n1 2\nDirect\n0 0 0\n0.2 0 0\n0 0.2 0\n"
VASP_4 = "ice\n1.0\n5 0 0\n0 6 0\n0 0 7\n1 2\nDirect\n0 0 0 O\n0.2 0 0 H\n0 0.2 0 H\n"
VELOCITIES = "0.001 0 0\n0 0.002 0\n0 0 0.003\n"
LABELLED = (DATA / "inputs" / "labels_d2o.data").read_text()
UNLABELLED = changed(LABELLED, "Atom Type Labels\n\n1 O\n2 H\n", "")
GRO = (DATA / "inputs" / "nacl.gro").read_text()
DUMP, PW_IN, RESTART = map(program_file, ("lammps.dump", "pw.in", "cp2k.restart"))
CELL = (
    "%BLOCK LATTICE_CART\nang\n5 0 0\n0 6 0\n0 0 7\n%ENDBLOCK LATTICE_CART\n"
    "%block positions_abs\nH:D 1 0 0\nH:D 0 1 0\no 0 0 0 ! the centre\n%endblock positions_abs\n"
    "%BLOCK SPECIES_MASS\nH:D 2.014\n%ENDBLOCK SPECIES_MASS\nkpoints_mp_grid 2 2 2\n"
)
AIMS = "# water\natom 0 0 0 O\n  velocity 1 0 0\n  constrain_relaxation X\natom 1 0 0 D\n  velocity 0 2 0\n"
LATTICE = "lattice_vector 5 0 0\nlattice_vector 1 6 0\nlattice_vector 0 0 7\n"
ATOMS, BOX = Requirement.MOVING_ATOMS, Requirement.CHANGING_CELL


def block(name, rows):
    return f"%BLOCK {name}\n{rows}%ENDBLOCK {name}\n"


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("O H", "O_s/1a2b3c4d H/5e6f7a8b"),
        ("O H", "o h ! the species"),
        ("1 2\n", "1 2 atoms\n"),
        ("Direct", ""),
        ("0.2 0 0", "2.0D-1 0 0 H"),
        ("1.0\n", "-210\n"),
        ("0 0.2 0\n", "0 0.2 0\n\nrelaxed on Monday\n"),
    ],
)
def test_a_poscar_as_typed(old, new):
    atoms = read("POSCAR", changed(POSCAR, old, new))
    assert str(atoms.symbols) == "OH2"
    assert_close(atoms.positions, [[0, 0, 0], [1, 0, 0], [0, 1.2, 0]])


@pytest.mark.parametrize(
    "text",
    [
        VASP_4,
        VASP_4.replace(" O\n", " O2-\n").replace(" H\n", " H+\n"),
        VASP_4.replace(" O\n", " ! O1\n").replace(" H\n", " # H2\n"),
        VASP_4.replace("Direct", "Selective\nDirect").replace(" O\n", " T T T O\n").replace(" H\n", " T T T H\n"),
    ],
)
def test_a_poscar_may_name_its_elements_after_its_positions(text):
    assert str(read("POSCAR", text).symbols) == "OH2"


@pytest.mark.parametrize(("name", "heading"), [("CONTCAR", "Direct"), ("XDATCAR", "Direct configuration=     1")])
@pytest.mark.parametrize("types", [20, 21, 40, 45])
def test_vasp_wraps_its_symbols_and_counts_after_20_types(name, heading, types):
    labels, counts = np.resize(["Fe", "Ni", "Cr"], types), np.resize([1, 2], types)
    wrapped = [" ".join(map(str, row[at : at + 20])) for row in (labels, counts) for at in range(0, types, 20)]
    rows = [f"{index / 100} 0 0" for index in range(counts.sum())]
    atoms = read(name, "\n".join(["alloy\n1\n200 0 0\n0 5 0\n0 0 5", *wrapped, heading, *rows]))
    assert atoms.get_chemical_symbols() == labels.repeat(counts).tolist()
    assert_close(atoms.positions[:, 0], 2 * np.arange(counts.sum()))


def test_a_volume_keeps_a_left_handed_cell():
    text = changed(POSCAR, "1.0\n5", "-210\n-5")
    assert_close(read("POSCAR", text).cell, np.diag([-5, 6, 7]))


def test_fortran_flags_fix_atoms():
    text = changed(POSCAR, "Direct\n0 0 0\n0.2 0 0\n0 0.2 0", "sel\nD\n0 0 0 f f f\n.2 0 0 .FALSE. F .F.\n0 .2 0 t t t")
    assert read("POSCAR", text).constraints[0].index.tolist() == [0, 1]


@pytest.mark.parametrize("heading", ["\n", "Cartesian\n", "Lattice velocities and vectors\n1\n" + "1 0 0\n" * 6 + "\n"])
def test_the_velocities_of_a_contcar(heading):
    atoms = read("CONTCAR", POSCAR.replace("O H", "O D") + heading + VELOCITIES + "\n1\n0.5\n")
    assert_close(speeds(atoms), np.diag([0.001, 0.002, 0.003]))
    assert_close(atoms.get_masses(), [15.999, D, D])


OUTCAR = """\
 POTCAR:    PAW_PBE O 08Apr2002
 POTCAR:    PAW_PBE H 15Jun2001
 POTCAR:    PAW_PBE O 08Apr2002
   POMASS =   16.000; ZVAL   =    6.000    mass and valenz
 POTCAR:    PAW_PBE H 15Jun2001
   POMASS =    1.000; ZVAL   =    1.000    mass and valenz
   ions per type =               1   1
   ISPIN  =      2    spin polarized calculation?
   POMASS =  16.00  2.01
   ZVAL   =   6.00  1.00
   NELECT =       8.0000    total number of electrons
   NUPDOWN=       2.0000    fix difference up-down
--------------------------------------- Iteration      1(   1)  ---------------------------------------
      direct lattice vectors                 reciprocal lattice vectors
     5.000000000  0.000000000  0.000000000     0.200000000  0.000000000  0.000000000
     0.000000000  5.000000000  0.000000000     0.000000000  0.200000000  0.000000000
     0.000000000  0.000000000  5.000000000     0.000000000  0.000000000  0.200000000
 POSITION                                       TOTAL-FORCE (eV/Angst)
 -----------------------------------------------------------------------------------
      0.00000      0.00000      0.00000         0.100000      0.000000      0.000000
      0.97000      0.00000      0.00000        -0.100000      0.000000      0.000000
  FREE ENERGIE OF THE ION-ELECTRON SYSTEM (eV)
  ---------------------------------------------------
  free  energy   TOTEN  =        -9.50000000 eV

  energy  without entropy=       -9.50000000  energy(sigma->0) =       -9.50000000
"""
STRUCTURE = """<crystal><varray name="basis"><v>5 0 0</v><v>0 5 0</v><v>0 0 5</v></varray></crystal>
<varray name="positions"><v>0 0 0</v><v>0.194 0 0</v></varray></structure>"""
VASPRUN = f"""<?xml version="1.0" encoding="ISO-8859-1"?><modeling>
<kpoints><varray name="kpointlist"><v>0 0 0</v></varray><varray name="weights"><v>1</v></varray></kpoints>
<parameters><i name="NELECT">8.0</i><i name="NUPDOWN">2.0</i></parameters>
<atominfo><array name="atoms"><set><rc><c>O </c><c>1</c></rc><rc><c>H </c><c>2</c></rc></set></array>
<array name="atomtypes"><set><rc><c>1</c><c>O </c><c>16.0</c><c>6.0</c><c>PAW_PBE O</c></rc>
<rc><c>1</c><c>H </c><c>2.01</c><c>1.0</c><c>PAW_PBE H</c></rc></set></array></atominfo>
<structure name="initialpos">{STRUCTURE}<calculation><structure>{STRUCTURE}</calculation></modeling>"""


@pytest.mark.parametrize(("name", "text"), [("OUTCAR", OUTCAR), ("OUTCAR.gz", OUTCAR), ("vasprun.xml", VASPRUN)])
def test_a_run_of_vasp_states_masses_charge_and_spin(name, text):
    Path(name).write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())
    atoms = read_structure(name, EVERYTHING)
    assert (str(atoms.symbols), charge_and_spin(atoms)) == ("OH", (-1, 3))
    assert_close([*atoms.get_masses(), atoms.get_distance(0, 1)], [16, 2.01, 0.97])


XDATCAR = "x\n1\n5 0 0\n0 5 0\n0 0 5\nCO\n1\nDirect configuration= 1\n0 0 0\nDirect configuration= 2\n0.1 0 0\n"


def test_xdatcar():
    assert [str(atoms.symbols) for atoms in read_structures(saved("XDATCAR", XDATCAR))] == ["Co", "Co"]


@pytest.mark.parametrize("heading", ["Direct configuration=  1", " ", "", " Konfig=  1", "Direct"])
@pytest.mark.parametrize("title", ["run", "", "2 2 2"])
@pytest.mark.parametrize("sides", [(5, 5, 5), (5, 6, 7)])
def test_the_frames_of_an_xdatcar(heading, title, sides):
    text = ""
    for index, side in enumerate(sides):
        if not index or side != sides[0]:
            text += f"{title}\n2\n{side / 2} 0 0\n0 4 0\n0 0 4\nSi_GW/1a2b C\n1 1\n"
        text += f"{heading}\n 0 0 0\n 0.{index + 1}0-0.25 0.50\n"
    frames = list(read_structures(saved("run.xdatcar", text + "\n")))
    assert [str(atoms.symbols) for atoms in frames] == ["SiC"] * 3
    assert_close(
        [atoms.positions[1] for atoms in frames], [[side * (i + 1) / 10, -2, 4] for i, side in enumerate(sides)]
    )


def test_an_xdatcar_that_was_cut_short_keeps_its_whole_frames():
    whole, torn = read_entries(saved("XDATCAR", XDATCAR.removesuffix(" 0\n")))
    assert (len(whole), str(torn)) == (1, "it has 1 atoms, but lists 0 positions")


@pytest.mark.parametrize("name", ["lammps.data", "lammps.dump"])
def test_what_lammps_wrote_in_real_units(name):
    for atoms in read_structures(saved("any.name", program_file(name)), EVERYTHING):
        assert str(atoms.symbols) == "HOH"
        assert_close(atoms.get_masses(), [2.014, 15.999, 2.014])
        assert_close(speeds(atoms)[:, 0], 0.002)
        assert_close(atoms.cell, [[6, 0, 0], [1, 7, 0], [0, 0, 8]])
        assert_close(atoms.get_distance(0, 1), 0.9683, 1e-2)


def test_the_box_of_a_data_file_may_have_any_spacing():
    text = program_file("lammps.data").replace("xlo xhi", "xlo  xhi").replace("xy xz yz", "XY\tXZ\tYZ")
    assert_close(read("a.data", text).cell, [[6, 0, 0], [1, 7, 0], [0, 0, 8]])


def test_a_dump_has_forces_in_its_units_and_no_energy():
    first, _ = read_structures(saved("a.dump", DUMP))
    assert first.calc.results.keys() == {"forces"}
    assert_close(first.get_forces()[1, 2], 7.85772 * units.kcal / units.mol)


def test_a_dump_that_was_cut_short_keeps_its_whole_frames():
    whole, torn = read_entries(saved("a.dump", DUMP.rstrip().rpartition("\n")[0]))
    assert (len(whole), str(torn)) == (3, "it announces 3 atoms, but lists 2")


def test_several_types_of_a_dump_may_be_carbon_unless_they_cannot_be():
    text = program_file("lammps_no_elements.dump").replace(" 1.76 ", " 2.3 ").replace(" 0.24 ", " -0.3 ")
    with pytest.warns(UserWarning, match="read as pure carbon.*dump_modify element"):
        assert str(read("a.dump", text).symbols) == "C3"
    assert_refused("a.dump", text.replace("element", "element q").replace(" C ", " C -1.2 "), "dump_modify element")


def test_masses_outrank_the_carbon_that_lammps_writes_by_default():
    atoms = read("a.dump", DUMP.replace(" H ", " C ").replace(" O ", " C "))
    assert str(atoms.symbols) == "HOH"


@pytest.mark.parametrize(
    ("text", "mass"),
    [
        (changed(LABELLED, "2.014", "12.011"), 12.011),
        (changed(LABELLED, "1 15.999\n2 2.014", "O 15.999\nH 3.024"), 3.024),
        (changed(LABELLED, "1 O\n2 H", "1 ow\n2 ho"), 2.014),
        (changed(LABELLED, "1 1 4 4 4.119\n2 2 4 4.763 3.523\n3 2", "2 H 4 4.763 3.523\n1 O 4 4 4.119\n3 H"), 2.014),
        (changed(LABELLED, "Atoms # atomic\n\n", "Atoms\n"), 2.014),
        (changed(LABELLED, " # atomic", "").replace(" 4 4", " -0.8 4 4", 1).replace("2 4 ", "2 0.4 4 "), 2.014),
        (changed(UNLABELLED, "2.014", "1.0 # H"), 1.0),
    ],
)
def test_the_elements_and_masses_of_a_data_file(text, mass):
    atoms = read("a.data", text)
    assert str(atoms.symbols) == "OH2"
    assert_close(atoms.get_masses(), [15.999, mass, mass])
    assert_close(atoms.positions[0], [4, 4, 4.119])


@pytest.mark.parametrize("name", ["pw.in", "pw.out"])
def test_quantum_espresso(name):
    atoms = read(name, program_file(name))
    assert (str(atoms.symbols), charge_and_spin(atoms)) == ("OH2", (1, 2))
    assert_close(atoms.get_masses(), HEAVY_WATER)
    assert_close(atoms.cell, np.diag([5, 5, 6]))
    assert_close(atoms.positions[1], [0, 0.76, -0.48])


def test_the_velocities_of_pw_are_those_that_it_moved_by():
    # In pw.out the oxygen, on which no force acts along x, moves by this much in 0.9676 fs.
    assert_close(speeds(read("pw.in", PW_IN))[0], [0.0105835519 / 0.9676, 0, 0])


def test_deuterium_as_a_species_of_pw():
    assert_close(read("pw.in", PW_IN.replace("H1 2.014", "H1 0").replace("H1", "D")).get_masses(), [15.999, D, D])


def pw_input(lattice, positions="crystal\nSi 0.1 0.2 0.3", cell=""):
    return (
        f"&control outdir=\"./a=b/\", title='x ! y' /\n&system {lattice}\n nat=1, ntyp=1\n/\n"
        f"ATOMIC_SPECIES\nSi 28.086 Si.UPF\n{cell}ATOMIC_POSITIONS {positions}\nK_POINTS gamma\n"
    )


# The vectors in pw.x's manual, for a, b, c = 4, 6, 10 and cosines of 0.6 (ab) and 0.8 (ac).
BRAVAIS = {
    1: [[4, 0, 0], [0, 4, 0], [0, 0, 4]],
    2: [[-2, 0, 2], [0, 2, 2], [-2, 2, 0]],
    3: [[2, 2, 2], [-2, 2, 2], [-2, -2, 2]],
    -3: [[-2, 2, 2], [2, -2, 2], [2, 2, -2]],
    4: [[4, 0, 0], [-2, 3.4641, 0], [0, 0, 10]],
    5: [[1.78885, -1.0328, 3.42540], [0, 2.06559, 3.42540], [-1.78885, -1.0328, 3.42540]],
    -5: [[0.29111, 2.82093, 2.82093], [2.82093, 0.29111, 2.82093], [2.82093, 2.82093, 0.29111]],
    6: [[4, 0, 0], [0, 4, 0], [0, 0, 10]],
    7: [[2, -2, 5], [2, 2, 5], [-2, -2, 5]],
    8: [[4, 0, 0], [0, 6, 0], [0, 0, 10]],
    9: [[2, 3, 0], [-2, 3, 0], [0, 0, 10]],
    -9: [[2, -3, 0], [2, 3, 0], [0, 0, 10]],
    91: [[4, 0, 0], [0, 3, -5], [0, 3, 5]],
    10: [[2, 0, 5], [2, 3, 0], [0, 3, 5]],
    11: [[2, 3, 5], [-2, 3, 5], [-2, -3, 5]],
    12: [[4, 0, 0], [3.6, 4.8, 0], [0, 0, 10]],
    -12: [[4, 0, 0], [0, 6, 0], [8, 0, 6]],
    13: [[2, 0, -5], [3.6, 4.8, 0], [2, 0, 5]],
    -13: [[2, 3, 0], [-2, 3, 0], [8, 0, 6]],
    14: [[4, 0, 0], [3.6, 4.8, 0], [8, 0, 6]],
}


@pytest.mark.parametrize("ibrav", BRAVAIS)
def test_the_bravais_lattices_of_pw(ibrav):
    cosines = "0.48, 0.8, 0.6" if ibrav == 14 else "0.6, 0.8"
    for sizes in ("A=4, B=6, C=1d1, cosAB=.6, cosAC=.8, cosBC=.48", f"celldm = {4 / units.Bohr}, 1.5, 2.5, {cosines}"):
        atoms = read("pw.in", pw_input(f"ibrav={ibrav}, {sizes}"))
        assert_close(atoms.cell, BRAVAIS[ibrav])
        assert_close(atoms.get_scaled_positions(), [[0.1, 0.2, 0.3]])


@pytest.mark.parametrize(
    ("lattice", "positions", "cell"),
    [
        ("ibrav = 1 celldm( 1 ) = 7.558904D0", "{alat}\nSi 0.25d0 1/2 7.5D-1", ""),
        ("IBRAV=1,a=4,", "\nSi .25 .5 .75", ""),
        ("ibrav=0", "alat\nSi .25 .5 .75 ! it's one", "CELL_PARAMETERS angstrom\n4 0 0\n0 4 0\n0 0 4\n"),
        (
            "ibrav=0, celldm(1)=0",
            "(alat)\nSi .25 .5 .75",
            "CELL_PARAMETERS\n7.558904 0 0\n0 7.558904 0\n0 0 7.558904\n",
        ),
        ("ibrav=0, A=2", "alat\nSi .5 1 1.5", "CELL_PARAMETERS alat\n2 0 0\n0 2 0\n0 0 2\n"),
    ],
)
def test_an_input_of_pw_as_typed(lattice, positions, cell):
    atoms = read("pw.in", pw_input(lattice, positions, cell))
    assert_close([*atoms.cell, *atoms.positions], [*4 * np.eye(3), [1, 2, 3]])


def test_cp2k():
    atoms = read("a.restart", RESTART)
    assert (str(atoms.symbols), charge_and_spin(atoms), atoms.pbc.all()) == ("OH2", (1, 2), True)
    assert_close(atoms.positions, read("a.pdb", program_file("cp2k.pdb")).positions, 1e-3)
    # The kinetic energy that CP2K logged, which takes both the masses and the velocities.
    assert_close(atoms.get_kinetic_energy() / units.Hartree, 0.002956359)
    assert read("a.restart", changed(RESTART, "PERIODIC XYZ", "PERIODIC XZ")).pbc.tolist() == [True, False, True]


def test_fhi_aims():
    atoms = read("geometry.in", AIMS)
    assert (str(atoms.symbols), atoms.pbc.any(), atoms.get_number_of_degrees_of_freedom()) == ("OH", False, 5)
    assert_close([atoms.get_masses()[1], speeds(atoms)[1, 1]], [D, 0.002])


def test_fhi_aims_may_mix_coordinates_and_leave_velocities_out():
    atoms = read("geometry.in", f"{AIMS}atom_frac 0.5 5d-1 0.5 H\n{LATTICE}constrain_relaxation z\n", ~BOX)
    assert_close(atoms.positions, [[0, 0, 0], [1, 0, 0], [3, 3, 3.5]])
    assert_close(speeds(atoms), np.diag([0.001, 0.002, 0]))
    # What follows a lattice vector holds no atom.
    assert atoms.get_number_of_degrees_of_freedom() == 8


def test_castep_species_by_atomic_number():
    atoms = read("a.cell", CELL.replace("H:D", "1:D").replace("o 0 0 0", "8 0 0 0d0"))
    assert str(atoms.symbols) == "H2O"
    assert_close(atoms.get_masses(), HEAVY_WATER[::-1])


@pytest.mark.parametrize(
    ("ending", "free"),
    [
        ("FIX_ALL_IONS : true", np.zeros((3, 3))),
        ("fix_all_ions=T", np.zeros((3, 3))),
        ("FIX_ALL_IONS : false\nFIX_ALL_CELL false\n" + block("CELL_CONSTRAINTS", "1 2 3\n4 5 6\n"), np.ones((3, 3))),
        (block("IONIC_CONSTRAINTS", "1 H 1 1 0 0\n2 8 1 0 1 0\n3 o 1 0 0 1\n"), [[1, 1, 1], [0, 1, 1], [1, 0, 0]]),
        (block("IONIC_CONSTRAINTS", "1 H:D 1 1 0 0\n2 H:D 1 0 1 0\n3 H:D 1 0 0 1\n"), [[0] * 3, [1] * 3, [1] * 3]),
    ],
)
def test_the_ions_that_castep_holds(ending, free):
    atoms, forces = read("a.cell", changed(CELL, "H:D 0 1 0", "H 0 1 0") + ending), np.ones((3, 3))
    for constraint in atoms.constraints:
        constraint.adjust_forces(atoms, forces)
    assert_close(forces, free)


@pytest.mark.parametrize(("unit", "length"), [("ang", 1), ("Angstrom", 1), ("a0", units.Bohr), ("BOHR", units.Bohr)])
def test_castep_cell(unit, length):
    atoms = read("a.cell", changed(CELL, "ang", unit) + block("IONIC_VELOCITIES", VELOCITIES))
    assert str(atoms.symbols) == "H2O"
    assert_close(atoms.cell, np.diag([5, 6, 7]) * length)
    assert_close(atoms.get_masses(), HEAVY_WATER[::-1])
    assert_close(speeds(atoms), np.diag([1e-6, 2e-6, 3e-6]))


@pytest.mark.parametrize("kind", ["geom", "md"])
def test_the_last_frame_of_castep_needs_no_blank_line(kind):
    ase.io.write("whole", [bulk("Cu", a=3.5), bulk("Cu", a=3.7)], format=f"castep-{kind}")
    assert_close(read(f"a.{kind}", Path("whole").read_text().rstrip()).cell, bulk("Cu", a=3.7).cell)


def test_every_frame_of_a_gro_file_is_read_with_its_velocities():
    second = (
        "t= 1.0\n    3\n"
        "    1GLY     CA    1   0.100   0.100   0.100  0.1000  0.0000  0.0000\n"
        "    2CA      CA    2   0.400   0.100   0.100  0.1000  0.0000  0.0000\n"
        "    3SOD    SOD    3   0.700   0.100   0.100  0.1000  0.0000  0.0000\n"
        "   2.0 2.0 2.0 0.0 0.0 0.5 0.0 0.0 0.0\n"
    )
    first, last = read_structures(saved("a.gro", GRO + second + "\n"))
    assert (str(first.symbols), str(last.symbols)) == ("NaClOH2", "CCaNa")
    assert_close(speeds(last), [[0.001, 0, 0]] * 3)
    assert_close(last.cell[1], [5, 20, 0])


def sdf(smiles, *, hydrogens=True, flat=False, v3000=False):
    built = Chem.AddHs(Chem.MolFromSmiles(smiles))
    AllChem.Compute2DCoords(built) if flat else AllChem.EmbedMolecule(built, randomSeed=1)
    return Chem.MolToMolBlock(built if hydrogens else Chem.RemoveHs(built), forceV3000=v3000)


@pytest.mark.parametrize("v3000", [False, True])
@pytest.mark.parametrize(
    ("smiles", "formula", "state"),
    [("CC(=O)[O-]", "C2H3O2", (-1, 1)), ("[CH3]", "CH3", (0, 2)), ("O=C=O", "CO2", (0, 1))],
)
def test_a_mol_file_states_its_charge_and_spin(smiles, formula, state, v3000):
    atoms = read("a.mol", sdf(smiles, v3000=v3000))
    assert (atoms.get_chemical_formula(), charge_and_spin(atoms)) == (formula, state)


def test_an_sdf_has_isotopes_and_fields_and_a_bad_record_costs_only_itself():
    text = f"junk\n$$$$\n{sdf('[2H]O[2H]')}> <Multiplicity>\n3\n\n$$$$\n"
    assert isinstance(next(read_entries(saved("a.sdf", text))), InputError)
    atoms = read("a.sdf", text)
    assert charge_and_spin(atoms) == (0, 3)
    assert_close(atoms.get_masses(), [D, 15.999, D])


@pytest.mark.parametrize("name", ["a.db", "a.json"])
def test_a_database_keeps_the_keys_of_its_rows(name):
    ase.db.connect(name).write(molecule("H2O"), total_charge=1, data={"mult": 2})
    assert charge_and_spin(read_structure(name, EVERYTHING)) == (1, 2)


@pytest.mark.parametrize(
    ("name", "text", "need", "cause"),
    [
        ("POSCAR", f"{POSCAR}Direct\n{VELOCITIES}", Requirement.VELOCITIES, "as Cartesian"),
        ("a.data", f"{LABELLED}\nVelocities\n\n1 1 0 0\n2 0 0 0\n3 0 0 0\n", Requirement.VELOCITIES, "units = metal"),
        ("a.data", changed(program_file("lammps.data"), "-0.8", "-1.8"), Requirement.CHARGE_AND_SPIN, "add up to -1"),
        ("pw.in", changed(PW_IN, "15.999", "1.0"), Requirement.MASSES, "placeholders"),
        ("a.restart", changed(RESTART, 'ELEMENT "O"', 'ELEMENT "H"'), Requirement.MASSES, "differ in mass"),
        ("geometry.in", f"{AIMS}initial_charge 1\n", Requirement.CHARGE_AND_SPIN, "add up to 1"),
        ("a.cell", changed(CELL, "o 0 0 0", "o 0 0 0 spin=2"), Requirement.CHARGE_AND_SPIN, "add up to 2"),
        ("a.cell", CELL + block("ionic_velocities", f"m/s\n{VELOCITIES}"), Requirement.VELOCITIES, "in ang/ps"),
        ("a.mol", sdf("[CH2]"), Requirement.CHARGE_AND_SPIN, "radicals"),
        ("a.cell", CELL + block("IONIC_CONSTRAINTS", "1 H:D 1 1 0 0\n1 H:D 2 -1 0 0\n"), ATOMS, "tie several atoms"),
        ("a.cell", CELL + block("IONIC_CONSTRAINTS", "fix: O 1\n"), ATOMS, "IONIC_CONSTRAINTS"),
        ("a.cell", CELL + block("NONLINEAR_CONSTRAINTS", "distance O 1 0 0 0 H 1 0 0 0\n"), ATOMS, "NONLINEAR"),
        ("a.cell", CELL + block("CELL_CONSTRAINTS", "1 2 0\n4 5 6\n"), BOX, "CELL_CONSTRAINTS"),
        ("a.cell", CELL + block("cell_constraints", "1 1 3\n4 5 6\n"), BOX, "CELL_CONSTRAINTS"),
        ("a.cell", f"{CELL}fix_all_cell = T\n", BOX, "FIX_ALL_CELL"),
        ("a.cell", f"{CELL}FIX_VOL true\n", BOX, "FIX_VOL"),
        ("a.restart", changed(RESTART, "&PRINT", "&FIXED_ATOMS"), ATOMS, "FIXED_ATOMS"),
        ("a.restart", f"{RESTART}&CELL_OPT\n CONSTRAINT Z\n&END CELL_OPT\n", BOX, "CONSTRAINT in &CELL_OPT"),
        ("a.restart", f"{RESTART}&CELL_OPT\n KEEP_ANGLES  T\n&END CELL_OPT\n", BOX, "KEEP_ANGLES"),
        ("pw.in", f"{PW_IN}constraints\n1\n'distance' 1 2\n", ATOMS, "CONSTRAINTS"),
        ("pw.in", changed(PW_IN, " &ions", " &cell cell_dofree='2Dxy' /\n &ions"), BOX, "cell_dofree"),
        ("geometry.in", f"{LATTICE}constrain_relaxation .true.\n{AIMS}", BOX, "after a lattice_vector"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_what_stops_only_some_jobs(name, text, need, cause):
    assert len(assert_deferred(name, text, need, cause))


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("POSCAR", changed(POSCAR, "1 2", "1 1"), "counts add up to 2"),
        ("POSCAR", changed(POSCAR, "1 2", "1 3"), "counts add up to 4"),
        ("POSCAR", changed(POSCAR, "O H", "O H C"), "a count for each"),
        ("POSCAR", changed(POSCAR, "Direct\n", ""), "lacks the line Direct"),
        ("POSCAR", changed(POSCAR, "Direct", "Selective\nDirect"), "three flags"),
        ("POSCAR", changed(POSCAR, "0.2 0 0", "0.2 0 0 O"), "make H of"),
        ("POSCAR", POSCAR * 2, "keep one structure"),
        ("XDATCAR", XDATCAR.replace("Direct", "Cartesian"), "Direct configuration"),
        ("a.data", changed(LABELLED, "3 atoms", "2 atoms"), "announces 2 atoms"),
        ("a.data", changed(LABELLED, "0 8 zlo zhi", ""), "needs a box"),
        ("a.data", changed(LABELLED, "3 2 4", "2 2 4"), "same id"),
        ("a.data", changed(LABELLED, "# atomic", "# sphere"), "style sphere"),
        ("a.data", changed(LABELLED, " # atomic", "").replace(" 4 ", " 1 4 ", 1), "atom style"),
        ("a.data", "units = lj" + LABELLED[1:], "reduced"),
        ("a.data", changed(UNLABELLED, "2.014", "12.011 # H"), "has the mass of C"),
        ("a.dump", program_file("lammps_no_elements.dump"), "dump_modify element"),
        ("a.dump", changed(DUMP, " pp pp ff", ""), "which axes are periodic"),
        ("pw.in", changed(PW_IN, "nat = 3", "nat = 2"), "lists more atoms"),
        ("pw.in", changed(PW_IN, "ibrav = 0", "ibrav = 2"), "no CELL_PARAMETERS"),
        ("pw.in", pw_input("ibrav=4, A=3"), "lacks some of its celldm"),
        ("pw.in", pw_input("ibrav=15, A=3"), "ibrav = 15 is unknown"),
        ("pw.in", pw_input("ibrav=1, A=3, celldm(1)=6"), "both celldm"),
        ("POSCAR", changed(VASP_4, "0.2 0 0 H", "0.2 0 0 O"), "do not follow its counts"),
        ("POSCAR", VASP_4.replace(" O\n", " T T T\n").replace(" H\n", " F F F\n"), "does not name its elements"),
        ("XDATCAR", changed(XDATCAR, "CO\n1", "CO\n2"), "counts add up to 2"),
        ("pw.in", changed(PW_IN, "O.pz", "N.pz"), "pseudopotential for N"),
        ("a.restart", RESTART[: RESTART.index("&END COORD")], "not a restart file"),
        ("a.restart", changed(RESTART, "SCALED T", "UNIT bohr"), "not in Å"),
        ("geometry.in", "atom_frac 0 0 0 H\n", "lattice_vector"),
        ("lammps.in", "units metal\n", "FHI-aims or pw.x"),
        ("a.cell", changed(CELL, "%ENDBLOCK SPECIES_MASS", ""), "no %ENDBLOCK"),
        ("a.cell", changed(CELL, "ang", "furlong"), "invalid unit"),
        ("a.cell", changed(CELL, "o 0 0 0", "O 0 0 0 MIXTURE:( 1 0.5)"), "partial occupancy"),
        ("a.cell", CELL + block("IONIC_CONSTRAINTS", "1 O 2 1 0 0\n"), "O 2, which is not among"),
        ("a.cell", CELL + block("IONIC_CONSTRAINTS", "1 O 1 1 0 0\n2 O 1 2 0 0\n"), "not independent"),
        ("a.gro", changed(GRO, "HW2", " MW"), "MW in the residue SOL"),
        ("a.gro", changed(GRO, "2CL ", "2LIG"), "CL in the residue LIG"),
        ("a.gro", changed(GRO, "   0.100", "   0.1000"), "three decimals"),
        ("a.gro", GRO.rstrip().rpartition("\n")[0], "file ends"),
        ("a.sdf", sdf("CCO", hydrogens=False), "hydrogens are implicit"),
        ("a.sdf", sdf("CCO", flat=True), "2D drawing"),
        ("a.json", '{"@class": "Structure"}', "ase convert"),
        ("a.gjf", "# hf\n\nwater\n\n1 2\nO 0 0 0\n", "Gaussian.*not supported.*ase convert"),
        ("cp2k.out", "CP2K| version\n", "ase convert"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_what_would_be_misread_is_refused(name, text, cause):
    assert_refused(name, text, cause)
