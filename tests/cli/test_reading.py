import gzip
from pathlib import Path

import ase.io
import numpy as np
import pytest
from ase.build import bulk, molecule
from ase.constraints import FixAtoms, FixCartesian, FixScaled
from structure_files import read_structures

from tripet.errors import InputError
from tripet.files.reading.structures import read_structure

FORMATS = {
    "a.xyz": {},
    "a.extxyz": {},
    "a.cif": {},
    "POSCAR": {},
    "CONTCAR": {"direct": True},
    "a.pdb": {},
    "a.data": {"format": "lammps-data", "masses": True},
    "data.salt": {"format": "lammps-data", "masses": True},
}
SAVED_AS = {
    "plain": lambda data: data,
    "crlf": lambda data: data.replace(b"\n", b"\r\n"),
    "bom": lambda data: b"\xef\xbb\xbf" + data,
    "blank lines": lambda data: data + b"\n \n\n",
    "no last newline": bytes.rstrip,
    "gzip": gzip.compress,
}


def salt():
    atoms = bulk("NaCl", "rocksalt", 5.6, cubic=True)
    atoms.positions += np.random.default_rng(0).uniform(0.01, 0.1, (8, 3)).round(3)
    return atoms


def assert_same(atoms, expected):
    assert atoms.get_chemical_symbols() == expected.get_chemical_symbols()
    assert (atoms.pbc == expected.pbc).all()
    np.testing.assert_allclose(atoms.positions, expected.positions, rtol=0, atol=1e-7)
    np.testing.assert_allclose(atoms.cell, expected.cell, rtol=0, atol=1e-7)


def edited(name, old, new, **options):
    ase.io.write(name, salt(), **options)
    text = Path(name).read_text()
    assert old in text
    Path(name).write_text(text.replace(old, new))
    return name


@pytest.mark.parametrize("saved_as", SAVED_AS)
@pytest.mark.parametrize("name", FORMATS)
def test_every_format_gives_the_structure_however_it_was_saved(name, saved_as):
    ase.io.write(name, salt(), **FORMATS[name])
    path = Path("mes données @1") / (name + ".gz" * (saved_as == "gzip"))
    path.parent.mkdir()
    path.write_bytes(SAVED_AS[saved_as](Path(name).read_bytes()))
    (atoms,) = read_structures(path)
    assert_same(atoms, salt())


@pytest.mark.parametrize("name", ["mysql é@2.xyz", "a.traj", "a.pdb", "a.cif", "a.xyz.gz"])
def test_all_frames_are_read_and_the_last_is_the_structure(name):
    frames = [salt(), salt()]
    frames[1].positions += 0.25
    ase.io.write(Path(name).absolute(), frames)
    for atoms, expected in zip(read_structures(name), frames, strict=True):
        assert_same(atoms, expected)
    assert_same(read_structure(name), frames[1])


@pytest.mark.parametrize(("old", "new"), [("Na ", "na "), ("Cl ", "CL "), ("Lattice=", "lattice ="), (" ", "\t")])
def test_xyz_as_typed(old, new):
    assert_same(read_structure(edited("a.xyz", old, new)), salt())


def test_a_blank_line_between_frames_hides_nothing():
    Path("a.xyz").write_text("1\n\nH 0 0 0\n\n1\n\nO 0 0 0\n")
    assert [str(atoms.symbols) for atoms in read_structures("a.xyz")] == ["H", "O"]


def test_a_plain_title_is_not_taken_for_fields():
    ase.io.write("a.xyz", molecule("H2O"), format="xyz", comment="no charge, no stress")
    assert read_structure("a.xyz").info == {"comment": "no charge, no stress"}


def test_cell_vectors_after_the_atoms():
    ase.io.write("a.xyz", [salt(), salt()], vec_cell=True)
    for atoms in read_structures("a.xyz"):
        assert_same(atoms, salt())


def test_a_pdb_has_no_empty_last_frame_and_no_placeholder_cell():
    name = edited("a.pdb", "5.600    5.600    5.600", "1.000    1.000    1.000")
    Path(name).write_text(Path(name).read_text() + "END\n")
    atoms = read_structure(name)
    assert (len(atoms), atoms.pbc.any()) == (8, False)


