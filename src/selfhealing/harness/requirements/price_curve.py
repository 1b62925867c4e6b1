"""`price_curve`: what a requirement costs at each of several levels."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure
from pydantic import BaseModel
from sklearn.base import clone

from selfhealing._internal.registry.constraints import constraints_of
from selfhealing._internal.registry.lookup import name_of
from selfhealing.api.errors import InputError
from selfhealing.api.options import parse
from selfhealing.api.requirements import Constraint
from selfhealing.harness.core.stats import Interval
from selfhealing.harness.requirements.estimator_base import ConstrainedEstimator
from selfhealing.harness.requirements.verdicts.decisions import Guarantee
from selfhealing.harness.requirements.verdicts.intervals import shown
from selfhealing.harness.runs.pages.page import table_html, table_text, write_page
from selfhealing.harness.runs.pages.parts import Section, Table
from selfhealing.harness.runs.pages.plots import as_plain_text, legend_below, panels, picture

_MOST_LEVELS = 50


def price_curve(
    model: ConstrainedEstimator,
    X: Any,
    y: Any,
    levels: Sequence[float],
    *,
    requirement: int | None = None,
    **fit_options: Any,
) -> "PriceCurve":
    """Fit `model` at each level of a requirement, and measure what each level costs.

    All levels hold out the same rows, and your own `estimator` is fitted only once for all. They
    share the risk: at 95% confidence, each of five levels is decided at 99%. So you may look at the
    curve and take any model that is met, and its guarantee still holds.

    Args:
        model: A `ConstrainedClassifier` or `ConstrainedRegressor`. It is left as it is.
        X: The rows, as `fit` takes them.
        y: Each row's class or amount.
        levels: Up to 50 levels, which take the place of the requirement's own.
        requirement: Its position among the model's requirements, if there are several.
        fit_options: The other arguments of `fit`, such as `sensitive_features` and `ids`.
    """
    if not isinstance(model, ConstrainedEstimator):
        raise InputError(
            "price_curve takes a ConstrainedClassifier or a ConstrainedRegressor: give your own "
            "model as its `estimator`"
        )
    levels, constraints = _checked(levels), list(constraints_of(model.requirements))
    if requirement is None and len(constraints) == 1:
        requirement = 0
    if requirement not in range(len(constraints)):
        raise InputError(
            f"the model has {len(constraints)} requirements: give the position of one as "
            "`requirement`"
        )
    assert requirement is not None
    confidence = parse(Guarantee, {"confidence": model.confidence}).confidence
    if confidence is None or not model.held_out:
        raise InputError(
            "a curve is measured on held-out rows: give a confidence, and hold some out"
        )
    before, varied, after = (
        constraints[:requirement],
        constraints[requirement],
        constraints[requirement + 1 :],
    )
    shared = clone(model).set_params(confidence=1 - (1 - confidence) / len(levels))
    choices = [[*before, _at_level(varied, level), *after] for level in levels]
    fits = shared.fit_each(choices, X, y, **fit_options)
    return PriceCurve(
        dict(zip(levels, fits, strict=True)), name_of("constraint", varied), confidence
    )


def _checked(levels: Any) -> list[float]:
    listed = list(levels) if pd.api.types.is_list_like(levels) else []
    if not listed or not all(isinstance(level, Real) for level in listed):
        raise InputError("levels must be a list of numbers, such as [0.02, 0.05, 0.1]")
    if len(listed) > _MOST_LEVELS:
        raise InputError(f"a curve may have {_MOST_LEVELS} levels, not {len(listed):,}")
    return sorted(set(map(float, listed)))


def _at_level(constraint: Constraint, level: float) -> Any:
    if not isinstance(constraint, BaseModel) or "level" not in type(constraint).model_fields:
        raise InputError(f"{name_of('constraint', constraint)} has no option `level` to vary")
    stated = {key: value for key, value in constraint if key in constraint.model_fields_set}
    return parse(type(constraint), {**stated, "level": level})


@dataclass(frozen=True, eq=False, repr=False)
class PriceCurve:
    """Held-out accuracy, or squared error, against a requirement's level."""

    models: dict[float, ConstrainedEstimator]
    """The fitted model for each level."""
    requirement: str
    confidence: float
    """With which all the models that are called met do meet their requirements."""

    @property
    def measure(self) -> str:
        """`accuracy` or `squared error`."""
        return "accuracy" if self._first.result_.accuracy else "squared error"

    @property
    def baselines(self) -> dict[str, Interval]:
        """The same measure for the `plain` model and for a `constant`."""
        return self._first.result_.baselines

    @property
    def points(self) -> pd.DataFrame:
        """By level: `value`, its 95% interval `low` to `high`, `status` and `nearly_constant`."""
        rows = [
            {
                "level": level,
                **{key: getattr(_held_out(model), key) for key in ("value", "low", "high")},
                "status": model.result_.status,
                "nearly_constant": model.result_.nearly_constant,
            }
            for level, model in self.models.items()
        ]
        return pd.DataFrame(rows).set_index("level")

    def plot(self) -> Figure:
        """Draw the curve. Filled points are met."""
        figure, (axes,) = panels()
        points = self.points
        axes.plot(points.index, points["value"], color="C0", alpha=0.4)
        for is_met, own in points.groupby(points["status"] == "met"):
            axes.errorbar(
                own.index,
                own["value"],
                [own["value"] - own["low"], own["high"] - own["value"]],
                fmt="o",
                color="C0",
                markerfacecolor="C0" if is_met else "white",
                label="met" if is_met else "not shown to be met",
            )
        for (name, value), colour in zip(self.baselines.items(), ("C7", "C1"), strict=False):
            axes.axhline(value.value, color=colour, linestyle="--", label=f"{name} model")
            axes.axhspan(value.low, value.high, color=colour, alpha=0.12, linewidth=0)
        axes.set(xlabel=f"level of {self.requirement}", ylabel=f"held-out {self.measure}")
        figure.set_figwidth(7)
        marks, names = axes.get_legend_handles_labels()
        legend_below(figure, dict(zip(names, marks, strict=True)))
        return as_plain_text(figure)

    def report(self, path: str | PathLike[str], overwrite: bool = False) -> None:
        """Write one HTML page. An earlier one is kept under a number, unless `overwrite`."""
        drawn = picture(self.plot(), "Bars and bands are 95% intervals.")
        section = Section(f"{self.measure.capitalize()} by level", "", [self._table()], [drawn])
        write_page(
            Path(path).expanduser(), f"The price of {self.requirement}", [section], overwrite
        )

    @property
    def _first(self) -> ConstrainedEstimator:
        return next(iter(self.models.values()))

    def _table(self) -> Table:
        text = str if self.measure == "accuracy" else shown
        rows = [
            [
                f"{level:g}",
                text(_held_out(model)),
                model.result_.status + ", nearly constant" * model.result_.nearly_constant,
            ]
            for level, model in self.models.items()
        ]
        rows += [[f"{name} model", text(value), ""] for name, value in self.baselines.items()]
        notes = [
            f"All that is called met holds together with {100 * self.confidence:g}% confidence."
        ]
        notes += [note for note in self._first.result_.notes if note.startswith("The positive")]
        return Table(["level", self.measure, "status"], rows, notes)

    def __repr__(self) -> str:
        return table_text(self._table())

    def _repr_html_(self) -> str:
        return table_html(self._table())


def _held_out(model: ConstrainedEstimator) -> Interval:
    return (model.result_.accuracy or model.result_.loss)["held_out"]
