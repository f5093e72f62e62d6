"""The state in a restart file of the present format, as docs/restarts.md states it, and the check of it.

These names are the format's own. A change to any of them needs a new version and a migration.
"""

from collections.abc import Collection
from typing import Any

import numpy as np

Shapes = dict[str, tuple[Any, ...]]
N, S = "per_atom", "per_structure"
"""A shape begins with one of these, which says where the column lies and so how many rows it has."""


def _per_coordinate(name: str, *shape: int) -> Shapes:
    return {name: (N, *shape), f"{name}_cell": (S, 3, *shape)}


def _scalars(names: str) -> Shapes:
    return dict.fromkeys(names.split(), (S,))


GROUPS: dict[str, Shapes] = {
    "all": _scalars("index sizes") | {"positions": (N, 3), "cells": (S, 3, 3)},
    "relax": {"accepted_positions": (N, 3), "accepted_cells": (S, 3, 3)}
    | _scalars("fmax converged relax_steps force_calls"),
    "lbfgs": _per_coordinate("lbfgs_s", 21, 3)
    | _per_coordinate("lbfgs_y", 21, 3)
    | _per_coordinate("lbfgs_forces", 3)
    | _per_coordinate("lbfgs_step", 3)
    | {"lbfgs_sy": (S, 21), "lbfgs_inverse_r": (S, 21, 21)}
    | _scalars("lbfgs_head lbfgs_gamma lbfgs_enthalpy lbfgs_step_fraction lbfgs_step_length")
    | _scalars("lbfgs_threshold lbfgs_ceiling lbfgs_rejections"),
    "fire2": _per_coordinate("fire2_velocity", 3)
    | _scalars("fire2_timestep fire2_mixing fire2_downhill_steps fire2_backed_up"),
    "md": {"momenta": (N, 3)},
    "langevin": {"langevin_gains": (N, 3)},
    "csvr": _scalars("csvr_heat"),
    "npt": {"strain_rate": (S, 3, 3), "piston_heat": (S, 9)},
}
RESULTS: Shapes = {"energy": (S,), "forces": (N, 3), "stress": (S, 6), "volumes": (S,), "energies": (N,)}
OPTIONAL: Shapes = _scalars("restrained_energy energy_uncertainty energy_rot_std") | {"energy_uncertainties": (N,)}
OPTIONAL |= {"restrained_forces": (N, 3), "forces_rot_std": (N, 3), "features": (N, None)}
"""The model and the constraints decide which of these a run has, so the run itself checks that none is missing."""

TALLY = ("done", "failed", "unconverged", "steps", "elements", "has_labels", "uncertain")
OUTCOME = ("frame", "problem", "fields", "peak_uncertainty")
PROPERTY_COMMANDS = ("elastic", "phonons", "neb")
PROPERTY_TALLY = ("done", "failed", "unconverged")
_INTEGERS = {"index", "sizes", "relax_steps", "force_calls", "lbfgs_head", "lbfgs_rejections", "fire2_downhill_steps"}


def dtype_of(name: str) -> type:
    return np.int64 if name in _INTEGERS else np.bool_ if name in ("converged", "fire2_backed_up") else np.float64


def state_columns(settings: dict[str, Any]) -> Shapes:
    """The columns, other than results, that a run with these settings must have."""
    groups = ["all", settings["command"], settings.get("optimizer", "")]
    if settings.get("ensemble", "nve") != "nve":
        groups += [settings["thermostat"], settings["ensemble"]]
    return {name: shape for group in groups for name, shape in GROUPS.get(group, {}).items()}


def check_state(state: dict[str, Any], settings: dict[str, Any]) -> None:
    """Raise a `ValueError` or a `KeyError` that names what is wrong."""
    if settings["command"] in PROPERTY_COMMANDS:
        return _require(state["tally"], PROPERTY_TALLY)
    if settings["command"] == "md":
        _require(state, ("step", "replicas", "failures"))
        results = RESULTS.keys() - {"energies"} - (set() if settings["ensemble"] == "npt" else {"volumes"})
        return _check_columns(state["replicas"], settings, results)
    _require(state["tally"], TALLY)
    for outcome in state["finished"]:
        _require(outcome, ("index", *OUTCOME))
    if any(len(failure) != 4 for failure in state.get("failures", ())):
        raise ValueError("each of its failures should have an index, a file, a frame and a reason")
    for columns in state["under_way"]:
        _check_columns(columns, settings, RESULTS.keys())


def _check_columns(columns: dict[str, Any], settings: dict[str, Any], results: Collection[str]) -> None:
    shapes, found, sizes = state_columns(settings), columns[N] | columns[S], columns[S]["sizes"]
    # Results may be absent all together, and are then computed. Only L-BFGS may end on results from before the save.
    if settings.get("optimizer") == "lbfgs" or found.keys() & results:
        shapes |= {name: RESULTS[name] for name in results}
    _require(found, shapes)
    for name, array in found.items():
        if (kind := shapes.get(name) or OPTIONAL.get(name)) is None:
            raise ValueError(f"it has an unknown column {name}")
        shape = [int(sizes.sum()) if kind[0] == N else len(sizes), *(size or array.shape[-1] for size in kind[1:])]
        if name not in columns[kind[0]] or list(array.shape) != shape or array.dtype != dtype_of(name):
            raise ValueError(f"its column {name} should be {kind[0]}, of {dtype_of(name).__name__} with shape {shape}")


def _require(found: Collection[str], names: Collection[str]) -> None:
    for name in names:
        if name not in found:
            raise KeyError(name)
