"""Energies, forces and stress against each reference, beside the noise of the calculators themselves."""

from collections.abc import Sequence

import numpy as np
from ase import Atoms

from tripet.engine.samples import rms
from tripet.validate.candidates import Evaluator
from tripet.validate.documents import Data
from tripet.validate.findings import Claim, Evidence, Finding, Outcome, Status, compact, judged, noise_doubt, vacuous
from tripet.validate.frames import Frame, by_composition, geometries
from tripet.validate.plan import Plan

CLAIMS = (Claim.ENERGIES, Claim.FORCES)

# The label, unit and claim of each quantity, by the name of its threshold.
_QUANTITIES = {
    "energy": ("energy", "eV/atom", Claim.ENERGIES),
    "force_rms": ("force RMS", "eV/Å", Claim.FORCES),
    "force_max": ("force max", "eV/Å", Claim.FORCES),
    "stress": ("stress", "eV/Å³", Claim.FORCES),
}
_NOISE_FRAMES = 8
_OFFSET_SPREAD = 0.01
"""An offset is constant only if it varies by less than this share of itself, as well as by less than the limit."""


def method(plan: Plan) -> str:
    return (
        "Each error is that of the worst frame. A calculator's noise is its largest change when the first "
        f"{_NOISE_FRAMES} frames are repeated, or have their atoms permuted. Errors against labels are not judged."
    )


def measure(evaluator: Evaluator, plan: Plan) -> Data:
    frames = plan.workloads["single-point"]
    outputs = evaluator.evaluate([frame.atoms for frame in frames])
    sample, random = frames[:_NOISE_FRAMES], np.random.default_rng(0)
    orders = [random.permutation(len(frame.atoms)) for frame in sample]
    permuted = evaluator.evaluate([_permuted(frame.atoms, order) for frame, order in zip(sample, orders, strict=True)])
    for output, order in zip(permuted, orders, strict=True):
        output["forces"] = output["forces"][np.argsort(order)]
    repeated = evaluator.evaluate([frame.atoms for frame in sample])
    reruns = {"repeats": repeated, "permutations": permuted}
    noise = {cause: _worst(_errors(sample, again, outputs[: len(sample)])) for cause, again in reruns.items()}
    return {"outputs": outputs, "noise": noise}


def _permuted(atoms: Atoms, order: np.ndarray) -> Atoms:
    free = atoms.copy()
    free.set_constraint()
    return free[order]


def judge(evidence: Evidence) -> Outcome:
    frames, own = evidence.plan.workloads["single-point"], evidence.own["single-point"]
    references = {name: data["single-point"] for name, data in evidence.references.items() if "single-point" in data}
    findings: list[Finding] = []
    plotted = {}
    for name, reference in references.items():
        errors = _errors(frames, own["outputs"], reference["outputs"])
        findings += _remove_offsets(frames, errors["energy"], name, evidence.limits.energy)
        worst, noise = _worst(errors), _noise(reference)
        for key, (label, unit, claim) in _QUANTITIES.items():
            if key in worst:
                limit, doubt = getattr(evidence.limits, key), noise_doubt(worst[key], noise.get(key, 0), name)
                findings.append(judged(f"{label} against {name}", worst[key], unit, limit, claim, doubt))
        if "stress" not in worst:
            findings.append(Finding(f"stress against {name}", None, status=Status.NOT_TESTED, note="there is none"))
        plotted[name] = {key: compact(np.abs(list(values.values())), 200) for key, values in errors.items()}
    if not any(np.any(output["forces"]) or output["energy"] for output in own["outputs"]):
        findings = vacuous(findings, "every result is zero; give a --structure whose atoms interact")
    if not references and not evidence.is_baseline:
        findings.append(Finding("errors", None, status=Status.NOT_TESTED, note="there is no reference"))
    labelled = _errors(frames, own["outputs"], [frame.labels for frame in frames])
    findings += _remove_offsets(frames, labelled["energy"], "labels", evidence.limits.energy)
    unjudged = {f"noise from {cause}: {{}}": values for cause, values in own["noise"].items()}
    for title, values in ({"{} against labels": _worst(labelled)} | unjudged).items():
        findings += [Finding(title.format(_QUANTITIES[key][0]), values[key], _QUANTITIES[key][1]) for key in values]
    return Outcome(findings, {"errors": plotted, "noise": own["noise"], "labels": _worst(labelled)})


def _errors(frames: Sequence[Frame], outputs: Sequence[Data], truths: Sequence[Data]) -> dict[str, dict[int, float]]:
    """The errors by quantity and frame, wherever both sides have a value. Only energies keep their sign."""
    errors: dict[str, dict[int, float]] = {key: {} for key in _QUANTITIES}
    for index, (frame, output, truth) in enumerate(zip(frames, outputs, truths, strict=True)):
        shared = [key for key in output if output[key] is not None and truth[key] is not None]
        gaps = {key: np.subtract(output[key], truth[key]) for key in shared}
        if "energy" in gaps:
            errors["energy"][index] = float(gaps["energy"]) / len(frame.atoms)
        if "forces" in gaps:
            errors["force_rms"][index] = rms(gaps["forces"])
            errors["force_max"][index] = float(np.abs(gaps["forces"]).max())
        if "stress" in gaps:
            errors["stress"][index] = float(np.abs(gaps["stress"]).max())
    return errors


def _worst(errors: dict[str, dict[int, float]]) -> dict[str, float]:
    return {key: max(map(abs, values.values())) for key, values in errors.items() if values}


def _noise(measurement: Data) -> dict[str, float]:
    causes = measurement.get("noise", {}).values()
    return {key: max(cause[key] for cause in causes) for key in next(iter(causes), {})}


def _remove_offsets(frames: Sequence[Frame], errors: dict[int, float], against: str, limit: float) -> list[Finding]:
    """Subtract from `errors` each composition's offset that matters and is shown to be constant, and report it."""
    findings = []
    for formula, group in by_composition(frames, errors).items():
        values = np.array([errors[index] for index in group])
        offset = float(values.mean())
        constant = np.abs(values - offset).max() <= min(limit, _OFFSET_SPREAD * abs(offset))
        if abs(offset) > limit and constant and geometries(frames[index] for index in group) > 1:
            errors.update({index: errors[index] - offset for index in group})
            note = f"constant over {len(group)} frames, and removed"
            findings.append(Finding(f"energy offset of {formula} against {against}", offset, "eV/atom", note=note))
    return findings
