"""Time whole force calls as a user makes them."""

import gc
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from ase import Atoms

STEP_LENGTH = 0.01
"""In Å, the RMS distance that an atom moves between calls: about that of real dynamics."""

_WARM_UP_CALLS = 3
_MOST_CALLS = 200
_STRAIN_PER_CALL = 2e-4


def moving_call(
    atoms: Atoms, calculator: Any, breathes: bool = False, then: Callable[[Atoms], object] | None = None
) -> Callable[[], float]:
    """A function that moves every atom at a constant seeded velocity, then gives the seconds `get_forces` takes."""
    atoms = atoms.copy()
    atoms.calc = calculator
    velocities = np.random.default_rng(0).normal(0, STEP_LENGTH / 3**0.5, atoms.positions.shape)

    def call() -> float:
        atoms.positions += velocities
        if breathes:
            atoms.set_cell(atoms.cell * (1 - _STRAIN_PER_CALL), scale_atoms=True)
        return seconds(lambda: (atoms.get_forces(), breathes and atoms.get_stress(), then and then(atoms)))

    return call


def seconds(function: Callable[[], object], device: torch.device | None = None) -> float:
    """With a `device`, the time includes the work that the function leaves queued there, and no earlier work."""
    start = _clock(device)
    function()
    return _clock(device) - start


def _clock(device: torch.device | None) -> float:
    if device and device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def time_calls(call: Callable[[], float], budget: float, warm_up: int = _WARM_UP_CALLS) -> dict[str, Any]:
    """At least two timed calls, and more until `budget` seconds are spent."""
    return time_in_turns({"": call}, budget, warm_up)[""]


def time_in_turns(
    calls: Mapping[str, Callable[[], float]], budget: float, warm_up: int = _WARM_UP_CALLS, least: int = 2
) -> dict[str, dict[str, Any]]:
    """Time each `least` times or more. They take turns, so that a drift in the machine's speed reaches them all."""
    for _ in range(warm_up):
        for call in calls.values():
            call()
    rounds: list[list[float]] = []
    while len(rounds) < least or (sum(map(sum, rounds)) < budget * len(calls) and len(rounds) < _MOST_CALLS):
        rounds.append([call() for call in calls.values()])
    return {
        name: {"mean_ms": float(times.mean()), "median_ms": float(np.median(times)), "calls": len(times)}
        for name, times in zip(calls, 1e3 * np.array(rounds).T, strict=True)
    }


def reset_peak_memory(device: torch.device) -> int:
    """Gives the bytes that others hold now, to subtract from the peak."""
    gc.collect()
    if device.type != "cuda":
        return 0
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(device)
    return torch.cuda.memory_allocated(device)


def peak_memory_gib(device: torch.device, others: int) -> float | None:
    return (torch.cuda.max_memory_allocated(device) - others) / 2**30 if device.type == "cuda" else None
