"""Accuracy against the strength of faults in the weights, before and after healing."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict
from statistics import fmean
from typing import Any

import pandas as pd
import torch

from selfhealing._internal.progress.display import track
from selfhealing._internal.registry.lookup import describe
from selfhealing.api.errors import InputError
from selfhealing.api.fault import Fault
from selfhealing.harness.core.stats import Interval, Share
from selfhealing.harness.runs.pages.parts import Table

DRAWS = 3
STAGES = ("faulty", "healed")
Row = Mapping[str, Any]
"""One fault at one strength: its settings, each stage's interval, and each of its `draws`."""
DRAWS_NOTE = (
    "A figure is the mean over the draws. Its 95% interval is the wider of that over the samples "
    "and that over the draws."
)


def one_draw(faulty: Interval, healed: Interval | None, fit: Mapping[str, Any]) -> dict[str, Any]:
    """Return what is kept of one faulty model. `fit` is its healed model's summary, if any."""
    kept = {key: fit[key] for key in ("bytes", "model_bytes", "state_errors") if key in fit}
    return {"faulty": asdict(faulty), **({"healed": asdict(healed)} if healed else {}), **kept}


def fault_rows(
    faults: Sequence[Fault],
    draws: int,
    seed: int,
    are_shares: bool,
    measure: Callable[[Fault, int], Mapping[str, Any]],
) -> Iterator[Row]:
    """Yield a row for each fault. `measure` maps a fault and a seed to what `one_draw` returns."""
    if not isinstance(draws, int) or draws < 1:
        raise InputError(f"draws must be a whole number from 1, not {draws!r}")
    for fault in track(faults, "Faults"):
        measured = [measure(fault, seed + draw) for draw in range(draws if fault.is_random else 1)]
        stages = {
            stage: _over_draws([draw[stage] for draw in measured], are_shares)
            for stage in STAGES
            if stage in measured[0]
        }
        settings = describe("fault", fault)
        others = fault.model_dump(mode="json", exclude_defaults=True, exclude={fault.strength})
        label = ", ".join([settings["name"], *(f"{key} {value}" for key, value in others.items())])
        strength = {"option": fault.strength, "strength": getattr(fault, fault.strength)}
        figures = {**stages, "are_shares": are_shares, "draws": measured}
        yield {"fault": label, **strength, "settings": settings, **figures}


def _over_draws(intervals: Sequence[Mapping[str, Any]], are_shares: bool) -> dict[str, Any]:
    value, low, high = (fmean(one[key] for one in intervals) for key in ("value", "low", "high"))
    if len(intervals) > 1:
        values = torch.tensor([one["value"] for one in intervals], dtype=torch.float64)
        between = Interval.of_mean(values, 0, 1 if are_shares else torch.inf)
        low, high = min(low, between.low), max(high, between.high)
    return asdict(Interval(value, low, high, intervals[0]["n"]))


def fault_frame(rows: Sequence[Row]) -> pd.DataFrame:
    """Return each stage's figure, with its interval in columns such as `healed_low`."""

    def flat(row: Row) -> dict[str, Any]:
        cells = {key: row[key] for key in ("fault", "option", "strength")}
        for stage in row.keys() & STAGES:
            cells[stage] = row[stage]["value"]
            cells |= {f"{stage}_{end}": row[stage][end] for end in ("low", "high")}
        return {**cells, "draws": len(row["draws"])}

    table = pd.DataFrame(map(flat, rows))
    stages = [column for stage in STAGES for column in table if str(column).startswith(stage)]
    return table[["fault", "option", "strength", "draws", *stages]]


def fault_title(row: Row) -> str:
    return f"{row['fault']}, {row['option']} {row['strength']:,.10g}"


def shown(interval: Mapping[str, Any], are_shares: bool) -> str:
    return str((Share if are_shares else Interval)(**interval))


def fault_table(rows: Sequence[Row]) -> Table:
    stages, are_shares = [stage for stage in STAGES if stage in rows[0]], rows[0]["are_shares"]
    cells = [[fault_title(row), *(shown(row[key], are_shares) for key in stages)] for row in rows]
    is_drawn = any(len(row["draws"]) > 1 for row in rows)
    return Table(["fault", *stages], cells, [DRAWS_NOTE] * is_drawn)
