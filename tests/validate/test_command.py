"""The command, its files, and real models."""

import base64
import json
import re
import shlex
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import ase.io
import pytest
from oracle import checkpoint_path, structure
from validate.faults import SOUND, Faulty, crystal

from tripet import Potential
from tripet.ase import PETCalculator
from tripet.builtin import DEMO_MODEL
from tripet.cli import main
from tripet.validate import Candidate, Report, Thresholds, make_plan, validate
from tripet.validate.checks import cost
from tripet.validate.output.tables import SCOPE, number

DATA = Path(__file__).parent / "data"
TINY = checkpoint_path("solver")
EMT = "ase.calculators.emt:EMT"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    crystal().write("in.xyz")
    structure("water_24")[:3].write("water.xyz")


def run(options):
    return main(["validate", *options.split()])


def written():
    return Report.read("validation/report.json")


def test_emt_passes_on_the_built_in_workloads(capsys):
    assert run(f"--calculator {EMT} --reference {EMT}") == 0
    report, checks = written(), ("single-point", "gradient", "scan", "curvature", "relax")
    assert [report.status(check, EMT) for check in checks] == ["pass"] * 5
    assert "not measured" in report.findings("profile", EMT)["shares of a step"]["note"]
    assert "No candidate failed" in capsys.readouterr().out
    page = Path("validation/report.html").read_text()
    assert page.count("<img") == 7
    assert all(link.startswith(("#", "data:")) for link in re.findall(r'(?:src|href)="([^"]*)"', page))


def last_line(capsys):
    return capsys.readouterr().out.splitlines()[-1]


def test_the_last_line_is_a_command_that_settles_it(capsys, monkeypatch):
    # The baseline's steps seem to take twice as long, whatever else this machine is doing.
    def timings(evaluator, plan):
        step = 2.0 if isinstance(evaluator.calculator, Faulty) else 1.0
        return {"step_seconds": step, "blocks": [step] * 5, "fastest": step, "relax_seconds": step}

    monkeypatch.setattr(cost, "measure", timings)
    monkeypatch.setattr("tripet.validate.report.plots", lambda data: {})  # They would take half of this test's time.
    crystal().write(name := "it's $HOME; a.xyz")
    Path("slower.py").write_text("from validate.faults import Faulty\nslow = lambda: Faulty(lambda *_: None)")
    options = f"--calculator {EMT} --reference slower:slow --relax-max-steps 3 --scan-range=-0.1,0.1"
    once = "--restart --save-reference set.json"
    assert main(["validate", "--structure", name, *options.split(), *once.split()]) == 0
    assert written().status("nve", EMT) == written().status("relax", EMT) == "inconclusive"
    lead, command = last_line(capsys).split(": ", 1)
    words = subprocess.check_output(["bash", "-c", f"printf '%s\\n' {command}"], text=True).splitlines()
    assert lead == "To settle it, run" and words[0] == "tripet"
    assert main(words[1:]) == 0
    assert f"Recommended: {EMT}" in capsys.readouterr().out
    assert written().recommended is None, "the first report is kept"


def test_the_settling_command_adds_the_other_checks_in_the_same_folder(capsys):
    run(f"--calculator {EMT} --reference {EMT} --structure in.xyz --checks single-point -o here")
    expected = f"--calculator {EMT} --reference {EMT} --structure in.xyz --output here --nve-ps 15"
    assert last_line(capsys) == f"To settle it, run: tripet validate {expected}"


def test_emulated_precisions_are_settled_on_a_gpu(capsys):
    run("--model demo --device cpu --precision fp32,tf32x3 --structure water.xyz --checks single-point")
    lead, command = last_line(capsys).split(": ", 1)
    words = shlex.split(command)
    assert "NVIDIA GPU" in lead
    assert dict(zip(words[2::2], words[3::2], strict=True)) == {
        "--model": "demo",
        "--device": "cuda",
        "--structure": "water.xyz",
        "--precision": "fp32,tf32x3",
        "--preset": "full",
        "--output": "validation/run-2",
    }


@pytest.mark.parametrize(
    ("options", "advice"),
    [("--checks single-point", "see --precision and --reference"), (f"--reference {EMT} --checks gradient", "longer")],
)
def test_no_command_is_offered_where_none_would_help(options, advice, capsys):
    Path("lone.xyz").write_text("1\n\nCu 0 0 0\n")
    assert run(f"--calculator {EMT} --structure lone.xyz {options}") == 0
    *lines, last = capsys.readouterr().out.splitlines()
    assert advice in last and "tripet validate" not in last
    assert SCOPE in lines and SCOPE in Path("validation/report.html").read_text()


