"""Rebuild the manual's figures from docs/data. Each table or phrase lies between <!-- NAME --> and <!-- /NAME -->."""

import json
import re
import textwrap
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from tripet.bench.tables import gain
from tripet.validate import Report, make_plan
from tripet.validate.checks import CHECKS
from tripet.validate.output.plots import plots
from tripet.validate.output.tables import headline, markdown

DOCS = Path(__file__).parent
STUDY = Report.read(DOCS / "data/study.json").data
Row = dict[str, Any]


def rows(name: str) -> list[Row]:
    return json.loads((DOCS / "data" / f"{name}.json").read_text())["rows"]


def row_of(name: str, case: str, contender: str | None = None) -> Row:
    """tripet's row comes first in a case."""
    return next(row for row in rows(name) if row["case"] == case and contender in (None, row["contender"]))


def table(headings: str, lines: Iterable[Iterable[str]]) -> str:
    names = headings.split("|")
    return "".join(f"| {' | '.join(cells)} |\n" for cells in (names, ["---"] * len(names), *lines))


def figure(value: float | None) -> str:
    return "" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"


def beside_upet(name: str) -> str:
    data = rows(name)
    pairs = zip(data[::2], data[1::2], strict=True)
    return table(
        "case|tripet (ms)|upet (ms)|gain|tripet (GiB)|upet (GiB)",
        (
            [
                ours["case"],
                *map(figure, (ours["mean_ms"], upet["median_ms"])),
                f"**{gain(ours, data):.1f}×**",
                *map(figure, (ours["peak_gib"], upet["peak_gib"])),
            ]
            for ours, upet in pairs
        ),
    )


def by_precision() -> str:
    upet = row_of("headline", "S-17280", "upet")
    lines = (
        [r["contender"], figure(r["mean_ms"]), f"{upet['median_ms'] / r['mean_ms']:.1f}×"] for r in rows("precisions")
    )
    return table("precision|ms|gain over upet", lines)


def large() -> str:
    lines = (
        [r["case"], *map(figure, (r["mean_ms"], 1e3 * r["mean_ms"] / r["atoms"], r["peak_gib"])), str(r["parts"])]
        for r in rows("large")
    )
    return table("case|ms|µs per atom|GiB|parts", lines)


def dispersion() -> str:
    data = rows("dispersion")
    lines = (
        [plain["case"], *map(figure, (plain["mean_ms"], with_d3["mean_ms"]))]
        for plain, with_d3 in zip(data[::2], data[1::2], strict=True)
    )
    return table("ms per call|without D3|with D3", lines)


JOBS = {
    "screen": "`relax --cell --fmax 0.02`, demo, 4,000 crystals",
    "relax-40": "`relax --cell`, S, 4,000 crystals, 40 steps each",
    "eval": "`eval`, S, 50,000 crystals",
    "slabs": "`relax --fmax 0.03`, demo, 500 slabs with fixed layers",
    "molecules": "`relax --fmax 0.01`, demo, 4,000 small molecules",
    "nvt-192": "`md` nvt, demo, 192 atoms",
    "nvt-192-log": "the same, with `--log`",
    "npt-32": "`md` npt, demo, 32 atoms",
    "replicas-32": "`md` nvt, demo, 32 replicas of 192 atoms",
    "npt-17280": "`md` npt, demo, 17,280 atoms",
}


def jobs(names: Iterable[str]) -> str:
    ours = {row["case"]: row for row in rows("jobs") if row["contender"] != "upet"}

    def line(row: Row) -> list[str]:
        time = f"{figure(row['step_ms'])} ms a step" if "step_ms" in row else f"{figure(row['seconds'])} s"
        return [JOBS[row["case"]], time, f"{row['over_floor']:.2f}×"]

    return table("job|time|over its force calls alone", (line(ours[name]) for name in names))


def grid(name: str, corner: str, down: str, across: str, cell: Any) -> str:
    """One row of the table for each value of `down`, and one column for each value of `across`."""
    data = rows(name)
    cells = {(str(row[down]), str(row[across])): cell(row, data) for row in data}
    downs, acrosses = (list(dict.fromkeys(key[axis] for key in cells)) for axis in (0, 1))
    lines = ([label, *(cells.get((label, column), "") for column in acrosses)] for label in downs)
    return table("|".join([corner, *acrosses]).replace(" auto", "").replace(".xyz", ""), lines)


def timed(row: Row, data: list[Row]) -> str:
    return figure(row["mean_ms"]) + (f" ({ratio:.2f}×)" if (ratio := gain(row, data)) else "")


def median_timed(row: Row, data: list[Row]) -> str:
    return timed(row | {"mean_ms": row["median_ms"]}, [other for other in data if other is not row])


def overhead(row: Row, data: list[Row]) -> str:
    return figure(row["mean_ms"]) + (f" ({1 / ratio - 1:+z.0%})" if (ratio := gain(row, data)) else "")


