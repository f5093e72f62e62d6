import subprocess
import sys
import tracemalloc
from pathlib import Path

import ase.io
import numpy as np
import pytest
from ase import Atoms
from ase.calculators.singlepoint import SinglePointCalculator
from oracle import assert_same, structure
from toy import Toy

from tripet.engine.potential import Potential


def assert_computed(name, frames, calculator):
    written = ase.io.read(name, ":")
    assert written == frames
    for atoms, result in zip(written, calculator.potential.evaluate(frames), strict=True):
        assert_same(result, {"stress": None} | atoms.calc.results, 1e-10)


def test_every_frame_is_computed_in_order(cli, mixture, calculator):
    frames = [*mixture * 3, Atoms(), structure("alloy_32") * (3, 3, 1), mixture[0]]
    ase.io.write("in.traj", frames)
    assert "computed 33 of 33" in cli("eval in.traj -o out.xyz").out
    assert_computed("out.xyz", frames, calculator)


def test_labels_are_kept_beside_ours_however_often_a_file_goes_through(cli, crystal):
    crystal.info |= {"config_type": "[bold]a b", "input_energy": 7.0}
    crystal.calc = SinglePointCalculator(crystal, energy=-3.0, forces=np.ones((11, 3)), magmoms=np.arange(11.0))
    ase.io.write("in.xyz", crystal)
    cli("eval in.xyz -o once.xyz")
    cli("eval once.xyz -o twice.xyz")
    once, twice = ase.io.read("once.xyz"), ase.io.read("twice.xyz")
    assert set(twice.calc.results) == {"energy", "energies", "forces", "stress"}
    for atoms in (once, twice):
        assert [atoms.info[key] for key in ("config_type", "input_energy", "input_input_energy")] == [
            "[bold]a b",
            7,
            -3,
        ]
        np.testing.assert_array_equal(atoms.arrays["input_forces"], 1)
        np.testing.assert_array_equal(atoms.arrays["input_magmoms"], np.arange(11))
    np.testing.assert_array_equal(twice.arrays["input_input_forces"], once.get_forces())


def test_bad_structures_are_reported_and_the_rest_computed(cli, mixture, calculator):
    bad = [Atoms("U"), Atoms("H2"), Atoms("H", [[np.nan, 0, 0]])]
    ase.io.write("in.xyz", [mixture[0], bad[0], mixture[1], *bad[1:]])
    Path("in.xyz").write_text(Path("in.xyz").read_text() + "1\n\nH 0 zero 0\n")
    ase.io.write("in.xyz", mixture[2], append=True)
    Path("in.xyz").write_text(Path("in.xyz").read_text() + "3\n\nH 0 0 0\n")
    lines = cli("eval in.xyz -o out.xyz", 2).err.splitlines()
    causes = {1: "lacks U", 3: "within 0.05 Å", 4: "not finite", 5: "'zero'", 7: "file ends"}
    for line, (index, cause) in zip(lines, causes.items(), strict=True):
        assert f"structure {index}: " in line
        assert cause in line
    assert_computed("out.xyz", mixture[:3], calculator)
    assert [atoms.info["source_index"] for atoms in ase.io.read("out.xyz", ":")] == [0, 2, 6]
    cli("eval in.xyz -o out.xyz --resume", 2)


def test_a_longer_file_takes_no_more_memory(cli, monkeypatch, calculator):
    # Without the network, whose memory and time would hide those of the file.
    monkeypatch.setattr(Potential, "compute", Toy().compute)
    monkeypatch.setattr("tripet.runs.opening._load", lambda *_, **__: calculator.potential)
    ase.io.write("one.xyz", structure("water_24"))
    peaks = []
    for frames in (1, 300, 900):
        Path("in.xyz").write_text(Path("one.xyz").read_text() * frames)
        tracemalloc.start()
        cli("eval in.xyz -o out.xyz --overwrite")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.5 * peaks[1]


@pytest.mark.parametrize("command", ["eval", "relax", "md"])
def test_help_does_not_wait_for_torch_or_ase(command):
    run = subprocess.run([sys.executable, "-X", "importtime", "-m", "tripet", command, "-h"], capture_output=True)
    assert b"--resume" in run.stdout
    assert not {b"torch", b"ase"} & set(run.stderr.split())


@pytest.mark.parametrize("command", ["eval", "relax --fmax 99", "md --ensemble nve --steps 3"])
def test_a_terminal_gets_a_progress_bar(cli, crystal, monkeypatch, command):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    run = cli(f"{command} crystal.xyz -o [red].xyz")
    assert ("ns/day" if command.startswith("md") else "1/1") in run.err
    assert "[red].xyz" in run.out


@pytest.mark.parametrize(
    "command",
    [
        "eval mixture.xyz",
        "relax mixture.xyz --fmax 3 --table out.csv",
        "md mixture.xyz --each-frame --ensemble nve --steps 3 --interval 1",
    ],
)
def test_workers_write_what_one_process_does(cli, mixture, monkeypatch, command):
    monkeypatch.setattr("tripet.runs.batches.CHUNK_ATOMS", 20)
    cli(f"{command} -o out.xyz")
    alone = {path: path.read_bytes() for path in Path().iterdir()}
    module = "trajectories" if command.startswith("md") else "opening"
    monkeypatch.setattr(f"tripet.runs.{module}.worker_count", lambda *_: 2)
    cli(f"{command} -o out.xyz --overwrite")
    assert {path: path.read_bytes() for path in Path().iterdir()} == alone
