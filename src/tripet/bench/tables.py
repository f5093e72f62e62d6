"""Benchmark results as a terminal table."""

from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

_STEP = {"case": "", "atoms": ",", "contender": "", "mean_ms": ".2f", "gain": ".2f"}
_COLUMNS = {
    "steps": _STEP | {"first_call_s": ".1f", "peak_gib": ".2f", "neighbor_searches": "", "force_error": ".1e"},
    "drop-in": _STEP | {"force_error": ".1e"},
    "adapters": _STEP,
    "jobs": {"case": "", "contender": "", "count": ",", "converged": ",", "calls": ".1f", "step_ms": ".3f"}
    | dict.fromkeys(("seconds", "floor_s", "over_floor"), ".2f"),
    "training": {"case": "", "count": ",", "contender": ""}
    | dict.fromkeys(("step_ms", "gain", "first_epoch_s", "peak_gib"), ".2f"),
    "profile": {"case": "", "kernel": "", "launches": "d", "total_ms": ".3f"},
    "check": {"case": "", "atoms": ",", "contender": ""} | dict.fromkeys(("energy", "forces", "stress"), ".1e"),
    "gemm": {
        "shape": "",
        "method": "",
        "tflops": ".0f",
        "gain": ".2f",
        "rms_error": ".1e",
        "max_error": ".1e",
        "bias": "+.0e",
    },
}
_ACTIVITIES = ("loading", "reading", "launching", "waiting", "exchanging", "noise", "writing", "other")
_BREAKDOWN = {"case": "", "workers": "d"} | dict.fromkeys(_ACTIVITIES, ".2f")
_HEADINGS = {"mean_ms": "ms/call", "first_call_s": "first s", "peak_gib": "peak GiB", "neighbor_searches": "searches"}
_BASELINES = ("upet", "metatrain", "unconverted", "engine", "cuBLAS fp32")
_NOTES = {
    "steps": "Whole calls, neighbour searches included. Gain is upet's median over the mean. Force errors are RMS, in "
    "eV/Å, against float64.",
    "drop-in": "Forward and backward, without the neighbour search. Force errors are RMS, in eV/Å, against float64.",
    "profile": "One call. On a GPU, node and edge kernels overlap, so the times add up to more than the call.",
    "adapters": "Whole calls. Gain is over the bare engine.",
    "jobs": "A floor is the job's force calls alone. For dynamics, the ratio is that of a step after the first. upet's "
    "time is in proportion to a sample's, with ASE's FIRE2. For elastic, phonons and neb it is a sample's time for a "
    "force call, times tripet's calls, plus phonopy's time. "
    "The second table has the main process's seconds: a GPU "
    "works during waiting, and beside reading, noise and writing. Launching includes captures, and a CPU's computing.",
    "training": "A step's share of whole epochs after the first, validation included. metatrain's is from its fastest.",
    "check": "RMS errors against tripet's float64, over the RMS force: of each atom's energy, of the forces, and of "
    "the stress times the volume of an atom.",
    "gemm": "Shapes are rows, depth, width. Errors are relative to the float64 product's RMS.",
}


def print_results(results: dict[str, Any]) -> None:
    rows = results["rows"]
    tables = [_table(_COLUMNS[results["benchmark"]], rows)]
    if results["benchmark"] == "jobs":
        tables.append(_table(_BREAKDOWN, [row for row in rows if "workers" in row]))
    console = Console(markup=False, highlight=False)
    console.width = max(console.width, 110)
    console.print(", ".join(f"{name} {value}" for name, value in results["hardware"].items()), *tables, sep="\n")
    console.print(_NOTES[results["benchmark"]])
    for row in rows:
        if not row.get("correct", True):
            console.print(f"{row['case']}: the forces of {row['contender']} are wrong, so it was not timed.")


def _table(columns: dict[str, str], rows: list[dict[str, Any]]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for name, style in columns.items():
        table.add_column(
            _HEADINGS.get(name, name.replace("_", " ")), justify="right" if style else "left", overflow="fold"
        )
    for row in rows:
        values = row | {"gain": gain(row, rows)}
        cells = ["-" if values.get(name) is None else format(values[name], style) for name, style in columns.items()]
        table.add_row(*map(Text, cells))
    return table


def gain(row: dict[str, Any], rows: list[dict[str, Any]]) -> float | None:
    """Over the baseline of the same case or shape. Emulation on a CPU is no speed-up, and gets none."""
    own = _milliseconds(row)
    for other in rows:
        same_work = all(other.get(key) == row.get(key) for key in ("case", "shape"))
        if same_work and other is not row and other.get("contender", other.get("method")) in _BASELINES:
            baseline = other.get("median_ms", _milliseconds(other))
            return baseline / own if baseline and own and not row.get("emulated") else None
    return None


def _milliseconds(row: dict[str, Any]) -> float | None:
    return next((row[name] for name in ("mean_ms", "ms", "step_ms") if name in row), None)
