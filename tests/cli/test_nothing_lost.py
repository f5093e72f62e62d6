import json
import shutil
import signal
import time
from pathlib import Path

import ase.io
import numpy as np
import pytest
from ase import Atoms
from oracle import checkpoint_path, structure

from tripet.engine.potential import Potential
from tripet.files.restarts.output import Destination, Stream
from tripet.files.restarts.restart import OUTPUT

NPT = "md crystal.xyz --ensemble npt --temperature 300 --interval 2"
COMMANDS = {"eval": "eval many.xyz", "relax": "relax many.xyz --fmax 1.5", "md": f"{NPT} --steps 12"}


@pytest.fixture
def inputs(crystal, monkeypatch):
    """With batches so small that a few structures take several rounds."""
    monkeypatch.setattr("tripet.Potential.batch_atoms", 12)
    ase.io.write("many.xyz", [structure("molecule"), structure("dimer"), crystal, structure("dimer"), crystal])


def contents():
    return {path.name: path.read_bytes() for path in Path().iterdir()}


def saved_step():
    restart = Path("out.xyz.restart")
    return (json.loads(restart.read_text())["state"] or {"step": 0})["step"] if restart.exists() else 0


def assert_same_bytes(name="whole.xyz"):
    assert Path("out.xyz").read_bytes() == Path(name).read_bytes()


@pytest.mark.parametrize("command", COMMANDS.values())
def test_existing_files_are_safe(cli, refused, inputs, command):
    source = command.split()[1]
    Path("out.xyz").write_text("precious")
    Path("link.xyz").symlink_to(source)
    before = contents()
    refused(f"{command} -o out.xyz", "--overwrite")
    refused(f"{command} -o out.xyz --resume", "restart is missing")
    refused(f"{command} -o out.xyz --overwrite --variant none", "no target")
    refused(f"{command} -o {source} --overwrite", "is an input")
    refused(f"{command} -o link.xyz --overwrite", "is an input")
    refused(f"{command} -o out.cif", "must end in .xyz")
    refused(f"{command} -o nowhere/out.xyz", "no folder")
    assert contents() == before
    cli(f"{command} -o out.xyz --overwrite")
    finished = contents()
    cli(f"{command} -o out.xyz --resume")
    assert contents() == finished
    assert b"precious" not in finished["out.xyz"]


def test_a_run_that_computes_nothing_overwrites_nothing(refused):
    ase.io.write("in.xyz", Atoms("U"))
    Path("out.xyz").write_text("precious")
    refused("eval in.xyz -o out.xyz --overwrite --save-every 0", "lacks U")
    assert Path("out.xyz").read_text() == "precious"


@pytest.mark.parametrize("first", ["", "--replicas 3", "--replicas 11"])
def test_no_run_takes_the_restart_file_of_one_with_other_replicas(cli, refused, monkeypatch, calculator, first):
    monkeypatch.setattr("tripet.runs.opening._load", lambda *_, **__: calculator.potential)
    ase.io.write("in.xyz", [structure("dimer")] * 2)
    md = "md in.xyz --ensemble nvt --temperature 300 --steps 1 -o 'o[u]t.xyz'"
    cli(f"{md} {first}")
    before = contents()
    others = [f"{md} {count}" for count in ("", "--replicas 2", "--each-frame", "--replicas 10") if count != first]
    if first == "--replicas 3":
        others.pop()
    for command in others + ["eval in.xyz -o 'o[u]t.xyz'"] * bool(first):
        for flag in ("", "--resume", "--overwrite"):
            refused(f"{command} {flag}", "o[u]t")
            assert contents() == before
    cli(f"{md} {first} --resume")
    assert contents() == before
    Path("o[u]t.xyz.restart").unlink()
    refused(f"{others[0]} --overwrite", "left among the new ones")


