"""The energy along one coordinate: is it smooth, and is the force its slope?"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from ase.data import covalent_radii
from numpy.polynomial import Polynomial

from tripet.errors import InputError
from tripet.validate.candidates import Evaluator
from tripet.validate.documents import Data
from tripet.validate.findings import Claim, Evidence, Finding, Outcome, compact, judged, vacuous
from tripet.validate.frames import close_pairs
from tripet.validate.plan import Plan

CLAIMS = (Claim.ENERGIES, Claim.FORCES)

_FINE_POINTS, _FINE_SPACING, _FINE_DEGREE = 16, 1e-3, 4
_SPLITS, _DEEPEST = 20, 5
_PATH_SPACING, _MOST_PATH_POINTS = 0.05, 2000
_FLAT_EV = 1e-5
_CLOSEST = 1 / 3
"""How close a scan may bring two atoms, as a share of the sum of their covalent radii. No model is trained closer."""


def method(plan: Plan) -> str:
    settings = plan.settings
    low, high = settings.scan_range
    return (
        f"Atoms {', '.join(map(str, settings.scan_atoms))} move along {tuple(settings.scan_direction)} from {low:g} "
        f"to {high:g} Å in {settings.scan_points} points. Each energy change is set against the work of the force, "
        f"and the worst stretches are halved {_SPLITS} times in all: a steep curve's gap shrinks, a jump's does not. "
        f"Noise is the scatter about a smooth fit to {_FINE_POINTS} points {_FINE_SPACING:g} Å apart."
    )


def require_clear_path(plan: Plan) -> None:
    """Refuse a scan that pushes one atom onto another, since every calculator would fail it."""
    (frame,), move, (low, high) = plan.workloads["scan"], _move(plan), plan.settings.scan_range
    atoms, is_moved = frame.atoms.copy(), np.any(move, axis=1)
    radii = _CLOSEST * covalent_radii[atoms.numbers]
    path = np.linspace(low, high, int(min((high - low) / _PATH_SPACING + 2, _MOST_PATH_POINTS)))
    for displacement in np.union1d(path, np.linspace(low, high, plan.settings.scan_points)):
        atoms.positions = frame.atoms.positions + displacement * move
        moved, other, vectors = close_pairs(atoms, 2 * radii.max())
        collides = is_moved[moved] & ~is_moved[other] & (np.linalg.norm(vectors, axis=1) < radii[moved] + radii[other])
        if collides.any():
            pair = collides.argmax()
            raise InputError(
                f"at {displacement:.2f} Å, the scan of {frame.name} pushes atom {moved[pair]} onto atom {other[pair]}; "
                "change --scan-range, --scan-direction or --scan-atoms"
            )


def _move(plan: Plan) -> np.ndarray:
    settings, move = plan.settings, np.zeros((len(plan.atoms("scan")), 3))
    move[list(settings.scan_atoms)] = np.divide(settings.scan_direction, np.linalg.norm(settings.scan_direction))
    return move


def measure(evaluator: Evaluator, plan: Plan) -> Data:
    """A point is (displacement, energy, force), and a panel is three evenly spaced points."""
    settings, start, move = plan.settings, plan.atoms("scan"), _move(plan)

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
    too_coarse = "not resolved; a shorter --scan-range or more --scan-points would tell"
    isolated = np.abs(gaps[np.equal(own["depths"], _DEEPEST)]).max(initial=0) > limits.scan_jump
    unexplained, at_first = float(np.abs(gaps).sum()), sum(abs(_unexplained(panel)) for panel in _panels(curve))
    # The floor of 0.1 eV keeps rounding from being a large share of a nearly flat curve's changes.
    travelled = max(float(np.abs(np.diff(energies)).sum()), 0.1)
    jump_doubt = "" if isolated else too_coarse
    slope_doubt = too_coarse if unexplained < at_first / 2 else ""
    if unexplained <= 3 * noise * len(gaps):
        slope_doubt = "within the noise of the energy; a wider --scan-range may tell"
    findings = [
        judged("point-to-point noise", noise, "eV", limits.scan_noise, Claim.ENERGIES),
        judged("largest jump", float(np.abs(gaps).max()), "eV", limits.scan_jump, Claim.ENERGIES, jump_doubt),
        judged("force against slope", unexplained / travelled, "", limits.scan_slope, Claim.FORCES, slope_doubt),
    ]
    # At least four times as fine, and with no panel wider than 0.1 Å.
    finer = {"scan_points": 2 * max(2 * len(curve), int(np.ptp(places) / 0.1) + 1) + 1}
    findings = [replace(one, remedy=finer) if one.note == too_coarse else one for one in findings]
    for name, reference in evidence.references.items():
        if "scan" in reference:
            apart = energies - np.array(reference["scan"]["curve"])[:, 1]
            widest = float(np.abs(apart - apart.mean()).max())
            findings.append(judged(f"curve against {name}", widest, "eV", limits.scan_curve, Claim.ENERGIES))
            findings.append(Finding(f"noise against {name}", float(np.diff(apart).std() / np.sqrt(2)), "eV"))
    if np.ptp(energies) <= _FLAT_EV:
        findings = vacuous(findings, "the energy does not change; try other --scan-atoms or another --scan-direction")
    data = {
        "displacement": compact(places),
        "energy": compact(energies - energies[-1]),
        "force": compact(forces),
        "panel_centre": compact(panels[:, 1, 0]),
        "unexplained": compact(gaps),
        "scatter": compact(scatter),
    }
    return Outcome(findings, data)