def test_labels_are_read_from_the_named_fields():
    atoms = crystal()
    exact = SOUND.factory()
    atoms.info |= {"mine_e": exact.get_potential_energy(atoms) + 2, "mine_s": exact.get_stress(atoms) + 0.25}
    atoms.arrays["mine_f"] = exact.get_forces(atoms) + 0.125
    atoms.write("labelled.xyz")
    keys = "--energy-key mine_e --forces-key mine_f --stress-key mine_s"
    assert run(f"--calculator {EMT} --structure labelled.xyz --checks single-point {keys}") == 0
    errors = written().data["checks"]["single-point"]["results"][EMT]["data"]["labels"]
    assert errors == pytest.approx({"energy": 0.5, "force_rms": 0.125, "force_max": 0.125, "stress": 0.25}, abs=1e-6)


@pytest.mark.parametrize(
    ("source", "names"), [("set", ["2.xyz[0]", "2.xyz[1]", "10.xyz[0]"]), ("set/2.xyz@1:", ["2.xyz[1]"])]
)
def test_structures_come_from_a_folder_or_a_choice_of_frames(source, names):
    Path("set").mkdir()
    ase.io.write("set/2.xyz", [crystal(0), crystal(1)])
    crystal(2).write("set/10.xyz")
    frames = make_plan(structures=source).workloads["gradient"]
    assert [frame.name for frame in frames] == names
    assert frames[names.index("2.xyz[1]")].atoms.positions == pytest.approx(crystal(1).positions, abs=1e-7)


def test_a_lone_atom_whose_errors_are_all_zero_is_plotted():
    Path("lone.xyz").write_text("1\n\nCu 0 0 0\n")
    assert run(f"--calculator {EMT} --structure lone.xyz") == 0
    assert written().status("gradient", EMT) == "inconclusive"
    assert "<img" in Path("validation/report.html").read_text()


def test_a_failed_check_exits_with_1_and_thresholds_are_copied():
    Path("mine.py").write_text("from validate.faults import flipped")
    Path("limits.toml").write_text("gradient = 0.5")
    assert run("--calculator mine:flipped --structure in.xyz --checks gradient --thresholds limits.toml") == 1
    assert written().data["thresholds"]["gradient"]["value"] == 0.5
    assert written().claims("mine:flipped")["forces"] == "fail"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "give --model"),
        (f"--calculator {EMT} --precision tf32", "give --model"),
        ("--model demo --precision fp8", "unknown precision"),
        ("--model nothing.ckpt", "no model"),
        ("--calculator nowhere:thing", "No module named"),
        ("--calculator emt", "package.module:factory"),
        ("--calculator builtins:dict", "not an ASE calculator"),
        (f"--calculator {EMT} --checks nve,speed", "unknown check 'speed'"),
        (f"--calculator {EMT} --structure missing.xyz", "missing.xyz"),
        (f"--calculator {EMT} --structure cantor539", "cannot compute"),
        (f"--calculator {EMT} --structure twice.xyz", "0 (Ni) and 4 (Ni) are within"),
        (f"--calculator {EMT} --energy-key pbe", "--energy-key pbe gave no label"),
        (f"--calculator {EMT} --scan-atoms 99", "no atom 99"),
        (f"--calculator {EMT} --scan-direction 0,0,0", "scan_direction"),
        (f"--calculator {EMT} --gradient-components x", "such as 12z"),
        (f"--calculator {EMT} --nve-ps nan", "nve_ps"),
        ("--model demo --nve-replicas 10001", "nve_replicas"),
        (f"--calculator {EMT} --jobs 0", "jobs"),
        (f"--calculator {EMT} --thresholds in.xyz", "not TOML"),
        (f"--calculator {EMT} --thresholds unknown.toml", "unknown threshold 'force'"),
        (f"--calculator {EMT} --thresholds nan.toml", "finite"),
        (f"--calculator {EMT} --reference-set in.xyz", "not JSON"),
        (f"--calculator {EMT} --reference-set hollow.json", "not a tripet-reference-set"),
        (f"--calculator {EMT} --save-reference in.xyz", "never overwritten"),
        ("--render future.json", "format version 99"),
        ("--render hollow.json", "damaged report"),
    ],
)
def test_bad_input_gives_one_line_and_writes_nothing(options, message, capsys):
    Path("unknown.toml").write_text("force = 1")
    Path("nan.toml").write_text("energy = nan")
    (crystal() + crystal()).write("twice.xyz")
    for name, version in (("future", 99), ("hollow", 1)):
        Path(f"{name}.json").write_text(json.dumps({"format": "tripet-validation-report", "version": version}))
    assert run(options) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not Path("validation").exists()


