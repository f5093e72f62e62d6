"""Restart files of every format resume, and a damaged one is refused.

The releases of formats 1 and 2 wrote data/restart_1 and data/restart_2 when they were stopped part-way through these
commands, and `finished` when they resumed. Those files must never be made again.
"""

import json
import re
import shutil
import signal
from pathlib import Path

import ase.io
import numpy as np
import pytest
from ase import units
from ase.io.jsonio import read_json
from ase.md.langevinbaoab import LangevinBAOAB

from tripet.engine.potential import Potential
from tripet.files.restarts import schema
from tripet.files.restarts.restart import VERSION, Restart
from tripet.motion.noise import Noise

DATA = Path(__file__).parent / "data"
MD = "md start.xyz --temperature 300 --interval 3 --steps 6 --ensemble"
COMMANDS = {
    "eval": "eval four.xyz",
    "lbfgs": "relax four.xyz@0:2 --cell --steps 9",
    "fire2": "relax start.xyz --steps 12 --optimizer fire2",
    "nvt": f"{MD} nvt --log nvt.csv --log-interval 2",
    "npt": f"{MD} npt --thermostat csvr --barostat full",
    "replicas": f"{MD} nvt --replicas 2",
}


@pytest.fixture
def calls(monkeypatch, calculator):
    """Counts the force calls. A signal comes with the call whose number is in `stop_at`."""

    class Calls(list):
        stop_at = None

    def counted(self, system):
        made.append(system)
        if len(made) == made.stop_at:
            signal.raise_signal(signal.SIGTERM)
        return compute(self, system)

    made, compute = Calls(), Potential.compute
    monkeypatch.setattr("tripet.runs.opening._load", lambda *_, **__: calculator.potential)
    monkeypatch.setattr(calculator.potential, "batch_atoms", 2)
    monkeypatch.setattr(Potential, "compute", counted)
    return made


def resume(name):
    return f"{COMMANDS[name]} -o {name}.xyz --resume"


@pytest.mark.parametrize(
    ("version", "name", "calls_left"),
    [(1, "eval", 2), (1, "fire2", 8), (2, "eval", 2), (2, "lbfgs", 14), (2, "fire2", 8)]
    + [(2, name, 4) for name in ("nvt", "npt", "replicas")],
)
def test_an_older_format_ends_as_its_release_did(cli, folder, calls, version, name, calls_left):
    shutil.copytree(DATA / f"restart_{version}", folder, dirs_exist_ok=True)
    # It stops once more, so that the migrated state also passes through the present format.
    calls.stop_at = 1
    cli(resume(name), 128 + signal.SIGTERM)
    assert json.loads(Path(f"{name}.xyz.restart").read_text())["version"] == VERSION
    outcome = cli(resume(name), int(COMMANDS[name].startswith("relax")))
    assert len(calls) == calls_left
    assert name != "eval" or "read 4 structures of C, O" in outcome.out
    for path in [*Path("finished").glob(f"{name}*.xyz")] or [None]:
        for frame, expected in zip(ase.io.read(path.name, ":"), ase.io.read(path, ":"), strict=True):
            assert {key: frame.info[key] for key in expected.info} == pytest.approx(expected.info, abs=1e-9)
            for quantity in ("get_positions", "get_cell", "get_momenta", "get_forces"):
                np.testing.assert_allclose(getattr(frame, quantity)(), getattr(expected, quantity)(), rtol=0, atol=1e-9)
    if name == "nvt":
        logs = (np.loadtxt(path, delimiter=",", skiprows=1) for path in ("nvt.csv", "finished/nvt.csv"))
        np.testing.assert_allclose(*logs, rtol=1e-9)


def test_a_relaxation_of_format_1_goes_on_as_it_began(cli, refused, folder):
    shutil.copytree(DATA / "restart_1", folder, dirs_exist_ok=True)
    command = "relax start.xyz --cell --steps 12"
    refused(f"{command} -o relax.xyz --resume --optimizer lbfgs", "its optimizer was fire2")
    cli(f"{command} -o whole.xyz --optimizer fire2 --no-symmetry --smax inf --keep-torque", 1)
    # The second time, the file has the present format.
    for _ in range(2):
        cli(f"{command} -o relax.xyz --resume", 1)
        resumed, whole = ase.io.read("relax.xyz"), ase.io.read("whole.xyz")
        np.testing.assert_allclose(resumed.positions, whole.positions, rtol=0, atol=1e-9)
        np.testing.assert_allclose(resumed.cell, whole.cell, rtol=0, atol=1e-9)
        assert resumed.info == pytest.approx(whole.info)


