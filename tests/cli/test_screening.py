"""Many inputs, the table, and exported files."""

import csv
import os
import shlex
import signal
import tracemalloc
from pathlib import Path

import ase.io
import numpy as np
import pytest
from ase.build import bulk
from ase.constraints import FixAtoms, FixCartesian, FixedLine, FixedPlane, FixScaled
from oracle import structure
from toy import Toy

from tripet.engine.potential import Potential
from tripet.files.reading.inputs import Inputs
from tripet.files.reading.structures import read_structure


def origins(name):
    return [(atoms.info["source_file"], atoms.info["source_frame"]) for atoms in ase.io.read(name, ":")]


def rows(name):
    with Path(name).open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def shelf():
    Path("shelf/inner").mkdir(parents=True)
    for number in (1, 2, 10):
        bulk("C", a=3.5 + number / 50).write(f"shelf/c{number}.cif")
    bulk("C").write("shelf/POSCAR")
    for name, text in {"c3.cif": "data_x\n_a '", "c4.xyz": "", "notes.txt": "", "._c1.cif": "\0"}.items():
        Path("shelf", name).write_text(text)
    return [f"shelf/{name}" for name in ("POSCAR", "c1.cif", "c2.cif", "c10.cif")]


def test_files_and_folders_run_as_one_and_a_bad_file_costs_only_itself(cli, shelf, mixture):
    note, first, second = cli("eval mixture.xyz@1:3 shelf mixture.xyz@-1 -o out.xyz", 2).err.splitlines()
    assert "shelf/inner, shelf/notes.txt" in note and "shelf/c3.cif" in first and "c4.xyz: it is empty" in second
    expected = [("mixture.xyz", 1), ("mixture.xyz", 2), *((name, 0) for name in shelf), ("mixture.xyz", 9)]
    assert origins("out.xyz") == expected
    assert ase.io.read("out.xyz", ":2") == mixture[1:3]


@pytest.mark.parametrize("index", ["0", "-1", "-3", ":", "2:", ":-7", "-4:-1:2", "::3", "7:99"])
def test_frames_are_picked_as_ase_picks_them(mixture, index):
    expected, inputs = ase.io.read(f"mixture.xyz@{index}"), Inputs([f"mixture.xyz@{index}"])
    picked = [mixture[origin.source_frame] for origin, _ in inputs]
    assert picked == (expected if ":" in index else [expected]) and inputs.count() == len(picked)


def test_a_selection_hides_no_break_in_its_file(cli, mixture):
    ase.io.write("a@1", mixture[:3], "extxyz")
    assert Inputs(["a@1"]).is_one_whole_file
    Path("torn.xyz").write_text(Path("a@1").read_text() + "oops\n" + Path("a@1").read_text())
    assert "nothing after this was read" in cli("eval torn.xyz@::2 -o out.xyz", 2).err
    cli("eval torn.xyz@:3 -o out.xyz --overwrite")


def test_md_starts_from_the_frame_that_is_picked(cli, mixture):
    cli("md mixture.xyz@3 --ensemble nve --steps 0 -o out.xyz")
    assert ase.io.read("out.xyz") == mixture[3]


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("eval mixture.xyz@10", "none of the frames"),
        ("eval mixture.xyz@::-1", "must be 1 or more"),
        ("eval mixture.xyz missing.cif", "missing.cif is not a file"),
        ("eval shelf/inner", "has no file"),
        ("md shelf --ensemble nve --steps 1", "is a folder"),
        ("eval shelf --export shelf --overwrite", "holds an input"),
        ("eval mixture.xyz --export shelf", "shelf exists"),
        ("eval mixture.xyz --export shelf/POSCAR", "it is a file"),
        ("eval mixture.xyz --export-format cif", "needs --export"),
        ("eval mixture.xyz --table out.txt", "must end in .csv"),
    ],
)
def test_refusals(refused, shelf, mixture, command, cause):
    refused(f"{command} -o out.xyz", cause)
    assert not Path("out.xyz").exists()


