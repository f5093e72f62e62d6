"""Drift and fluctuation of the total energy at constant N, V and E, against the baseline's."""

import math
import time
from dataclasses import dataclass

import numpy as np

from tripet.validate.candidates import Evaluator
from tripet.validate.checks.dynamics import Dynamics
from tripet.validate.documents import Data
from tripet.validate.findings import Claim, Evidence, Finding, Outcome, Status, compact, judged, rms
from tripet.validate.plan import Plan
from tripet.validate.progress import Progress

CLAIMS = (Claim.TASK,)

_BLOCKS, _BLOCK_SAMPLES, _SIGMAS = 10, 4, 3
_SAVE_SECONDS = 5.0
_QUIET = 1e-4
"""In meV/atom. A fluctuation below it is rounding, and a ratio to it would mean nothing."""


def method(plan: Plan) -> str:
    settings = plan.settings
    return (
        f"Velocity Verlet for {settings.nve_ps:g} ps at {settings.timestep_fs:g} fs, from one starting state. Drift "
        f"is the slope of a straight line; its uncertainty comes from the steps between the means of {_BLOCKS} "
        f"blocks, which allows for a random walk. A pass or a fail must hold by {_SIGMAS} uncertainties."
    )


def measure(evaluator: Evaluator, plan: Plan, progress: Progress) -> Data:
    settings, state = plan.settings, progress.load("nve-state")
    dynamics = Dynamics(evaluator, plan.atoms("nve"), settings, state)
    energies = state["energies"] if state else [dynamics.total_energy()]
    # One assignment moves the state on, so an interruption cannot leave positions and energies out of step.
    reached, saved_at = (dynamics.state(), len(energies)), time.monotonic()

    def save() -> None:
        progress.save("nve-state", reached[0] | {"energies": energies[: reached[1]]})

    try:
        while len(energies) < settings.nve_samples:
            dynamics.advance(settings.nve_sample_steps)
            energies.append(dynamics.total_energy())
            reached = dynamics.state(), len(energies)
            if time.monotonic() > saved_at + _SAVE_SECONDS:
                save()
                saved_at = time.monotonic()
    finally:
        save()
    return {"energies": energies[: settings.nve_samples]}


@dataclass(frozen=True)
class Conservation:
    drift: float
    uncertainty: float
    fluctuation: float

    @classmethod
    def of(cls, times: np.ndarray, energies: np.ndarray) -> "Conservation":
        drift, intercept = np.polyfit(times, energies, 1)
        blocks = np.array_split(energies - intercept - drift * times, _BLOCKS)
        steps = np.diff([block.mean() for block in blocks])
        # A random walk's fitted slope has 6/5 of the variance of its mean step, and block means keep 2/3 of a step's.
        uncertainty = steps.std(ddof=1) * math.sqrt(1.2 * 1.5 * _BLOCKS) / (times[-1] - times[0])
        return cls(float(drift), float(uncertainty), rms(np.concatenate([block - block.mean() for block in blocks])))


def judge(evidence: Evidence) -> Outcome:
    settings, limits, unit = evidence.plan.settings, evidence.limits, "meV/atom/ps"
    times = np.arange(settings.nve_samples) * settings.nve_sample_steps * settings.timestep_fs / 1000

    def series(measurement: Data) -> np.ndarray:
        energies = np.array(measurement["energies"])
        return 1000 * (energies - energies[0]) / len(evidence.plan.atoms("nve"))

    def verdict(status: Status, note: str, excess: float | None = None, spread: float | None = None) -> Finding:
        return Finding("drift beyond the baseline's", excess, unit, status, Claim.TASK, limits.nve_drift, spread, note)

    energies = series(evidence.own["nve"])
    data = {"time": compact(times, 600), "energy": compact(energies, 600)}
    too_short = f"{times[-1]:g} ps is too short to tell"
    if len(times) < _BLOCKS * _BLOCK_SAMPLES:
        return Outcome([verdict(Status.INCONCLUSIVE, too_short)], data)
    own, long_enough = Conservation.of(times, energies), times[-1] >= limits.nve_min_ps
    findings = [
        Finding("drift", own.drift, unit, uncertainty=own.uncertainty),
        Finding("fluctuation", own.fluctuation, "meV/atom"),
    ]
    if evidence.is_baseline:
        findings.append(verdict(Status.BASELINE, "") if long_enough else verdict(Status.INCONCLUSIVE, too_short))
    elif "nve" not in evidence.baseline:
        findings.append(verdict(Status.INCONCLUSIVE, "there is no baseline run to judge against"))
    else:
        baseline = Conservation.of(times, series(evidence.baseline["nve"]))
        excess, spread = abs(own.drift) - abs(baseline.drift), math.hypot(own.uncertainty, baseline.uncertainty)
        if excess - _SIGMAS * spread > limits.nve_drift:
            findings.append(verdict(Status.FAIL, "", excess, spread))
        elif excess + _SIGMAS * spread <= limits.nve_drift and long_enough:
            findings.append(verdict(Status.PASS, "", excess, spread))
        else:
            findings.append(verdict(Status.INCONCLUSIVE, too_short, excess, spread))
        ratio = own.fluctuation / max(baseline.fluctuation, _QUIET)
        findings.append(judged("fluctuation over the baseline's", ratio, "×", limits.nve_fluctuation, Claim.TASK))
    return Outcome(findings, data)
