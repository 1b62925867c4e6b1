"""One self-contained HTML page, which makes no network request and runs no script."""

from collections.abc import Sequence
from html import escape
from pathlib import Path

import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined

from selfhealing.harness.core.storage import starts_with_mark, write_result
from selfhealing.harness.runs.pages.parts import Section, Table


def table_text(table: Table) -> str:
    """One table with its notes, for a `repr`."""
    cells = pd.DataFrame(table.rows, columns=list(table.columns)).to_string(index=False)
    return "\n".join([cells, *table.notes])


def table_html(table: Table) -> str:
    """One table with its notes, for a notebook."""
    cells = pd.DataFrame(table.rows, columns=list(table.columns)).to_html(
        index=False, border=0, justify="left"
    )
    above, below, details = (
        "".join(f"<p>{escape(line)}</p>" for line in lines)
        for lines in (table.verdicts, table.notes, table.details)
    )
    folded = details and f"<details><summary>Details</summary>{details}</details>"
    return above + cells + below + folded


def write_page(
    path: Path, title: str, sections: Sequence[Section], overwrite: bool = False
) -> None:
    loader = PackageLoader("selfhealing.harness.runs.pages", ".")
    templates = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    page = templates.get_template("page.html").render(title=title, sections=sections)
    ours = starts_with_mark(path, 'name="generator" content="selfhealing"')
    write_result(path, page.encode(), ours, overwrite)
