"""Turn a restart file of format 1 into format 2, with settings that say what its release did."""

import math
from typing import Any

import numpy as np
from ase import units

from tripet.motion.table import Table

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
    replicas = _table({name: state[name] for name in ("positions", "momenta")}, own)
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
            under_way.append(_table({"positions": positions, "velocity": velocity[: len(positions)]}, own))
    tally = {name: state["tally"].get(name) for name in ("done", "failed", "unconverged", "steps", "elements")}
    return {"tally": tally, "finished": finished, "under_way": under_way}


def _table(per_atom: dict[str, np.ndarray], own: dict[str, Any]) -> dict[str, Any]:
    return Table.of_one(len(per_atom["positions"]), per_atom, own)._asdict()
