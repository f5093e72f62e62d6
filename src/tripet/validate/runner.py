"""A whole validation: measure, judge, report."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from datetime import UTC, datetime
from pathlib import Path

from tripet import hardware
from tripet.errors import InputError
from tripet.validate.candidates import Candidate
from tripet.validate.checks import CHECKS, scan
from tripet.validate.documents import Data, PathLike
from tripet.validate.measuring import Subject, measure_all
from tripet.validate.plan import Plan, make_plan
from tripet.validate.progress import claim_directory
from tripet.validate.reference_set import ReferenceSet
from tripet.validate.report import Report
from tripet.validate.thresholds import Thresholds
from tripet.validate.verdicts import Roles, judge_all

_EXACT_CHECKS = ("single-point", "scan", "curvature")
_COMPARABLE_SINCE = "0.1.0"
"""The oldest release whose measurements equal today's. Progress stores it, and so survives an upgrade."""

_REFERENCE_SET = "the reference set"


def validate(
    candidates: Sequence[Candidate],
    baseline: Candidate | None = None,
    *,
    exact: Candidate | None = None,
    plan: Plan | None = None,
    checks: Sequence[str] | None = None,
    thresholds: Thresholds | None = None,
    directory: PathLike | None = None,
    restart: bool = False,
    reference_set: PathLike | None = None,
    save_reference: PathLike | None = None,
    jobs: int = 1,
    log: Callable[[str], None] = lambda line: None,
) -> Report:
    """Compare `candidates` with a `baseline`, and their single points with an `exact` calculator such as float64.

    With a `directory`, the report is written there, and a validation that was interrupted there goes on.
    """
    plan, thresholds = plan or make_plan(), thresholds or Thresholds()
    saved = ReferenceSet.read(reference_set) if reference_set else None
    if saved:
        plan = replace(plan, workloads=plan.workloads | {"single-point": saved.frames})
    checks = checks if checks is not None else ["single-point"] if saved else list(CHECKS)
    if unknown := [check for check in checks or [""] if check not in CHECKS]:
        raise InputError(f"unknown check {unknown[0]!r}; choose from {', '.join(CHECKS)}")
    selected = [check for check in CHECKS if check in checks]
    subjects = _subjects(candidates, baseline, exact, selected)
    trusted = exact or baseline or candidates[0]
    if jobs < 1:
        raise InputError(f"jobs must be 1 or more, not {jobs}")
    if "scan" in selected:
        scan.require_clear_path(plan)
    if (saved or save_reference) and "single-point" not in selected:
        raise InputError("a reference set needs the single-point check")
    if save_reference and Path(save_reference).exists():
        raise InputError(f"{save_reference} exists, and a reference set is never overwritten")

    def claim_folder(descriptions: dict[str, Data]) -> Path | None:
        if directory is None:
            return None
        machine = _hardware(descriptions)
        identity = {
            "candidates": [[candidate.name, descriptions[candidate.name]["model"]] for candidate in candidates],
            "baselines": [one and one.name for one in (baseline, exact)],
            "structures": plan.digest(),
            "settings": asdict(plan.settings) | {"nve_ps": None, "nve_replicas": None},
            "thresholds": asdict(thresholds),
            "hardware or versions": [machine["device"], _COMPARABLE_SINCE, machine["torch"]],
        }
        return claim_directory(Path(directory), identity, restart)

    descriptions, measurements = measure_all(subjects, plan, claim_folder, jobs, log)
    context = {"created": datetime.now(UTC).isoformat(timespec="seconds"), "hardware": _hardware(descriptions)}
    calculators = {one.name: {"source": one.source} | descriptions[one.name] for one, _ in subjects}
    references = [one.name for one in (exact, baseline) if one and one.name in measurements]
    if saved:
        references.append(_REFERENCE_SET)
        measurements[_REFERENCE_SET] = {"single-point": {"outputs": saved.outputs, "kept": False}}
    roles = Roles([one.name for one in candidates], baseline.name if baseline else None, references, calculators)
    report = Report(
        context
        | plan.describe()
        | {"thresholds": thresholds.describe(), "reference_set": saved.origin if saved else None}
        | judge_all(roles, measurements, selected, plan, thresholds)
    )
    if directory is not None:
        report.write(directory)
    if save_reference:
        result = measurements[trusted.name]["single-point"]
        if "breakdown" in result:
            raise InputError(f"no reference set was saved, because {trusted.name} broke down: {result['breakdown']}")
        origin = context | {"calculator": trusted.name} | calculators[trusted.name]
        ReferenceSet(plan.workloads["single-point"], result["outputs"], origin).write(save_reference)
    return report


def _subjects(
    candidates: Sequence[Candidate], baseline: Candidate | None, exact: Candidate | None, checks: Sequence[str]
) -> list[Subject]:
    """Each calculator once, though it may have several roles."""
    if not candidates:
        raise InputError("there are no candidates to validate")
    listed = [Subject(one, checks) for one in (baseline, *candidates) if one]
    if exact and (exact_checks := [check for check in checks if check in _EXACT_CHECKS]):
        listed.append(Subject(exact, exact_checks))
    subjects: dict[str, Subject] = {}
    for subject in listed:
        name = subject.candidate.name
        if subjects.setdefault(name, subject).candidate != subject.candidate or name == _REFERENCE_SET:
            raise InputError(f"two different calculators are named {name!r}")
    return list(subjects.values())


def _hardware(descriptions: dict[str, Data]) -> Data:
    devices = [known["device"] or ("cuda" if known["CUDA_started"] else "cpu") for known in descriptions.values()]
    return hardware.describe(next((device for device in devices if device != "cpu"), "cpu"))
