"""Interrupted validations, directories that hold other results, and worker processes."""

import os
import shutil
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest
from ase.calculators.emt import EMT
from validate import faults
from validate.faults import BASELINE, SOUND, crystal, faulty, interruptible

from tripet import hardware
from tripet.errors import InputError
from tripet.validate import Candidate, Thresholds, make_plan, validate


def results(report):
    return {
        (check, name): (result["findings"], result["data"])
        for check, section in report.data["checks"].items()
        for name, result in section["results"].items()
    }


def counted(directory, stop_at=None, nve_ps=0.1):
    interruptible.calls, interruptible.stop_at = 0, stop_at
    plan = make_plan(structures=[crystal()], nve_ps=nve_ps)
    return validate([Candidate("one", interruptible)], plan=plan, checks=["scan", "nve"], directory=directory)


def test_an_interrupted_nve_run_goes_on_from_where_it_stopped(tmp_path):
    whole = counted(None)
    calls = interruptible.calls
    with pytest.raises(KeyboardInterrupt):
        counted(tmp_path, stop_at=calls - 50)
    resumed = counted(tmp_path)
    assert 50 < interruptible.calls < 60
    assert resumed.data["checks"]["scan"]["results"]["one"]["kept"]
    drifts = [report.findings("nve", "one")["drift"]["value"] for report in (resumed, whole)]
    assert drifts[0] == pytest.approx(drifts[1], rel=1e-6)


def test_an_nve_run_can_be_lengthened_or_cut(tmp_path):
    counted(tmp_path, nve_ps=0.05)
    for nve_ps, most_calls in ((0.06, 30), (0.03, 10)):
        report = counted(tmp_path, nve_ps=nve_ps)
        assert interruptible.calls < most_calls
        assert report.data["checks"]["nve"]["results"]["one"]["data"]["time"][-1] == nve_ps


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"thresholds": Thresholds(energy=1)}, "other thresholds"),
        ({"plan": make_plan(structures=[crystal(1)])}, "other structures"),
        ({"candidates": [BASELINE]}, "other candidates"),
        ({"candidates": [Candidate("sound", faults.flipped)]}, "changed its answers"),
    ],
)
def test_other_results_are_neither_reused_nor_replaced(tmp_path, change, message):
    plan = make_plan(structures=[crystal()])
    run = partial(validate, candidates=[SOUND], plan=plan, checks=["single-point"], directory=tmp_path)
    run()
    before = (tmp_path / "report.json").read_text()
    with pytest.raises(InputError, match=message):
        run(**change)
    assert (tmp_path / "report.json").read_text() == before
    (result,) = run(**change, restart=True).data["checks"]["single-point"]["results"].values()
    assert not result["kept"]


def test_progress_of_version_1_goes_on(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).parent / "data" / "progress-v1", tmp_path / "progress")
    monkeypatch.setattr(hardware, "describe", lambda device: {"device": "CPU", "tripet": "9.9.9", "torch": "2.11"})

    def run(directory, **settings):
        interruptible.calls, interruptible.stop_at = 0, None
        plan = make_plan(structures=[crystal()], scan_points=5, relax_max_steps=3, relax_replicates=1, **settings)
        checks = ["single-point", "nve", "relax"]
        return validate([Candidate("sound", interruptible)], plan=plan, checks=checks, directory=directory)

    assert all(section["results"]["sound"]["kept"] for section in run(tmp_path, nve_ps=0.02).data["checks"].values())
    grown = run(tmp_path, nve_ps=0.025, nve_replicas=2)
    assert 60 < interruptible.calls < 70
    whole = run(None, nve_ps=0.025, nve_replicas=2)
    assert grown.findings("nve", "sound")["drift"]["value"] == pytest.approx(
        whole.findings("nve", "sound")["drift"]["value"]
    )


def test_jobs_change_no_result():
    plan = make_plan(structures=[crystal()])
    run = partial(validate, [faulty(faults.energy_noise)], BASELINE, plan=plan, checks=["scan", "nve", "relax"])
    assert results(run(jobs=2)) == results(run())


def test_jobs_refuse_a_factory_that_cannot_travel():
    with pytest.raises(InputError, match="pickled"):
        validate([Candidate("local", lambda: EMT())], jobs=2)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_workers_leave_with_a_killed_parent_and_the_run_resumes(tmp_path):
    def alive(pid):
        try:
            return Path(f"/proc/{pid}/stat").read_text().rsplit(")", 1)[1].split()[0] != "Z"
        except (FileNotFoundError, ProcessLookupError):
            return False

    def wait_until(condition):
        deadline = time.monotonic() + 120
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.1)

    crystal().write(tmp_path / "in.xyz")
    options = "--calculator validate.faults:announcing --structure in.xyz --checks nve --nve-ps 1000 --jobs 2"
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    command = [sys.executable, "-m", "tripet", "validate", *options.split()]
    with subprocess.Popen(command, cwd=tmp_path, env=environment) as parent:
        try:
            wait_until(lambda: any(tmp_path.glob("validation/progress/nve-state.*.json")))
        finally:
            parent.kill()
    (worker,) = (int(path.stem) for path in tmp_path.glob("*.pid"))
    assert worker != parent.pid
    wait_until(lambda: not alive(worker))

    interruptible.calls, interruptible.stop_at = 0, None
    same = Candidate("validate.faults:announcing", interruptible)
    plan = make_plan(structures=tmp_path / "in.xyz", nve_ps=0.01)
    validate([same], plan=plan, checks=["nve"], directory=tmp_path / "validation")
    assert interruptible.calls < 10
