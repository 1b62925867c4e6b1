"""What `audit` returns."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from selfhealing.api.errors import InputError
from selfhealing.harness.requirements.audit_page import sections_of
from selfhealing.harness.requirements.group_metrics import (
    metrics_table,
)
from selfhealing.harness.requirements.verdicts.results import (
    RequirementResult,
    Verdicts,
    result_table,
)
from selfhealing.harness.runs.pages.page import table_html, table_text, write_page
from selfhealing.harness.runs.pages.parts import Table


@dataclass(frozen=True, eq=False, repr=False)
class Audit(Verdicts):
    """Rates and errors by group, and whether each requirement holds on new rows."""

    requirements: list[RequirementResult]
    """One for each constraint, whose `held_out` is its value on the audited rows."""
    intervals: pd.DataFrame
    """`value`, `low`, `high` and `n` for each `metric` and `group`. Everyone's group is None.

    With `within`, that is a column too.
    """
    rows: "pd.Series[int]"
    """The size of each group."""
    confidence: float | None
    notes: Sequence[str]
    calibration: pd.DataFrame = field(default_factory=pd.DataFrame)
    """With scores: for each `group` and bin, the mean `score` and the true share as `value`."""
    thresholds: pd.DataFrame = field(default_factory=pd.DataFrame)
    """With scores: for each `group` and `threshold`, the rates that it would give."""
    positive: str | None = None
    """The class that the rates count."""
    outcome: str | None = None
    """The name of the labels' column, if they had one."""

    @property
    def by_group(self) -> pd.DataFrame:
        """A row for each group and a column for each metric, as in fairlearn's MetricFrame.

        With `within`, the index has the stratum and then the group.
        """
        return self._wide(self.intervals.dropna(subset="group"), [*self._strata, "group"], "value")

    @property
    def overall(self) -> Any:
        """Everyone's value of each metric. With `within`, it has a row for each stratum."""
        everyone = self.intervals[self.intervals["group"].isna()]
        if self._strata:
            return self._wide(everyone, self._strata, "value")
        return everyone.set_index("metric")["value"]

    def difference(self) -> Any:
        """Each metric's highest group less its lowest, or NaN if a group has no value."""
        return self._extreme(np.max) - self._extreme(np.min)

    def ratio(self) -> Any:
        """Each metric's lowest group over its highest, or NaN if a group has no value."""
        return self._extreme(np.min) / self._extreme(np.max)

    @property
    def _strata(self) -> list[str]:
        return ["within"] if "within" in self.intervals else []

    def _wide(self, table: pd.DataFrame, keys: list[str], column: str) -> pd.DataFrame:
        order = table[keys].drop_duplicates().set_index(keys).index
        wide = table.pivot(index=keys, columns="metric", values=column)
        return wide.reindex(index=order, columns=self.intervals["metric"].unique())

    def _extreme(self, pick: Callable[[Any], Any]) -> Any:
        """Over the groups that have rows: in all, or in each stratum."""
        sizes = self._wide(self.intervals.dropna(subset="group"), [*self._strata, "group"], "n")
        values = self.by_group[sizes.max(axis=1) > 0]
        among: Any = values.groupby(level=0, sort=False) if self._strata else values
        return among.agg(lambda each: pick(each.to_numpy()) if len(each) else np.nan)

    def summary(self) -> dict[str, Any]:
        """Everything, as JSON values."""
        tables = {
            "metrics": self.intervals,
            "calibration": self.calibration,
            "thresholds": self.thresholds,
        }
        return {
            **{
                key: getattr(self, key)
                for key in ("met", "status", "verdict", "confidence", "positive")
            },
            "requirements": [asdict(each) for each in self.requirements],
            "rows": self.rows.to_dict(),
            **{
                name: table.astype(object).where(table.notna(), None).to_dict("records")
                for name, table in tables.items()
                if len(table)
            },
        }

    def tables(self) -> list[Table]:
        """The groups' metrics, and then the requirements if there are any."""
        groups = metrics_table(self.intervals)
        if not self.requirements:
            return [replace(groups, notes=self.notes)]
        cells = result_table(self.requirements).rename(columns={"held out": "value"})
        return [groups, Table(list(cells.columns), cells.to_numpy().tolist(), [self.verdict])]

    def report(
        self,
        path: str | PathLike[str],
        title: str = "Audit",
        overwrite: bool = False,
        before: "Audit | None" = None,
    ) -> None:
        """Write one HTML page. An earlier one is kept under a number, unless `overwrite`.

        With `before`, the audit of other predictions for the same groups, it shows both.
        """
        audits = {"": self} if before is None else {"Before": before, "After": self}
        if before is not None:
            keys = [*self._strata, "metric", "group"]
            if not isinstance(before, Audit) or before.positive != self.positive:
                raise InputError("before must be an audit that counts the same outcome")
            if not before.intervals.reindex(columns=keys).equals(self.intervals[keys]):
                raise InputError("before must be an audit of the same groups and metrics")
        write_page(Path(path).expanduser(), title, sections_of(audits), overwrite)

    def __repr__(self) -> str:
        return "\n".join(map(table_text, self.tables()))

    def _repr_html_(self) -> str:
        return "".join(map(table_html, self.tables()))
