"""Drift and fluctuation of the total energy at constant N, V and E, against the baseline's."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import astuple, dataclass, replace
from itertools import islice

import numpy as np

from tripet.engine.samples import rms
from tripet.validate.candidates import Evaluator, require_finite
from tripet.validate.checks.dynamics import Dynamics, Sample, samples_on_device, starting_atoms
from tripet.validate.documents import Data
from tripet.validate.findings import Claim, Evidence, Finding, Outcome, Status, compact, judged, vacuous
from tripet.validate.plan import Plan, Settings
from tripet.validate.progress import Progress

CLAIMS = (Claim.TASK,)

_BLOCKS, _BLOCK_SAMPLES, _SIGMAS = 10, 4, 3
_SAVE_SECONDS = 5.0
_QUIET = 1e-4
"""In meV/atom. A fluctuation below it is rounding, and a ratio to it would mean nothing."""


def method(plan: Plan) -> str:
    settings = plan.settings
    return (
        f"Velocity Verlet for {settings.nve_ps:g} ps at {settings.timestep_fs:g} fs. Replicas, which differ in their "
        f"starting momenta: {settings.nve_replicas}. Drift is the mean slope of a straight line through each. Its "
        f"uncertainty comes from the steps between the means of {_BLOCKS} blocks, which allows for a random walk, or "
        f"from the scatter of the replicas if that is larger. A pass or a fail must hold by {_SIGMAS} uncertainties."
    )


def measure(evaluator: Evaluator, plan: Plan, progress: Progress) -> Data:
    """Each replica is saved on its own, so that a finished run can gain replicas as well as length."""
    settings, structure = plan.settings, plan.atoms("nve")
    potential = None if structure.constraints else evaluator.batch_potential
    groups: dict[int, dict[int, Data | None]] = defaultdict(dict)
    for replica in range(settings.nve_replicas):
        state = progress.load(_state_key(replica))
        reached = len(state["energies"]) if state else 0
        groups[reached if potential else replica][replica] = state
    energies: dict[int, np.ndarray] = {}
    for states in groups.values():
        starts = [starting_atoms(structure, settings, replica, state) for replica, state in states.items()]
        if potential:
            samples = samples_on_device(potential, starts, settings)
        else:
            samples = Dynamics(evaluator, starts[0], settings).samples(settings.nve_sample_steps)
        energies.update(zip(states, _run(samples, states, settings.nve_samples, progress), strict=True))
    return {"energies": [energies[replica][: settings.nve_samples] for replica in sorted(energies)]}


def _state_key(replica: int) -> str:
    """The names are part of the progress folder's format, in which the first replica has no number."""
    return f"nve-state-{replica}" if replica else "nve-state"


def _run(samples: Iterator[Sample], states: dict[int, Data | None], length: int, progress: Progress) -> np.ndarray:
    """The total energies, (replicas, samples), of replicas that have come equally far."""
    energies = list(np.transpose([state["energies"] for state in states.values() if state]))
    reached: tuple[Sample, int] | None = None
    saved_at = time.monotonic()

    def save() -> None:
        if reached:
            sample, count = reached
            positions, momenta = (np.split(rows, len(states)) for rows in (sample.positions, sample.momenta))
            for place, (replica, series) in enumerate(zip(states, np.transpose(energies[:count]), strict=True)):
                state = {"positions": positions[place], "momenta": momenta[place], "energies": series}
                progress.save(_state_key(replica), state)

    # A resumed run's first sample is the last one that was saved.
    samples = islice(samples, bool(energies), None)
    try:
        while len(energies) < length:
            sample = next(samples)
            require_finite(sample.energies)
            energies.append(sample.energies)
            # One assignment moves the state on, so an interruption cannot leave positions and energies out of step.
            reached = sample, len(energies)
            if time.monotonic() > saved_at + _SAVE_SECONDS:
                save()
                saved_at = time.monotonic()
    finally:
        save()
    return np.transpose(energies)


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

    @classmethod
    def pooled(cls, times: np.ndarray, replicas: np.ndarray) -> "Conservation":
        drifts, uncertainties, fluctuations = np.transpose([astuple(cls.of(times, one)) for one in replicas])
        scatter = float(drifts.std(ddof=1)) if len(drifts) > 1 else 0.0
        return cls(float(drifts.mean()), max(rms(uncertainties), scatter) / math.sqrt(len(drifts)), rms(fluctuations))


