"""`tripet elastic`, `phonons` and `neb`: their tables and files, bad structures, and resuming."""

import csv
import signal
from dataclasses import replace
from pathlib import Path

import ase.io
import numpy as np
import pytest
import torch
from ase.build import bulk, molecule
from hops import adatom_hop

from tripet.bench import jobs
from tripet.engine.potential import Potential
from tripet.runs import opening

DEMO = "--model demo --precision auto"
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def rows(name="out.csv"):
    with Path(name).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def files():
    return sorted(path.name for path in Path("out-files").iterdir())


@pytest.fixture
def shelf():
    Path("shelf").mkdir()
    for name, atoms in {"a.cif": bulk("Cu"), "b.xyz": molecule("CO"), "d.cif": bulk("Au"), "e.cif": bulk("Ni")}.items():
        atoms.write(f"shelf/{name}")
    Path("shelf/c.cif").write_text("data_x\n_a '")


@pytest.fixture
def with_workers(monkeypatch):
    monkeypatch.setattr(opening, "worker_count", lambda *_: 1)


@pytest.mark.parametrize("device", DEVICES)
def test_each_structure_has_a_row_and_a_bad_one_costs_only_itself(cli, shelf, device):
    outcome = cli(f"elastic shelf {DEMO} --device {device} -o out.csv", 2)
    copper, gas, torn, gold, nickel = table = rows()
    assert [row["source_index"] for row in table] == list("01234") and "computed 2 of 5; 3 failed" in outcome.out
    assert "molecule" in gas["error"] and "c.cif" in torn["error"] and "Au" in gold["error"] and not gold["C11_GPa"]
    for row in (copper, nickel):
        # A CIF's primitive cell lies askew, and the table has the cube's axes.
        assert (row["converged"], row["stable"], row["C14_GPa"], row["error"]) == ("True", "True", "0.0", "")
        assert float(row["C11_GPa"]) == float(row["C33_GPa"]) > float(row["C12_GPa"])
    assert files() == ["0-a.relaxed.xyz", "4-e.relaxed.xyz"]
    assert ase.io.read("out-files/0-a.relaxed.xyz").cell.lengths()[0] == pytest.approx(float(copper["a_A"]))


def test_a_relaxation_that_has_not_converged_has_a_row_without_numbers(cli, shelf):
    cli(f"elastic shelf/a.cif {DEMO} --steps 1 -o out.csv", 1)
    (row,) = rows()
    assert row["converged"] == "False" and "has not converged" in row["error"]
    assert not any([*row.values()][[*row].index("error") + 1 :])


def test_a_stopped_or_killed_run_resumes_with_every_row_once(cli, refused, monkeypatch):
    ase.io.write("in.xyz", [bulk("Cu", a=a) for a in (3.6, 3.61, 3.62, 3.63)])
    command, compute = f"elastic in.xyz {DEMO} --fmax 0.1 -o out.csv", Potential.compute
    monkeypatch.setattr(Potential, "batch_atoms", 6)
    monkeypatch.setattr("tripet.properties.elastic.Elastic.chunk_atoms", 1)
    cli(command)
    whole = Path("out.csv").read_text()
    refused(command, "out.csv exists")

    def interrupted(*arguments):
        if len(rows()) == 1:
            signal.raise_signal(signal.SIGTERM)
        return compute(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Potential, "compute", interrupted)
        cli(f"{command} --overwrite", 143)
    saved = Path("out.csv").read_text()
    assert 1 <= len(rows()) == len(files()) < 4
    Path("out.csv").write_text(saved + "my notes\n")
    refused(f"{command} --resume", "would be lost")
    # A kill leaves rows after the last save, of which the last may be half written.
    Path("out.csv").write_text(whole[:-20])
    refused(f"{command} --resume --strain 0.01", "its strain was 0.005")
    cli(f"{command} --resume")
    assert Path("out.csv").read_text() == whole and len(files()) == 4


def test_overwriting_removes_only_an_earlier_runs_files_and_only_once_something_is_computed(cli, refused, shelf):
    cli(f"elastic shelf/a.cif {DEMO} -o out.csv")
    Path("out-files/1-notes.txt").write_text("mine")
    cli(f"elastic shelf/b.xyz {DEMO} -o out.csv --overwrite", 2)
    assert rows()[0]["formula"] == "Cu"
    cli(f"elastic shelf/e.cif {DEMO} -o out.csv --overwrite")
    assert files() == ["0-e.relaxed.xyz", "1-notes.txt"]
    refused("elastic shelf -o out.xyz", "must end in .csv")
    refused("elastic out-files -o out.csv --overwrite", "holds an input")


