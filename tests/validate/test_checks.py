"""Each check fails a planted fault, and passes the sound calculator."""

import re
import time
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from ase import Atoms
from ase.build import bulk, graphene, molecule
from ase.calculators.emt import EMT
from ase.calculators.singlepoint import SinglePointCalculator
from ase.constraints import FixAtoms
from ase.vibrations import Vibrations
from hypothesis import given
from hypothesis import strategies as st
from validate import faults
from validate.faults import BASELINE, SOUND, Parabola, compare, crystal, faulty

from tripet.backends.cpu.affine import CpuAffine
from tripet.errors import InputError
from tripet.numerics.precisions import PRECISIONS
from tripet.validate import Candidate, Thresholds, make_plan, validate
from tripet.validate.checks import cost, dynamics
from tripet.validate.checks.nve import Conservation
from tripet.validate.checks.profile import Span, apportion, one_at_a_time


def assert_inconclusive(report, check, candidate, option):
    assert report.status(check, candidate) == "inconclusive"
    notes = [one["note"] for one in report.findings(check, candidate).values() if one["status"] == "inconclusive"]
    assert all(option in note for note in notes), notes


@pytest.mark.parametrize(
    ("check", "fault", "finding"),
    [
        ("single-point", faults.flipped_force, "force RMS against baseline"),
        ("single-point", faults.force_one_percent_off, "force max against baseline"),
        ("single-point", faults.mis_signed_stress, "stress against baseline"),
        ("single-point", faults.swapped_shear, "stress against baseline"),
        ("single-point", faults.energy_noise, "energy against baseline"),
        ("single-point", faults.not_finite, "breakdown"),
        ("gradient", faults.flipped_force, "forces against central differences"),
        ("gradient", faults.force_one_percent_off, "forces against central differences"),
        ("gradient", faults.energy_noise, "forces against central differences"),
        ("gradient", faults.mis_signed_stress, "stress against central differences"),
        ("gradient", faults.swapped_shear, "stress against central differences"),
        ("scan", faults.energy_noise, "point-to-point noise"),
        ("scan", faults.flipped_force, "force against slope"),
        ("scan", faults.force_one_percent_off, "force against slope"),
        ("curvature", faults.force_one_percent_off, "frequencies against baseline"),
        ("curvature", faults.force_noise, "frequencies against baseline"),
        ("relax", faults.flipped_force, "replicates converged"),
        ("relax", faults.force_noise, "replicates converged"),
    ],
)
def test_planted_fault_fails(check, fault, finding):
    report = compare(fault, [check], relax_max_steps=80)
    assert report.status(check, "sound") == "pass"
    assert report.findings(check, "faulty")[finding]["status"] == "fail"
    assert report.failed == ["faulty"]


def test_scan_isolates_a_discontinuity_without_a_baseline():
    plan = make_plan(structures=[crystal()], scan_direction=(1, 1, 0))
    report = validate([SOUND, faulty(faults.step_at_cutoff)], plan=plan, checks=["scan"])
    jump = report.findings("scan", "faulty")["largest jump"]
    assert (jump["status"], jump["value"]) == ("fail", pytest.approx(3e-3, rel=0.01))
    assert report.status("scan", "sound") == "pass"


def test_a_coarse_scan_of_a_steep_curve_is_no_failure():
    def run(**settings):
        plan = make_plan(structures=[crystal()], scan_range=(-9, 9), **settings)
        return validate([SOUND], BASELINE, plan=plan, checks=["scan"])

    coarse = run(scan_points=5)
    assert_inconclusive(coarse, "scan", "sound", "--scan-points")
    assert run(**coarse.data["remedy"]).status("scan", "sound") == "pass"


def one_picosecond(candidates, baseline):
    # Four atoms and a long time step conserve energy far less well than the default threshold assumes.
    plan = make_plan(structures=[crystal()], nve_ps=1.0, timestep_fs=2.0)
    return validate(candidates, baseline, plan=plan, checks=["nve"], thresholds=Thresholds(nve_drift=0.5))


