"""The time that a candidate saves in its matrix products, in a whole step, and in a whole relaxation or run."""

import time

import numpy as np

from tripet.validate.candidates import Evaluator
from tripet.validate.checks.dynamics import Dynamics
from tripet.validate.checks.profile import PRODUCTS
from tripet.validate.checks.relax import minimise
from tripet.validate.documents import Data
from tripet.validate.findings import Claim, Evidence, Finding, Outcome, Status
from tripet.validate.plan import Plan

CLAIMS = (Claim.SPEED,)

WHOLE_STEP_GAIN = "whole-step gain"
_BLOCKS = 5
_SPIN_SECONDS = 0.02
_NO_CLEAR_GAIN = 1.05
_EMULATED = "emulated times show no real gain"


def method(plan: Plan) -> str:
    settings = plan.settings
    return (
        f"One calculator at a time, by the wall clock, after {settings.warm_up_steps} warm-up steps that take in "
        f"any compilation. A step is the mean of about {settings.timed_steps} steps of ASE's velocity Verlet, in "
        f"{_BLOCKS} blocks: integrator, copies to and from the device, neighbour lists and forces. A gain counts "
        "only if it holds between any two blocks, allowing for time lost to other programs. "
        "The first replicate's relaxation is timed whole, from its first "
        "force call. Loading the model is never timed. Kernel gain is the ratio of the profiled matrix products."
    )


def measure(evaluator: Evaluator, plan: Plan) -> Data:
    settings = plan.settings
    dynamics = Dynamics.warmed_up(evaluator, plan.atoms("nve"), settings)
    timed = [(dynamics.advance(max(1, settings.timed_steps // _BLOCKS)), _contention()) for _ in range(_BLOCKS)]
    blocks, contention = np.transpose(timed)
    Dynamics.warmed_up(evaluator, plan.atoms("relax"), settings)
    started = time.perf_counter()
    converged = minimise(evaluator.attach(plan.atoms("relax")), settings)["converged"]
    relax_seconds = time.perf_counter() - started if converged else None
    fastest = blocks.min() / contention.mean()
    return {"step_seconds": blocks.mean(), "blocks": blocks, "fastest": fastest, "relax_seconds": relax_seconds}


def _contention() -> float:
    """The factor by which other programs slow this one just now: wall time over CPU time in a short busy loop."""
    wall, cpu = time.perf_counter(), time.thread_time()
    while (spent := time.thread_time() - cpu) < _SPIN_SECONDS:
        pass
    return max(1.0, (time.perf_counter() - wall) / spent)


def judge(evidence: Evidence) -> Outcome:
    own = evidence.own["cost"]
    note = "emulated" if evidence.emulated else ""
    step_ms, spread = 1000 * own["step_seconds"], 1000 * float(np.std(own["blocks"], ddof=1) / np.sqrt(_BLOCKS))
    hours = own["step_seconds"] * 1e6 / evidence.plan.settings.timestep_fs / 3600
    findings = [
        Finding("step", step_ms, "ms", uncertainty=spread, note=note),
        _kernel_gain(evidence),
        _whole_step_gain(evidence),
        _task_time("time to a converged structure", own["relax_seconds"], "s", "relax", evidence),
        _task_time("time to a stable nanosecond", hours, "h", "nve", evidence),
    ]
    return Outcome(findings)


def _kernel_gain(evidence: Evidence) -> Finding:
    profiles = [side.get("profile", {}) for side in (evidence.baseline, evidence.own)]
    theirs, ours = ((profile.get("busy_ms") or {}).get(PRODUCTS) for profile in profiles)
    if evidence.is_baseline:
        return Finding("kernel gain", None, status=Status.BASELINE)
    if evidence.emulated or not (theirs and ours):
        note = _EMULATED if evidence.emulated else "it needs a profile of both sides' matrix products"
        return Finding("kernel gain", None, status=Status.NOT_TESTED, note=note)
    return Finding("kernel gain", theirs / ours, "×")


def _whole_step_gain(evidence: Evidence) -> Finding:
    ours, theirs, required = evidence.own["cost"], evidence.baseline.get("cost"), evidence.limits.min_gain
    if evidence.is_baseline:
        return Finding(WHOLE_STEP_GAIN, None, status=Status.BASELINE, claim=Claim.SPEED)
    if evidence.emulated or not theirs:
        note = _EMULATED if evidence.emulated else "there is no baseline"
        return Finding(WHOLE_STEP_GAIN, None, status=Status.NOT_TESTED, claim=Claim.SPEED, note=note)
    least, most = theirs["fastest"] / max(ours["blocks"]), max(theirs["blocks"]) / ours["fastest"]
    if most < required:
        status = Status.FAIL
    elif least >= max(required, _NO_CLEAR_GAIN):
        status = Status.PASS
    else:
        status = Status.SLOWER if most < 1 / _NO_CLEAR_GAIN else Status.INCONCLUSIVE
    gain, note = theirs["step_seconds"] / ours["step_seconds"], f"between {least:.2f} and {most:.2f}"
    remedy: dict[str, int] = {}
    if status == Status.INCONCLUSIVE and most >= max(required, _NO_CLEAR_GAIN):
        note += "; more --timed-steps, on an idle machine, would narrow that"
        remedy = {"timed_steps": 10 * evidence.plan.settings.timed_steps}
    return Finding(WHOLE_STEP_GAIN, gain, "×", status, Claim.SPEED, required or None, note=note, remedy=remedy)


def _task_time(name: str, duration: float | None, unit: str, check: str, evidence: Evidence) -> Finding:
    """The time of a relaxation or a nanosecond, given only if `check` showed that the candidate does it right."""
    status = evidence.outcomes[check].status if check in evidence.outcomes else None
    if status == Status.FAIL:
        return Finding(name, None, unit, Status.FAIL, Claim.SPEED, note=f"none: {check} failed")
    if duration is None or status not in (Status.PASS, Status.BASELINE):
        note = f"{check} was {status or 'not run'}" if duration else "it did not converge"
        return Finding(name, None, unit, Status.NOT_TESTED, note=note)
    return Finding(name, duration, unit, note="emulated" if evidence.emulated else "")
