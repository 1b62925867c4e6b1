"""Accuracy by corruption and by severity, for one model or several."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from selfhealing.harness.runs.pages.plots import legend_below


def corruption_plot(models: Mapping[str, Sequence[Mapping[str, Any]]]) -> Figure:
    """`models` holds each one's `Result.sets`, by its name."""
    figure = Figure(figsize=(9.8, 4.2), layout="constrained")
    kinds, severities = figure.subplots(1, 2, sharey=True, width_ratios=(3, 1))
    width = 0.8 / len(models)
    for place, sets in enumerate(models.values()):
        cells = pd.DataFrame(sets)
        means = cells.groupby("corruption", sort=False)["value"].mean()
        kinds.bar(np.arange(len(means)) + width * (place + 0.5) - 0.4, means, width)
        by_level = cells[cells["counted"]].groupby("severity")["value"].mean()
        severities.plot(by_level.index, by_level, "o-")
    names = [str(name).replace("_", " ") for name in means.index]
    kinds.set_xticks(range(len(names)), names, rotation=40, ha="right")
    kinds.set(ylim=(0, 1), ylabel="accuracy")
    kinds.yaxis.set_major_formatter(PercentFormatter(1))
    severities.set(xlabel="severity", xticks=by_level.index)
    legend_below(figure, dict(zip(models, kinds.containers, strict=True)))
    return figure