def test_non_conservative_forces_fail_nve():
    report = one_picosecond([SOUND, faulty(faults.curl, "curl"), faulty(faults.friction, "friction")], BASELINE)
    assert report.failed == ["curl", "friction"]
    assert report.findings("nve", "friction")["drift beyond the baseline's"]["status"] == "fail"
    assert report.status("nve", "sound") == "pass"


def test_drift_is_judged_against_the_baseline_not_zero():
    report = one_picosecond([faulty(faults.friction)], faulty(faults.friction, "baseline"))
    assert report.findings("nve", "faulty")["drift"]["value"] < -1
    assert report.status("nve", "faulty") == "pass"


@pytest.mark.parametrize("nve_ps", [0.001, 0.03])
def test_a_short_run_cannot_pass(nve_ps):
    report = compare(faults.offset, ["nve"], nve_ps=nve_ps, thresholds=Thresholds(nve_drift=1e6))
    assert_inconclusive(report, "nve", "sound", "--nve-ps 1 ")


def test_drift_uncertainty_matches_the_scatter_of_random_walks():
    times, random = np.linspace(0, 30, 600), np.random.default_rng(0)
    fits = [Conservation.of(times, random.normal(size=600).cumsum()) for _ in range(300)]
    scatter, claimed = np.std([fit.drift for fit in fits]), np.mean([fit.uncertainty for fit in fits])
    assert claimed == pytest.approx(scatter, rel=0.15)


def test_pooled_uncertainty_matches_the_scatter_of_random_walks():
    times, random = np.linspace(0, 30, 200), np.random.default_rng(0)
    fits = [Conservation.pooled(times, random.normal(size=(8, 200)).cumsum(axis=1)) for _ in range(150)]
    assert 1 <= np.mean([fit.uncertainty for fit in fits]) / np.std([fit.drift for fit in fits]) < 1.3


def test_the_replicas_that_an_inconclusive_run_asks_for_settle_it(tmp_path):
    def run(replicas):
        plan = make_plan(structures=[Atoms("Pt")], nve_ps=0.1, nve_replicas=replicas)
        limits, wandering = (
            Thresholds(nve_drift=1.0, nve_min_ps=0.1, nve_fluctuation=1e9),
            Candidate("sound", Wandering),
        )
        baseline = Candidate("baseline", Parabola)
        return validate([wandering], baseline, plan=plan, checks=["nve"], thresholds=limits, directory=tmp_path)

    class Wandering(Parabola):
        """Its energy is off by a random walk while the atom moves."""

        error = 0.0

        def calculate(self, atoms, *arguments):
            super().calculate(atoms)
            self.error = (self.error + 3e-6 * faults.noise(atoms)) * atoms.get_momenta().any()
            self.results["energy"] += self.error

    note = run(1).findings("nve", "sound")["drift beyond the baseline's"]["note"]
    assert run(int(re.search(r"--nve-replicas (\d+)", note)[1])).status("nve", "sound") == "pass"


def test_too_few_relaxation_steps_are_inconclusive():
    report = compare(faults.offset, ["relax", "cost"], relax_max_steps=3)
    assert_inconclusive(report, "relax", "sound", "--relax-max-steps")
    assert report.findings("cost", "sound")["time to a converged structure"]["value"] is None


def test_a_constant_offset_is_reported_and_fails_nothing():
    report = compare(faults.offset, ["single-point", "gradient", "scan", "nve", "relax"])
    assert report.failed == []
    assert report.claims("faulty")["forces"] == "pass"
    offset = report.findings("single-point", "faulty")["energy offset of Cu3Ni against baseline"]
    assert offset["value"] == pytest.approx(7 / 4)


