"""A file that leaves something in doubt is refused only by the jobs that need that thing."""

from enum import Flag, auto
from typing import TYPE_CHECKING

from ase import Atoms

from tripet.errors import InputError

if TYPE_CHECKING:
    from tripet.engine.potential import Potential

_DOUBTS = "_tripet_doubts"


class Need(Flag):
    """What a job takes from a structure, besides its elements."""

    NOTHING = 0
    GEOMETRY = auto()
    CHARGE_AND_SPIN = auto()
    MASSES = auto()
    VELOCITIES = auto()
    MOVING_ATOMS = auto()
    """In doubt if the file holds atoms in a way that no constraint of ours does."""
    CHANGING_CELL = auto()
    """In doubt if the file holds the cell, or some of it."""


def needs_of(potential: "Potential") -> Need:
    """What this model takes, and others do not."""
    return Need.CHARGE_AND_SPIN if potential.checkpoint.hypers.system_conditioning else Need.NOTHING


def needs_of_motion(changes_cell: bool) -> Need:
    """Of a relaxation, or of dynamics."""
    return Need.MOVING_ATOMS | (Need.CHANGING_CELL if changes_cell else Need.NOTHING)


def doubt_cell(atoms: Atoms, keyword: str) -> None:
    remedy = "remove it, or keep the whole cell fixed (no --cell, no npt)"
    doubt(atoms, Need.CHANGING_CELL, f"its {keyword} constrains the cell, which this run would not obey; {remedy}")


def doubt_atoms(atoms: Atoms, constraints: str) -> None:
    doubt(atoms, Need.MOVING_ATOMS, f"its {constraints} would be lost, and the atoms would move freely; remove them")


def doubt(atoms: Atoms, need: Need, reason: str) -> None:
    """`reason` names the cause and the remedy."""
    atoms.info.setdefault(_DOUBTS, []).append((need, reason))


def refuse_doubts(atoms: Atoms, needs: Need) -> None:
    """Doubts that do not bear on `needs` are dropped."""
    for need, reason in atoms.info.get(_DOUBTS, ()):
        if need & needs:
            raise InputError(reason)
    atoms.info.pop(_DOUBTS, None)
