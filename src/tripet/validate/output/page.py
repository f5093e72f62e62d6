"""report.html: one page that needs no other file, and runs no script."""

from base64 import b64encode

from jinja2 import Environment, PackageLoader, StrictUndefined

from tripet.validate.documents import Data
from tripet.validate.output import tables


def page(report: Data, figures: dict[str, str]) -> str:
    environment = Environment(
        loader=PackageLoader("tripet.validate", "data"), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    # As images, the figures cannot clash over their ids or styles.
    images = {check: b64encode(figure.encode()).decode() for check, figure in figures.items()}
    return environment.get_template("report.html.jinja").render(report=report, images=images, tables=tables)
