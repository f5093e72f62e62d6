"""What a structure's ASE constraints leave free to move."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from ase import Atoms
from ase.constraints import (
    ExternalForce,
    FixAtoms,
    FixCartesian,
    FixCartesianParametricRelations,
    FixScaled,
    Hookean,
    MirrorForce,
    MirrorTorque,
)

from tripet.constraints.equations import INTERNAL
from tripet.constraints.rigid import RigidConstraints, is_rigid
from tripet.errors import InputError, StructureError

MASKS = FixAtoms | FixCartesian
"""The constraints that `move_mask` expresses."""


@contextmanager
def blaming_constraints() -> Iterator[None]:
    """Turn any exception from ASE's constraints into a `StructureError`, so that it costs only one structure."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        raise StructureError(f"its constraints cannot be applied ({type(error).__name__}: {error})") from error


def move_mask(atoms: Atoms) -> np.ndarray:
    """Which Cartesian components may move, as (atoms, 3)."""
    movable = np.ones((len(atoms), 3), dtype=bool)
    for constraint in atoms.constraints:
        if isinstance(constraint, MASKS):
            with blaming_constraints():
                movable[constraint.index] &= ~getattr(constraint, "mask", np.True_)
    return movable


def device_mask(atoms: Atoms, cell_moves: bool = False) -> np.ndarray | None:
    """The move mask, if it expresses all of the constraints. If not, they need the host, and this gives None."""
    movable = move_mask(atoms)
    for constraint in atoms.constraints:
        # Selective dynamics is a mask where the free cell vectors are normal to the fixed axes, as in most slabs.
        if isinstance(constraint, FixScaled) and not cell_moves:
            if atoms.cell.array[constraint.mask[:, None] != constraint.mask].any():
                return None
            with blaming_constraints():
                movable[constraint.index] &= ~constraint.mask
        elif not isinstance(constraint, MASKS):
            return None
    return movable


def unanchored_axes(atoms: Atoms, mask: np.ndarray | None) -> np.ndarray:
    """The axes along which nothing holds the structure as a whole. `mask` is its `device_mask`."""
    if mask is not None:
        return np.asarray(mask.all(axis=0))
    return np.full(3, all(isinstance(c, INTERNAL) or is_pair_restraint(c) for c in atoms.constraints))


def holds_momenta(constraint: Any) -> bool:
    """False for a restraint, which only adds a force. ASE's `ExternalForce` would add that to the momenta too."""
    return not hasattr(constraint, "adjust_potential_energy")


def is_pair_restraint(constraint: Any) -> bool:
    """Whether it is a force between two atoms, and not a spring to a point or a plane."""
    return isinstance(constraint, ExternalForce | Hookean) and hasattr(constraint, "indices")


def require_virials(atoms: Atoms) -> None:
    """Refuse the constraints under which a cell would not relax to a minimum."""
    for constraint in atoms.constraints:
        name = type(constraint).__name__
        if isinstance(constraint, FixCartesianParametricRelations):
            reason = f"{name}, whose relations a strain would break"
        elif is_rigid(constraint) or is_pair_restraint(constraint) or hasattr(constraint, "adjust_stress"):
            continue
        elif isinstance(constraint, Hookean):
            reason = f"{name} to a point or a plane, which does not move with the cell"
        else:
            reason = f"{name}, whose forces have no known stress"
        raise StructureError(f"--cell cannot honour {reason}; remove the constraint, or keep the cell fixed")


def require_energies(atoms: Atoms) -> None:
    """Refuse the constraints under which dynamics has no conserved energy and no temperature."""
    for constraint in atoms.constraints:
        if isinstance(constraint, MirrorForce | MirrorTorque):
            name = type(constraint).__name__
            raise StructureError(f"dynamics cannot honour {name}, whose forces have no energy; remove the constraint")


def degrees_of_freedom(atoms: Atoms) -> int:
    """3N less those constrained. Unlike ASE's count, it removes each one once, however many constraints hold it."""
    if (mask := device_mask(atoms)) is not None:
        return int(mask.sum())
    with blaming_constraints():
        others = [c for c in atoms.constraints if holds_momenta(c) and not is_rigid(c)]
        return RigidConstraints(atoms).freedom() - sum(_removed_by(atoms, constraint) for constraint in others)


def _removed_by(atoms: Atoms, constraint: Any) -> int:
    try:
        return constraint.get_removed_dof(atoms)
    except NotImplementedError:
        size = atoms.positions.size
        probes = np.eye(size).reshape(size, -1, 3)
        for momenta in probes:
            constraint.adjust_momenta(atoms, momenta)
        return size - np.linalg.matrix_rank(probes.reshape(size, size), tol=1e-6)