@pytest.mark.parametrize("structures", [[crystal(0), crystal(1)], [crystal(0), crystal(0)]])
def test_an_offset_that_varies_is_not_removed(structures):
    def varying(results, atoms):
        results["energy"] += 7.0 + 0.01 * atoms.positions[0, 0]

    findings = compare(varying, ["single-point"], structures).findings("single-point", "faulty")
    assert findings["energy against baseline"]["value"] == pytest.approx(7 / 4, rel=1e-3)
    assert not any("offset" in name for name in findings)


def test_labels_are_a_separate_result():
    atoms = crystal()
    atoms.calc = SinglePointCalculator(atoms, forces=EMT().get_forces(atoms) + 0.25)
    report = compare(faults.offset, ["single-point"], [atoms])
    assert report.findings("single-point", "sound")["force RMS against labels"]["value"] == pytest.approx(0.25)
    assert report.status("single-point", "sound") == "pass"


@pytest.mark.parametrize("check", ["single-point", "curvature"])
def test_an_error_within_the_baselines_noise_is_inconclusive(check):
    noisy = faulty(faults.force_noise, "noisy")
    report = validate([SOUND], noisy, plan=make_plan(structures=[crystal()]), checks=[check])
    assert_inconclusive(report, check, "sound", "--reference")


def test_ripple_has_close_energies_and_far_forces():
    plan = make_plan(structures=[Atoms("H", [(x, 0, 0)]) for x in (0, 0.001, 0.123, -0.2)])
    ripple, smooth = Candidate("ripple", partial(Parabola, 0.001)), Candidate("smooth", Parabola)
    report = validate([ripple], smooth, plan=plan, checks=["single-point", "gradient"])
    findings = report.findings("single-point", "ripple")
    assert 0 < findings["energy against smooth"]["value"] <= 0.001
    assert findings["force max against smooth"]["value"] == pytest.approx(1)
    data = report.data["checks"]["gradient"]["results"]["ripple"]["data"]
    peaks = dict(zip(data["steps"], data["forces"]["largest_error"], strict=True))
    assert [peaks[step] for step in (1e-4, 1e-5, 1e-6)] == pytest.approx([1.67e-3, 1.67e-5, 1.67e-7], rel=3e-3)
    assert report.status("gradient", "ripple") == "pass"


@pytest.mark.parametrize("structures", [[bulk("Cu", cubic=True)], [bulk("Cu", a=a) for a in (3.5, 3.6)]])
def test_a_perfect_crystal_is_rattled_to_show_its_forces(structures):
    checks = ["single-point", "gradient", "scan", "curvature", "relax"]
    report = compare(faults.flipped_force, checks, structures, relax_replicates=1, gradient_frames=1, scan_points=9)
    assert report.data["verdicts"]["faulty"]["failed_checks"] == checks
    assert {report.status(check, "sound") for check in checks} == {"pass"}


def test_only_perfect_crystals_are_rattled():
    rounded, supercell = bulk("Mg"), bulk("Si").repeat(3)
    rounded.set_scaled_positions(rounded.get_scaled_positions().round(4))
    perfect = [
        rounded,
        supercell,
        graphene(),
        bulk("NaCl", "rocksalt", 5.64),
        Atoms("Au", cell=[0, 0, 2.6], pbc=[0, 0, 1]),
    ]
    others = [crystal(), molecule("CH4"), molecule("H2O", vacuum=5, pbc=True), bulk("Si").repeat(3)[1:]]
    plan = make_plan(structures=perfect + others, gradient_frames=9)
    assert [frame.name.endswith("rattled") for frame in plan.workloads["gradient"]] == [True] * 5 + [False] * 4


@pytest.mark.parametrize("baseline", [None, faulty(faults.zeros, "baseline"), BASELINE])
def test_a_calculator_of_zeros_passes_nothing(baseline):
    checks = ["single-point", "gradient", "scan", "curvature", "nve", "relax"]
    plan, limits = make_plan(structures=[crystal()], scan_points=9), Thresholds(nve_min_ps=0, nve_drift=1e3)
    report = validate([faulty(faults.zeros)], baseline, plan=plan, checks=checks, thresholds=limits)
    assert "pass" not in report.claims("faulty").values()
    for check in checks:
        if report.status(check, "faulty") not in ("fail", "not tested", "measured"):
            assert_inconclusive(report, check, "faulty", "--")


