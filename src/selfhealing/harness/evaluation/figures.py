"""The figures of a result, computed from its table of samples."""

from collections.abc import Callable, Mapping
from dataclasses import astuple, dataclass
from functools import cached_property
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from selfhealing.api.criterion import Criterion
from selfhealing.api.tasks import Amounts, Masks
from selfhealing.harness.core.stats import Comparison, Interval, Share
from selfhealing.harness.evaluation.mean_error import MeanError

STAGES = ("clean", "oblivious", "robust")
EXTRAS = ("certified", "probabilistic", "worst_case")
"""Shares that only some results have."""
UNDER_CORRUPTION = "under corruption"
"""What `robust` is called where no threat has an attacker."""


def judged_stage(threat: Mapping[str, Any]) -> str:
    """Return the stage that verdicts and paired tests are about: `clean` if there is no threat."""
    return "robust" if threat else "clean"


def figure_name(measure: str, corrupted: bool, stage: str = "robust") -> str:
    """Return a stage in words, such as "robust accuracy" or "accuracy under corruption"."""
    if stage == "clean":
        return measure
    return f"{measure} {UNDER_CORRUPTION}" if corrupted else f"robust {measure}"


@dataclass(frozen=True, eq=False)
class Figures:
    """Computes one model's shares and intervals, and its paired test against any baseline."""

    samples: pd.DataFrame
    criterion: Criterion
    ordinary: Interval | None = None
    """The clean accuracy, where it was measured on other samples than these."""
    baseline: "Figures | None" = None
    stage: str = "robust"
    """The stage that is judged."""

    @cached_property
    def counted(self) -> pd.DataFrame:
        """The samples that count. One whose label is the target already can't be driven there."""
        table = self.samples
        return table[table["target"] != table["label"]] if "target" in table else table

    @property
    def left_out(self) -> int:
        """The number of samples that don't count."""
        return len(self.samples) - len(self.counted)

    def on_rows(self, rows: "pd.Index[Any]") -> "Figures":
        """Return the figures of some of the samples, such as those of one class."""
        baseline = self.baseline and self.baseline.on_rows(rows)
        return Figures(self.samples.loc[rows], self.criterion, baseline=baseline, stage=self.stage)

    def column(self, name: str) -> Tensor:
        """Return a column's values for the samples that count."""
        return torch.tensor(self.counted[name].tolist(), dtype=torch.float64)

    def statistic(self, stage: str, aggregate: Any = None) -> Callable[[Tensor], float]:
        """Return the function from a resample's rows to the task's measure at `stage`."""
        # The highest losses needn't give the lowest precision, and robust is the worst case.
        stages = self._stages if stage == "robust" else [stage]
        labels = self.column("label") if "label" in self.samples else torch.empty(0)
        aggregate = aggregate or self.criterion.aggregate
        measures = [aggregate(labels, self._kept_at(name)) for name in stages]
        return lambda rows: min(measure(rows) for measure in measures)

    def share(self, name: str) -> Share:
        """Return a column's mean or, unless samples are right or wrong, the task's measure."""
        if self.criterion.decisive or name not in STAGES:
            return Share.of(self.column(name))
        return Share.resampled(self.statistic(name), len(self.samples))

    @property
    def is_error(self) -> bool:
        """Whether the measure is an error in the labels' units, so that lower is better."""
        return isinstance(self.criterion, MeanError)

    @property
    def judged(self) -> Interval:
        """The figure at the stage that is judged."""
        return self.clean if self.stage == "clean" else self.share("robust")

    def in_words(self, value: float) -> str:
        """Write one value of the measure."""
        return f"{value:.3g}" if self.is_error else f"{value:.1%}"

    def optional_share(self, name: str) -> Share | None:
        """Return `share`, or None if the table has no such column."""
        return self.share(name) if name in self.samples else None

    @property
    def clean(self) -> Interval:
        if self.is_error:
            return Interval.of_mean(self.column("clean"), 0)
        return self.ordinary or self.share("clean")

    @property
    def oblivious(self) -> Share | None:
        return self.share("oblivious") if self.baseline and self.stage == "robust" else None

    @property
    def robust(self) -> Share | None:
        return self.share("robust") if self.stage == "robust" else None

    @property
    def extras(self) -> dict[str, Share]:
        """Those of `EXTRAS` that were measured."""
        return {name: self.share(name) for name in EXTRAS if name in self.samples}

    @property
    def comparison(self) -> Comparison | None:
        """McNemar's test against the baseline, if there is one and samples are right or wrong."""
        if self.baseline is None or not self.criterion.decisive:
            return None
        return Comparison.of(self.baseline.column(self.stage), self.column(self.stage))

    @cached_property
    def change(self) -> Interval | None:
        """The judged figure less the baseline's, by a paired bootstrap, where McNemar's is none."""
        if self.baseline is None or self.criterion.decisive:
            return None
        new, old = self.statistic(self.stage), self.baseline.statistic(self.stage)
        change = Share.resampled(lambda rows: new(rows) - old(rows), len(self.samples))
        return Interval(*astuple(change)) if self.is_error else change

    @cached_property
    def mean_error(self) -> dict[str, Interval] | None:
        if not isinstance(self.criterion, Amounts):
            return None
        return {stage: Interval.of_mean(self._kept_at(stage), 0) for stage in self._stages}

    @cached_property
    def mean_iou(self) -> dict[str, Share] | None:
        if not isinstance(self.criterion, Masks):
            return None
        iou, count = self.criterion.mean_iou, len(self.samples)
        return {stage: Share.resampled(self.statistic(stage, iou), count) for stage in self._stages}

    @property
    def second_measure(self) -> dict[str, Interval]:
        """The task's second measure at each stage, if it has one."""
        return dict(self.mean_error or self.mean_iou or {})

    @property
    def _stages(self) -> list[str]:
        return [stage for stage in STAGES if stage in self.samples]

    def _kept_at(self, stage: str) -> Tensor:
        """Return what the criterion keeps of each sample's answer at `stage`."""
        return self.column(self.criterion.kept.format(stage))
