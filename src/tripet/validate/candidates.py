"""The calculators under test, and one interface through which the checks call them."""

import pkgutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

import numpy as np
import torch
from ase import Atoms
from ase.calculators.calculator import PropertyNotImplementedError
from ase.stress import full_3x3_to_voigt_6_stress

from tripet.ase import PETCalculator
from tripet.engine.options import Options
from tripet.errors import InputError, StructureError
from tripet.validate.documents import Data

_LARGEST = 1e30
"""A larger result counts as infinite, since its statistics would overflow."""


@dataclass(frozen=True)
class Candidate:
    """`factory()` makes an ASE calculator. `source` tells the report's reader where it came from."""

    name: str
    factory: Callable[[], Any]
    source: str = "a calculator passed from Python"
    batches: bool = False
    """Whether the calculator only wraps a tripet `Potential`, which can take many structures in one call."""

    @classmethod
    def of_precision(cls, precision: str, model: Any, **settings: Any) -> "Candidate":
        """A tripet model at one precision. `settings` go to `PETCalculator`."""
        batches = settings.keys() <= {"version", *(option.name for option in fields(Options))}
        return cls(precision, partial(PETCalculator, model, precision=precision, **settings), "tripet", batches)

    @classmethod
    def of_factory(cls, spec: str, name: str | None = None) -> "Candidate":
        """The calculator that "package.module:factory" makes."""
        if ":" not in spec:
            raise InputError(f"a calculator is named as package.module:factory, not {spec!r}")
        return cls(name or spec, partial(_call_factory, spec), spec)


def _call_factory(spec: str) -> Any:
    return pkgutil.resolve_name(spec)()


class BreakdownError(Exception):
    """A calculator raised an error, or returned something that is not a usable number."""


class NotFiniteError(BreakdownError):
    """A calculator returned NaN or an infinity."""


@contextmanager
def blaming_calculator() -> Iterator[None]:
    """Turn any error raised within it into a `BreakdownError`, which counts against the calculator."""
    try:
        yield
    except (BreakdownError, MemoryError):
        raise
    except Exception as error:
        reason = error.reason if isinstance(error, StructureError) else f"{type(error).__name__}: {error}"
        raise BreakdownError(" ".join(reason.split())) from error


def require_finite(*values: Any) -> None:
    if not all((np.abs(value) < _LARGEST).all() for value in values if value is not None):
        raise NotFiniteError("the result is not finite")


class Evaluator:
    """Makes a candidate's calculator, and runs structures through it."""

    def __init__(self, candidate: Candidate) -> None:
        try:
            with blaming_calculator():
                self.calculator = candidate.factory()
        except BreakdownError as error:
            if isinstance(error.__cause__, InputError):
                raise error.__cause__ from None
            raise InputError(f"cannot make the calculator {candidate.name}: {error}") from error
        if not hasattr(self.calculator, "get_forces"):
            raise InputError(f"{candidate.name} gave a {type(self.calculator).__name__}, not an ASE calculator")
        self._potential = self.calculator.potential if isinstance(self.calculator, PETCalculator) else None
        self.batch_potential = self._potential if candidate.batches else None
        """The `Potential` that takes whole batches, or None if structures must go through the calculator."""

    def describe(self) -> Data:
        if (potential := self._potential) is None:
            # Another package's calculator does not say where it runs, but one on a GPU has started CUDA.
            return {"model": None, "device": None, "emulated": False, "CUDA_started": torch.cuda.is_initialized()}
        checkpoint, device = potential.checkpoint, potential.device
        model = {"name": checkpoint.name, "sha256": checkpoint.fingerprint, "variant": potential.variant}
        return {
            # Left out when off, since progress that was saved without the key must still match.
            "model": model | ({"dispersion": potential.dispersion} if potential.dispersion else {}),
            "device": str(device),
            "emulated": device.type == "cpu" and potential.precision not in ("fp32", "fp64"),
        }

    def free_memory(self) -> None:
        if self._potential:
            self._potential.free_memory()

    def attach(self, atoms: Atoms) -> Atoms:
        """A copy of `atoms` that this calculator drives."""
        atoms = atoms.copy()
        atoms.calc = self.calculator
        return atoms

    def evaluate(self, structures: Sequence[Atoms]) -> list[Data]:
        """Energy, forces and stress of each, whatever its constraints. Stress is None unless it is fully periodic."""
        with blaming_calculator():
            if self.batch_potential:
                pairs = zip(structures, self.batch_potential.evaluate(structures), strict=True)
                raw = [(one.energy, one.forces, one.stress if atoms.pbc.all() else None) for atoms, one in pairs]
            else:
                raw = [self._ask(atoms.copy()) for atoms in structures]
            return [checked_output(atoms, *values) for atoms, values in zip(structures, raw, strict=True)]

    def _ask(self, atoms: Atoms) -> tuple[float, np.ndarray, np.ndarray | None]:
        # The costliest property comes first, so that one calculation usually serves all three.
        stress = None
        if atoms.pbc.all():
            with suppress(PropertyNotImplementedError):
                stress = np.array(self.calculator.get_stress(atoms))
        forces = np.array(self.calculator.get_forces(atoms))
        return self.calculator.get_potential_energy(atoms), forces, stress


def checked_output(atoms: Atoms, energy: Any, forces: Any, stress: Any) -> Data:
    """A result in the form that the checks take. One that is not finite raises `NotFiniteError`."""
    if stress is not None:
        stress = np.asarray(stress, dtype=float)
        stress = full_3x3_to_voigt_6_stress(stress.reshape(3, 3)) if stress.size == 9 else stress.reshape(6)
    energy, forces = float(energy), np.array(forces, dtype=float).reshape(len(atoms), 3)
    require_finite(energy, forces, stress)
    return {"energy": energy, "forces": forces, "stress": stress}
