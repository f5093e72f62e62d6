"""The log of dynamics: a CSV file, and its plot."""

import math
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from tripet.atomic import replacing

_UNITS = dict.fromkeys(("potential_energy", "kinetic_energy", "total_energy", "conserved_energy"), "eV")
_UNITS |= {"temperature": "K", "pressure": "GPa", "volume": "A3", "density": "g_cm3"}
_PLOTTED = {
    "potential_energy_eV": "potential energy (eV)",
    "conserved_energy_eV": "conserved, from start (eV)",
    "temperature_K": "temperature (K)",
    "pressure_GPa": "pressure (GPa)",
    "volume_A3": "volume (Å³)",
    "density_g_cm3": "density (g/cm³)",
}
_ROW = re.compile(rb"(\d+)(?:,[-+.\de]*){%d}\n" % (len(_UNITS) + 2))


def log_header() -> str:
    return ",".join(["step", "time_fs", "replica", *(f"{name}_{unit}" for name, unit in _UNITS.items())]) + "\n"


def log_rows(step: int, timestep: float, replicas: list[int], values: Mapping[str, np.ndarray]) -> str:
    """Format one row for each replica. A value that is not finite is left empty."""
    rows = zip(replicas, *(values[name].tolist() for name in _UNITS), strict=True)
    cells = ([str(value) if math.isfinite(value) else "" for value in (step, step * timestep, *row)] for row in rows)
    return "".join(",".join(row) + "\n" for row in cells)


def continues_log(lines: Iterable[bytes], step: int) -> bool:
    """Whether these lines are rows of a log, in order from this step on. The last may be only half written."""
    for line in lines:
        if line.endswith(b"\n") and line != log_header().encode():
            if not (row := _ROW.fullmatch(line)) or int(row[1]) < step:
                return False
            step = int(row[1])
    return True


def plot_log(log: Path, path: Path) -> None:
    from matplotlib.figure import Figure

    rows = np.genfromtxt(log, delimiter=",", names=True, ndmin=1)
    shown = {name: label for name, label in _PLOTTED.items() if np.isfinite(rows[name]).any()}
    figure = Figure(figsize=(8, 1 + 1.8 * len(shown)), layout="constrained")
    panels = figure.subplots(len(shown), sharex=True, squeeze=False)[:, 0]
    rows = rows[np.argsort(rows["replica"], kind="stable")]
    for own in np.split(rows, np.flatnonzero(np.diff(rows["replica"])) + 1):
        for panel, (name, label) in zip(panels, shown.items(), strict=True):
            values = own[name] - own[name][0] if name.startswith("conserved") else own[name]
            panel.plot(own["time_fs"] / 1000, values, linewidth=0.8)
            panel.ticklabel_format(axis="y", useOffset=False)
            panel.set_ylabel(label, fontsize="small")
    panels[-1].set_xlabel("time (ps)")
    with replacing(path) as draft:
        figure.savefig(draft, dpi=120)
