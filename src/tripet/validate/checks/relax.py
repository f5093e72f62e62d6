"""Does an optimiser reach its tolerance, in as many steps and at the same energy as with the baseline?"""

import numpy as np
from ase import Atoms
from ase.optimize import FIRE2

from tripet.validate.candidates import Evaluator, blaming_calculator, require_finite
from tripet.validate.documents import Data
from tripet.validate.findings import Claim, Evidence, Finding, Outcome, Status, compact, judged, vacuous
from tripet.validate.plan import Plan, Settings

CLAIMS = (Claim.TASK,)

_RATTLE = 0.01


def method(plan: Plan) -> str:
    settings = plan.settings
    return (
        f"ASE's FIRE2 to {settings.relax_fmax:g} eV/Å, for at most {settings.relax_max_steps:,} steps, in "
        f"{settings.relax_replicates} replicates. All but the first start from a seeded rattle of {_RATTLE:g} Å."
    )


def measure(evaluator: Evaluator, plan: Plan) -> Data:
    (frame,) = plan.workloads["relax"]
    starts = [frame, *(frame.rattled(_RATTLE, seed) for seed in range(1, plan.settings.relax_replicates))]
    return {"runs": [minimise(evaluator.attach(start.atoms), plan.settings) for start in starts]}


def minimise(atoms: Atoms, settings: Settings) -> Data:
    largest_forces, energies = [], []
    with blaming_calculator(), FIRE2(atoms, logfile=None) as optimiser:
        for _ in optimiser.irun(fmax=settings.relax_fmax, steps=settings.relax_max_steps):
            largest_forces.append(float(np.linalg.norm(atoms.get_forces(), axis=1).max()))
            energies.append(float(atoms.get_potential_energy()))
            require_finite(largest_forces[-1], energies[-1])
    return {
        "converged": largest_forces[-1] < settings.relax_fmax,
        "steps": optimiser.nsteps,
        "energy": energies[-1],
        "released": (energies[0] - energies[-1]) / len(atoms),
        "descended": min(energies) < energies[0],
        "largest_force": largest_forces,
    }


def judge(evidence: Evidence) -> Outcome:
    runs, limits, most = evidence.own["relax"]["runs"], evidence.limits, evidence.plan.settings.relax_max_steps
    theirs = evidence.baseline.get("relax", {}).get("runs", [])
    pairs = [(own, other) for own, other in zip(runs, theirs, strict=False) if other["converged"]]
    converged = sum(run["converged"] for run in runs)

    # FIRE2 can overshoot with sound forces too, but not without first going down.
    if any(run["released"] < -limits.relax_energy and not run["descended"] for run in runs):
        status, note = Status.FAIL, "the energy only went up"
    elif any(not own["converged"] and most >= limits.relax_steps * _counted_steps(other) for own, other in pairs):
        status, note = Status.FAIL, f"not in {most:,} steps, where the baseline did"
    elif converged < len(runs):
        status, note = Status.INCONCLUSIVE, f"{most:,} steps are too few to tell; raise --relax-max-steps"
    elif theirs and not pairs:
        status, note = Status.INCONCLUSIVE, "the baseline did not converge; raise --relax-max-steps or --relax-fmax"
    else:
        status, note = Status.PASS, ""
    remedy = {"relax_max_steps": max(10 * most, 1000)} if status == Status.INCONCLUSIVE else {}
    findings = [
        Finding("replicates converged", converged, f"of {len(runs)}", status, Claim.TASK, note=note, remedy=remedy),
        Finding("most steps", max(run["steps"] for run in runs)),
        Finding("final energy of the first", runs[0]["energy"], "eV"),
    ]
    if both := [(own, other) for own, other in pairs if own["converged"]]:
        ratio = max(own["steps"] / _counted_steps(other) for own, other in both)
        gap = max(abs(own["released"] - other["released"]) for own, other in both)
        findings.append(judged("steps over the baseline's", ratio, "×", limits.relax_steps, Claim.TASK))
        findings.append(judged("released energy against the baseline", gap, "eV/atom", limits.relax_energy, Claim.TASK))
    if not any(run["steps"] for run in runs):
        findings = vacuous(findings, "there was nothing to relax; lower --relax-fmax, or give a rattled --structure")
    return Outcome(findings, {"runs": [run | _trace(run["largest_force"]) for run in runs]})


def _counted_steps(run: Data) -> int:
    """A short relaxation counts as ten steps, so that a step or two more does not make a large ratio."""
    return max(run["steps"], 10)


def _trace(forces: list[float]) -> Data:
    return {"step": compact(range(len(forces)), 200), "largest_force": compact(forces, 200)}
