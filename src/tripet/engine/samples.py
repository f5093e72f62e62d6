"""Small structures of a model's own elements, and how far a result on one is from the float64 result."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from ase import Atoms
from ase.data import covalent_radii

from tripet.checkpoint.contents import Checkpoint
from tripet.engine.results import Result

Values = dict[str, np.ndarray]
"""A result's energies, forces and stress, each in eV for an atom that moves 1 Å or for a strain of 1."""

_LIMIT = 3e-5
"""The limit on `relative_errors`. Those of plain FP32 are about 1e-6."""

_TF32_ALLOWANCE = 2**11
"""One-pass TF32 keeps 11 bits fewer than the other schemes."""

_FP32_ALLOWANCE = 10
"""A model on which plain FP32 itself comes near the limit may have this many times FP32's error."""

_LEAST_FORCE = 1e-3
"""In eV/Å. It keeps relative errors finite for a model that gives no forces."""


def sample_structure(
    checkpoint: Checkpoint, shape: tuple[int, int, int] = (3, 2, 2), pbc: bool | tuple[bool, ...] = True
) -> Atoms:
    """A sheared and rattled lattice with `shape` sites and up to four elements. It is the same at every call."""
    random = np.random.default_rng(shape)
    elements = random.permutation(checkpoint.elements)[:4]
    spacing = min(np.clip(2 * covalent_radii[elements].mean(), 2, 3), 0.6 * checkpoint.hypers.cutoff)
    sites = np.indices(shape).reshape(3, -1).T
    lattice = spacing * (np.eye(3) + random.uniform(-0.1, 0.1, (3, 3)))
    positions = (sites + random.uniform(-0.15, 0.15, sites.shape)) @ lattice
    numbers = random.permutation(np.resize(elements, len(sites)))
    return Atoms(numbers, positions, cell=np.diag(shape) @ lattice, pbc=pbc)


def values_of(result: Result, atoms: Atoms) -> Values:
    values = {"energy": result.energies, "forces": result.forces}
    if result.stress is not None and atoms.pbc.all():
        values["stress"] = result.stress * atoms.get_volume() / len(atoms)
    return values


def relative_errors(values: Values, exact: Values) -> dict[str, float]:
    """RMS errors over the RMS force. An energy has no scale of its own, since its zero is arbitrary."""
    scale = max(rms(exact["forces"]), _LEAST_FORCE)
    return {name: rms(values[name] - exact[name]) / scale for name in values}


def limits_for(precision: str, names: Iterable[str], fp32_errors: dict[str, float] | None = None) -> dict[str, float]:
    """The largest `relative_errors` that pass."""
    allowance = _TF32_ALLOWANCE if precision == "tf32" else 1
    return {
        name: allowance * max(_LIMIT, _FP32_ALLOWANCE * (fp32_errors[name] if fp32_errors else 0)) for name in names
    }


def rms(values: Any) -> float:
    return float(np.sqrt(np.mean(np.square(values)))) if np.size(values) else 0.0
