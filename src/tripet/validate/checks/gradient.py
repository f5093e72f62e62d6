"""Forces and stress against central differences of the calculator's own energy."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from ase import Atoms
from ase.stress import voigt_6_to_full_3x3_strain

from tripet.engine.samples import rms
from tripet.validate.candidates import Evaluator
from tripet.validate.documents import Data
from tripet.validate.findings import Claim, Evidence, Finding, Outcome, Status, combined, compact, judged
from tripet.validate.plan import Plan, Settings, component

CLAIMS = (Claim.FORCES,)

_NOISIER = 30
_TOO_SMALL = {"forces": 1e-2, "stress": 1e-4}
"""In eV/Å and eV/Å³. Below these sizes, as in a relaxed structure, a wrong sign or scale would not show."""


def method(plan: Plan) -> str:
    settings = plan.settings
    return (
        f"Central differences along the force components {', '.join(settings.gradient_components)}, "
        f"{settings.gradient_directions} random directions and six strains. Large steps show truncation and small "
        "ones rounding. Neighbouring steps are extrapolated to a step of zero. The gap is taken in the stable range: "
        "the three steps whose two extrapolations agree best, chosen without looking at the forces."
    )


def measure(evaluator: Evaluator, plan: Plan) -> Data:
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
    """Central differences of the energy, shaped (steps, directions)."""
    moved = [deform(atoms, sign * step * way) for step in steps for way in directions for sign in (1, -1)]
    energies = np.reshape([output["energy"] for output in evaluator.evaluate(moved)], (len(steps), -1, 2))
    return (energies[..., 0] - energies[..., 1]) / (2 * np.array(steps)[:, None])


@dataclass(frozen=True)
class _Agreement:
    """How well one frame's forces or stress match central differences. The three numbers are RMS values."""

    size: float
    gap: float
    uncertainty: float
    stable_steps: list[float]

    @classmethod
    def of(cls, sweep: Data, steps: list[float]) -> "_Agreement":
        numeric, claimed = np.array(sweep["numeric"]), np.array(sweep["claimed"])
        # Two neighbouring steps cancel the leading term of truncation, which grows as the square of the step.
        ratios = np.divide(steps[:-1], steps[1:])[:, None]
        estimates = numeric[1:] + np.diff(numeric, axis=0) / (ratios**2 - 1)
        spreads = np.linalg.norm(np.diff(estimates, axis=0), axis=1)
        # Steps too small to change a rounded energy all give zero: that is not agreement.
        best = int(np.where(numeric[2:].any(axis=1), spreads, np.inf).argmin())
        coarse, fine = estimates[best : best + 2]
        gap = min(rms(coarse - claimed), rms(fine - claimed))
        return cls(max(rms(claimed), rms(coarse)), gap, rms(fine - coarse), steps[best : best + 3])


def judge(evidence: Evidence) -> Outcome:
    own, baseline = evidence.own["gradient"], evidence.baseline.get("gradient", {})
    findings, data = [], {"steps": own["steps"]}
    for kind in _TOO_SMALL:
        title = f"{kind} against central differences"
        if not own[kind]:
            findings.append(Finding(title, None, status=Status.NOT_TESTED, note="there is no stress"))
            continue
        ours, theirs = ([_Agreement.of(sweep, own["steps"]) for sweep in one.get(kind, [])] for one in (own, baseline))
        frames = [
            (_finding(title, one, other, _TOO_SMALL[kind], evidence.limits.gradient), one.stable_steps)
            for one, other in zip(ours, theirs if len(theirs) == len(ours) else [None] * len(ours), strict=True)
        ]
        # Report the worst frame, leaving out those whose forces are too small to tell.
        telling = [frame for frame in frames if frame[0].value is not None] or frames
        status = combined(finding.status for finding, _ in telling)
        finding, stable = max((one for one in telling if one[0].status == status), key=lambda one: one[0].value or 0)
        findings.append(finding)
        peaks = [np.abs(np.subtract(sweep["numeric"], sweep["claimed"])).max(axis=1) for sweep in own[kind]]
        data[kind] = {"largest_error": compact(np.max(peaks, axis=0)), "stable_steps": stable}
    return Outcome(findings, data)


def _finding(title: str, own: _Agreement, baseline: _Agreement | None, too_small: float, limit: float) -> Finding:
    if own.size < too_small:
        note = "too small to tell; give a --structure that is rattled or strained"
        return Finding(title, None, "", Status.INCONCLUSIVE, Claim.FORCES, limit, note=note)
    finding = judged(title, own.gap / own.size, "", limit, Claim.FORCES)
    if finding.status == Status.PASS or own.gap > 3 * own.uncertainty:
        return finding
    # Noise hides whether the forces are right. That is the candidate's fault only if the baseline is far quieter.
    if baseline and baseline.gap <= limit * baseline.size and own.uncertainty > _NOISIER * baseline.uncertainty:
        return replace(finding, note="no stable range, where the baseline has one")
    return replace(finding, status=Status.INCONCLUSIVE, note="no stable range; other --gradient-steps may find one")
