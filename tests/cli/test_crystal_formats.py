"""CIF and PDB."""

import ase.io
import gemmi
import numpy as np
import pytest
import spglib
from ase.build import molecule
from ase.spacegroup import crystal
from structure_files import DATA, D, assert_close, assert_refused, changed, program_file, read, read_structures, saved

from tripet.errors import InputError
from tripet.files.reading.structures import read_entries

PDB_SALT = (DATA / "inputs" / "nacl_fm3m.pdb").read_text()
SALT = "Na1 0 0 0\nCl1 0.5 0.5 0.5"
FCC = "_symmetry_space_group_name_H-M 'F m -3 m'"
DIAMOND = "_symmetry_space_group_name_H-M 'F d -3 m'"


def cif(symmetry="", sites=SALT, columns="label fract_x fract_y fract_z", cell="5.64(2) 5.64 5.64 90 90 90"):
    names = ("length_a", "length_b", "length_c", "angle_alpha", "angle_beta", "angle_gamma")
    lines = [f"_cell_{name} {value}" for name, value in zip(names, cell.split(), strict=False)]
    return "\n".join(["data_x", *lines, symmetry, "loop_", *(f"_atom_site_{c}" for c in columns.split()), sites, ""])


def operations(*triplets):
    return "\n".join(["loop_", "_symmetry_equiv_pos_as_xyz", *(f"'{triplet}'" for triplet in triplets)])


def with_column(name, *values):
    sites = "\n".join(f"{site} {value}" for site, value in zip(SALT.split("\n"), values, strict=True))
    return cif(FCC, sites, f"label fract_x fract_y fract_z {name}")


@pytest.mark.parametrize(
    ("text", "formula"),
    [
        (cif(), "ClNa"),
        (cif(operations(*(op.triplet() for op in gemmi.SpaceGroup(225).operations()))), "Cl4Na4"),
        (cif(operations("x, y, z", "1/4-X, -Y, +Z")), "Cl2Na2"),
        (cif(operations("x,y,z", "x,y,z", "1/4-x,-y,z", "-3/4-x,1-y,z")), "Cl2Na2"),
        (cif(operations("x,y,z", "+X, +Y, +Z")), "ClNa"),
        (cif(operations("x,y,z", "x+0.3333,y,z", "x+0.6667,y,z")), "Cl3Na3"),
        (cif(FCC) + cif(sites="? ? ? ?"), "Cl4Na4"),
        (cif(sites=". . . .", cell="? ? ? ? ? ?") + cif(FCC), "Cl4Na4"),
        (cif(FCC, f"? ? ? ?\n{SALT}"), "Cl4Na4"),
        (cif(f"{FCC}\nloop_\n_symmetry_equiv_pos_as_xyz\n?"), "Cl4Na4"),
        (cif("_space_group_IT_number 225"), "Cl4Na4"),
        (cif("_space_group_name_H-M_alt 'F 4/m -3 2/m'"), "Cl4Na4"),
        (cif("_symmetry_space_group_name_H-M Fm3m"), "Cl4Na4"),
        (cif(FCC, f"{SALT}\nNa2 0 0.5 0.5\nNa3 0.5 0.5 0"), "Cl4Na4"),
        (cif(FCC, "NA1 0 0 0\nCL1 0.5 0.5 0.5"), "Cl4Na4"),
        (cif(FCC).replace("_atom_site_", "_atom_site.").replace("_cell_", "_cell."), "Cl4Na4"),
        ("data_global\n_publ_author_name Müller\n_publ_section_title\n;\nloop_ of Å\n;\n" + cif(FCC), "Cl4Na4"),
        (with_column("type_symbol", "K1+", "BR-"), "Br4K4"),
        (with_column("occupancy", "1.000(3)", "?"), "Cl4Na4"),
        (with_column("calc_flag", "d", "dum"), "Na4"),
        (cif("_chemical_formula_sum 'C2 H O'", "C1 0 0 0\nCA 0 0 .3\nHo1 0 .2 0\nO1W .3 0 0"), "C2HO"),
        (cif("_chemical_formula_sum 'C Ca'", "C1 0 0 0\nCA1 0 0 .3"), "CCa"),
        (cif(DIAMOND.replace("m'", "m S'"), "Si 0 0 0"), "Si8"),
        (cif(DIAMOND.replace("m'", "m Z'"), "Si .125 .125 .125"), "Si8"),
        (cif(f"{DIAMOND}\n_space_group_IT_coordinate_system_code 2", "Si .125 .125 .125"), "Si8"),
        (cif(f"{DIAMOND}\n_chemical_formula_sum Si\n_cell_formula_units_Z 8", "Si .125 .125 .125"), "Si8"),
        (cif("_symmetry_space_group_name_H-M 'R -3 m'", "Bi 0 0 .234", cell="4.5 4.5 11.8 90 90 120"), "Bi6"),
        (cif("_symmetry_space_group_name_H-M 'R -3 m'", "Bi .234 .234 .234", cell="4.7 4.7 4.7 57 57 57"), "Bi2"),
        (cif("_symmetry_space_group_name_H-M P2(1)/n", "S .1 .2 .3", cell="5 6 7 90 99 90"), "S4"),
        (cif("_symmetry_space_group_name_H-M 'P 21/b 21/n 21/m'", "S .1 .2 .25", cell="5 6 7 90 90 90"), "S4"),
    ],
)
def test_cif(text, formula):
    assert read("a.cif", text).get_chemical_formula() == formula


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (cif(DIAMOND, "Si 0 0 0"), "origin"),
        (cif("_space_group_IT_number 14", "S .1 .2 .3", cell="5 6 7 90 99 90"), "origin or axes"),
        (cif("_symmetry_space_group_name_H-M 'Q 9'"), "unknown"),
        (cif(FCC.replace("-3", "−3")), "unknown"),
        (cif(f"{FCC}\n_space_group_IT_number 221"), "its number"),
        (cif(FCC, cell="4 4 4 60 60 60"), "does not fit the cell"),
        (cif(f"{FCC}\n{operations('x,y,z')}"), "only the operation"),
        (cif(operations("x,y,z", "-x,-y,z", "-x,y,-z")), "do not form a group"),
        (cif("loop_\n_space_group_symop_magn_operation.xyz\nx,y,z,+1"), "magnetic"),
        (cif("_chemical_name_common rock salt"), "not valid CIF .line 8"),
        (cif(cell="5 5 5"), "cell is incomplete"),
        (cif(sites="Na1 0 0 0\nCl1 ? ? ?"), "Cl1 has no position"),
        (cif(sites="Na1 0 0 0\nCl1 0,5 0,5 0,5"), "'0,5', which is not a number"),
        (cif(sites="C1 0 0 0\nCA 0 0 0.3"), "could be Ca or C"),
        (cif(sites="Wat1 0 0 0"), "unknown element 'Wat1'"),
        (cif(FCC, "Na1 0 0 0\nK1 0 0.5 0.5"), "within 0.05 Å"),
        (cif(sites="Na1 0 0 0\nNa2 1 0 0"), "within 0.05 Å"),
        (with_column("attached_hydrogens", 0, 1), "hydrogens with no positions"),
    ],
)
def test_an_unclear_cif_is_refused(text, cause):
    assert_refused("a.cif", text, cause)