@pytest.mark.parametrize("device", DEVICES)
def test_phonons_give_bands_states_thermal_properties_a_plot_and_phonopys_file(cli, with_workers, device):
    phonopy = pytest.importorskip("phonopy")
    ase.io.write("in.xyz", [bulk("Cu"), bulk("Cu", "sc", a=2.4)])
    options = "--supercell-length 7 --mesh-length 30 --temperature 1000"
    cli(f"phonons in.xyz {DEMO} --device {device} {options} -o out.csv --no-plot")
    copper, cubic = rows()
    assert (copper["imaginary"], copper["supercell"], cubic["imaginary"]) == ("False", "2x2x2", "True")
    assert float(copper["heat_capacity_kB_per_atom"]) == pytest.approx(3, abs=0.03) and not cubic["temperature_K"]
    states = np.loadtxt("out-files/0-in.dos.csv", delimiter=",", skiprows=1)
    assert np.trapezoid(states[:, 1], states[:, 0]) == pytest.approx(3, abs=0.01)
    mean = np.trapezoid(states[:, 1] * states[:, 0], states[:, 0]) * 4.1357e-3
    assert float(copper["zero_point_eV_per_atom"]) == pytest.approx(mean / 2, rel=0.01)
    at_x = next(row for row in rows("out-files/0-in.bands.csv") if row["label"] == "X")
    loaded = phonopy.load("out-files/0-in.phonopy.yaml").run_qpoints([[0.5, 0, 0.5]]).frequencies[0]
    assert [float(at_x[f"band_{band}_THz"]) for band in "123"] == pytest.approx(loaded, abs=1e-3)
    assert "1-in.thermal.csv" not in files() and "0-in.plot.png" not in files()
    cli(f"phonons in.xyz {DEMO} --device {device} {options} -o out.csv --resume")
    assert Path("out-files/0-in.plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("device", DEVICES)
def test_bands_are_paired_in_order(cli, refused, device):
    initial, final = adatom_hop("Cu")
    ase.io.write("a.xyz", [initial, initial])
    ase.io.write("b.xyz", [adatom_hop("Pt")[1], final])
    refused("neb a.xyz b.xyz@0 -o out.csv", "2 initial and 1 final")
    cli(f"neb a.xyz b.xyz {DEMO} --device {device} --images 3 --fmax 0.1 -o out.csv", 2)
    (unlike, hop), images = rows(), ase.io.read("out-files/1-a.images.xyz", ":")
    assert "different atoms" in unlike["error"] and (hop["final_file"], hop["final_frame"]) == ("b.xyz", "1")
    assert float(hop["barrier_eV"]) == images[1].get_potential_energy() - images[0].get_potential_energy() > 0.2
    assert files() == ["1-a.images.xyz", "1-a.plot.png"] and len(images[1].constraints[0].index) == 6


def test_the_jobs_are_timed_beside_their_floors(monkeypatch):
    small = replace(jobs.JOBS["elastic"], count=2, structures=lambda count: [bulk("Cu")] * count)
    monkeypatch.setitem(jobs.JOBS, "elastic", small)
    model = {"version": None, "variants": {}, "device": "cpu"}
    (row,) = jobs.run_job("elastic", model, torch.device("cpu"), with_peer=False)
    # The one atom has nowhere to go, so each strain takes one call.
    assert row["converged"] == 2 and 13 < row["calls"] < 30 and row["floor_s"] > 0


def test_the_screening_table_has_lattices_failures_and_formation_energies(cli, refused, shelf):
    bulk("CuNi", "cesiumchloride", 2.8).write("shelf/f.cif")
    ase.io.write("pure.xyz", [bulk("Cu", "sc", a=2.4), bulk("Cu"), bulk("Ni")])
    command = f"relax shelf {DEMO} --cell --fmax 0.01 -o out.xyz"
    cli(command, 2)
    assert "lacks C, O" in cli(f"{command} --resume --table t.csv --references pure.xyz", 2).err
    copper, gas, torn, gold, nickel, alloy = table = rows("t.csv")
    assert [row["source_index"] for row in table] == list("012345") and not copper["error"]
    assert "--cell needs" in gas["error"] and torn["source_file"] == "shelf/c.cif" and "Au" in gold["error"]
    assert float(copper["alpha_deg"]) == pytest.approx(60) and not gold["a_A"]
    assert float(alloy["a_A"]) ** 3 == pytest.approx(float(alloy["volume_A3"]))
    pure, mixed = (float(copper["energy_eV"]) + float(nickel["energy_eV"])) / 2, float(alloy["energy_per_atom_eV"])
    # A CIF's cell is turned, and PET's energy depends a little on that.
    formation = [float(row["formation_energy_per_atom_eV"]) for row in (copper, alloy)]
    assert formation == pytest.approx([0, mixed - pure], abs=0.003)
    refused(f"eval shelf/a.cif {DEMO} -o o.xyz --table o.csv --references shelf/f.cif", "has one element, unlike CuNi")
    refused("eval shelf/a.cif -o o.xyz --references pure.xyz", "needs --table")
