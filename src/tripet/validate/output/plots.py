"""A figure for each check, as SVG."""

import io
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from matplotlib import rc_context, rcParamsDefault
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from tripet.validate.documents import Data
from tripet.validate.output.tables import label, number

# Okabe and Ito's colours, which stay apart for colour-blind readers.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
_BASELINE_COLOUR = "#444444"
_LIMIT_LINE: Data = {"color": "#b42318", "linestyle": "--"}
_STYLE: Any = {key: value for key, value in rcParamsDefault.items() if key != "backend"} | {
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e8e8e8",
    "lines.linewidth": 1.3,
    "lines.markersize": 4,
    "legend.frameon": False,
    "svg.hashsalt": "tripet",
}


class _Series(NamedTuple):
    label: str
    colour: str
    width: float
    data: Data
    values: dict[str, float | None]


def plots(report: Data) -> dict[str, str]:
    """The SVG of each check that has something to show."""
    figures = {}
    with rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Data has no positive values")
        for check in report["checks"]:
            if series := [one for one in _series(report, check) if one.data or one.values.get("step")]:
                figure = Figure(figsize=(10.5, 3.3), layout="constrained")
                _PAINTERS[check](figure, series, report)
                figure.savefig(text := io.StringIO(), format="svg", metadata={"Date": None, "Creator": None})
                figures[check] = text.getvalue()
    return figures


def _series(report: Data, check: str) -> Iterator[_Series]:
    others = [name for name in report["verdicts"] if name != report["baseline"]]
    for name, result in report["checks"][check]["results"].items():
        colour = _COLOURS[others.index(name) % len(_COLOURS)] if name in others else _BASELINE_COLOUR
        values = {finding["name"]: finding["value"] for finding in result["findings"]}
        # A sound candidate's curve lies on the baseline's, which must still show.
        yield _Series(label(report, name), colour, 1.1 if name in others else 2.6, result["data"], values)