@pytest.mark.parametrize("number", [2, 15, 62, 70, 88, 141, 152, 167, 194, 205, 216, 230])
def test_a_general_site_has_the_images_that_ase_finds(number):
    group = gemmi.SpaceGroup(number)
    cell = {"hexagonal": "20 20 25 90 90 120", "trigonal": "20 20 25 90 90 120"}.get(group.crystal_system_str())
    cell = cell or "20 20 20 90 90 90"
    atoms = read("a.cif", cif(f"_space_group_name_H-M_alt '{group.xhm()}'", "C .031 .117 .283", cell=cell))
    expected = crystal("C", [(0.031, 0.117, 0.283)], spacegroup=number, cellpar=[*map(float, cell.split())])
    assert_close(*(sorted(one.get_scaled_positions().round(6).tolist()) for one in (atoms, expected)))


@pytest.mark.parametrize(
    ("group", "sites", "cell", "count"),
    [
        ("P 63/m m c", "Co .333 .667 .25", "2.507 2.507 4.069 90 90 120", 2),
        ("P 63/m m c", "Co .33 .67 .25", "2.507 2.5071 4.069 90 90.01 119.99", 2),
        ("P 63/m m c", "Mg .3333 .6667 .0629\nZn .8305 .6609 .25", "5.22 5.22 8.57 90 90 120", 10),
        ("P 31 2 1", "Se .225 0 .333", "4.37 4.37 4.96 90 90 120", 3),
        ("R -3 c", "Al .333 .667 .019\nO .306 0 .25", "4.76 4.76 12.99 90 90 120", 30),
        ("F d -3 m :2", "Si .12 .13 .125", "5.43 5.43 5.431 90 90 90", 8),
    ],
)
def test_rounded_numbers_give_the_stated_symmetry_exactly(group, sites, cell, count):
    stated = gemmi.SpaceGroup(group)
    for symmetry in (f"_space_group_name_H-M_alt '{group}'", operations(*(op.triplet() for op in stated.operations()))):
        atoms = read("a.cif", cif(symmetry, sites, cell=cell))
        found = spglib.get_symmetry_dataset((atoms.cell.array, atoms.get_scaled_positions(), atoms.numbers), 1e-9)
        assert (len(atoms), found.number) == (count, stated.number)
        assert_close(atoms.cell.cellpar(), [*map(float, cell.split())], 2e-4)
        assert abs(atoms.get_scaled_positions()[0] - np.array(sites.split()[1:4], dtype=float)).max() < 0.006


