"""A report's tables and sentences, as plain text that each view escapes in its own way."""

import re
from typing import NamedTuple

from tripet.validate.documents import Data

SCOPE = "These verdicts judge the arithmetic, not the model: they do not say how well it describes real matter."


class Cell(NamedTuple):
    text: str
    status: str = ""
    note: str = ""


class Table(NamedTuple):
    header: list[str]
    rows: list[list[Cell]]


def number(value: float) -> str:
    """Three significant digits, but every digit before the point of a number under a million."""
    if value == round(value) and abs(value) < 1e6:
        return f"{value:,.0f}"
    if not 0.01 <= abs(value) < 1e6:
        return re.sub(r"\.?0*e\+?(-?)0?", r"e\1", f"{value:.2e}")
    return f"{value:.3g}" if abs(value) < 100 else f"{value:,.0f}"


def label(report: Data, name: str) -> str:
    tags = {"baseline": name == report["baseline"], "emulated": report["calculators"][name]["emulated"]}
    return f"{name} ({', '.join(filter(tags.get, tags))})" if any(tags.values()) else name


def headline(report: Data) -> str:
    failed, recommended = report["failed"], report["recommended"]
    outcome = f"Failed: {', '.join(failed)}." if failed else "No candidate failed."
    if recommended is not None:
        return f"{outcome} Recommended: {recommended}, the fastest that passed every check."
    return f"{outcome} None is recommended: that takes a pass in every check of the physics, and a real gain in speed."


def _amount(finding: Data) -> str:
    if (value := finding["value"]) is None:
        return ""
    text = f"{value:.5f}" if finding["name"].startswith("final energy") else number(value)
    return text if finding["uncertainty"] is None else f"{text} ± {number(finding['uncertainty'])}"


def describe(finding: Data) -> str:
    """Such as "force RMS against fp64: 6e-4 eV/Å (limit 1e-4)"."""
    amount = _amount(finding) and f"{_amount(finding)} {finding['unit']}".strip()
    limit = f" (limit {number(finding['limit'])})" if amount and finding["limit"] is not None else ""
    return f"{finding['name']}: " + "; ".join(filter(None, [amount + limit, finding["note"]]))


def verdict_table(report: Data) -> Table:
    """A row per calculator, a column per claim."""
    verdicts = report["verdicts"]
    rows = [
        [Cell(label(report, name)), *(_claim_cell(report, name, claim) for claim in verdict["claims"].values())]
        for name, verdict in verdicts.items()
    ]
    return Table(["", *next(iter(verdicts.values()))["claims"]], rows)


def _claim_cell(report: Data, name: str, claim: Data) -> Cell:
    status, deciding = claim["status"], claim["deciding"]
    checks = list(dict.fromkeys(check for check, _ in deciding))
    if status == "baseline" or not deciding:
        return Cell(status, status)
    if status == "pass" and checks != ["cost"]:
        return Cell(status, status, ", ".join(checks))
    check, title = deciding[0]
    finding = next(one for one in report["checks"][check]["results"][name]["findings"] if one["name"] == title)
    more = f", and {len(deciding) - 1} more" if len(deciding) > 1 else ""
    return Cell(status, status, f"{check}, {describe(finding)}{more}")


def status_table(report: Data) -> Table:
    """A row per check, then per claim; a column per calculator."""
    names, verdicts = list(report["verdicts"]), verdict_table(report)
    rows = [
        [Cell(check), *(Cell(one["status"], one["status"]) for one in section["results"].values())]
        for check, section in report["checks"].items()
    ]
    for column, claim in enumerate(verdicts.header[1:], 1):
        rows.append([Cell(claim), *(row[column]._replace(note="") for row in verdicts.rows)])
    return Table(["", *(label(report, name) for name in names)], rows)


def check_table(report: Data, check: str) -> Table:
    """A row per finding, a column per calculator."""
    results = report["checks"][check]["results"]
    columns = [{one["name"]: one for one in result["findings"]} for result in results.values()]
    rows = []
    # The fullest column sets the order of the rows.
    for title in dict.fromkeys(title for column in sorted(columns, key=len, reverse=True) for title in column):
        found = [column[title] for column in columns if title in column]
        unit = next((one["unit"] for one in found if one["unit"]), "")
        limit = next((number(one["limit"]) for one in found if one["limit"] is not None), "")
        cells = [_finding_cell(column[title]) if title in column else Cell("") for column in columns]
        rows.append([Cell(f"{title} ({unit})" if unit else title), Cell(limit), *cells])
    return Table(["", "limit", *(label(report, name) for name in results)], rows)


def _finding_cell(finding: Data) -> Cell:
    return Cell(_amount(finding) or finding["status"], finding["status"], finding["note"])


def markdown(report: Data) -> str:
    tables = {"Verdicts": status_table(report)} | {check: check_table(report, check) for check in report["checks"]}
    lines = [_escaped(headline(report)), "", SCOPE]
    for title, table in tables.items():
        rows = [list(map(_escaped, table.header)), ["---"] * len(table.header)]
        rows += [list(map(_markdown_cell, row)) for row in table.rows]
        lines += ["", f"### {title}", "", *(f"| {' | '.join(row)} |" for row in rows)]
    return "\n".join(lines) + "\n"


def _markdown_cell(cell: Cell) -> str:
    flag = cell.status if cell.status in ("fail", "inconclusive", "slower") and cell.status != cell.text else ""
    remark = "; ".join(filter(None, [flag, cell.note]))
    text = _escaped(f"{cell.text} ({remark})" if remark else cell.text)
    return f"**{text}**" if cell.status == "fail" else text


def _escaped(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&$~])", r"\\\1", " ".join(text.split()))
