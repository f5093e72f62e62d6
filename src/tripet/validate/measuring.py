"""Take the measurements that are not yet on disk. Untimed checks may run in several processes at once."""

import pickle
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, as_completed
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tripet.errors import InputError
from tripet.validate.candidates import BreakdownError, Candidate, Evaluator, NotFiniteError
from tripet.validate.checks import CHECKS, TIMED, nve
from tripet.validate.documents import Data
from tripet.validate.plan import Plan
from tripet.validate.progress import START_AFRESH, Progress
from tripet.validate.workers import workers

_worker_evaluators: dict[str, Evaluator] = {}


class Subject(NamedTuple):
    """A calculator, and the checks that it takes part in."""

    candidate: Candidate
    checks: Sequence[str]


def _run(task: Callable[..., Data], subject: Subject, evaluators: dict[str, Evaluator] | None = None) -> Data:
    """Call `task(evaluator, subject)`. Each process makes a calculator only once."""
    evaluators, name = _worker_evaluators if evaluators is None else evaluators, subject.candidate.name
    if name not in evaluators:
        evaluators[name] = Evaluator(subject.candidate)
    return task(evaluators[name], subject)


def measure_all(
    subjects: Sequence[Subject], plan: Plan, claim_folder: Callable[[Data], Path | None], jobs: int, log: Callable
) -> tuple[dict[str, Data], dict[str, dict[str, Data]]]:
    """Each subject's description, and its measurements by check.

    `claim_folder(descriptions)` is called once every calculator has shown that it runs, so bad input leaves no files.
    """
    evaluators: dict[str, Evaluator] = {}
    measurements: dict[str, dict[str, Data]] = {subject.candidate.name: {} for subject in subjects}
    selected = [check for check in CHECKS if any(check in subject.checks for subject in subjects)]
    untimed = [check for check in selected if check not in TIMED]

    def each(task: Callable[[Evaluator, Subject], Data], pool: Sequence[Executor]) -> dict[str, Data]:
        if not pool:
            return {one.candidate.name: _run(task, one, evaluators) for one in subjects}
        futures = [worker.submit(_run, task, one) for one, worker in zip(subjects, cycle(pool))]
        for future in as_completed(futures):
            future.result()  # An error must not wait for the others' long runs.
        return {name: future.result() for name, future in zip(measurements, futures, strict=True)}

    def take(checks: Sequence[str], folder: Path | None, pool: Sequence[Executor]) -> None:
        if checks:
            log(f"{', '.join(checks)}: measuring" + (f" in {len(pool)} processes" if pool else ""))
        for name, results in each(partial(_measure, plan, folder, checks), pool).items():
            measurements[name] |= results
        for check in checks:
            if kept := [name for name, own in measurements.items() if check in own and own[check]["kept"]]:
                log(f"{check}: kept from an earlier run for {', '.join(kept)}")

    if jobs > 1:
        _require_picklable(subjects)
    with workers(min(jobs, len(subjects)) if jobs > 1 else 0) as pool:
        trials = each(partial(_try_out, plan), pool)
        descriptions = {name: trial["description"] for name, trial in trials.items()}
        folder = claim_folder(descriptions)
        for name, trial in trials.items():
            _require_unchanged(Progress(folder, name), trial["answers"])
        # A worker takes all of a candidate's checks at once, so that none waits for another.
        for checks in [untimed] if pool else [[check] for check in untimed]:
            take(checks, folder, pool)
    for check in (check for check in TIMED if check in selected):
        take([check], folder, [])
    return descriptions, measurements


def _measure(plan: Plan, folder: Path | None, checks: Sequence[str], evaluator: Evaluator, subject: Subject) -> Data:
    progress, results = Progress(folder, subject.candidate.name), {}
    for check in (check for check in checks if check in subject.checks):
        # An NVE run may grow later, so its result is saved under its length and number of replicas.
        samples, replicas = plan.settings.nve_samples, plan.settings.nve_replicas
        key = check if check != "nve" else f"nve-{samples}x{replicas}" if replicas > 1 else f"nve-{samples}"
        measure = partial(nve.measure, progress=progress) if check == "nve" else CHECKS[check].measure
        try:
            result = (kept := progress.load(key)) or progress.save(key, measure(evaluator, plan))
            results[check] = result | {"kept": bool(kept)}
        except BreakdownError as error:
            # Not saved: the cause may be a passing one, and the next run tries again.
            results[check] = {"breakdown": str(error), "kept": False}
        # All calculators stay loaded, and each one's batches may otherwise hold a quarter of the GPU's memory.
        evaluator.free_memory()
    return results


def _try_out(plan: Plan, evaluator: Evaluator, subject: Subject) -> Data:
    """Check that the calculator accepts each kind of structure, and record answers by which to recognise it."""
    frames = {frame.name: frame for check in subject.checks for frame in plan.workloads[check]}
    first_of_kind = {(frozenset(one.atoms.numbers), *one.atoms.pbc): one for one in reversed(frames.values())}
    answers = {}
    for frame in first_of_kind.values():
        try:
            # The rattled copy keeps ASE from answering the repeats from its cache.
            outputs = evaluator.evaluate([frame.rattled(0.02, seed).atoms for seed in (0, 1, 0, 1)])
        except NotFiniteError:
            continue  # The calculator's fault rather than the input's: the checks will fail it.
        except BreakdownError as error:
            raise InputError(f"{subject.candidate.name} cannot compute {frame.name}: {error}") from error
        answers[frame.name] = np.reshape([_fingerprint(output) for output in outputs], (2, 2, -1))
    return {"description": evaluator.describe(), "answers": answers}


def _fingerprint(output: Data) -> list[Any]:
    stress = np.zeros(6) if output["stress"] is None else output["stress"]
    return [output["energy"], *output["forces"][[0, -1]].ravel(), np.abs(output["forces"]).mean(), *stress]


def _require_unchanged(progress: Progress, answers: dict[str, np.ndarray]) -> None:
    """Kept results are void if the calculator has since been edited or retrained."""
    earlier = progress.load("answers") or {}
    for name in earlier.keys() & answers.keys():
        old, new = np.array(earlier[name]), answers[name]
        noise = np.maximum(np.ptp(old, axis=0), np.ptp(new, axis=0)).max(axis=0)
        # The floor allows for FP32 sums in another order, as with another number of threads.
        if (np.abs(old - new) > 20 * noise + 2e-5 + 1e-6 * np.abs(old)).any():
            cause = f"{progress.candidate} has changed its answers since the results in {progress.folder}"
            raise InputError(f"{cause}; {START_AFRESH}")
    progress.save("answers", answers | earlier)


def _require_picklable(subjects: Sequence[Subject]) -> None:
    for subject in subjects:
        try:
            pickle.dumps(subject)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise InputError(f"jobs need a factory that can be pickled; {subject.candidate.name}: {error}") from None
