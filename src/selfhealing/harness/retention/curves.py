"""Plots of densities over time, as simulated and as the surrogate forecasts them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from textwrap import fill
from typing import Any

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from selfhealing.api.retention import density_loss
from selfhealing.harness.core.storage import Record
from selfhealing.harness.retention.metrics import Row
from selfhealing.harness.retention.study import CURVES
from selfhealing.harness.retention.yardstick import NAME as YARDSTICK
from selfhealing.harness.runs.folder import StoredRun
from selfhealing.harness.runs.pages.parts import Picture
from selfhealing.harness.runs.pages.plots import legend_below, panels, picture


@dataclass(frozen=True)
class Curves:
    """A run's rows, each with its tensors. Their first axis is the seed."""

    rows: list[Row]
    groups: list[str]
    sizes: Tensor
    record: Record

    @classmethod
    def of(cls, run: StoredRun) -> "Curves":
        record, groups = run.record(CURVES), run.results["groups"]
        rows = [
            {
                **row,
                **{
                    n: record.tensors.get(f"{at}.{n}") for n in ("densities", "weights", "forecast")
                },
            }
            for at, row in enumerate(run.results["rows"])
        ]
        sizes = rows[0]["densities"].new_tensor([group["users"] for group in groups])
        return cls(rows, [group["name"] for group in groups], sizes, record)

    def by(self, key: str) -> dict[str, list[Row]]:
        """The rows of each `dynamics`, or of each `policy`."""
        return {row[key]: [r for r in self.rows if r[key] == row[key]] for row in self.rows}


def style(number: int, policy: str = "") -> dict[str, Any]:
    if policy == YARDSTICK:
        return {"color": "black", "linestyle": ":"}
    return {"color": f"C{number}", "linestyle": "-" if number < 10 else "-."}


def draw_seeds(axes: Axes, values: Tensor, look: Mapping[str, Any]) -> Artist:
    """The median of (seeds, steps) as a line, over a faint one for each seed.

    Seeds may lose different groups, and then a mean would show a path that none of them took.
    """
    steps = range(values.shape[1])
    axes.plot(steps, values.T.numpy(), color=look["color"], alpha=0.2, lw=0.6)
    axes.set_xlabel("step")
    axes.locator_params("x", integer=True)
    return axes.plot(steps, values.quantile(0.5, 0).numpy(), **look)[0]


def legend(figure: Figure, lines: Iterable[Artist], names: Iterable[str]) -> None:
    legend_below(figure, dict(zip(names, lines, strict=True)))


def density_pictures(curves: Curves) -> list[Picture]:
    pictures = []
    for system, rows in curves.by("dynamics").items():
        figure, (first, *others) = panels(1 + len(curves.groups), columns=3)
        lines = []
        for number, row in enumerate(rows):
            look = style(number, row["policy"])
            lines.append(draw_seeds(first, density_loss(row["densities"], curves.sizes), look))
            for axes, densities in zip(others, row["densities"].unbind(-1), strict=True):
                draw_seeds(axes, densities, look)
        first.set_title("loss")
        for axes, group in zip(others, curves.groups, strict=True):
            axes.set_title(fill(f"density of {group}", 36))
        legend(figure, lines, (row["policy"] for row in rows))
        caption = f"Under {system}: each faint line is one seed, and each bold line their median."
        pictures.append(picture(figure, caption))
    return pictures


def surrogate_pictures(curves: Curves) -> list[Picture]:
    rows = [row for row in curves.rows if row["forecast"] is not None]
    if not rows:
        return []
    figure, plots = panels(len(rows))
    for axes, row in zip(plots, rows, strict=True):
        lines = []
        for number in range(len(curves.groups)):
            lines.append(draw_seeds(axes, row["densities"][..., number], style(number)))
            draw_seeds(axes, row["forecast"][..., number], {**style(number), "linestyle": "--"})
        title = fill(f"{row['policy']} under {row['dynamics']}", 40)
        axes.set(title=title, ylabel="density")
    legend(figure, lines, curves.groups)
    caption = "Solid: the simulator. Dashed: the surrogate, run from the first densities alone."
    return [picture(figure, caption)]