def product_errors() -> str:
    first = [row for row in rows("gemm") if row["shape"] == rows("gemm")[0]["shape"]]
    lines = ([r["method"], f"{r['rms_error']:.1e}", f"{r['max_error']:.1e}", f"{r['bias']:+.0e}"] for r in first)
    return table("method|RMS error|largest error|bias", lines)


def gate() -> str:
    groups: dict[str, list[Row]] = {}
    for line in sorted((DOCS / "data/gate.jsonl").read_text().splitlines()):
        case = json.loads(line)
        groups.setdefault(case["case"].split(":")[0], []).append(case["errors"])
    precisions = "fp16x3", "tf32x3", "bf16x9", "tf32"

    def worst(cases: list[Row], precision: str) -> str:
        ratios = [c[precision]["force_rms"] / c["plain fp32"]["force_rms"] for c in cases if precision in c]
        return figure(max(ratios, default=None))

    def baseline(cases: list[Row]) -> str:
        errors = sorted(case["plain fp32"]["force_rms"] for case in cases)
        return " to ".join(dict.fromkeys(f"{error:.1e}" for error in (errors[0], errors[-1])))

    lines = ([name, baseline(cases), *(worst(cases, p) for p in precisions)] for name, cases in groups.items())
    return table("|".join(["case", "plain fp32 (eV/Å)", *precisions]), lines)


STARTS = {
    "distorted crystals": "Crystals, rattled by 0.3 Å and strained by 8%, with their cells",
    "crystals with a close contact": "Crystals with two atoms 0.9 to 1.4 Å apart, with their cells",
    "distorted molecules": "Molecules, rattled by 0.2 Å",
    "molecules at a saddle": "Molecules near a saddle point",
    "slabs": "CO on Pt(111)",
}


def optimizers() -> str:
    def line(kind: str) -> list[str]:
        both = [row_of("optimizers", kind, name) for name in ("lbfgs", "fire2")]
        gaps = np.subtract(*(row["energies_per_atom"] for row in both))
        converged = ", ".join(str(row["converged"]) for row in both)
        steps = ", ".join(f"{np.mean(row['steps']):.0f}" for row in both)
        return [STARTS[kind], converged, steps, f"{(gaps < -2e-3).sum()}, {(gaps > 2e-3).sum()}"]

    return table("Starts|Converged|Mean steps|Ends lower than the other", map(line, STARTS))


def projection() -> str:
    """The page states these assumptions."""
    bytes_per_ms, launching_ms = 200e6, 10
    (measured,), small = rows("exchange"), row_of("headline", "S-17280")
    ranks, by_size = len(measured["bytes_by_rank"]), sorted(rows("large"), key=lambda row: row["atoms"])
    whole = [row for row in by_size if row["parts"] == 1][-1]

    def line(atoms: int, timed: Row, dividing: float) -> list[str]:
        kernels = timed["mean_ms"] * atoms / timed["atoms"] / ranks
        exchange = max(measured["bytes_by_rank"]) * (atoms / measured["atoms"]) ** (2 / 3) / bytes_per_ms
        times = kernels, exchange, dividing, max(kernels, launching_ms) + exchange + dividing
        return [f"{atoms:,}", *(f"{float(f'{time:.2g}'):g}" for time in times)]

    lines = line(small["atoms"], small, 3), line(by_size[-1]["atoms"], whole, 30)
    return table("atoms|kernels (ms)|exchange (ms)|dividing and checking (ms)|projected step (ms)", lines)


def phrases() -> dict[str, str]:
    sent, (*starts, crystals), (hessian,) = rows("exchange")[0]["bytes_by_rank"], rows("start-up"), rows("hessian")
    return {
        **{f"start-{row['kernel_cache']}": f"{row['load_s'] + row['calls_s']:.2g} s" for row in starts},
        "first-crystals": f"{crystals['calls_s']:.2f} s",
        **{f"hessian-{key.removesuffix('_s')}": f"{hessian[key]:.2f} s" for key in ("seconds", "first_s", "floor_s")},
        "portable": f"{figure(rows('portable')[0]['mean_ms'])} ms",
        "screen-calls": f"{row_of('jobs', 'screen')['calls']:.1f}",
        "screen-upet": f"{round(row_of('jobs', 'screen', 'upet')['seconds'], -2):,.0f} s",
        "most-atoms": f"{max(row['atoms'] for row in rows('large')):,}",
        "cpu-gain": f"{gain(row_of('cpu', 'S-192'), rows('cpu')):.1f}",
        "bytes-sent": f"{min(sent) / 1e6:.0f} to {max(sent) / 1e6:.0f} MB",
    }


