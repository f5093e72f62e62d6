"""Vibrational frequencies against each reference's. Close forces do not imply close second derivatives."""

import numpy as np
from ase import Atoms, units

from tripet.properties.hessian import DEFAULT_STEP, differenced
from tripet.validate.candidates import Evaluator
from tripet.validate.documents import Data
from tripet.validate.findings import Claim, Evidence, Finding, Outcome, Status, compact, judged, noise_doubt, vacuous
from tripet.validate.plan import Plan

CLAIMS = (Claim.TASK,)

_UNIT = "cm⁻¹"
_WAVENUMBER = units._hbar * units.J * units.second / units.invcm
"""Converts an angular frequency in ASE's units to cm⁻¹."""

_SOFT = 100.0
"""A mode under this many cm⁻¹ is soft. A frequency is a square root, so near zero any error moves it far."""

_NO_CURVATURE = 1.0
_NOISE_ATOMS, _NOISE_STEP = 4, 1.001 * DEFAULT_STEP


def method(plan: Plan) -> str:
    return (
        f"The Hessian of the first {len(_moved(plan))} atoms, from central differences of the forces at "
        f"{DEFAULT_STEP:g} Å, gives frequencies that are compared in order. The structure is not relaxed, and an "
        f"imaginary frequency counts as negative. A mode under {_SOFT:g} {_UNIT} is judged by how far its error in "
        f"curvature would move one of {_SOFT:g} {_UNIT}. Noise is the change in the frequencies of the first "
        f"{len(_moved(plan)[:_NOISE_ATOMS])} atoms at a step that is 0.1% longer."
    )


def _moved(plan: Plan) -> np.ndarray:
    return np.arange(len(plan.atoms("curvature")))[: plan.settings.curvature_atoms]


def measure(evaluator: Evaluator, plan: Plan) -> Data:
    atoms, moved = plan.atoms("curvature"), _moved(plan)

    def hessian(step: float, moved: np.ndarray) -> np.ndarray:
        return differenced(atoms, lambda copies: [one["forces"] for one in evaluator.evaluate([*copies])], step, moved)

    whole, again = hessian(DEFAULT_STEP, moved), hessian(_NOISE_STEP, moved[:_NOISE_ATOMS])
    noise = _gaps(_frequencies(atoms, whole[: len(again), : len(again)]), _frequencies(atoms, again)).max()
    return {"frequencies": _frequencies(atoms, whole), "noise": noise}


def _frequencies(atoms: Atoms, hessian: np.ndarray) -> np.ndarray:
    """In cm⁻¹. `hessian` may cover only the first atoms."""
    weights = np.repeat(atoms.get_masses(), 3)[: len(hessian)] ** -0.5
    squares = np.linalg.eigvalsh(weights[:, None] * hessian * weights)
    return _WAVENUMBER * np.sign(squares) * np.sqrt(np.abs(squares))


def _gaps(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """The difference of stiff modes. For soft ones, how far the same error would move a mode of `_SOFT`."""
    return np.abs(ours * abs(ours) - theirs * abs(theirs)) / np.maximum(abs(ours) + abs(theirs), 2 * _SOFT)


def judge(evidence: Evidence) -> Outcome:
    own = evidence.own["curvature"]
    frequencies = np.array(own["frequencies"])
    findings, gaps = [], {}
    for name, measurements in evidence.references.items():
        if reference := measurements.get("curvature"):
            gaps[name] = _gaps(frequencies, np.array(reference["frequencies"]))
            widest, limit = float(gaps[name].max()), evidence.limits.frequency
            doubt = noise_doubt(widest, reference["noise"], name)
            findings.append(judged(f"frequencies against {name}", widest, _UNIT, limit, Claim.TASK, doubt))
    if np.abs(frequencies).max() < _NO_CURVATURE:
        findings = vacuous(findings, "nothing vibrates; give a --structure whose first atoms are bonded")
    if not gaps and not evidence.is_baseline:
        findings.append(Finding("frequencies", None, status=Status.NOT_TESTED, note="there is no reference"))
    findings += [Finding("highest frequency", float(frequencies[-1]), _UNIT), Finding("noise", own["noise"], _UNIT)]
    data = {"frequencies": compact(frequencies), "gaps": {name: compact(gaps[name]) for name in gaps}}
    return Outcome(findings, data)
