"""Reading a service's log, and counting who stayed and who came back."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from selfhealing._internal.tables.encoding import categories_of, find_column
from selfhealing.api.errors import InputError

ROLES = ("user", "period", "group", "right", "stayed")
MOST_GROUPS, MOST_PERIODS = 100, 10_000
_ANSWERS = {
    **dict.fromkeys(["1", "true", "t", "yes", "y"], 1.0),
    **dict.fromkeys(["0", "false", "f", "no", "n"], 0.0),
}
Array = NDArray[np.float64]


@dataclass(frozen=True)
class Counts:
    """One column for each group in each period."""

    accuracy: Array
    successes: Array
    """(3, columns): users who stayed after a right prediction, after a wrong one, and came back."""
    trials: Array
    """(3, columns): those who could have."""
    groups: tuple[str, ...]
    start: Array
    """For each group, the share of all its users in the log who take part in the first period."""

    def of_group(self, number: int) -> "Counts":
        own = slice(number, None, len(self.groups))
        tallies = self.accuracy[own], self.successes[:, own], self.trials[:, own]
        return Counts(*tallies, (self.groups[number],), self.start[[number]])


def counted(frame: pd.DataFrame, names: Mapping[str, str]) -> Counts:
    """From raw cells, where `names` has the column of each role. `stayed` is optional.

    Only a user who was seen earlier counts as absent, since the log doesn't show the others.
    """
    columns = {role: find_column(name, frame.columns) for role, name in names.items()}
    if len(set(columns.values())) < len(names):
        raise InputError(f"{', '.join(names)} must be different columns")
    cells = {role: categories_of(frame[column], ()) for role, column in columns.items()}
    for role in ROLES[:-1]:
        _refuse(cells[role] == "", frame[columns[role]], "is empty: fill it, or remove the row")
    period = _periods(cells["period"], frame[columns["period"]])
    periods, (group, groups) = len(set(period)), pd.factorize(cells["group"])
    if periods < 3:
        raise InputError(f"it has {periods} periods, and three are needed to see anyone come back")
    if len(groups) > MOST_GROUPS or periods > MOST_PERIODS:
        raise InputError(f"a log may have {MOST_GROUPS} groups and {MOST_PERIODS:,} periods")
    user = pd.factorize(frame[columns["user"]].astype(str).str.strip())[0]
    log = pd.DataFrame({"user": user, "period": period, "group": group}, index=frame.index)
    for role in (role for role in ("right", "stayed") if role in names):
        log[role] = cells[role].map(_ANSWERS).astype(float)
        unknown = log[role].isna() & ((cells[role] != "") | (period < periods - 1))
        _refuse(unknown, frame[columns[role]], "is neither yes nor no: use true/false or 1/0")
    users = frame[columns["user"]]
    _refuse(log.duplicated(["user", "period"]), users, "appears twice in one period")
    log = log.sort_values(["user", "period"])
    by_user = log.groupby("user")
    _refuse(log["group"] != by_user["group"].transform("first"), users, "changes group")
    gap = by_user["period"].shift(-1) - log["period"]
    implied = (gap == 1).astype(float).where(log["period"] < periods - 1)
    if "stayed" in names:
        clash = implied.notna() & (log["stayed"] != implied)
        fault = "must say if the user has a row in the next period"
        _refuse(clash, frame[columns["stayed"]], fault)
    else:
        log["stayed"] = implied

    def tally(who: Any, later: Any = 0) -> Array:
        at = ((log["period"] + later) * len(groups) + log["group"])[who].astype(int)
        return np.bincount(at, minlength=periods * len(groups)).reshape(periods, -1).astype(float)

    right, known = log["right"] == 1, log["stayed"].notna()
    present = tally(right) + tally(~right)
    seen = tally(~log["user"].duplicated()).cumsum(0)
    absent, start = seen - present, present[0].clip(1) / seen[-1]
    absent[-1] = 0  # who came back after the last period is unknown
    served = (right & known, ~right & known)
    successes = [*(tally(who & (log["stayed"] == 1)) for who in served), tally(gap > 1, gap - 1)]
    trials = [*map(tally, served), absent]
    accuracy = tally(right) / present.clip(1)
    tallies = accuracy.ravel(), np.reshape(successes, (3, -1)), np.reshape(trials, (3, -1))
    return Counts(*tallies, tuple(groups), start)


def _periods(keys: "pd.Series[str]", raw: "pd.Series[Any]") -> NDArray[np.intp]:
    """Each period's place in time. They are all whole numbers, or all dates with the year first."""
    numbers = pd.to_numeric(keys, errors="coerce")
    whole = numbers % 1 == 0
    if whole.all():
        return pd.factorize(numbers, sort=True)[0]
    times = pd.to_datetime(keys.str.upper(), format="ISO8601", errors="coerce", utc=True)
    odd = times.isna() & ~whole
    fault = "is no period: use whole numbers throughout, or dates like 2024-01-31"
    _refuse(odd if odd.any() else times.isna(), raw, fault)
    return pd.factorize(times, sort=True)[0]


def _refuse(wrong: "pd.Series[bool]", cells: "pd.Series[Any]", fault: str) -> None:
    if wrong.any():
        row = wrong.index[wrong].min()
        raise InputError(
            f"row {row}: {str(cells[row])[:40]!r} in the column {cells.name!r} {fault}"
        )
