"""The manual's examples run, and so does the README's first job from an installed package."""

import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import ase.io
import pytest
from validate.faults import BASELINE, SOUND, crystal

from tripet.cli import main
from tripet.validate import make_plan, validate

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
PLAIN_COMMAND = re.compile(r"^(tripet [\w ,.:/=@-]*\n)", re.MULTILINE)
ENVIRONMENT = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}


def examples(page):
    """Blocks with a title belong to the engines' tests, and `sh` or `text` blocks need more than this machine."""
    return re.findall(r"^```(bash|python)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def run(command, folder, **variables):
    outcome = subprocess.run(command, cwd=folder, env=ENVIRONMENT | variables, capture_output=True, text=True)
    assert outcome.returncode == 0, outcome.stdout[-2000:] + outcome.stderr[-2000:]
    return outcome.stdout


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    bash, python = ("".join(code for kind, code in examples(page) if kind == one) for one in ("bash", "python"))
    # A plain tripet command runs in this process, which saves importing torch again. All else goes to a shell.
    for piece in filter(None, PLAIN_COMMAND.split(bash.replace("\\\n", ""))):
        if PLAIN_COMMAND.fullmatch(piece):
            assert main(piece.split()[1:]) == 0, piece
        else:
            run(["bash", "-euc", piece], tmp_path, OMP_NUM_THREADS="1")
    if python:
        run([sys.executable, "-c", python], tmp_path, OMP_NUM_THREADS="1")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_package_runs_the_first_job(source, tmp_path):
    pip, options = [sys.executable, "-m", "pip", "--quiet"], ["--no-deps", "--no-build-isolation", "--no-index"]
    package = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run([*pip, "wheel", *options, ROOT], tmp_path)
        (package,) = tmp_path.glob("*.whl")
    elif not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    run([*pip, "install", *options, "--target", "site", package], tmp_path)
    job = shlex.split(re.search(r"\.venv/bin/(tripet .*)", (ROOT / "README.md").read_text())[1])
    installed = {"PYTHONPATH": str(tmp_path / "site"), "OMP_NUM_THREADS": "1"}
    assert str(tmp_path) in run([sys.executable, "-c", "import tripet; print(tripet.__file__)"], tmp_path, **installed)
    run([tmp_path / "site/bin/tripet", *job[1:]], tmp_path, **installed)
    assert abs(ase.io.read(tmp_path / job[-1]).get_forces()).max() < 0.05


def test_tables_show_the_committed_data():
    render = runpy.run_path(str(ROOT / "docs/render.py"))
    tables = render["tables"]()
    assert [page.name for page in PAGES if render["rendered"](page, tables) != page.read_text()] == []


def test_the_study_page_takes_a_report_of_today():
    plan = make_plan(structures=[crystal()], nve_replicas=2, scan_points=5, relax_replicates=1)
    report = validate([SOUND], BASELINE, plan=plan).data
    render = runpy.run_path(str(ROOT / "docs/render.py"))
    page = render["rendered"](ROOT / "docs/study.md", render["study"](report))
    assert re.findall(r"figures/study-(.*)\.svg", page) == list(report["checks"])
    assert "--nve-replicas 2" in page and "| frequencies against" in page
