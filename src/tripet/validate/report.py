"""A validation's results. Every view of them is built from this data alone."""

import json
from base64 import b64encode
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from tripet.validate.documents import Data, Format, PathLike, to_json, write_text
from tripet.validate.output import tables
from tripet.validate.output.plots import plots

_FORMAT = Format("tripet-validation-report", 1)


class Report:
    """`data` is the content of report.json."""

    def __init__(self, data: Data) -> None:
        self.data: Data = json.loads(to_json(_FORMAT.stamp(data)))

    @classmethod
    def read(cls, path: PathLike) -> "Report":
        return cls(_FORMAT.read(path))

    @property
    def failed(self) -> list[str]:
        """The candidates that failed a check."""
        return self.data["failed"]

    @property
    def recommended(self) -> str | None:
        return self.data["recommended"]

    def claims(self, candidate: str) -> dict[str, str]:
        return {claim: verdict["status"] for claim, verdict in self.data["verdicts"][candidate]["claims"].items()}

    def status(self, check: str, candidate: str) -> str:
        return self.data["checks"][check]["results"][candidate]["status"]

    def findings(self, check: str, candidate: str) -> dict[str, Data]:
        return {finding["name"]: finding for finding in self.data["checks"][check]["results"][candidate]["findings"]}

    def write(self, directory: PathLike) -> None:
        """report.json and report.html."""
        _FORMAT.write(Path(directory, "report.json"), self.data)
        write_text(Path(directory, "report.html"), self._page(plots(self.data)))

    def render(self, directory: PathLike) -> None:
        """report.html, and its parts for use in other documents: tables.md and an SVG file per check."""
        figures = plots(self.data)
        files = {"report.html": self._page(figures), "tables.md": tables.markdown(self.data)}
        for name, text in (files | {f"{check}.svg": figure for check, figure in figures.items()}).items():
            write_text(Path(directory, name), text)

    def _page(self, figures: dict[str, str]) -> str:
        """One page that needs no other file, and runs no script."""
        loader = PackageLoader("tripet.validate", "data")
        environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
        # As images, the figures cannot clash over their ids or styles.
        images = {check: b64encode(figure.encode()).decode() for check, figure in figures.items()}
        return environment.get_template("report.html.jinja").render(report=self.data, images=images, tables=tables)
