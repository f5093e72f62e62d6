"""Run one case: check each contender's forces against float64, then time it."""

import math
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from ase import Atoms
from torch.profiler import ProfilerActivity, profile

import tripet
from tripet.ase import PETCalculator
from tripet.bench import peer
from tripet.bench.cases import Case
from tripet.bench.timing import moving_call, peak_memory_gib, reset_peak_memory, seconds, time_calls
from tripet.engine.samples import rms
from tripet.numerics.selection import select_device

_TOLERANCES = {"tf32": 2e-2, "upet": 2e-3}
_TOLERANCE = 1e-4
"""RMS force error over RMS force (or 0.1 eV/Å). It catches a wrong result; the accuracy gate is far finer."""

_CHECKED_STRUCTURES = 32
_ADAPTER_CALLS = {"cpu": 25, "cuda": 200}
_PROFILED_KERNELS = 12
_CHANGING_WARM_UP = 40
_PEER_BATCH_SIZES = (32, 128, 512)


def run_case(
    name: str, case: Case, precisions: Sequence[str], settings: dict[str, Any], with_peer: bool, budget: float
) -> Iterator[dict[str, Any]]:
    """A row for each precision, and one for upet. `settings` are for `tripet.load`; `budget` is in seconds a row."""
    settings = settings | {"memory_budget": settings.get("memory_budget") or case.memory_budget}
    device, model = select_device(settings.get("device")), case.load_model(settings.get("version"))
    cell = case.cell()
    sample = [cell] if isinstance(cell, Atoms) else cell[:_CHECKED_STRUCTURES]
    oracle = tripet.load(model, **settings | {"precision": "fp64", "memory_budget": None})
    exact, variant = oracle.evaluate(sample), oracle.variant
    del oracle
    reference = np.tile(np.concatenate([result.forces for result in exact]), (math.prod(case.repeat), 1))
    work = case.single_structure() if isinstance(cell, Atoms) else cell
    for contender in [*precisions, *["upet"] * (with_peer and case.fits_peer)]:
        others, start = reset_peak_memory(device), time.perf_counter()
        if contender == "upet":
            calculator = peer.upet_calculator(model, device, variant)
        else:
            calculator = PETCalculator(model, precision=contender, **settings)
            contender = calculator.potential.precision
        row: dict[str, Any] = {"case": name, "contender": contender, "load_s": time.perf_counter() - start}
        row["emulated"] = device.type == "cpu" and contender not in ("fp64", "fp32", "upet")
        row["atoms"] = len(work) if isinstance(work, Atoms) else sum(map(len, work))
        row |= measure(calculator, contender, work, reference, case, budget)
        yield row | {"peak_gib": peak_memory_gib(device, others)}
        del calculator


def run_adapters(
    name: str, case: Case, precisions: Sequence[str], settings: dict[str, Any]
) -> Iterator[dict[str, Any]]:
    from tripet.bench.adapters import measure_adapters

    atoms, model = case.single_structure(), case.load_model(settings.get("version"))
    for precision in precisions:
        potential = tripet.load(model, precision=precision, **settings)
        times = measure_adapters(potential, atoms, _ADAPTER_CALLS[potential.device.type])
        for adapter, milliseconds in times.items():
            yield {"case": f"{name} {precision}", "atoms": len(atoms), "contender": adapter, "mean_ms": milliseconds}


def run_profile(name: str, case: Case, precisions: Sequence[str], settings: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """One call's kernels, or on a CPU its operations, by time. Node and edge kernels overlap."""
    atoms, model = case.single_structure(), case.load_model(settings.get("version"))
    for precision in precisions:
        calculator = PETCalculator(model, precision=precision, **settings)
        call, on_gpu = moving_call(atoms, calculator, case.breathes), calculator.potential.device.type == "cuda"
        time_calls(call, budget=0)
        with profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]) as profiler:
            call()
        times = {
            (event.key, event.count): event.self_device_time_total if on_gpu else event.self_cpu_time_total
            for event in profiler.key_averages()
        }
        for (kernel, launches), microseconds in Counter(times).most_common(_PROFILED_KERNELS):
            yield {
                "case": f"{name} {precision}",
                "kernel": kernel[:40],
                "launches": launches,
                "total_ms": microseconds / 1e3,
            }


def measure(
    calculator: Any, contender: str, work: Atoms | list[Atoms], reference: np.ndarray, case: Case, budget: float
) -> dict[str, Any]:
    """Without times if the forces are wrong."""
    start = time.perf_counter()
    checked = [work] if isinstance(work, Atoms) else work[:_CHECKED_STRUCTURES]
    forces = np.concatenate([calculator.get_forces(atoms) for atoms in checked])
    row: dict[str, Any] = {"first_call_s": time.perf_counter() - start, "force_error": rms(forces - reference)}
    row["correct"] = row["force_error"] <= _TOLERANCES.get(contender, _TOLERANCE) * max(rms(reference), 0.1)
    if not row["correct"]:
        return row
    if isinstance(work, Atoms) and case.pattern:
        row |= time_calls(case.pattern(work, calculator), budget, 3 if contender == "upet" else _CHANGING_WARM_UP)
    elif isinstance(work, Atoms):
        row |= time_calls(moving_call(work, calculator, case.breathes), budget)
    elif contender == "upet":
        row |= _best_batches(calculator, work)
    else:
        row |= time_calls(lambda: seconds(lambda: calculator.potential.evaluate(work)), budget, warm_up=1)
    if contender == "upet":
        return row
    return row | {"neighbor_searches": calculator.potential.neighbor_rebuilds} | calculator.potential.statistics


def _best_batches(calculator: Any, structures: list[Atoms]) -> dict[str, Any]:
    def run(size: int, count: int) -> None:
        for first in range(0, min(count, len(structures)), size):
            calculator.calculator.compute_energy(structures[first : first + size], compute_forces_and_stresses=True)

    run(_PEER_BATCH_SIZES[0], 4 * _PEER_BATCH_SIZES[0])
    times = {size: 1e3 * seconds(lambda: run(size, len(structures))) for size in _PEER_BATCH_SIZES}  # noqa: B023
    best = min(times, key=lambda size: times[size])
    return {"mean_ms": times[best], "median_ms": times[best], "calls": 1, "batch_size": best}
