"""Matplotlib figures as pictures on a page, without pyplot's global state."""

from base64 import b64encode
from io import BytesIO
from math import ceil

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.text import Text
from matplotlib.ticker import LogFormatter

from selfhealing.harness.report.parts import Picture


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


def picture(figure: Figure, caption: str) -> Picture:
    """Render `figure`. Its labels stay text: a `$` in a user's name starts no formula."""
    for axis in (each for axes in figure.axes for each in (axes.xaxis, axes.yaxis)):
        if axis.get_scale() != "linear":  # its own ticks would be formulas
            axis.set_major_formatter("{x:g}")
            axis.set_minor_formatter(LogFormatter(minor_thresholds=(1, 0.4)))
    for text in figure.findobj(Text):
        text.set_parse_math(False)
    image = BytesIO()
    figure.savefig(image, format="png", dpi=130, metadata={"Software": None})
    return Picture(f"data:image/png;base64,{b64encode(image.getvalue()).decode()}", caption)