def test_deuterium_in_a_cif():
    assert_close(read("a.cif", with_column("type_symbol", "Li", "D")).get_masses(), [6.94] * 4 + [D] * 4)


def test_a_cif_without_a_cell_is_a_molecule():
    ase.io.write("a.cif", molecule("H2O"))
    (atoms,) = read_structures("a.cif")
    assert not atoms.pbc.any()
    assert_close(atoms.positions, molecule("H2O").positions)


def test_a_bad_block_costs_only_itself():
    text = with_column("occupancy", 1, 0.5).replace("data_x", "data_y") + cif(FCC)
    bad, good = read_entries(saved("a.cif", text))
    assert isinstance(bad, InputError)
    assert len(good) == 8


def test_mmcif():
    text = gemmi.read_pdb_string(PDB_SALT).make_mmcif_document().as_string()
    assert read("a.cif", text).get_chemical_formula() == "Cl4Na4"


def test_the_cell_of_a_pdb_holds_for_all_its_models():
    cell, *rows, _ = PDB_SALT.replace("F m -3 m", "P 1     ").splitlines(keepends=True)
    models = "".join(f"MODEL     {number:4}\n{''.join(rows)}ENDMDL\n" for number in (1, 2))
    frames = list(read_structures(saved("a.pdb", f"{cell}{models}END\n")))
    assert [(len(atoms), atoms.pbc.all()) for atoms in frames] == [(2, True)] * 2


def test_a_trajectory_of_cp2k():
    frames = list(read_structures(saved("a.pdb", program_file("cp2k.pdb"))))
    assert [atoms.positions[1, 0] for atoms in frames] == [3.741, 3.742]
    assert_close(frames[1].cell.cellpar(), [6, 7, 8, 90, 90, 80])


def test_a_pdb_of_ipi_has_its_units_in_the_title():
    title = "TITLE   Step: 0 Bead: 0 positions{atomic_unit} cell{atomic_unit}\n"
    atoms = read("a.pdb", title + PDB_SALT.replace("F m -3 m", "P 1     "))
    assert_close([atoms.cell[0, 0], atoms.positions[1, 0]], np.array([5.64, 2.82]) * 0.529177)


def test_origx_does_not_move_the_atoms_against_the_cell():
    origx = "ORIGX1      2.000000  0.000000  0.000000        0.00000\n"
    assert read("a.pdb", origx + PDB_SALT) == read("b.pdb", PDB_SALT)


def test_names_isotopes_and_charges_in_a_pdb():
    text = (
        "ATOM      1  CA  GLY A   1       0.000   0.000   0.000  1.00  0.00\n"
        "ATOM      2 1HA  GLY A   1       1.000   0.000   0.000  1.00  0.00\n"
        "HETATM    3 CA    CA A   2       3.000   0.000   0.000  1.00  0.00\n"
        "HETATM    4  D1  DOD A   3       5.000   0.000   0.000  1.00  0.00           D\n"
        "HETATM    5 MG    MG A   4       7.000   0.000   0.000  1.00  0.00          MG2+\n"
    )
    atoms = read("a.pdb", text)
    assert (str(atoms.symbols), atoms.info["charge"]) == ("CHCaHMg", 2)
    assert_close(atoms.get_masses()[3], D)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("F m -3 m", "F d -3 m", "two origins"),
        ("F m -3 m", "P 63 m c", "does not fit"),
        ("CRYST1", " CRYST1", "column 1"),
        (
            PDB_SALT.split("\n")[2][12:],
            "CA   LIG A   2       2.820   2.820   2.820",
            "no element",
        ),
        ("END", "".join(f"MTRIX{n}   1  0.500000  0.500000  0.500000        1.00000\n" for n in "123"), "MTRIX"),
    ],
)
def test_an_unclear_pdb_is_refused(old, new, cause):
    assert_refused("a.pdb", changed(PDB_SALT, old, new), cause)
