"""Plots of the fitted models, for data with two features."""

from textwrap import fill

import torch
from matplotlib.axes import Axes
from torch import Tensor

from selfhealing.api.classifier import Classifier
from selfhealing.harness.retention.curves import Curves, draw_seeds, legend, style
from selfhealing.harness.runs.pages.parts import Picture
from selfhealing.harness.runs.pages.plots import panels, picture

_GRID = 120
"""Points along each axis at which a boundary is traced."""
_MARKERS = "o^sDv"
_MOMENTS = {"first": ":", "middle": "--", "last": "-"}


def boundary_pictures(curves: Curves) -> list[Picture]:
    if "features" not in curves.record.tensors:
        return []
    pictures = []
    for system, rows in curves.by("dynamics").items():
        figure, plots = panels(len(rows), columns=3)
        for axes, row in zip(plots, rows, strict=True):
            _draw(axes, curves, row["weights"][0])
            axes.set_title(fill(row["policy"], 40))
        caption = (
            f"Under {system}, for the first seed: the first model (dotted), the middle one "
            "(dashed) and the last (solid). Colours are groups, and shapes and shades are classes. "
            "The axes are the encoded features."
        )
        pictures.append(picture(figure, caption))
    return pictures


def _draw(axes: Axes, curves: Curves, weights: Tensor) -> None:
    tensors, notes = curves.record.tensors, curves.record.notes
    points, classes = tensors["features"], len(notes["classes"])
    for label in range(classes):
        chosen = tensors["labels"] == label
        colours = [f"C{group}" for group in tensors["groups"][chosen].tolist()]
        marker, shade = _MARKERS[label % len(_MARKERS)], 0.2 + 0.6 * label / (classes - 1)
        across, up = points[chosen].T
        axes.scatter(across, up, s=9, c=colours or None, marker=marker, alpha=shade, lw=0)
    lines = [torch.linspace(each.min() - 0.2, each.max() + 0.2, _GRID) for each in points.T]
    grid = torch.cartesian_prod(*lines)
    moments = (0, len(weights) // 2, -1)
    for step, dashes in zip(moments, _MOMENTS.values(), strict=True):
        scores = Classifier(tuple(notes["widths"])).scores(weights[step], grid)
        for label in range(1, classes):
            rivals = torch.cat([scores[:label], scores[label + 1 :]]).amax(0)
            lead = (scores[label] - rivals).view(_GRID, _GRID).T
            if lead.min() < 0 < lead.max():
                axes.contour(*lines, lead, [0], colors="black", linestyles=dashes, linewidths=1.2)
    axes.set(xlabel=notes["columns"][0], ylabel=notes["columns"][1])


def tilt_pictures(curves: Curves) -> list[Picture]:
    """How a linear boundary between two classes turns over time, as in Figure 5.3d."""
    if curves.record.notes["widths"] != [2, 2]:
        return []
    policies = curves.by("policy")
    figure, plots = panels(len(policies), columns=3)
    for axes, (policy, rows) in zip(plots, policies.items(), strict=True):
        axes.sharey(plots[0])
        lines = []
        for number, row in enumerate(rows):
            across, up = (row["weights"][..., 2:4] - row["weights"][..., :2]).unbind(-1)
            tilt = (torch.atan2(-across, up).rad2deg() + 90) % 180 - 90
            lines.append(draw_seeds(axes, tilt, style(number)))
        axes.set(title=fill(policy, 40), ylabel="tilt (degrees)")
    legend(figure, lines, curves.by("dynamics"))
    caption = "The angle of the decision boundary in encoded features. Faint lines are seeds."
    return [picture(figure, caption)]