def plot_scaling() -> None:
    data = [row for name in ("headline", "large") for row in rows(name) if row["case"].startswith("S-")]
    series = {
        "upet": [row for row in data if row["contender"] == "upet"],
        "tripet": [row for row in data if row.get("parts") == 1],
        "tripet, within a memory budget": [row for row in data if row.get("parts", 1) > 1],
    }
    picture = Figure(figsize=(9, 3.6), layout="constrained")
    for axes, key, label in zip(
        picture.subplots(1, 2), ("mean_ms", "peak_gib"), ("ms per call", "peak GiB"), strict=True
    ):
        for (name, points), style in zip(series.items(), ("s", "o-", "^"), strict=True):
            axes.loglog(*zip(*sorted((row["atoms"], row[key]) for row in points), strict=True), style, label=name)
        axes.set(xlabel="atoms of water, S model", ylabel=label)
        axes.grid(alpha=0.3)
    picture.axes[0].legend(frameon=False)
    with matplotlib.rc_context({"svg.hashsalt": "tripet", "svg.fonttype": "none"}):
        picture.savefig(DOCS / "figures/scaling.svg", metadata={"Date": None})


def paragraph(text: str) -> str:
    return textwrap.fill(text, 120, break_on_hyphens=False) + "\n"


def listed(names: Iterable[str]) -> str:
    *others, last = names
    return f"{', '.join(others)} and {last}" if others else last


def study_command(report: Row) -> str:
    settings, preset = {"nve_replicas": 1} | report["settings"], vars(make_plan(report["preset"]).settings)
    words = ["--model", "demo", "--precision", ",".join(report["candidates"]), "--preset", report["preset"]]
    for name, value in settings.items():
        if not isinstance(value, list) and value != preset[name]:
            words += [f"--{name.replace('_', '-')}", f"{value:g}"]
    if report["checks"].keys() != CHECKS.keys():
        words += ["--checks", ",".join(report["checks"])]
    return f"```text\ntripet validate {' '.join(words)} -o study\n```\n"


def study(report: Row) -> dict[str, str]:
    found = dict(re.findall(r"### (.*)\n\n((?:\|.*\n)+)", markdown(report)))

    def section(check: str) -> str:
        if check not in found:
            return f"The report does not include `{check}`.\n"
        names = [frame["name"] for frame in report["workloads"][check]]
        subjects = listed(f"`{name}`" for name in names if not name.endswith(", rattled"))
        copies = ", each with a rattled copy" * any(name.endswith(", rattled") for name in names)
        method = paragraph(f"On {subjects}{copies}. {report['checks'][check]['method']}")
        return f"{method}\n![{check}](figures/study-{check}.svg)\n\n{found[check]}"

    return {
        "study-machine": "{device} with torch {torch} and Triton {triton}".format_map(report["hardware"]),
        "study-command": study_command(report),
        "study-verdicts": f"{paragraph(headline(report))}\n{found['Verdicts']}",
        **{f"study-{check}": section(check) for check in CHECKS},
    }


def tables() -> dict[str, str]:
    return {
        **{name: beside_upet(name) for name in ("headline", "wide", "changing")},
        "dispersion": dispersion(),
        "jobs": jobs(JOBS),
        "headline-jobs": jobs(["screen", "eval", "nvt-192"]),
        "cpu": grid("cpu", "ms per call", "contender", "case", timed),
        "precisions": by_precision(),
        "large": large(),
        "gemm": grid("gemm", "rows, depth, width", "shape", "method", lambda row, _: f"{row['tflops']:.0f}"),
        "gemm-errors": product_errors(),
        "drop-in": grid("drop-in", "ms per step", "contender", "case", median_timed),
        "drop-in-errors": grid(
            "drop-in", "force error (eV/Å)", "contender", "case", lambda r, _: f"{r['force_error']:.1e}"
        ),
        "adapters": grid("adapters", "ms per call, GPU", "contender", "case", overhead),
        "adapters-cpu": grid("adapters-cpu", "ms per call, CPU", "contender", "case", overhead),
        "profile": grid(
            "profile", "ms (launches)", "kernel", "case", lambda r, _: f"{r['total_ms']:.2f} ({r['launches']})"
        ),
        "gate": gate(),
        "optimizers": optimizers(),
        "projection": projection(),
        **phrases(),
        **study(STUDY),
    }


def rendered(page: Path, known: dict[str, str]) -> str:
    pattern = r"(<!-- ([\w-]+) -->\n?).*?(<!-- /\2 -->)"
    return re.sub(pattern, lambda match: match[1] + known[match[2]] + match[3], page.read_text(), flags=re.DOTALL)


if __name__ == "__main__":
    known = tables()
    for page in [DOCS.parent / "README.md", *DOCS.glob("*.md")]:
        page.write_text(rendered(page, known))
    plot_scaling()
    for check, plot in plots(STUDY).items():
        (DOCS / f"figures/study-{check}.svg").write_text(plot)