@pytest.mark.parametrize("option", ["--model", "--variant", "--structure", "--reference"])
def test_a_second_value_never_replaces_the_first(option, capsys):
    with pytest.raises(SystemExit, match="2"):
        run(f"{option} one {option} other")
    assert f"{option}: given as both one and other" in capsys.readouterr().err


def test_a_bad_list_says_how_to_write_one(capsys):
    with pytest.raises(SystemExit, match="2"):
        run("--scan-range=-3:0")
    assert "needs numbers with commas between them, not '-3:0'" in capsys.readouterr().err


def test_repeated_lists_add_up():
    run(f"--model {TINY} --structure water.xyz --precision fp32 --precision fp64 --checks single-point --checks scan")
    assert written().data["candidates"] == ["fp32", "fp64"] and list(written().data["checks"]) == [
        "single-point",
        "scan",
    ]


@pytest.mark.parametrize("is_factory", [True, False])
def test_a_calculators_own_options_are_not_bypassed(is_factory):
    make = partial(PETCalculator, TINY, precision="fp64", rotational_average_order=3)
    averaged = (
        Candidate("mean", make) if is_factory else Candidate.of_precision("fp64", TINY, rotational_average_order=3)
    )
    plain, plan = replace(Candidate.of_precision("fp64", TINY), name="plain"), make_plan(structures="water.xyz")
    report = validate([averaged], plain, plan=plan, checks=["single-point"])
    frames = [frame.atoms for frame in plan.workloads["single-point"]]
    gap = max(abs(make().get_forces(atoms) - plain.factory().get_forces(atoms)).max() for atoms in frames)
    assert report.findings("single-point", averaged.name)["force max against plain"]["value"] == pytest.approx(gap)
    assert report.failed == [averaged.name]


@pytest.mark.parametrize("interval", [1, 3])
def test_batched_replicas_follow_those_run_alone_and_resume(monkeypatch, interval):
    def drift(candidate, directory=None, **settings):
        settings = {"nve_ps": 0.02 * interval, "nve_replicas": 3, "nve_sample_steps": interval} | settings
        plan = make_plan(structures="water.xyz", **settings)
        return (
            validate([candidate], plan=plan, checks=["nve"], directory=directory).findings("nve", "fp64").get("drift")
        )

    batched, sizes, loop = Candidate.of_precision("fp64", TINY), [], Potential.loop
    alone = drift(replace(batched, batches=False))
    monkeypatch.setattr(
        Potential, "loop", lambda self, system, *rest: sizes.append(len(system.cells)) or loop(self, system, *rest)
    )
    drift(batched, "grown", nve_ps=0.005, nve_replicas=2)
    grown = drift(batched, "grown")
    assert sizes == [2, 2, 1]
    for name in ("value", "uncertainty"):
        assert grown[name] == pytest.approx(alone[name], rel=1e-6)


def test_no_candidate_holds_memory_while_another_is_measured(monkeypatch):
    freed = []
    monkeypatch.setattr(Potential, "free_memory", lambda self: freed.append(self.precision))
    candidates = [Candidate.of_precision(name, TINY) for name in ("fp64", "fp32")]
    validate(candidates, plan=make_plan(structures="water.xyz"), checks=["single-point", "gradient"])
    assert freed == ["fp64", "fp32"] * 2


def test_a_batch_that_blows_up_fails_nve():
    plan = make_plan(structures="water.xyz", nve_replicas=2, timestep_fs=200.0, nve_ps=2.0)
    report = validate([Candidate.of_precision("fp64", TINY)], plan=plan, checks=["nve"])
    assert report.failed == ["fp64"]
    assert "blew up at step" in report.findings("nve", "fp64")["breakdown"]["note"]


def test_help_does_not_wait_for_torch():
    code = "import sys, tripet.cli.validate; sys.exit(bool({'torch', 'ase'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_a_reference_set_catches_a_later_change():
    assert run(f"--calculator {EMT} --structure in.xyz --checks single-point --save-reference set.json -o first") == 0
    assert run(f"--calculator {EMT} --calculator validate.faults:flipped --reference-set set.json") == 1
    assert written().failed == ["validate.faults:flipped"]
    assert written().status("single-point", EMT) == "pass"


