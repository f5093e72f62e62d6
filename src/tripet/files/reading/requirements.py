"""Deferred errors: a file with, say, velocities of unknown unit is refused only by a job that uses velocities."""

from enum import Flag, auto
from typing import TYPE_CHECKING

from ase import Atoms

from tripet.errors import InputError

if TYPE_CHECKING:
    from tripet.engine.potential import Potential

_DEFERRED_ERRORS = "_tripet_deferred_errors"


class Requirement(Flag):
    """What a job requires of a structure, besides its elements."""

    NOTHING = 0
    GEOMETRY = auto()
    CHARGE_AND_SPIN = auto()
    MASSES = auto()
    VELOCITIES = auto()
    MOVING_ATOMS = auto()
    """Not met if the file constrains atoms in a way that tripet cannot obey."""
    CHANGING_CELL = auto()
    """Not met if the file constrains the cell."""


def required_by_model(potential: "Potential") -> Requirement:
    """What the model requires beyond the geometry."""
    return Requirement.CHARGE_AND_SPIN if potential.checkpoint.hypers.system_conditioning else Requirement.NOTHING


def required_by_motion(changes_cell: bool) -> Requirement:
    """What a relaxation or dynamics requires."""
    return Requirement.MOVING_ATOMS | (Requirement.CHANGING_CELL if changes_cell else Requirement.NOTHING)


def defer_cell_error(atoms: Atoms, keyword: str) -> None:
    cause = f"its {keyword} constrains the cell, which this run would not obey"
    defer_error(
        atoms, Requirement.CHANGING_CELL, f"{cause}; remove it, or keep the whole cell fixed (no --cell, no npt)"
    )


def defer_constraint_error(atoms: Atoms, constraints: str) -> None:
    reason = f"its {constraints} would be lost, and the atoms would move freely; remove them"
    defer_error(atoms, Requirement.MOVING_ATOMS, reason)


def defer_error(atoms: Atoms, requirement: Requirement, reason: str) -> None:
    """Record an error that only a job with this requirement raises. `reason` names the cause and the remedy."""
    atoms.info.setdefault(_DEFERRED_ERRORS, []).append((requirement, reason))


def raise_deferred_errors(atoms: Atoms, required: Requirement) -> None:
    """Raise the first deferred error that concerns the job. If there is none, forget the others."""
    for requirement, reason in atoms.info.get(_DEFERRED_ERRORS, ()):
        if requirement & required:
            raise InputError(reason)
    atoms.info.pop(_DEFERRED_ERRORS, None)
