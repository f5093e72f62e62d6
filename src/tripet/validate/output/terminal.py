"""The summary that the command prints."""

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from tripet.validate.documents import Data
from tripet.validate.output.tables import SCOPE, describe, headline, status_table

_STYLES = {"pass": "green", "fail": "bold red", "inconclusive": "yellow", "slower": "yellow"}


def show(report: Data, console: Console) -> None:
    """Everything is printed as `Text`, which rich does not read as markup."""
    summary = status_table(report)
    columns = (Column(Text(title), overflow="fold", no_wrap=not title) for title in summary.header)
    table = Table(*columns, box=box.HORIZONTALS, padding=(0, 1, 0, 0))
    for count, row in enumerate(summary.rows, 1):
        cells = (Text(cell.text, _STYLES.get(cell.status, "")) for cell in row)
        table.add_row(*cells, end_section=count == len(report["checks"]))
    console.print(table)
    for name in report["candidates"]:
        for check, section in report["checks"].items():
            result = section["results"][name]
            if (status := result["status"]) in _STYLES and (status != "pass" or check == "cost"):
                finding = next(one for one in result["findings"] if one["status"] == status)
                line = Text.assemble((status, _STYLES[status]), f" {name}, {check}, {describe(finding)}")
                console.print(line, soft_wrap=True)
    console.print(Text(SCOPE), soft_wrap=True)
    console.print(Text(headline(report), "bold"), soft_wrap=True)
