"""Masses and velocities, however a file spells them."""

import re

import numpy as np
from ase import Atoms, units
from ase.data import atomic_masses
from numpy.typing import ArrayLike

from tripet.files.reading.requirements import Requirement, defer_error

VELOCITY_UNITS = {"A/fs": 1 / units.fs, "A/ps": 1e-3 / units.fs, "nm/ps": 1e-2 / units.fs, "ase": 1.0}
ATOMIC_VELOCITY = units.Bohr / units.AUT

_MASS_NAMES = {"mass", "masses", "atomic_mass", "atomic_masses"}
_VELOCITY_NAMES = {"vel", "vels", "velo", "veloc", "velocity", "velocities", "vx", "v_x", "momentum", "momenta"}


def set_masses(atoms: Atoms, masses: ArrayLike) -> None:
    """Set the masses, in amu, keeping the velocities. Placeholders only go into the column `mass`."""
    masses = np.asarray(masses, dtype=float)
    # Inputs for static calculations often have 0 or 1 for every element.
    if (masses < np.minimum(atomic_masses[atoms.numbers] / 2, 1.1)).any():
        atoms.arrays["mass"] = masses
        defer_error(
            atoms, Requirement.MASSES, "its masses are placeholders, such as 0 or 1; give the real ones, in amu"
        )
        return
    velocities = atoms.get_velocities() if atoms.has("momenta") else None
    atoms.set_masses(masses)
    if velocities is not None:
        set_velocities(atoms, velocities)


def set_velocities(atoms: Atoms, velocities: np.ndarray) -> None:
    """`velocities` are in ASE's unit."""
    atoms.arrays["momenta"] = velocities * atoms.get_masses()[:, None]


def keep_raw_velocities(atoms: Atoms, velocities: np.ndarray, remedy: str, column: str = "velocities") -> None:
    """Keep velocities of unknown unit as a plain column, so that an output with them is refused by `md` too."""
    atoms.arrays.pop("momenta", None)
    atoms.arrays[column] = velocities
    if velocities.any():
        reason = f"the unit of its velocities is not known; {remedy}, or draw new ones with --temperature"
        defer_error(atoms, Requirement.VELOCITIES, reason)


def standardise_momenta(atoms: Atoms) -> None:
    """Turn columns such as `mass` and `vel` into ASE's `masses` and `momenta`, unless the atoms have those already."""
    names = {name.lower(): name for name, array in atoms.arrays.items() if array.dtype.kind in "fi"}
    # This order of columns is GPUMD's, which implies Å/fs. Other programs write `vel` too, in other units.
    is_gpumd = [*names][:4] == ["numbers", "positions", "mass", "vel"]
    velocity_names = [] if atoms.has("momenta") else sorted(_VELOCITY_NAMES & names.keys())
    if not atoms.has("masses") and (found := sorted(_MASS_NAMES & names.keys())):
        momenta = atoms.arrays.pop("momenta", None)
        set_masses(atoms, atoms.arrays.pop(names[found[0]]))
        if momenta is not None:
            atoms.arrays["momenta"] = momenta
    if not velocity_names:
        return
    name = names[velocity_names[0]]
    if len(velocity_names) > 1 or name.lower().startswith("mom") or atoms.arrays[name].shape[1:] != (3,):
        reason = f"the column {name!r} is not understood; give velocities as one column, vel:R:3"
        defer_error(atoms, Requirement.VELOCITIES, reason)
    elif unit := _velocity_unit(str(atoms.info.get("velocity_unit", "A/fs" if is_gpumd else ""))):
        set_velocities(atoms, atoms.arrays.pop(name) * unit)
    else:
        remedy = f"add the field velocity_unit=A/fs (or {', '.join([*VELOCITY_UNITS][1:])})"
        keep_raw_velocities(atoms, atoms.arrays[name], remedy, name)


def _velocity_unit(text: str) -> float | None:
    return VELOCITY_UNITS.get(re.sub("^(å|a|ang|angstrom)/", "A/", text.lower()))