def test_lammps_velocities_follow_the_units_in_the_title():
    atoms = salt()
    atoms.set_velocities(np.full((8, 3), 0.01))
    ase.io.write("a.data", atoms, format="lammps-data", masses=True, velocities=True, units="real")
    _, rest = Path("a.data").read_text().split("\n", 1)
    Path("a.data").write_text(f"LAMMPS data file via write_data, timestep = 0, units = real\n{rest}")
    np.testing.assert_allclose(read_structure("a.data").get_velocities(), 0.01)


@pytest.mark.parametrize(
    ("name", "constraint"),
    [("POSCAR", FixAtoms([1, 2])), ("POSCAR", FixScaled([1], [1, 0, 1])), ("a.xyz", FixCartesian([1, 4], [1, 0, 1]))],
)
def test_constraints_are_read(name, constraint):
    atoms = salt()
    atoms.constraints = [constraint]
    ase.io.write(name, atoms)
    assert [found.todict() for found in read_structure(name).constraints] == [constraint.todict()]


@pytest.mark.parametrize(
    ("name", "old", "new", "options", "cause"),
    [
        ("a.data", "", "", {"format": "lammps-data"}, "types do not determine"),
        ("a.data", "35.4", "14.027 # ", FORMATS["a.data"], "mass 14.027"),
        ("a.data", "35.4", "1.0 # ", FORMATS["a.data"], "mass 1 "),
        ("a.cif", "1.0000\n", "0.5000\n", {}, "partial occupancy"),
        ("a.pdb", "1.00  0.00", "0.50  0.00", {}, "partial occupancy"),
        ("a.pdb", "CL  \n", "QQ\n", {}, "no element symbol"),
        ("a.pdb", "ATOM", " ATOM", {}, "does not start in column 1"),
        ("a.xyz", "Na ", "Qq ", {}, "unknown element.*Qq"),
        ("a.xyz", "8\n", "9\n", {}, "announces 9 atoms"),
        ("a.xyz", "8\n", "7\n", {}, "line 10 should be"),
        ("a.xyz", "0.0", "0,0", {}, "structure 0"),
    ],
)
def test_what_would_be_a_guess_is_refused(name, old, new, options, cause):
    with pytest.raises(InputError, match=cause):
        list(read_structures(edited(name, old, new, **options)))


def test_a_poscar_without_symbols_needs_them_as_its_title():
    rest = "1\n4 0 0\n0 4 0\n0 0 4\n2 1\nDirect\n0 0 0\n0.5 0 0\n0 0.5 0\n"
    Path("POSCAR").write_text(f"O Ti\n{rest}")
    assert str(read_structure("POSCAR").symbols) == "O2Ti"
    Path("POSCAR").write_text(f"TiO2\n{rest}")
    with pytest.raises(InputError, match="does not name its elements"):
        read_structure("POSCAR")


def test_a_lammps_dump_needs_elements():
    head = "ITEM: TIMESTEP\n0\nITEM: NUMBER OF ATOMS\n1\nITEM: BOX BOUNDS pp pp pp\n0 4\n0 4\n0 4\nITEM: ATOMS id"
    Path("a.dump").write_text(f"{head} element x y z\n1 Cu 0 0 0\n")
    assert str(read_structure("a.dump").symbols) == "Cu"
    Path("a.dump").write_text(f"{head} type x y z\n1 1 0 0 0\n")
    with pytest.raises(InputError, match="element column"):
        read_structure("a.dump")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", [*FORMATS, "a.traj", "a.xyz.gz"])
def test_a_damaged_file_raises_nothing_but_input_errors(name):
    ase.io.write(name, salt(), **FORMATS.get(name, {}))
    data, random, refusals = Path(name).read_bytes(), np.random.default_rng(0), 0
    for cut in random.integers(len(data), size=20):
        for damaged in (data[:cut], data[:cut] + b"\xff?" + data[cut + 2 :]):
            Path(name).write_bytes(damaged)
            try:
                list(read_structures(name))
            except InputError as error:
                refusals += name in str(error)
    assert refusals


def test_names():
    assert len(read_structure("water192")) == 192
    with pytest.raises(InputError, match="not a file, nor a built-in"):
        read_structure("water193")
    Path("notes.docx").write_text("words")
    with pytest.raises(InputError, match="does not tell its format"):
        read_structure("notes.docx")