def test_close_forces_can_have_far_frequencies(tmp_path):
    atoms = crystal()
    atoms.set_masses([1, 2, 3, 4])
    report = compare(faults.force_ripple, ["single-point", "curvature"], [atoms])
    assert report.data["verdicts"]["faulty"]["failed_checks"] == ["curvature"]
    atoms.calc = EMT()
    vibrations = Vibrations(atoms, name=tmp_path)
    vibrations.run()
    highest = report.findings("curvature", "sound")["highest frequency"]["value"]
    assert highest == pytest.approx(vibrations.get_frequencies()[-1].real)


@pytest.mark.parametrize("points", [3, 43])
def test_a_scan_onto_another_atom_is_bad_input(points):
    # The last atom passes through an image of the first, between two points or on one.
    atoms = bulk("Cu", cubic=True)
    direction = atoms.cell[0] - atoms.positions[-1]
    plan = make_plan(structures=[atoms], scan_direction=direction, scan_range=(0, 3.5), scan_points=points)
    with pytest.raises(InputError, match=r"pushes atom 3 onto atom 0.*--scan-range"):
        validate([SOUND], plan=plan)
    assert validate([SOUND], plan=plan, checks=["single-point"]).failed == []


def test_a_rounded_energy_is_judged_on_steps_that_change_it():
    def rounded(results, atoms):
        results["energy"] = np.float32(results["energy"] - 100)

    assert compare(rounded, ["gradient"]).status("gradient", "faulty") == "pass"


def test_constraints_do_not_hide_forces():
    atoms = crystal()
    atoms.set_constraint(FixAtoms([0, 3]))
    report = compare(faults.flipped_force, ["single-point", "gradient", "scan", "relax"], [atoms])
    assert report.data["verdicts"]["faulty"]["failed_checks"] == ["single-point", "gradient", "scan", "relax"]
    assert set(report.claims("sound").values()) == {"pass", "not tested"}


def test_a_candidate_that_fails_has_no_time_to_the_answer():
    report = compare(faults.force_noise, ["relax", "cost"], relax_max_steps=80)
    assert report.findings("cost", "faulty")["time to a converged structure"]["value"] is None
    assert report.status("cost", "faulty") == "fail"
    assert report.findings("cost", "sound")["time to a converged structure"]["value"] > 0


@pytest.fixture
def costing(monkeypatch):
    """Makes candidates whose force calls take so many seconds, on a clock that nothing else moves."""
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(cost, "_contention", lambda: 1.0)
    for module in (cost, dynamics):
        monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=lambda: clock.now))

    def candidate(name, seconds, fault=faults.offset):
        def spend(results, atoms):
            clock.now += seconds
            fault(results, atoms)

        return faulty(spend, name)

    return candidate


@pytest.mark.parametrize(
    ("seconds", "min_gain", "status"), [(2, 0, "slower"), (2, 1, "fail"), (1, 0, "inconclusive"), (0.5, 1, "pass")]
)
def test_speed_is_the_ratio_of_step_times(costing, seconds, min_gain, status):
    plan, limits = make_plan(structures=[crystal()], relax_max_steps=1), Thresholds(min_gain=min_gain)
    report = validate([costing("new", seconds)], costing("old", 1), plan=plan, checks=["cost"], thresholds=limits)
    assert report.findings("cost", "new")["whole-step gain"]["value"] == pytest.approx(1 / seconds)
    assert report.claims("new")["speed"] == status
    assert report.recommended is None


def test_a_gain_that_a_busy_machine_could_explain_is_inconclusive(costing, monkeypatch):
    monkeypatch.setattr(cost, "_contention", lambda: 3.0)
    plan = make_plan(structures=[crystal()], relax_max_steps=1)
    report = validate([costing("new", 0.5)], costing("old", 1), plan=plan, checks=["cost"])
    assert_inconclusive(report, "cost", "new", "--timed-steps")


