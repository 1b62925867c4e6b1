"""Which rows of two runs belong together, and whether they measured the same thing."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from math import isclose
from typing import Any

import pandas as pd

from selfhealing.api.errors import InputError, brief
from selfhealing.harness.core.paths import short_paths
from selfhealing.harness.core.wording import listed
from selfhealing.harness.runs.folder import StoredRun
from selfhealing.harness.runs.kinds import RowSummary, kind_named

FINGERPRINT = "fingerprint"
"""The column of samples.jsonl that holds a hash of each input."""


@dataclass(frozen=True, eq=False)
class Row:
    summary: RowSummary
    samples: pd.DataFrame | None
    """By id."""

    def outcomes(self, figure: str) -> pd.DataFrame | None:
        """The samples, if `figure` is the mean of their column of that name."""
        if (
            self.samples is None
            or figure not in self.samples
            or self.samples[figure].dtype == object
        ):
            return None
        same = isclose(
            self.samples[figure].mean(), self.summary.flat()[figure]["value"], abs_tol=1e-6
        )
        return self.samples if same else None


def rows_of(run: StoredRun) -> list[Row]:
    kind = kind_named(run.results["kind"])
    try:
        summaries = [kind.describe(row) for row in run.results["rows"]]
        if kind.outcomes is None:
            return [Row(each, None) for each in summaries]
        tables = (each.set_index("id") for each in kind.outcomes(run))
        return list(map(Row, summaries, tables))
    except (KeyError, TypeError) as error:
        raise InputError(f"the results in {run.folder} are damaged: {brief(error)}") from None


def paired_rows(first: StoredRun, second: StoredRun) -> tuple[list[tuple[Row, Row]], list[str]]:
    """Under each threat, rows of one name pair up, and so do two that are left over."""
    if (kinds := [run.results["kind"] for run in (first, second)])[0] != kinds[1]:
        raise InputError("one is a {} run, and the other a {} run".format(*kinds))
    old, new = (_by_threat(rows_of(run)) for run in (first, second))
    if old.keys() != new.keys():
        names = [
            listed([rows[0].summary.threat[0] for rows in each.values()]) for each in (old, new)
        ]
        said = "in their options" if names[0] == names[1] else "({} against {})".format(*names)
        raise InputError(f"the runs' threats differ {said}")
    if not same_setting(first, second, "bounds"):
        raise InputError("the runs' threats differ in their bounds")
    pairs, alone = [], list[str]()
    for threat, rows in new.items():
        earlier, later = old[threat], []
        for row in rows:
            if twins := [each for each in earlier if each.summary.title == row.summary.title]:
                earlier.remove(twins[0])
                pairs.append((twins[0], row))
            else:
                later.append(row)
        titles = [each.summary.title for each in (*earlier, *later)]
        if len(earlier) == len(later) == 1:
            pairs.append((earlier[0], later[0]))
        elif earlier and later:
            raise InputError(f"these rows have no namesake in the other run: {'; '.join(titles)}")
        else:
            alone += titles
    return pairs, [f"Only one run has {'; '.join(alone)}."] * bool(alone)


def _by_threat(rows: Sequence[Row]) -> dict[str, list[Row]]:
    found: dict[str, list[Row]] = {}
    for row in rows:
        found.setdefault(portable(row.summary.threat[1]), []).append(row)
    return found


def portable(settings: Any) -> str:
    """`settings` as a text that is the same in another checkout, where paths start otherwise."""

    def cut(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: cut(each) for key, each in value.items() if each is not None}
        if isinstance(value, list):
            return [cut(each) for each in value]
        return short_paths([value])[0] if isinstance(value, str) else value

    return json.dumps(cut(settings), sort_keys=True)


def same_setting(first: StoredRun, second: StoredRun, key: str) -> bool:
    """Whether the experiments agree on `key`. What one release didn't store doesn't count."""
    one, other = (run.json("experiment.json") for run in (first, second))
    return key not in one.keys() & other.keys() or same_values(one[key], other[key])


def same_values(one: Any, other: Any) -> bool:
    """Say whether two settings are equal in all the options that both have."""
    if isinstance(one, dict) and isinstance(other, dict):
        return all(same_values(one[name], other[name]) for name in one.keys() & other.keys())
    return portable(one) == portable(other)


def check_same_data(
    old: pd.DataFrame | None, new: pd.DataFrame | None, source: bool, subsets: bool
) -> None:
    """Fingerprints decide where every sample has one in both runs, and otherwise `source` too."""
    if old is not None and new is not None:
        shared = old.index.intersection(new.index)

        def agree(column: str) -> bool:
            both = column in old and column in new
            return both and old[column][shared].tolist() == new[column][shared].tolist()

        marked, whole = (
            FINGERPRINT in old and FINGERPRINT in new,
            len(shared) == len(old) == len(new),
        )
        if (marked and not agree(FINGERPRINT)) or (
            "label" in old and not (agree("label") or agree("class"))
        ):
            raise InputError("the runs' data differ: samples of one id have other inputs or labels")
        if not (whole or subsets):
            raise InputError(
                f"the runs' data differ: of {len(old):,} and {len(new):,} samples they share "
                f"{len(shared):,}"
            )
        source = source or (marked and whole)
    if not source:
        raise InputError("the runs' data differ: they name other data sets, files or options")