def test_a_folder_resumes_with_the_output_in_it_but_no_input_is_overwritten(cli, refused, shelf, monkeypatch):
    command, compute, calls = "relax shelf --cell --steps 12 -o shelf/out.xyz --table t.csv", Potential.compute, []
    cli(command, 2)
    whole = [Path(name).read_bytes() for name in ("shelf/out.xyz", "t.csv")]
    Path("t.csv").write_text("an older run's table")

    def interrupted(*arguments):
        calls.append(None)
        if len(calls) == 2:
            signal.raise_signal(signal.SIGTERM)
        return compute(*arguments)

    monkeypatch.setattr(Potential, "compute", interrupted)
    cli(f"{command} --overwrite", 143)
    cli(f"{command} --resume", 2)
    assert [Path(name).read_bytes() for name in ("shelf/out.xyz", "t.csv")] == whole
    bulk("C").write("shelf/new.xyz")
    assert "its input was" in cli(f"{command} --resume", 2).err
    refused("eval shelf -o shelf/new.xyz --overwrite", "is an input")


@pytest.mark.parametrize("name", ["t.csv", "best/0-c1.cif"])
def test_resuming_never_replaces_a_table_or_an_export_that_was_edited(cli, shelf, name):
    command, path = "eval shelf/c1.cif -o out.xyz --table t.csv --export best", Path(name)
    cli(command)
    cli(f"{command} --resume")
    made = path.read_text()
    path.write_text(f"{made}# my notes")
    assert f"{name} holds something else" in cli(f"{command} --resume", 2).err
    assert path.read_text() == f"{made}# my notes"
    cli(f"{command} --overwrite")
    assert path.read_text() == made


def test_a_broken_link_in_a_folder_is_a_bad_file(cli):
    Path("links").mkdir()
    bulk("C").write("links/a.cif")
    Path("links/b.cif").symlink_to("moved.cif")
    for _ in range(2):
        outcome = cli("eval links -o out.xyz --resume", 2)
        assert "computed 1 of 2; 1 failed" in outcome.out and "passed over" not in outcome.err


def test_the_table_has_a_row_for_each_structure(cli, shelf, mixture):
    cli("relax shelf/c1.cif mixture.xyz@0 --steps 0 -o out.xyz --table out.csv", 1)
    (diamond, molecule), frames = rows("out.csv"), ase.io.read("out.xyz", ":")
    assert float(diamond["energy_per_atom_eV"]) == frames[0].get_potential_energy() / 2
    assert float(diamond["volume_A3"]) == pytest.approx(3.52**3 / 4)
    names = ("source_file", "source_index", "formula", "space_group", "converged", "energy_uncertainty_eV")
    assert [diamond[name] for name in names] == ["shelf/c1.cif", "0", "C2", "Fd-3m (227)", "True", ""]
    assert [molecule[name] for name in names] == ["mixture.xyz", "1", frames[1].get_chemical_formula(), "", "False", ""]


def test_file_names_stay_text(cli):
    names = ["=1+1.cif", "@a.cif", "+a.cif", "a \"b\", 'c' [d]=\\;é%s.cif", os.fsdecode(b"\xff.cif")]
    names += ["_JSON a.cif", "007"]
    bulk("C").write("c.cif")
    for name in names[:-1]:
        Path(name).write_text(Path("c.cif").read_text())
    ase.io.write("007", bulk("C"), "lammps-data", masses=True)
    cli("eval " + " ".join(map(shlex.quote, names)) + " -o out.xyz --table out.csv --export 'a@1'")
    expected = ["./=1+1.cif", "./@a.cif", "./+a.cif", names[3], "\ufffd.cif", "_JSON a.cif", "./007"]
    assert [row["source_file"] for row in rows("out.csv")] == [name for name, _ in origins("out.xyz")] == expected
    assert len(list(Path("a@1").iterdir())) == len(names)