def test_overwriting_takes_more_replicas_but_no_other_runs_files(cli, refused, crystal):
    md = "md crystal.xyz --ensemble nve --steps 0"
    cli(f"{md} -o out-3.xyz")
    shutil.copy("crystal.xyz", "out-300.xyz")
    cli(f"{md} -o out.xyz --replicas 2")
    cli(f"{md} -o out.xyz --replicas 3 --overwrite")
    before = contents()
    refused(f"{md} -o out.xyz --replicas 2", "left among the new ones: out-2.xyz")
    refused(f"{md} -o out.xyz --replicas 4 --overwrite", "out-3.xyz is another run's output")
    assert contents() == before


def test_runs_with_other_replicas_cannot_start_together(refused, crystal):
    with Destination(Path("out.xyz"), [], False, False, 1).open({}, {"0": Stream(Path("out-0.xyz"), None)}):
        refused("md crystal.xyz --ensemble nve --steps 0 -o out.xyz", "out-0.xyz")


def test_two_runs_cannot_share_an_output(refused, crystal):
    with Destination(Path("out.xyz"), [], False, False, 1).open({}, {OUTPUT: Stream(Path("out.xyz"), None)}):
        refused("eval crystal.xyz -o out.xyz --resume", "another run")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("command", COMMANDS.values())
def test_a_signal_saves_and_stops(cli, refused, inputs, monkeypatch, command, number):
    cli(f"{command} -o whole.xyz")
    calls, compute, handler = [], Potential.compute, signal.getsignal(number)

    def interrupt(self, system):
        calls.append(system)
        if len(calls) == 2:
            signal.raise_signal(number)
        return compute(self, system)

    monkeypatch.setattr(Potential, "compute", interrupt)
    assert "--resume" in cli(f"{command} -o out.xyz", 128 + number).err
    assert signal.getsignal(number) == handler
    refused(f"{command} -o out.xyz", "--resume")
    cli(f"{command} -o out.xyz --resume")
    for resumed, whole in zip(ase.io.read("out.xyz", ":"), ase.io.read("whole.xyz", ":"), strict=True):
        assert resumed.info.pop("source_file", None) == whole.info.pop("source_file", None)
        assert resumed.info == pytest.approx(whole.info, rel=0, abs=1e-10)
        np.testing.assert_allclose(resumed.positions, whole.positions, rtol=0, atol=1e-10)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("ensemble", ["nvt --replicas 2", "npt --thermostat csvr --barostat full"])
def test_twenty_kills_leave_no_trace(spawn, wait_for, crystal, ensemble, device):
    command = f"md crystal.xyz --ensemble {ensemble} --temperature 300 --interval 2 --device {device} --precision auto"
    random, files = np.random.default_rng(0), "-o {0}.xyz --log {0}.csv --log-interval 3 --resume".format
    for kill in range(20):
        before = saved_step()
        process = spawn(f"{command} --steps 1000000 {files('out')} --save-every {random.choice([0, 0.04])}")
        # Every fifth is killed while it starts.
        if kill % 5:
            wait_for(lambda before=before, process=process: saved_step() > before or not process.is_alive())
        time.sleep(random.uniform(0, 0.1))
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL
    steps = saved_step() + 5
    for process in [spawn(f"{command} --steps {steps} {files(name)}") for name in ("out", "whole")]:
        process.join()
        assert process.exitcode == 0
    whole = {name.replace("whole", "out"): data for name, data in contents().items() if name.startswith("whole")}
    assert len(whole) >= 3 and whole.items() <= contents().items()


@pytest.mark.parametrize("command", ["eval many.xyz", f"{NPT} --steps 12"])
def test_a_full_disk_leaves_whole_frames_and_can_be_resumed(spawn, inputs, command):
    def run(name, limit=-1):
        prelude = f"""
import resource, tripet
tripet.Potential.batch_atoms = 12
resource.setrlimit(resource.RLIMIT_FSIZE, ({limit}, -1))
sys.stderr = open("errors", "w", buffering=1)
"""
        process = spawn(f"{command} -o {name} --resume --save-every 0", prelude)
        process.join()
        return process.exitcode

    assert run("whole.xyz") == 0
    assert run("out.xyz", limit=Path("whole.xyz").stat().st_size - 100) == 2
    (line,) = Path("errors").read_text().splitlines()
    assert "cannot write out.xyz" in line
    assert "--resume" in line
    assert ase.io.read("out.xyz", ":") == ase.io.read("whole.xyz", ":-1")
    assert run("out.xyz") == 0
    assert_same_bytes()


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_failed_save_keeps_the_restart_file(cli, refused, crystal):
    cli(f"{NPT} --steps 3 -o out.xyz")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Path, "write_text", lambda path, text, encoding: Path("/dev/full").write_bytes(text.encode()))
        refused(f"{NPT} --steps 6 -o out.xyz --resume", "No space left")
    assert saved_step() == 3
    cli(f"{NPT} --steps 6 -o out.xyz --resume")
    cli(f"{NPT} --steps 6 -o whole.xyz")
    assert_same_bytes()