def test_dynamics_of_format_1_goes_on_from_its_state(cli, folder, monkeypatch, calculator):
    shutil.copytree(DATA / "restart_1", folder, dirs_exist_ok=True)
    old = read_json("md.xyz.restart", always_array=False)
    atoms, state, frames = ase.io.read("start.xyz"), old["state"], Path("md.xyz").read_bytes()[: old["output_bytes"]]
    atoms.positions, atoms.cell, atoms.calc = state["positions"], state["cell"], calculator
    atoms.set_momenta(state["momenta"])
    # Without noise, the run must agree with the integrator that began it.
    monkeypatch.setattr(Noise, "rows", lambda self, first, count: np.zeros((count, self.width)))
    for steps in (4, 6):
        cli(f"md start.xyz --ensemble npt --temperature 300 --interval 2 --steps {steps} -o md.xyz --resume")
    times = {"T_tau": 100 * units.fs, "P_tau": 1000 * units.fs, "P_mass": 9 * units.kB * 300 * (1000 * units.fs) ** 2}
    former = LangevinBAOAB(atoms, units.fs / 2, temperature_K=0, externalstress=0.0, hydrostatic=True, rng=0, **times)
    former.p_eps = state["barostat"]["p_eps"]
    former.run(3)
    last = ase.io.read("md.xyz")
    assert Path("md.xyz").read_bytes().startswith(frames)
    assert [frame.info["step"] for frame in ase.io.read("md.xyz", ":")] == [0, 2, 4, 6]
    for name in ("positions", "cell"):
        np.testing.assert_allclose(getattr(last, name) - state[name], getattr(atoms, name) - state[name], rtol=0.02)
    assert last.info["temperature"] == pytest.approx(last.get_temperature())


def test_a_thermostat_of_format_1_goes_on_from_its_state(cli, folder, calls):
    shutil.copytree(DATA / "restart_1", folder, dirs_exist_ok=True)
    saved = ase.io.read("nvt.xyz")
    cli(f"{MD} nvt -o nvt.xyz --resume --steps 4")
    last = ase.io.read("nvt.xyz")
    assert (saved.info["step"], last.info["step"], len(calls)) == (3, 4, 2)
    assert 0 < abs(last.positions - saved.positions).max() < 0.01


def test_a_run_that_began_before_dispersion_existed_has_none(refused, folder):
    shutil.copytree(DATA / "restart_1", folder, dirs_exist_ok=True)
    refused(f"{resume('eval')} --dispersion pbe --dispersion-reach 8", "its dispersion was None")


@pytest.mark.parametrize("version", [2, VERSION])
@pytest.mark.parametrize("name", list(COMMANDS)[1:])
def test_every_missing_column_is_refused(refused, folder, calls, name, version):
    shutil.copytree(DATA / "restart_2", folder, dirs_exist_ok=True)
    path = Path(f"{name}.xyz.restart")
    if version == VERSION:
        Restart.read(path).write(path)
    contents = json.loads(path.read_text())
    state = contents["state"]
    for arrays in (state.get("replicas") or state["under_way"][0]).values():
        # Format 2 had two columns that resuming does not need.
        for column in sorted(arrays.keys() - {"finished", "flags"}):
            array = arrays.pop(column)
            path.write_text(json.dumps(contents))
            refused(resume(name), f"it lacks '{column}'" if version == VERSION else "it lacks")
            arrays[column] = array
    assert not calls


@pytest.mark.parametrize(
    ("column", "array", "cause"),
    [
        ("momenta", np.zeros((1, 3)), "momenta should be per_atom, of float64 with shape [2, 3]"),
        ("momenta", np.zeros((2, 3), np.float32), "momenta should be"),
        ("masses", np.ones((2, 1)), "unknown column masses"),
    ],
)
def test_a_wrong_column_is_refused(refused, folder, calls, column, array, cause):
    shutil.copytree(DATA / "restart_2", folder, dirs_exist_ok=True)
    restart = Restart.read(path := Path("nvt.xyz.restart"))
    restart.state["replicas"]["per_atom"][column] = array
    restart.write(path)
    refused(resume("nvt"), cause)


def test_a_missing_optional_result_is_refused(cli, refused, crystal):
    command = "md crystal.xyz --ensemble nve --features -o out.xyz --resume --steps"
    cli(f"{command} 1")
    restart = Restart.read(path := Path("out.xyz.restart"))
    del restart.state["replicas"]["per_atom"]["features"]
    restart.write(path)
    refused(f"{command} 2", "lacks the column features")


def test_the_manual_names_all_of_the_schema():
    named = set(re.findall(r"`(\w+)`", (Path(__file__).parents[2] / "docs/restarts.md").read_text()))
    columns = {name for group in (*schema.GROUPS.values(), schema.RESULTS, schema.OPTIONAL) for name in group}
    assert {name.removesuffix("_cell") for name in columns} | {*schema.TALLY, *schema.OUTCOME} <= named
