"""Bring a restart file of an older format up to the next. No other module knows of older formats."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from ase import units
from ase.data import atomic_numbers

from tripet.files.restarts.schema import N, S, dtype_of, state_columns

_IMPLIED: dict[str, dict[str, Any]] = {
    "eval": {},
    "relax": {"optimizer": "fire2", "symmetry": False, "symprec": 1e-3, "smax": math.inf, "keep_torque": True},
    "md": {
        "free_momentum": True,
        "thermostat": "langevin",
        "barostat": "iso",
        "final_temperature": None,
        "ramp_steps": 0,
        "replicas": 1,
        "each_frame": False,
    },
}
"""What the release of format 1 did, in the terms of options that it did not have."""

_RENAMED = {"calls": "force_calls", "kept_positions": "accepted_positions", "kept_cells": "accepted_cells"}
_RENAMED |= {"square_gains": "langevin_gains", "heat": "csvr_heat", "streak": "fire2_downhill_steps"}
_RENAMED |= {name: f"fire2_{name}" for name in ("velocity", "timestep", "mixing", "backed_up")}
_RENAMED |= {name: f"lbfgs_{name}" for name in ("head", "enthalpy", "ceiling", "rejections")}
_RENAMED |= {"moves": "lbfgs_s", "responses": "lbfgs_y", "curvatures": "lbfgs_sy", "compliance": "lbfgs_gamma"}
_RENAMED |= {"pull": "lbfgs_forces", "shift": "lbfgs_step", "inverse_products": "lbfgs_inverse_r"}
_RENAMED |= {"share": "lbfgs_step_fraction", "length": "lbfgs_step_length", "bar": "lbfgs_threshold"}
_RENAMED |= {f"cell_{old}": f"{new}_cell" for old, new in _RENAMED.items()}
"""From format 2's columns to format 3's. Results also lose the prefix `kept_`."""


def from_format_2(old: dict[str, Any], output: Path) -> dict[str, Any]:
    settings, state = old["settings"], old["state"]
    # Format 2 left out, or wrote as null, the options that were off.
    for name in ("dispersion", "rotational_average", "energy_key", "forces_key", "stress_key"):
        settings.setdefault(name, None)
    settings |= {name: settings.get(name) or False for name in ("features", "non_conservative", "no_uncertainty")}
    if state and settings["command"] == "md":
        _rename_columns(state["replicas"], old)
    elif state:
        state["tally"] = {"has_labels": False, "uncertain": 0} | state["tally"]
        state["finished"] = [{"peak_uncertainty": 0.0} | outcome for outcome in state["finished"]]
        for columns in state["under_way"]:
            _rename_columns(columns, old)
        if state["tally"]["elements"] is None:
            state["tally"]["elements"] = _elements_in(output)
    return old


def _rename_columns(columns: dict[str, Any], old: dict[str, Any]) -> None:
    for kind in (N, S):
        arrays = {name: array for name, array in columns[kind].items() if name not in ("finished", "flags")}
        columns[kind] = {_RENAMED.get(name, name.removeprefix("kept_")): array for name, array in arrays.items()}
    # A run that began in format 1 kept no heat and no accepted geometry. Zero is right, since they count from now.
    rows = {N: columns[S]["sizes"].sum(), S: len(columns[S]["sizes"])}
    for name, (kind, *shape) in state_columns(old["settings"]).items() if old["implied"] else ():
        columns[kind].setdefault(name, np.zeros((rows[kind], *shape), dtype_of(name)))


def _elements_in(output: Path) -> list[int]:
    """Format 1 did not list the elements that a run had read, but its frames show them."""
    if not output.exists():
        return []
    with output.open(encoding="ascii", errors="ignore") as lines:
        words = {line[:3].partition(" ")[0] for line in lines}
    return sorted(atomic_numbers[symbol] for symbol in words & atomic_numbers.keys())


def removed_empty_output(restart_path: Path) -> bool:
    """The release of format 1 removed an output that had no frame yet, so its absence does not mean a fresh start."""
    with restart_path.open("rb") as file:
        return file.read(14) == b'{"version": 1,'


def from_format_1(old: dict[str, Any]) -> dict[str, Any]:
    settings, state = old["settings"], old["state"]
    implied = _IMPLIED[settings["command"]]
    return {
        "settings": settings | implied,
        "implied": [name for name in implied if name not in ("final_temperature", "ramp_steps")],
        "streams": {"output": [old["output_bytes"], old["output_crc32"]]},
        "state": state and (_dynamics if settings["command"] == "md" else _batches)(state, settings),
    }


def _dynamics(state: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    """The generator's state is dropped: from here on, the noise comes from the seed and the step."""
    own = {"index": 0, "cells": state["cell"]}
    if state["barostat"]:
        period = settings["barostat_time"] * units.fs
        mass = 3 * (len(state["positions"]) + 1) * units.kB * settings["temperature"] * period**2
        own["strain_rate"] = state["barostat"]["p_eps"] / mass * np.eye(3)
    replicas = _columns({name: state[name] for name in ("positions", "momenta")}, own)
    return {"step": state["step"], "replicas": replicas, "failures": []}


def _batches(state: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    finished, under_way = [], []
    for task in state["tasks"]:
        if task["frame"] or task["problem"]:
            finished.append({name: task[name] for name in ("index", "frame", "problem", "fields")})
        elif task["state"] and (fire := task["state"]["optimizer"])["nsteps"]:
            positions, velocity = task["state"]["positions"], fire["v"].reshape(-1, 3)
            own = {"index": task["index"], "cells": task["state"]["cell"], "timestep": fire["dt"], "mixing": fire["a"]}
            # A step now counts once its geometry has been computed, and ASE's deformation acts on columns.
            own |= {"streak": fire["Nsteps"], "calls": fire["nsteps"], "relax_steps": fire["nsteps"] - 1}
            own |= {"cell_velocity": velocity[-3:].T} if settings["cell"] else {}
            under_way.append(_columns({"positions": positions, "velocity": velocity[: len(positions)]}, own))
    tally = {name: state["tally"].get(name) for name in ("done", "failed", "unconverged", "steps", "elements")}
    return {"tally": tally, "finished": finished, "under_way": under_way}


def _columns(per_atom: dict[str, np.ndarray], own: dict[str, Any]) -> dict[str, Any]:
    own = own | {"sizes": len(per_atom["positions"])}
    return {N: per_atom, S: {name: np.array([value]) for name, value in own.items()}}