def test_only_the_same_run_is_resumed(cli, refused, crystal):
    cli(f"{NPT} --steps 4 -o out.xyz")
    resume, before = f"{NPT} --steps 6 -o out.xyz --resume", contents()
    refused(f"{resume} --timestep 1", "its timestep was 0.5, and is now 1.0")
    refused(f"{resume} --precision fp32", "its precision was fp64")
    refused(f"{resume} --model {checkpoint_path('grid')}", "its model was one with other weights")
    refused(f"{resume} --steps 3", "already at step 4")
    refused("eval crystal.xyz -o out.xyz --resume", "its command was md")
    assert contents() == before
    for name, old, new, cause in [
        ("crystal.xyz", b"C ", b"N ", "its input was different"),
        ("out.xyz", b"step=2", b"step=3", "was changed"),
        ("out.xyz.restart", b'"version": 3', b'"version": 99', "format 99"),
        ("out.xyz.restart", b"}", b"", "damaged"),
    ]:
        Path(name).write_bytes(before[name].replace(old, new))
        refused(resume, cause)
        Path(name).write_bytes(before[name])


def test_a_log_is_as_safe_as_the_frames(cli, refused, crystal):
    command = f"{NPT} -o out.xyz --log log.csv --log-interval 1 --resume --steps"
    cli(f"{command} 3")
    ours = Path("log.csv").read_text()
    Path("log.csv").write_text(ours + "# a note\n")
    refused(f"{command} 5", "not all from this run")
    Path("out.xyz").rename("whole.xyz")
    refused(f"{command} 5", "not all from this run")
    Path("log.csv").write_text(ours)
    cli(f"{command} 3")
    assert Path("log.csv").read_text() == ours
    Path("log.csv").unlink()
    cli(f"{command} 5")
    assert [line.split(",")[0] for line in Path("log.csv").read_text().splitlines()] == ["step", "4", "5"]


@pytest.mark.parametrize("command", COMMANDS.values())
def test_resuming_never_cuts_frames_that_others_added(cli, refused, inputs, command):
    cli(f"{command} -o out.xyz")
    ours = Path("out.xyz").read_bytes()
    for add in (
        lambda: ase.io.write("out.xyz", structure("dimer"), append=True),
        lambda: ase.io.write("out.xyz", ase.io.read("out.xyz"), append=True),
        lambda: Path("out.xyz").write_bytes(ours * 2),
        lambda: Path("out.xyz").write_bytes(ours + b"a note\n"),
    ):
        add()
        before = contents()
        refused(f"{command} -o out.xyz --resume", "not all from this run")
        assert contents() == before
        Path("out.xyz").write_bytes(ours)


@pytest.mark.parametrize("torn", [0, 1, 700, 1800])
def test_resuming_cuts_its_own_unsaved_frames(cli, crystal, torn):
    cli(f"{NPT} --steps 3 -o out.xyz")
    cli(f"{NPT} --steps 8 -o whole.xyz")
    Path("out.xyz").write_bytes(Path("whole.xyz").read_bytes()[: -torn or None])
    cli(f"{NPT} --steps 8 -o out.xyz --resume")
    assert_same_bytes()


@pytest.mark.parametrize("command", COMMANDS.values())
def test_resuming_starts_afresh_when_the_output_is_gone(cli, inputs, command):
    cli(f"{command} -o out.xyz")
    Path("out.xyz").rename("whole.xyz")
    cli(f"{command} -o out.xyz --resume")
    assert_same_bytes()
