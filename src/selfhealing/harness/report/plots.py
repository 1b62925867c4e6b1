"""Matplotlib figures as pictures on a page, without pyplot's global state."""

from base64 import b64encode
from io import BytesIO
from math import ceil

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.text import Text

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
    for text in figure.findobj(Text):
        if not text.get_text().startswith(r"$\mathdefault"):  # the ticks of a log axis
            text.set_parse_math(False)
    image = BytesIO()
    figure.savefig(image, format="png", dpi=130, metadata={"Software": None})
    return Picture(f"data:image/png;base64,{b64encode(image.getvalue()).decode()}", caption)