def test_a_reference_set_of_version_1_opens():
    report = validate([SOUND], reference_set=DATA / "reference-set-v1.json")
    assert report.status("single-point", "sound") == "pass"


def test_a_report_of_version_1_renders():
    assert main(["validate", "--render", str(DATA / "report-v1.json"), "-o", "out"]) == 0
    checks = Report.read(DATA / "report-v1.json").data["checks"]
    assert {path.stem for path in Path("out").glob("*.svg")} == set(checks)
    assert "| single-point | pass | **fail** |" in Path("out/tables.md").read_text()


def test_names_stay_text(capsys):
    name = r"_<script>$\frac$[/bold]|水"
    crystal().write("<b>&.xyz")
    plan = make_plan(structures="<b>&.xyz", relax_max_steps=2)
    validate([Candidate(name, SOUND.factory)], plan=plan, checks=["single-point", "relax"], directory="validation")
    assert run("--render validation/report.json") == 0
    assert name in capsys.readouterr().out
    page = Path("validation/report.html").read_text()
    assert "&lt;script&gt;" in page and "&lt;b&gt;&amp;.xyz" in page
    assert "<script" not in page and "<b>" not in page
    assert not any(b"<script" in base64.b64decode(image) for image in re.findall(r'base64,([^"]*)', page))
    assert r"\_\<script\>\$\\frac\$\[/bold\]\|水" in Path("validation/tables.md").read_text()


@pytest.mark.parametrize(("value", "text"), [(0, "0"), (1e-5, "1e-5"), (-1.667e-3, "-1.67e-3"), (1e10, "1e10")])
def test_numbers(value, text):
    assert number(value) == text


def test_the_manual_lists_every_default_threshold():
    manual = (Path(__file__).parents[2] / "docs" / "validation.md").read_text()
    listed = {name: float(value) for name, value in re.findall(r"^\| `(\w+)` \| ([-\d.e]+) \|", manual, re.MULTILINE)}
    assert listed == vars(Thresholds())


def test_the_demo_model_fails_tf32_and_passes_tf32x3():
    options = "--checks single-point,gradient --gradient-steps 3e-2,1e-2,1e-3 --gradient-components 0x"
    assert run(f"--model demo --device cpu --precision tf32,tf32x3 --structure in.xyz {options}") == 1
    assert written().failed == ["tf32"]
    assert written().claims("tf32x3")["forces"] == "pass"


def test_the_demo_models_frequencies_fail_tf32_and_pass_fp16x3():
    assert run("--model demo --device cpu --precision tf32,fp16x3 --structure water.xyz --checks curvature") == 1
    assert written().failed == ["tf32"]
    assert written().findings("curvature", "fp16x3")["frequencies against fp64"]["value"] < 0.1


def test_an_emulated_time_is_no_gain():
    baseline, emulated = (Candidate.of_precision(name, "demo", device="cpu") for name in ("fp32", "tf32"))
    plan = make_plan(structures=[crystal()], timed_steps=5, warm_up_steps=1, relax_max_steps=1)
    report = validate([emulated], baseline, plan=plan, checks=["profile", "cost"])
    cost, profile = report.findings("cost", "tf32"), report.findings("profile", "fp32")
    assert cost["kernel gain"]["value"] is cost["whole-step gain"]["value"] is None
    assert report.claims("tf32")["speed"] == "not tested"
    shares = [finding["value"] for finding in profile.values() if finding["unit"] == "%"]
    assert min(shares) > 0 and sum(shares) == pytest.approx(100)
    bound = profile["bound on the gain from faster products"]["value"]
    assert bound == pytest.approx(100 / (100 - profile["matrix products"]["value"]))


def test_upet_agrees_with_float64():
    upet = pytest.importorskip("upet.calculator")
    theirs = Candidate("upet", lambda: upet.UPETCalculator(checkpoint_path=str(DEMO_MODEL), device="cpu"))
    plan = make_plan(structures=[crystal()], gradient_steps=(3e-2, 1e-2, 1e-3))
    exact = Candidate.of_precision("fp64", "demo", device="cpu")
    report = validate([theirs], exact=exact, plan=plan, checks=["single-point", "gradient", "profile"])
    assert report.claims("upet")["forces"] == report.claims("upet")["energies"] == "pass"
    assert report.findings("profile", "upet")["matrix products"]["value"] > 0
    assert report.findings("profile", "upet")["graph building"]["value"] is None
