"""Forces and stress against central differences of the calculator's own energy."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from ase import Atoms
from ase.stress import voigt_6_to_full_3x3_strain

from tripet.validate.candidates import Evaluator
from tripet.validate.documents import Data
from tripet.validate.findings import Claim, Evidence, Finding, Outcome, Status, combined, compact, judged, rms
from tripet.validate.plan import Plan, Settings, component
from tripet.validate.progress import Progress

CLAIMS = (Claim.FORCES,)

_TOO_SMALL = {"forces": 1e-2, "stress": 1e-4}
"""In eV/Å and eV/Å³. Below these sizes, as in a relaxed structure, a wrong sign or scale would not show."""


def method(plan: Plan) -> str:
    settings = plan.settings
    return (
        f"Central differences along the force components {', '.join(settings.gradient_components)}, "
        f"{settings.gradient_directions} random directions and six strains. Large steps show truncation and small "
        "ones rounding. The stable range is the pair of neighbouring steps whose differences agree best, chosen "
        "without looking at the forces; the gap is taken there, extrapolated to a step of zero."
    )


def measure(evaluator: Evaluator, plan: Plan, progress: Progress) -> Data:
    steps = sorted(set(plan.settings.gradient_steps), reverse=True)
    sweeps: dict[str, list[Data]] = {"forces": [], "stress": []}
    for frame in plan.workloads["gradient"]:
        atoms = frame.atoms
        (output,) = evaluator.evaluate([atoms])
        directions = _directions(len(atoms), plan.settings)
        slopes = _slopes(evaluator, atoms, _displaced, directions, steps)
        sweeps["forces"].append({"claimed": np.einsum("dax,ax->d", directions, output["forces"]), "numeric": -slopes})
        if output["stress"] is not None:
            slopes = _slopes(evaluator, atoms, _strained, np.eye(6), steps)
            sweeps["stress"].append({"claimed": output["stress"], "numeric": slopes / atoms.get_volume()})
    return {"steps": steps, **sweeps}


def _directions(atoms: int, settings: Settings) -> np.ndarray:
    named = np.zeros((len(settings.gradient_components), atoms, 3))
    for direction, name in zip(named, settings.gradient_components, strict=True):
        direction[component(name)] = 1
    random = np.random.default_rng(0).normal(size=(settings.gradient_directions, atoms, 3))
    return np.concatenate([named, random / np.linalg.norm(random, axis=(1, 2), keepdims=True)])


def _displaced(atoms: Atoms, move: np.ndarray) -> Atoms:
    atoms = atoms.copy()
    atoms.positions += move
    return atoms


def _strained(atoms: Atoms, strain: np.ndarray) -> Atoms:
    atoms = atoms.copy()
    atoms.set_cell(atoms.cell @ voigt_6_to_full_3x3_strain(strain), scale_atoms=True, apply_constraint=False)
    return atoms


def _slopes(
    evaluator: Evaluator, atoms: Atoms, deform: Callable[..., Atoms], directions: np.ndarray, steps: Sequence[float]
) -> np.ndarray:
    """(steps, directions)"""
    moved = [deform(atoms, sign * step * way) for step in steps for way in directions for sign in (1, -1)]
    energies = np.reshape([output["energy"] for output in evaluator.evaluate(moved)], (len(steps), -1, 2))
    return (energies[..., 0] - energies[..., 1]) / (2 * np.array(steps)[:, None])


def judge(evidence: Evidence) -> Outcome:
    own, baseline, limit = evidence.own["gradient"], evidence.baseline.get("gradient"), evidence.limits.gradient
    findings, data = [], {"steps": own["steps"]}
    for kind in _TOO_SMALL:
        if not own[kind]:
            findings.append(Finding(_title(kind), None, status=Status.NOT_TESTED, note="there is no stress"))
            continue
        resolvable = bool(baseline and baseline[kind] and _worst(kind, baseline, limit)[0].status == Status.PASS)
        finding, stable = _worst(kind, own, limit, resolvable)
        findings.append(finding)
        peaks = [np.abs(np.subtract(sweep["numeric"], sweep["claimed"])).max(axis=1) for sweep in own[kind]]
        data[kind] = {"largest_error": compact(np.max(peaks, axis=0)), "stable_steps": stable}
    return Outcome(findings, data)


def _title(kind: str) -> str:
    return f"{kind} against central differences"


def _worst(kind: str, measurement: Data, limit: float, resolvable: bool = False) -> tuple[Finding, list[float]]:
    """The worst frame's finding, and its stable range. A frame with nothing to show does not count against the rest."""
    frames = [_assess(kind, sweep, measurement["steps"], limit, resolvable) for sweep in measurement[kind]]
    telling = [frame for frame in frames if frame[0].value is not None] or frames
    status = combined(finding.status for finding, _ in telling)
    return max((frame for frame in telling if frame[0].status == status), key=lambda frame: frame[0].value or 0)


def _assess(kind: str, sweep: Data, steps: list[float], limit: float, resolvable: bool) -> tuple[Finding, list[float]]:
    """`resolvable` says that the baseline has a stable range here, so that noise is no excuse for lacking one."""
    numeric, claimed = np.array(sweep["numeric"]), np.array(sweep["claimed"])
    spreads, sizes = np.linalg.norm(np.diff(numeric, axis=0), axis=1), np.linalg.norm(numeric[1:], axis=1)
    # Steps too small to change a rounded energy all give zero: that is not agreement.
    best = int(np.divide(spreads, sizes, out=np.full_like(sizes, np.inf), where=sizes > 0).argmin())
    stable, (coarse, fine) = steps[best : best + 2], numeric[best : best + 2]
    extrapolated = fine + (fine - coarse) / ((stable[0] / stable[1]) ** 2 - 1)
    size, gap = max(rms(claimed), rms(extrapolated)), rms(extrapolated - claimed)
    if size < _TOO_SMALL[kind]:
        note = "too small to tell; rattle or strain the structure"
        return Finding(_title(kind), None, "", Status.INCONCLUSIVE, Claim.FORCES, limit, note=note), stable
    noisy = gap <= 3 * rms(fine - coarse)
    finding = judged(_title(kind), gap / size, "", limit, Claim.FORCES, "no stable range" * (noisy and not resolvable))
    if noisy and finding.status == Status.FAIL:
        finding = replace(finding, note="no stable range, where the baseline has one")
    return finding, stable