def _legend(figure: Figure, colours: dict[str, str], width: float = 2) -> None:
    handles = [Line2D([], [], color=colour, linewidth=width) for colour in colours.values()]
    columns = max(1, min(len(colours), 170 // (8 + max(map(len, colours)))))
    legend = figure.legend(handles, ["-"] * len(handles), loc="outside lower center", ncols=columns)
    # Set afterwards, since matplotlib would hide a name that starts with _ and typeset one with $.
    for text, name in zip(legend.get_texts(), colours, strict=True):
        text.set(text=name, parse_math=False)


def _line_panels(figure: Figure, series: list[_Series], count: int) -> list[Axes]:
    _legend(figure, {one.label: one.colour for one in series})
    return list(figure.subplots(1, count, squeeze=False)[0])


def _row_panels(figure: Figure, series: list[_Series], count: int) -> list[Axes]:
    """Panels with a row for each calculator."""
    figure.set_figheight(1.3 + 0.32 * len(series))
    panels = list(figure.subplots(1, count, sharey=True, squeeze=False)[0])
    panels[0].set_yticks(range(len(series)), [one.label for one in series], parse_math=False)
    panels[0].set_ylim(len(series) - 0.5, -0.5)
    return panels


def _positive(values: Any) -> np.ndarray:
    """Absolute values for a log axis, with zeros left out."""
    return np.where(np.abs(values) > 0, np.abs(values), np.nan)


def _single_point(figure: Figure, series: list[_Series], report: Data) -> None:
    titles = {"energy": "Energy (eV/atom)", "force_rms": "Force RMS (eV/Å)", "stress": "Stress (eV/Å³)"}
    for axes, (key, title) in zip(_row_panels(figure, series, 3), titles.items(), strict=True):
        for row, one in enumerate(series):
            errors: list[float] = next((against[key] for against in one.data["errors"].values()), [])
            noise = [cause[key] for cause in one.data["noise"].values() if key in cause]
            axes.plot(_positive(errors), [row] * len(errors), "o", color=one.colour, alpha=0.7, markersize=6)
            axes.plot(_positive(noise), [row] * len(noise), "|", color=one.colour, markersize=14)
        axes.axvline(report["thresholds"][key]["value"], **_LIMIT_LINE)
        axes.set(title=title, xscale="log")
    caption = "dots: each frame's error against the first reference · bars: own noise · dashed: limit · zeros not shown"
    figure.supxlabel(caption, fontsize=9)


def _gradient(figure: Figure, series: list[_Series], report: Data) -> None:
    kinds = {"forces": ("Largest force error (eV/Å)", "step (Å)"), "stress": ("Largest stress error (eV/Å³)", "strain")}
    kinds = {kind: text for kind, text in kinds.items() if any(kind in one.data for one in series)}
    for axes, (kind, (title, step)) in zip(_line_panels(figure, series, len(kinds)), kinds.items(), strict=True):
        # Before the curves: if every error is zero, a linear axis would settle on limits that a log axis rejects.
        axes.set(title=f"{title}; thick: the stable range", xscale="log", yscale="log")
        for one in (one for one in series if kind in one.data):
            steps, errors = np.array(one.data["steps"]), _positive(one.data[kind]["largest_error"])
            stable = np.isin(steps, one.data[kind]["stable_steps"])
            axes.plot(steps, errors, ".-", color=one.colour)
            axes.plot(steps[stable], errors[stable], color=one.colour, linewidth=6, alpha=0.35)
        axes.set_xlabel(f"← rounding          {step}          truncation →")


def _scan(figure: Figure, series: list[_Series], report: Data) -> None:
    curve, gap, noise = _line_panels(figure, series, 3)
    for one in series:
        curve.plot(one.data["displacement"], one.data["energy"], color=one.colour, linewidth=one.width)
        gap.plot(one.data["panel_centre"], _positive(one.data["unexplained"]), ".", color=one.colour)
        noise.plot(_positive(one.data["scatter"]), ".", color=one.colour)
    for axes, name in ((gap, "scan_jump"), (noise, "scan_noise")):
        axes.axhline(report["thresholds"][name]["value"], **_LIMIT_LINE)
    noise.locator_params("x", integer=True)
    curve.set(title="Energy (eV)", xlabel="displacement (Å)")
    gap.set(title="Change the force leaves unexplained (eV)", xlabel="displacement (Å)", yscale="log")
    noise.set(title="Scatter about a smooth fit (eV)", xlabel="point of the fine scan", yscale="log")


def _curvature(figure: Figure, series: list[_Series], report: Data) -> None:
    spectrum, errors = _line_panels(figure, series, 2)
    errors.set(title="Error against the first reference (cm⁻¹); dashed: limit", xlabel="frequency (cm⁻¹)", yscale="log")
    for one in series:
        spectrum.plot(one.data["frequencies"], color=one.colour, linewidth=one.width)
        if gaps := next(iter(one.data["gaps"].values()), None):
            errors.plot(one.data["frequencies"], _positive(gaps), ".", color=one.colour)
    errors.axhline(report["thresholds"]["frequency"]["value"], **_LIMIT_LINE)
    spectrum.set(title="Frequency (cm⁻¹); imaginary ones are negative", xlabel="mode")


def _nve(figure: Figure, series: list[_Series], report: Data) -> None:
    spans = [np.ptp(one.data["energy"]) for one in series]
    steady = [one for one, span in zip(series, spans, strict=True) if span <= 5 * min(spans)]
    # One drifting run would flatten the rest, so they get a panel of their own.
    groups = {"Change in total energy (meV/atom)": series}
    if len(steady) < len(series):
        groups["The steadiest, enlarged"] = steady
    for axes, (title, group) in zip(_line_panels(figure, series, len(groups)), groups.items(), strict=True):
        for one in group:
            axes.plot(one.data["time"], one.data["energy"], color=one.colour, linewidth=0.7 * one.width, alpha=0.85)
        axes.set(title=title, xlabel="time (ps)")


def _relax(figure: Figure, series: list[_Series], report: Data) -> None:
    (axes,) = _line_panels(figure, series, 1)
    for one in series:
        for run in one.data["runs"]:
            axes.plot(run["step"], _positive(run["largest_force"]), color=one.colour, linewidth=one.width)
    axes.axhline(report["settings"]["relax_fmax"], **_LIMIT_LINE)
    axes.set(title="Largest force (eV/Å) in each replicate; dashed: the tolerance", xlabel="step", yscale="log")


def _profile(figure: Figure, series: list[_Series], report: Data) -> None:
    (axes,) = _row_panels(figure, series, 1)
    colours = dict(zip(series[0].data["parts_ms"], (*_COLOURS[:4], "#bbbbbb"), strict=True))
    left = np.zeros(len(series))
    for part, colour in colours.items():
        widths = [one.data["parts_ms"][part] for one in series]
        axes.barh(range(len(series)), widths, 0.65, left, color=colour)
        left += widths
    axes.set_title("One step (ms)")
    _legend(figure, colours, width=7)


def _cost(figure: Figure, series: list[_Series], report: Data) -> None:
    titles = {
        "step": "One step (ms)",
        "time to a converged structure": "A converged structure (s)",
        "time to a stable nanosecond": "A stable nanosecond (h)",
    }
    for axes, (key, title) in zip(_row_panels(figure, series, 3), titles.items(), strict=True):
        times = [one.values[key] for one in series]
        bars = axes.barh(range(len(series)), [time or 0 for time in times], 0.65, color=[one.colour for one in series])
        axes.bar_label(bars, [number(time) if time else "none" for time in times], padding=3)
        axes.set(title=title, xticks=[], xlim=(0, 1.25 * max(filter(None, times), default=1)))
        axes.grid(False)


_PAINTERS: dict[str, Callable[[Figure, list[_Series], Data], None]] = {
    "single-point": _single_point,
    "gradient": _gradient,
    "scan": _scan,
    "curvature": _curvature,
    "nve": _nve,
    "relax": _relax,
    "profile": _profile,
    "cost": _cost,
}
