"""The energy along one coordinate: is it smooth, and is the force its slope?"""

from collections.abc import Sequence

import numpy as np
from numpy.polynomial import Polynomial

from tripet.validate.candidates import Evaluator
from tripet.validate.documents import Data
from tripet.validate.findings import Claim, Evidence, Finding, Outcome, compact, judged
from tripet.validate.plan import Plan
from tripet.validate.progress import Progress

CLAIMS = (Claim.ENERGIES, Claim.FORCES)

_FINE_POINTS, _FINE_SPACING, _FINE_DEGREE = 16, 1e-3, 4
_SPLITS, _DEEPEST = 20, 5


def method(plan: Plan) -> str:
    settings = plan.settings
    low, high = settings.scan_range
    return (
        f"Atoms {', '.join(map(str, settings.scan_atoms))} move along {tuple(settings.scan_direction)} from {low:g} "
        f"to {high:g} Å in {settings.scan_points} points. Each energy change is set against the work of the force, "
        f"and the worst stretches are halved {_SPLITS} times in all: a steep curve's gap shrinks, a jump's does not. "
        f"Noise is the scatter about a smooth fit to {_FINE_POINTS} points {_FINE_SPACING:g} Å apart."
    )


def measure(evaluator: Evaluator, plan: Plan, progress: Progress) -> Data:
    """A point is (displacement, energy, force), and a panel is three evenly spaced points."""
    settings, start = plan.settings, plan.atoms("scan")
    move = np.zeros((len(start), 3))
    move[list(settings.scan_atoms)] = np.divide(settings.scan_direction, np.linalg.norm(settings.scan_direction))

    def points(displacements: Sequence[float] | np.ndarray) -> np.ndarray:
        structures = [start.copy() for _ in displacements]
        for atoms, displacement in zip(structures, displacements, strict=True):
            atoms.positions += displacement * move
        outputs = evaluator.evaluate(structures)
        return np.c_[displacements, [(output["energy"], np.vdot(output["forces"], move)) for output in outputs]]

    low, high = settings.scan_range
    curve = points(np.linspace(low, high, settings.scan_points))
    panels = [(0, panel) for panel in _panels(curve)]
    for _ in range(_SPLITS):
        splittable = [index for index, (depth, _) in enumerate(panels) if depth < _DEEPEST]
        index = max(splittable, key=lambda index: abs(_unexplained(panels[index][1])))
        depth, panel = panels[index]
        between = points((panel[1:, 0] + panel[:-1, 0]) / 2)
        panels[index : index + 1] = [(depth + 1, half) for half in _panels(np.insert(panel, [1, 2], between, axis=0))]
    fine = points(np.clip(0, low, high) + _FINE_SPACING * np.arange(_FINE_POINTS))
    return {"curve": curve, "fine": fine, "depths": [depth for depth, _ in panels], "panels": [p for _, p in panels]}


def _panels(curve: np.ndarray) -> list[np.ndarray]:
    return [curve[first : first + 3] for first in range(0, len(curve) - 2, 2)]


def _unexplained(panel: np.ndarray) -> float:
    """The energy change over a panel, less the work against the force by Simpson's rule."""
    places, energies, forces = panel.T
    return float(energies[2] - energies[0] + (places[2] - places[0]) * np.dot(forces, [1, 4, 1]) / 6)


def judge(evidence: Evidence) -> Outcome:
    own, limits = evidence.own["scan"], evidence.limits
    curve, fine, panels = (np.array(own[key]) for key in ("curve", "fine", "panels"))
    places, energies, forces = curve.T

    smooth = Polynomial.fit(fine[:, 0], fine[:, 1] - fine[0, 1], _FINE_DEGREE)
    scatter = fine[:, 1] - fine[0, 1] - smooth(fine[:, 0])
    noise = float(np.linalg.norm(scatter) / np.sqrt(_FINE_POINTS - _FINE_DEGREE - 1))

    gaps = np.array([_unexplained(panel) for panel in panels])
    too_coarse = "not resolved; scan a shorter range, or with more points"
    isolated = np.abs(gaps[np.equal(own["depths"], _DEEPEST)]).max(initial=0) > limits.scan_jump
    unexplained, at_first = float(np.abs(gaps).sum()), sum(abs(_unexplained(panel)) for panel in _panels(curve))
    # On a flat curve, rounding alone would be a large share of nothing.
    travelled = max(float(np.abs(np.diff(energies)).sum()), 0.1)
    jump_doubt = "" if isolated else too_coarse
    slope_doubt = too_coarse if unexplained < at_first / 2 else ""
    if unexplained <= 3 * noise * len(gaps):
        slope_doubt = "within the noise of the energy"
    findings = [
        judged("point-to-point noise", noise, "eV", limits.scan_noise, Claim.ENERGIES),
        judged("largest jump", float(np.abs(gaps).max()), "eV", limits.scan_jump, Claim.ENERGIES, jump_doubt),
        judged("force against slope", unexplained / travelled, "", limits.scan_slope, Claim.FORCES, slope_doubt),
    ]
    for name, reference in evidence.references.items():
        if "scan" in reference:
            apart = energies - np.array(reference["scan"]["curve"])[:, 1]
            widest = float(np.abs(apart - apart.mean()).max())
            findings.append(judged(f"curve against {name}", widest, "eV", limits.scan_curve, Claim.ENERGIES))
            findings.append(Finding(f"noise against {name}", float(np.diff(apart).std() / np.sqrt(2)), "eV"))
    data = {
        "displacement": compact(places),
        "energy": compact(energies - energies[-1]),
        "force": compact(forces),
        "panel_centre": compact(panels[:, 1, 0]),
        "unexplained": compact(gaps),
        "scatter": compact(scatter),
    }
    return Outcome(findings, data)
