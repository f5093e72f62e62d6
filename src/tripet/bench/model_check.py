"""`tripet models check`: one model's errors against float64 on a few structures, beside plain FP32's and upet's."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from ase import Atoms

import tripet
from tripet.bench import peer
from tripet.engine.results import Result
from tripet.engine.samples import limits_for, relative_errors, sample_structure, values_of
from tripet.errors import KernelError

_STRUCTURES: dict[str, tuple[tuple[int, int, int], bool | tuple[bool, ...]]] = {
    "crystal": ((3, 2, 2), True),
    "cluster": ((3, 3, 2), False),
    "slab": ((3, 3, 4), (True, True, False)),
    "large crystal": ((6, 6, 6), True),
}

_PEER_LIMIT = 1e-3
"""upet's geometry is FP32 too, so its errors are larger. Past this, it computes another function than tripet."""


def check_model(path: Path, settings: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """A row for each structure and contender. `settings` are for `tripet.load`."""
    potential = tripet.load(path, **settings)
    checkpoint, device, plain = potential.checkpoint, potential.device, replace(potential.options, fused=False)
    exact, fp32 = (tripet.Potential(checkpoint, replace(plain, precision=name)) for name in ("fp64", "fp32"))
    upet = peer.upet_calculator(path, device, potential.variant) if peer.is_installed() else None
    for name, (shape, pbc) in _STRUCTURES.items():
        atoms = sample_structure(checkpoint, shape, pbc)
        case, expected = {"case": name, "atoms": len(atoms)}, values_of(exact.evaluate_one(atoms), atoms)
        baseline = None
        if device.type == "cuda":
            baseline = relative_errors(values_of(fp32.evaluate_one(atoms), atoms), expected)
            yield case | {"contender": "plain fp32"} | baseline
        try:
            errors = relative_errors(values_of(potential.evaluate_one(atoms), atoms), expected)
        except KernelError as error:
            yield case | {"contender": potential.precision, "problem": str(error)}
        else:
            yield case | _judged(potential.precision, errors, limits_for(potential.precision, errors, baseline))
        if upet:
            errors = relative_errors(values_of(_result_of(upet, atoms), atoms), expected)
            yield case | _judged("upet", errors, dict.fromkeys(errors, _PEER_LIMIT))


def _judged(contender: str, errors: dict[str, float], limits: dict[str, float]) -> dict[str, Any]:
    row: dict[str, Any] = {"contender": contender, **errors}
    if broken := [name for name in errors if not errors[name] <= limits[name]]:
        row["problem"] = f"the error of {contender} in {broken[0]} is past the limit of {limits[broken[0]]:.1e}"
    return row


def _result_of(calculator: Any, atoms: Atoms) -> Result:
    energies, forces = calculator.get_potential_energies(atoms), calculator.get_forces(atoms)
    return Result(energies.sum(), energies, forces, calculator.get_stress(atoms) if atoms.pbc.all() else None)
