"""Deferred errors: a file with, say, velocities of unknown unit is refused only by a job that uses velocities."""

from enum import Flag, auto
from typing import TYPE_CHECKING

from ase import Atoms

from tripet.errors import InputError

if TYPE_CHECKING:
    from tripet.engine.potential import Potential

_DEFERRED_ERRORS = "_tripet_deferred_errors"


class Need(Flag):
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


def needs_of(potential: "Potential") -> Need:
    """What the model requires beyond the geometry."""
    return Need.CHARGE_AND_SPIN if potential.checkpoint.hypers.system_conditioning else Need.NOTHING


def needs_of_motion(changes_cell: bool) -> Need:
    """What a relaxation or dynamics requires."""
    return Need.MOVING_ATOMS | (Need.CHANGING_CELL if changes_cell else Need.NOTHING)


def defer_cell_error(atoms: Atoms, keyword: str) -> None:
    cause = f"its {keyword} constrains the cell, which this run would not obey"
    defer_error(atoms, Need.CHANGING_CELL, f"{cause}; remove it, or keep the whole cell fixed (no --cell, no npt)")


def defer_constraint_error(atoms: Atoms, constraints: str) -> None:
    reason = f"its {constraints} would be lost, and the atoms would move freely; remove them"
    defer_error(atoms, Need.MOVING_ATOMS, reason)


def defer_error(atoms: Atoms, requirement: Need, reason: str) -> None:
    """Record an error that only a job with this requirement raises. `reason` names the cause and the remedy."""
    atoms.info.setdefault(_DEFERRED_ERRORS, []).append((requirement, reason))


def raise_deferred_errors(atoms: Atoms, required: Need) -> None:
    """Raise the first deferred error that concerns the job. If there is none, forget the others."""
    for requirement, reason in atoms.info.get(_DEFERRED_ERRORS, ()):
        if requirement & required:
            raise InputError(reason)
    atoms.info.pop(_DEFERRED_ERRORS, None)
