"""The gaps between groups that an audit's page opens with."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from selfhealing.harness.requirements.group_metrics import RATES, titles
from selfhealing.harness.requirements.verdicts.results import RequirementResult

FOUR_FIFTHS = 0.8


def _groups(intervals: pd.DataFrame) -> pd.DataFrame:
    """Return the groups' rows that have a value, each with its title and its stratum."""
    own = intervals[intervals["group"].notna() & (intervals["n"] > 0)]
    return own.assign(title=titles(own), stratum=own.get("within", ""))


def verdict_sentence(results: Sequence[RequirementResult], confidence: float | None) -> str:
    counts = pd.Series([result.status for result in results]).value_counts()
    failed, undecided = counts.get("not met", 0), counts.get("undecided", 0)
    if failed:
        return f"Not met: {failed} of the {len(results)} checks of the requirements fail."
    if undecided:
        return f"Undecided: these rows can't settle {undecided} of the {len(results)} checks."
    where = f"with {100 * confidence:g}% confidence" if confidence else "on these rows"
    return f"Met: every requirement holds {where}."


def worst_gap_sentence(intervals: pd.DataFrame) -> str | None:
    """Name the gap that is widest beyond its intervals, so that no tiny group decides by chance."""
    groups = _groups(intervals)
    are_rates = groups["metric"].isin(RATES)
    groups = groups[are_rates if are_rates.any() else groups["metric"] == "mean prediction"]
    gaps = []
    for _, own in groups.groupby(["metric", "stratum"], sort=False):
        if len(own) > 1:
            high, *others = own.sort_values("low", ascending=False).to_dict("records")
            low = min(others, key=lambda group: group["high"])
            gaps.append((high["low"] - low["high"], high, low))
    if not gaps:
        return None
    beyond_chance, *pair = max(gaps, key=lambda gap: gap[0])
    form = ".1%" if are_rates.any() else ".4g"
    figures = " and ".join(f"{own['value']:{form}} for {own['title']}" for own in pair)
    chance = "" if beyond_chance > 0 else " The two intervals overlap."
    return f"The clearest gap is in the {pair[0]['metric']}: {figures}.{chance}"


def selection_ratios(intervals: pd.DataFrame) -> pd.DataFrame:
    """Return each group's selection rate over the highest in its stratum, with its interval.

    The highest goes by the intervals' lower ends, so that no tiny group sets it by chance. The
    intervals combine those of the two rates on a log scale (Zou and Donner, 2008).
    """
    own = _groups(intervals).query("metric == 'selection rate'")
    top = own.loc[own.groupby("stratum")["low"].transform("idxmax")].set_axis(own.index)
    with np.errstate(divide="ignore", invalid="ignore"):
        ratio = own["value"] / top["value"]
        down = np.hypot(np.log(own["value"] / own["low"]), np.log(top["high"] / top["value"]))
        up = np.hypot(np.log(own["high"] / own["value"]), np.log(top["value"] / top["low"]))
        low, high = ratio * np.exp(-down), ratio * np.exp(up)
    is_top, is_none = own["title"] == top["title"], own["value"] == 0
    low, high = low.mask(is_none, 0), high.mask(is_none, own["high"] / top["low"])
    ratios = own.assign(value=ratio, low=low.mask(is_top, 1), high=high.mask(is_top, 1))
    return ratios.assign(highest=top["title"]).dropna(subset="value")


def four_fifths_sentence(ratios: pd.DataFrame) -> str:
    lowest = ratios.iloc[int(ratios["value"].argmin())]
    side = "below" if lowest["value"] < FOUR_FIFTHS else "not below"
    is_open = lowest["low"] < FOUR_FIFTHS < lowest["high"]
    return (
        f"The lowest ratio is that of {lowest['title']} to {lowest['highest']}, "
        f"{lowest['value']:.2f} [{lowest['low']:.2f}, {lowest['high']:.2f}], which is {side} four "
        "fifths." + " Its interval leaves that open." * bool(is_open)
    )