@pytest.mark.parametrize(("kind", "suffix"), [("cif", "cif"), ("poscar", "vasp")])
def test_exported_files_hold_the_same_structures(cli, calculator, kind, suffix):
    frames = [structure("chno_periodic"), structure("left_handed"), structure("slab_ttf_zero_c")]
    frames[0].constraints = FixAtoms([1])
    ase.io.write("in.xyz", frames)
    assert "structure 2 was not exported" in cli(f"eval in.xyz -o o.xyz --export new --export-format {kind}", 2).err
    assert sorted(path.name for path in Path("new").iterdir()) == [f"0-in.{suffix}", f"1-in.{suffix}"]
    for index, atoms in enumerate(ase.io.read("in.xyz", ":2")):
        exported = read_structure(f"new/{index}-in.{suffix}")
        # Turned back, which cannot undo a mirror image.
        exported.set_cell(atoms.cell.array * atoms.cell.handedness, scale_atoms=True)
        first, second = calculator.potential.evaluate([atoms, exported])
        assert first.energy == pytest.approx(second.energy, abs=1e-8)
        assert len(exported.constraints) == (kind == "poscar" and index == 0)


def test_a_poscar_keeps_all_that_selective_dynamics_can_express(cli):
    slab = bulk("C", "hcp", a=2.5, c=4).repeat((1, 1, 4))
    slab.symbols = "OCHCNCOH"
    slab.constraints = [
        *(FixAtoms([0]), FixCartesian(1, [0, 0, 1]), FixCartesian(2, [1, 1, 0]), FixScaled(3, [1, 0, 0])),
        *(FixedLine(4, slab.cell[1]), FixedPlane(5, [0, 1, 0]), FixScaled(1, [0, 1, 0])),
    ]
    askew = slab.copy()
    askew.constraints = FixCartesian(6, [1, 0, 0])
    ase.io.write("in.traj", [slab, askew])
    run = cli("eval in.traj -o out.xyz --export new --export-format poscar", 2)
    assert "structure 1 was not exported: atom 6 is free" in run.err and not Path("new/1-in.vasp").exists()
    rows = sorted(map(str.split, Path("new/0-in.vasp").read_text().splitlines()[9:17]), key=lambda row: float(row[2]))
    assert ["".join(row[3:]) for row in rows] == ["FFF", "TFF", "FFT", "FTT", "FTF", "TFT", "TTT", "TTT"]


def test_exports_of_two_runs_are_never_mixed(cli, refused):
    frames = [bulk("C", a=a) for a in np.linspace(3.5, 3.6, 3)]
    ase.io.write("in.xyz", frames)
    cli("eval in.xyz -o out.xyz --export new")
    Path("new/mine.cif").write_text("mine")
    before = {path: path.read_bytes() for path in Path().rglob("*.*")}
    refused("eval in.xyz@:2 -o out.xyz --export new --overwrite", "left among the new ones: new/2-in.cif")
    refused("eval in.xyz -o out.xyz --export new --export-format poscar --overwrite", "new/0-in.cif and 2 more")
    assert {path: path.read_bytes() for path in Path().rglob("*.*")} == before
    frames[1].symbols = "U2"
    ase.io.write("in.xyz", frames)
    cli("eval in.xyz -o out.xyz --export new --overwrite", 2)
    assert sorted(path.name for path in Path("new").iterdir()) == ["0-in.cif", "2-in.cif", "mine.cif"]
    cli("eval in.xyz -o out.xyz --export new --export-format poscar --resume", 2)
    assert len(list(Path("new").iterdir())) == 5


def test_a_folder_of_2000_cifs_takes_about_the_memory_of_one_of_200(cli, monkeypatch, calculator):
    # Without the network, whose memory and time would hide those of the files.
    monkeypatch.setattr(Potential, "compute", Toy().compute)
    monkeypatch.setattr("tripet.runs.opening._load", lambda *_, **__: calculator.potential)
    bulk("C", cubic=True).write("one.cif")
    peaks = []
    for count in (1, 200, 2000):
        Path(str(count)).mkdir()
        for index in range(count):
            os.link("one.cif", f"{count}/{index}.cif")
        tracemalloc.start()
        assert f"computed {count} of" in cli(f"eval {count} -o {count}.xyz").out
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    # Only the list of names grows.
    assert peaks[2] - peaks[1] < 1800 * 600
