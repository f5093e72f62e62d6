"""From measurements to a verdict per candidate."""

from dataclasses import asdict, dataclass

from tripet.validate.checks import CHECKS, TIMED
from tripet.validate.checks.cost import WHOLE_STEP_GAIN
from tripet.validate.documents import Data
from tripet.validate.findings import Claim, Evidence, Finding, Outcome, Status, combined
from tripet.validate.plan import Plan
from tripet.validate.thresholds import Thresholds

Outcomes = dict[str, Outcome]


@dataclass(frozen=True)
class Roles:
    """The names of the calculators in each role. `calculators` holds a description of each."""

    candidates: list[str]
    baseline: str | None
    references: list[str]
    calculators: dict[str, Data]


def judge_all(roles: Roles, measurements: Data, checks: list[str], plan: Plan, limits: Thresholds) -> Data:
    """The report's verdicts and results. The baseline is judged too, but only candidates count as failures."""
    names = list(dict.fromkeys(name for name in (roles.baseline, *roles.candidates) if name is not None))
    outcomes = {name: _judge(name, roles, measurements, checks, plan, limits) for name in names}
    results = {
        check: {
            name: {"status": own[check].status, "kept": measurements[name][check]["kept"], **asdict(own[check])}
            for name, own in outcomes.items()
        }
        for check in checks
    }
    verdicts = {name: _verdict(own) for name, own in outcomes.items()}
    return {
        "candidates": roles.candidates,
        "baseline": roles.baseline,
        "calculators": roles.calculators,
        "failed": [name for name in roles.candidates if verdicts[name]["failed_checks"]],
        "recommended": _recommended({name: outcomes[name] for name in roles.candidates}),
        "remedy": _remedy([outcomes[name] for name in roles.candidates if roles.baseline not in (None, name)]),
        "verdicts": verdicts,
        "checks": {check: {"method": CHECKS[check].method(plan), "results": results[check]} for check in checks},
        "not_tested": _not_tested(outcomes, measurements, checks),
    }


def _judge(name: str, roles: Roles, measurements: Data, checks: list[str], plan: Plan, limits: Thresholds) -> Outcomes:
    def finished(whose: str) -> dict[str, Data]:
        return {check: data for check, data in measurements[whose].items() if "breakdown" not in data}

    baseline = roles.baseline if roles.baseline != name else None
    evidence = Evidence(
        plan,
        limits,
        own=finished(name),
        baseline=finished(baseline) if baseline is not None else {},
        references={other: finished(other) for other in roles.references if other != name},
        is_baseline=name == roles.baseline,
        emulated=any(roles.calculators[one]["emulated"] for one in (name, baseline) if one is not None),
        outcomes={},
    )
    for check in checks:
        if check in evidence.own:
            evidence.outcomes[check] = CHECKS[check].judge(evidence)
        else:
            note, claims = measurements[name][check]["breakdown"], CHECKS[check].CLAIMS
            findings = [Finding("breakdown", None, status=Status.FAIL, claim=claim, note=note) for claim in claims]
            evidence.outcomes[check] = Outcome(findings)
    return evidence.outcomes


def _verdict(outcomes: Outcomes) -> Data:
    """Each claim's status, and the findings that decided it."""
    claims = {}
    for claim in Claim:
        found = [(check, one) for check, outcome in outcomes.items() for one in outcome.findings if one.claim == claim]
        status = combined(finding.status for _, finding in found)
        deciding = [[check, finding.name] for check, finding in found if finding.status == status]
        claims[claim] = {"status": status, "deciding": deciding}
    failed = [check for check, outcome in outcomes.items() if outcome.status == Status.FAIL]
    return {"claims": claims, "failed_checks": failed}


def _recommended(outcomes: dict[str, Outcomes]) -> str | None:
    """The fastest of those that passed every check of the physics, and are faster than the baseline."""
    required = [*(check for check in CHECKS if check not in TIMED), "cost"]
    gains = {
        name: finding.value
        for name, own in outcomes.items()
        if all(check in own and own[check].status == Status.PASS for check in required)
        and all(outcome.status != Status.FAIL for outcome in own.values())
        for finding in own["cost"].findings
        if finding.name == WHOLE_STEP_GAIN and finding.value
    }
    return max(gains, key=gains.__getitem__, default=None)


def _remedy(candidates: list[Outcomes]) -> Data | None:
    """Settings that should settle every candidate that could still be recommended, or None if there is none."""
    doubted = (Status.FAIL, Status.INCONCLUSIVE, Status.SLOWER)
    remedies = [[f.remedy for one in own.values() for f in one.findings if f.status in doubted] for own in candidates]
    curable = [own for own in remedies if all(own)]
    # Every remedy raises a number, so sorting lets the largest win.
    return dict(sorted(item for own in curable for remedy in own for item in remedy.items())) if curable else None


def _not_tested(outcomes: dict[str, Outcomes], measurements: Data, checks: list[str]) -> list[str]:
    gaps: dict[str, list[str]] = {}
    for name, own in outcomes.items():
        for check, outcome in own.items():
            for finding in outcome.findings:
                if finding.status == Status.NOT_TESTED:
                    gaps.setdefault(f"{check}, {finding.name}: {finding.note}", []).append(name)
    skipped = [check for check in CHECKS if check not in checks]
    return [
        *([f"Checks that were not selected: {', '.join(skipped)}."] if skipped else []),
        *(f"{gap} ({', '.join(names)})." for gap, names in gaps.items()),
        *(
            f"{check}, against {name}, which broke down: {data['breakdown']}."
            for name in measurements.keys() - outcomes.keys()
            for check, data in measurements[name].items()
            if "breakdown" in data
        ),
        "Other structures, temperatures, system sizes and hardware than those named here.",
    ]
