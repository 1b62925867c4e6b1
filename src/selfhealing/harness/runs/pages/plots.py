"""Matplotlib figures as pictures on a page, without pyplot's global state."""

import re
from base64 import b64encode
from collections import Counter
from collections.abc import Mapping, Sequence
from io import BytesIO
from math import ceil
from pathlib import Path
from textwrap import fill

from matplotlib import rc_context
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.text import Text
from matplotlib.ticker import LogFormatter

from selfhealing.harness.core.storage import write_result
from selfhealing.harness.runs.pages.parts import Picture, Section

_CREATOR = "Drawn by selfhealing"


def panels(count: int = 1, columns: int = 2) -> tuple[Figure, list[Axes]]:
    """A figure with `count` plots in the page's style."""
    columns = min(count, columns)
    rows = ceil(count / columns)
    figure = Figure(figsize=(1.4 + 4.2 * columns, 3.4 * rows), layout="constrained")
    axes = [figure.add_subplot(rows, columns, index + 1) for index in range(count)]
    for each in axes:
        each.spines[["top", "right"]].set_visible(False)
        each.grid(alpha=0.25)
        each.set_axisbelow(True)
    return figure, axes


def wrapped(text: str, width: int = 36) -> str:
    """A name of any length in a few lines."""
    return fill(elided(text, int(2.5 * width)), width)


def elided(text: str, most: int) -> str:
    """At most `most` characters, from both ends, since that is where long names differ."""
    keep = (most - 1) // 2
    return f"{text[:keep]}…{text[-keep:]}" if len(text) > most else text


def legend_below(figure: Figure, marks: Mapping[str, Artist]) -> None:
    """A legend that covers no curve. The figure grows by as much as it takes."""
    columns, names = int(figure.get_figwidth() // 3.2) or 1, [wrapped(name) for name in marks]
    lines = ceil(len(names) / columns) * max((name.count("\n") + 1 for name in names), default=0)
    figure.set_figheight(figure.get_figheight() + 0.2 * lines)
    figure.legend(marks.values(), names, loc="outside lower center", ncols=columns, frameon=False)


def as_plain_text(figure: Figure) -> Figure:
    """`figure`, in which a `$` in a user's name starts no formula."""
    for axis in (each for axes in figure.axes for each in (axes.xaxis, axes.yaxis)):
        if axis.get_scale() != "linear":  # its own ticks would be formulas
            axis.set_major_formatter("{x:g}")
            axis.set_minor_formatter(LogFormatter(minor_thresholds=(1, 0.4)))
    for text in figure.findobj(Text):
        text.set_parse_math(False)
    return figure


def picture(figure: Figure, caption: str) -> Picture:
    as_plain_text(figure).savefig(
        image := BytesIO(), format="png", dpi=130, metadata={"Software": None}
    )
    return Picture(f"data:image/png;base64,{b64encode(image.getvalue()).decode()}", caption, figure)


def save_plots(sections: Sequence[Section], folder: Path, overwrite: bool) -> int:
    """Write each plot as PDF and as SVG, named after its section, and return their number."""
    seen = Counter[str]()
    for section in sections:
        stem = re.sub(r"\W+", "-", section.title.lower()).strip("-")[:80]
        for figure in (each.figure for each in section.pictures if each.figure):
            seen[stem] += 1
            for suffix, date in (("pdf", "CreationDate"), ("svg", "Date")):
                # Publishers refuse Matplotlib's default Type 3 fonts.
                with rc_context({"pdf.fonttype": 42, "svg.hashsalt": _CREATOR}):
                    metadata = {"Creator": _CREATOR, date: None}
                    figure.savefig(image := BytesIO(), format=suffix, metadata=metadata)
                path = folder / f"{stem}-{seen[stem]}.{suffix}"
                ours = path.is_file() and _CREATOR.encode() in path.read_bytes()
                write_result(path, image.getvalue(), ours, overwrite)
    return seen.total()