def judge(evidence: Evidence) -> Outcome:
    settings, limits, unit = evidence.plan.settings, evidence.limits, "meV/atom/ps"
    times = np.arange(settings.nve_samples) * settings.nve_sample_steps * settings.timestep_fs / 1000

    def series(measurement: Data) -> np.ndarray:
        energies = np.atleast_2d(measurement["energies"])
        return 1000 * (energies - energies[:, :1]) / len(evidence.plan.atoms("nve"))

    def verdict(status: Status, note: str, excess: float | None = None, spread: float | None = None) -> Finding:
        return Finding("drift beyond the baseline's", excess, unit, status, Claim.TASK, limits.nve_drift, spread, note)

    energies = series(evidence.own["nve"])
    data = {"time": compact(times, 600), "energy": compact(energies.mean(axis=0), 600)}
    least_ps = max(
        limits.nve_min_ps, _BLOCKS * _BLOCK_SAMPLES * settings.nve_sample_steps * settings.timestep_fs / 1000
    )
    too_short = f"{times[-1]:g} ps is too short to tell; a pass takes --nve-ps {least_ps:g} or more"
    if len(times) < _BLOCKS * _BLOCK_SAMPLES:
        return Outcome([replace(verdict(Status.INCONCLUSIVE, too_short), remedy={"nve_ps": least_ps})], data)
    own, long_enough = Conservation.pooled(times, energies), times[-1] >= limits.nve_min_ps
    findings = [
        Finding("drift", own.drift, unit, uncertainty=own.uncertainty),
        Finding("fluctuation", own.fluctuation, "meV/atom"),
    ]
    if evidence.is_baseline:
        findings.append(verdict(Status.BASELINE, "") if long_enough else verdict(Status.INCONCLUSIVE, too_short))
    elif "nve" not in evidence.baseline:
        findings.append(verdict(Status.INCONCLUSIVE, "there is no baseline run to judge against; give a --reference"))
    else:
        baseline = Conservation.pooled(times, series(evidence.baseline["nve"]))
        excess, spread = abs(own.drift) - abs(baseline.drift), math.hypot(own.uncertainty, baseline.uncertainty)
        if excess - _SIGMAS * spread > limits.nve_drift:
            findings.append(verdict(Status.FAIL, "", excess, spread))
        elif excess + _SIGMAS * spread <= limits.nve_drift and long_enough:
            findings.append(verdict(Status.PASS, "", excess, spread))
        elif long_enough:
            note, remedy = _remedy(settings, abs(limits.nve_drift - excess), spread)
            findings.append(replace(verdict(Status.INCONCLUSIVE, note, excess, spread), remedy=remedy))
        else:
            # A short run's uncertainty is mostly fluctuation, which falls as time to the power 1.5. Ask for double.
            ps = 2 * settings.nve_ps * (_SIGMAS * spread / (limits.nve_drift or math.inf)) ** (2 / 3)
            remedy = {"nve_ps": math.ceil(max(ps, least_ps))}
            findings.append(replace(verdict(Status.INCONCLUSIVE, too_short, excess, spread), remedy=remedy))
        ratio = own.fluctuation / max(baseline.fluctuation, _QUIET)
        findings.append(judged("fluctuation over the baseline's", ratio, "×", limits.nve_fluctuation, Claim.TASK))
    if not energies.any():
        findings = vacuous(findings, "no force ever acted; give a --structure whose atoms interact")
    return Outcome(findings, data)


def _remedy(settings: Settings, margin: float, spread: float) -> tuple[str, Data]:
    """The uncertainty of a random walk's slope falls as the square root of the total time, over all replicas."""
    if _SIGMAS * spread >= 30 * margin:
        return "too near the limit to tell; more --nve-replicas or a longer --nve-ps may move it", {}
    factor = math.floor((_SIGMAS * spread / margin) ** 2) + 1
    replicas, ps = factor * settings.nve_replicas, factor * settings.nve_ps
    note = f"too uncertain to tell; at this drift, --nve-replicas {replicas} or --nve-ps {ps:g} should settle it"
    return note, {"nve_ps": float(f"{ps:g}")}