def test_the_fastest_candidate_that_passes_everything_is_recommended(costing):
    plan = make_plan(structures=[crystal()], nve_ps=0.1, timestep_fs=2.0, relax_replicates=1, scan_points=9)
    candidates = [costing("wrong", 0.1, faults.swapped_shear), costing("good", 0.9), costing("better", 0.36)]
    checks = ["single-point", "gradient", "scan", "curvature", "nve", "relax", "cost"]
    limits = Thresholds(nve_drift=50, nve_min_ps=0.1)
    report = validate(candidates, costing("old", 1), plan=plan, checks=checks, thresholds=limits)
    assert (report.recommended, report.failed) == ("better", ["wrong"])
    assert report.findings("cost", "better")["time to a stable nanosecond"]["value"] == pytest.approx(50)


def test_a_breakdown_fails_the_timed_checks_too():
    report = validate([faulty(faults.not_finite)], BASELINE, plan=make_plan(structures=[crystal()]))
    assert report.data["verdicts"]["faulty"]["failed_checks"] == list(report.data["checks"])


def test_a_cpu_profile_finds_the_shares_of_a_known_workload():
    x, seconds = torch.ones(576, 576), []
    onednn = CpuAffine(x, None, PRECISIONS["fp32"])
    work = {"oneDNN": lambda: onednn(x), "mm": lambda: x @ x, "other": x.erfinv, "idle": lambda: time.sleep(0.005)}

    def spend(results, atoms):
        for task in work.values():
            started = time.perf_counter()
            while time.perf_counter() < started + 0.03:
                task()
            seconds.append(time.perf_counter() - started)

    plan = make_plan(structures=[crystal()], warm_up_steps=1, profiled_steps=2)
    report = validate([faulty(spend)], plan=plan, checks=["profile"])
    spent = dict(zip(work, 1000 * np.reshape(seconds[-8:], (2, 4)).mean(axis=0), strict=True))
    parts = report.data["checks"]["profile"]["results"]["faulty"]["data"]["parts_ms"]
    assert parts["matrix products"] == pytest.approx(spent["oneDNN"] + spent["mm"], rel=0.3)
    assert parts["other kernels"] == pytest.approx(spent["other"], rel=0.4)


def test_overlapping_operations_are_counted_once():
    spans = [
        Span("hopper_product", 0, 4),
        Span("portable_product", 2, 6),
        Span("attention", 5, 8),
        Span("fmha_cutlassF_f32", 8, 9),
        Span("survey", 10, 12),
        Span("norm_forward", 0, 13),
    ]
    assert apportion(spans) == {"matrix products": 6, "attention": 3, "graph building": 2, "other kernels": 2}


def test_the_kernels_that_list_edges_count_as_graph_building():
    pytest.importorskip("triton")
    from tripet.backends.kernels.geometry.edges import count_edges, fill_edges, pair_edges

    for kernel in (count_edges, fill_edges, pair_edges):
        assert apportion([Span(kernel.fn.__name__, 0, 1)])["graph building"] == 1


def test_a_product_that_starts_early_does_not_take_the_time_of_attention():
    kernels = [Span("hopper_product", 0, 4), Span("hopper_product", 5, 12), Span("attention", 4, 9)]
    times = apportion(one_at_a_time(kernels))
    assert (times["matrix products"], times["attention"]) == (7, 5)


@given(st.lists(st.tuples(st.sampled_from(["aten::mm", "attention", "survey", "x"]), *[st.integers(0, 40)] * 2)))
def test_parts_add_up_to_the_busy_time(raw):
    spans = [Span(name, start, start + length) for name, start, length in raw]
    busy = len({tick for span in spans for tick in range(span.start, span.end)})
    assert sum(apportion(spans).values()) == sum(apportion(one_at_a_time(spans)).values()) == busy
