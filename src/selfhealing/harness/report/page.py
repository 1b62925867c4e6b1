"""One self-contained HTML page, which makes no network request and runs no script."""

from collections.abc import Sequence
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from selfhealing.harness.report.parts import Section
from selfhealing.harness.storage import write_atomically


def write_page(path: Path, title: str, sections: Sequence[Section]) -> None:
    loader = PackageLoader("selfhealing.harness.report", ".")
    templates = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    write_atomically(
        path, templates.get_template("page.html").render(title=title, sections=sections)
    )
