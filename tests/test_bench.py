import json
from dataclasses import replace

import pytest
from oracle import DATA, checkpoint_path

from tripet.ase import PETCalculator
from tripet.bench import cases, changing, gemm, jobs, peer, steps
from tripet.cli import main

OWN = ["--model", str(checkpoint_path("solver")), "--structure", str(DATA / "structures/water_24.xyz")]


def bench(tmp_path, *arguments):
    code = main(["bench", *arguments, "--seconds", "0.01", "-o", str(tmp_path / "out.json")])
    return code, json.loads((tmp_path / "out.json").read_text())["rows"]


def test_own_model_and_structure(tmp_path, capsys):
    code, rows = bench(tmp_path, *OWN, "--precision", "fp32,fp64", "--no-peers")
    assert code == 0 and [row["contender"] for row in rows] == ["fp32", "fp64"]
    assert all(row["mean_ms"] > 0 and row["first_call_s"] > 0 and row["force_error"] < 1e-5 for row in rows)
    assert "water_24.xyz" in capsys.readouterr().out
    assert bench(tmp_path, *OWN) == (2, rows)


def test_no_atoms_is_bad_input(tmp_path, capsys):
    (tmp_path / "none.xyz").write_text("0\n\n")
    assert main(["bench", "--model", "demo", "--structure", str(tmp_path / "none.xyz")]) == 2
    assert "has no atoms" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--structure water192", "needs --model"),
        ("--cases cpu --model demo", "leave out --model"),
        ("--model demo -o absent/out.json", "no folder absent"),
    ],
)
def test_bad_options_are_refused_before_any_timing(arguments, message, capsys):
    assert main(["bench", *arguments.split()]) == 2
    printed = capsys.readouterr()
    assert message in printed.err and not printed.out


def test_seconds_must_be_a_time(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", "--seconds", "nan"])
    assert "0 or more" in capsys.readouterr().err


def test_help_names_every_suite(capsys):
    with pytest.raises(SystemExit):
        main(["bench", "--help"])
    entry = capsys.readouterr().out.split("\n  --cases")[1].split("\n  --")[0]
    assert [suite for suite in cases.SUITES if suite not in entry] == []


def test_wrong_forces_are_not_timed(tmp_path, monkeypatch):
    sound = PETCalculator.get_forces
    monkeypatch.setattr(PETCalculator, "get_forces", lambda self, atoms: 1.01 * sound(self, atoms))
    code, (row,) = bench(tmp_path, *OWN, "--no-peers")
    assert code == 1 and not row["correct"] and "mean_ms" not in row


@pytest.mark.skipif(not peer.is_installed(), reason="needs upet")
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["legacy-1536", "mixed-2000"])
def test_upet_runs_the_same_seeded_model(tmp_path, monkeypatch, name):
    case = cases.CASES[name]
    narrow = replace(case.model, d_pet=16, d_node=case.model.d_node // 16, d_head=8, d_feedforward=8)
    cell = (lambda: cases.mixed_structures(2)) if "mixed" in name else (lambda: case.cell()[:20])
    monkeypatch.setitem(cases.CASES, name, replace(case, model=narrow, cell=cell, repeat=(1, 1, 1)))
    code, rows = bench(tmp_path, "--cases", name)
    assert code == 0 and rows[-1]["contender"] == "upet" and rows[-1]["force_error"] < 1e-4 and rows[-1]["mean_ms"] > 0


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", cases.SUITES["changing"])
def test_changing_calls_search_or_ask_for_more_at_every_call(tmp_path, monkeypatch, name):
    case = cases.CASES[name]
    narrow = replace(case.model, d_pet=8, d_node=16, d_head=8, d_feedforward=8, num_gnn_layers=1, cutoff=4.0)
    monkeypatch.setitem(cases.CASES, name, replace(case, model=narrow, cell=lambda: case.cell()[:24]))
    monkeypatch.setattr(changing, "_BATCH", 2)
    monkeypatch.setattr(steps, "_CHANGING_WARM_UP", 2)
    code, rows = bench(tmp_path, "--cases", name)
    assert code == 0 and len(rows) == 1 + peer.is_installed() and all(row["mean_ms"] > 0 for row in rows)
    assert (rows[0]["neighbor_searches"] >= rows[0]["calls"]) == (name != "uncertainty")


@pytest.mark.skipif(not peer.is_installed(), reason="needs upet")
@pytest.mark.filterwarnings("ignore")
def test_converting_upstreams_network_keeps_its_accuracy(tmp_path):
    _, rows = bench(tmp_path, "--drop-in", "--model", "demo", *OWN[2:], "--precision", "fp16x3,tf32x3,bf16x9,tf32")
    errors = {row["contender"]: row["force_error"] / rows[0]["force_error"] for row in rows}
    assert errors.pop("tf32") > 50 and max(errors.values()) <= 1.5


def test_gemm_reports_errors_and_no_emulated_times(tmp_path, monkeypatch):
    monkeypatch.setattr(gemm, "CPU_SHAPES", [(128, 64, 128)])
    rows = {row["method"]: row for row in bench(tmp_path, "--gemm", "--device", "cpu")[1]}
    assert rows["fp16x3"]["rms_error"] < 3e-7 < 1e-4 < rows["tf32"]["rms_error"]
    assert [name for name, row in rows.items() if "ms" in row] == ["torch fp32"]


def test_profile_lists_the_dearest_kernels_first(tmp_path):
    times = [row["total_ms"] for row in bench(tmp_path, *OWN, "--profile")[1]]
    assert len(times) > 5 and times == sorted(times, reverse=True) and times[0] > 0


def test_jobs_are_timed_beside_their_floors(tmp_path, monkeypatch, capsys):
    small = {"molecules": {"count": 400}, "npt-32": {"count": 600}, "eval": {"count": 1000, "model": "demo"}}
    monkeypatch.setattr(jobs, "_DISTINCT", 2)
    for name, changes in small.items():
        monkeypatch.setitem(jobs.JOBS, name, replace(jobs.JOBS[name], **changes))
    _, (relax, md, single) = bench(tmp_path, "--jobs", "--cases", ",".join(small), "--device", "cpu")
    assert (relax["converged"], single["count"], single["calls"], single["failed"]) == (2, 5, 1, 0)
    assert relax["calls"] > 2 and md["step_ms"] > 0
    assert all(row["floor_s"] > 0 and 0 < row["loading"] < row["seconds"] for row in (relax, md, single))
    assert "exchanging" in capsys.readouterr().out
