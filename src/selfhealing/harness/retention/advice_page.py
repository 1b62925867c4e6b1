"""A run's advice in words and tables. Runs of earlier versions hold none."""

from collections.abc import Iterator

from selfhealing.harness.core.wording import listed
from selfhealing.harness.retention.metrics import Row, called, shown_interval
from selfhealing.harness.runs.folder import StoredRun
from selfhealing.harness.runs.pages.parts import Section, Table

_POOR_FIT = 2.0
"""The dispersion above which a log is reported not to follow the fitted form."""
_MOST_GROUPS = 6
"""In the headline's notes. The table of constants has them all."""


def advice_notes(run: StoredRun) -> Iterator[str]:
    for system, fit in run.results.get("fitted", {}).items():
        yield from _fitted(system, fit)
        best = max(fit["ranking"], key=lambda each: each["first"])
        yield (
            f"{best['policy']} ranks first under {best['first']:.0%} of {best['loss']['n']} sets "
            "of constants drawn from those intervals."
        )
        if fit["dispersion"] > _POOR_FIT:
            yield (
                f"The log varies {fit['dispersion']:.1f} times as much as {fit['form']} explains. "
                "The intervals are widened for that, but the form may be wrong for these users."
            )
        yield from _extrapolation(run, system, fit)
    if chosen := run.results.get("recommended"):
        yield f"Recommended: {chosen['file']}, from {called(chosen)} under {chosen['dynamics']}."
        if chosen["stages"] > 1:
            yield "Its model changes over time: pass the current `step` to `predict`."


def _fitted(system: str, fit: Row) -> Iterator[str]:
    def constants(own: Row) -> str:
        return ", ".join(f"{name} {shown_interval(x)}" for name, x in own["constants"].items())

    if not (by_group := fit.get("by_group", {})):
        yield f"{system} is fitted as {fit['form']}, with {constants(fit)}."
    else:
        yield f"{system} is fitted as {fit['form']}, and its groups differ."
    for group, own in list(by_group.items())[:_MOST_GROUPS]:
        yield f"The group {group!r} has {constants(own)}."
    if start := [f"{group} {share:.2f}" for group, share in fit.get("start", {}).items()]:
        yield f"The first densities under it are {listed(start, _MOST_GROUPS)}."


def _extrapolation(run: StoredRun, system: str, fit: Row) -> Iterator[str]:
    by_group = fit.get("by_group", {})
    for group, own in list(by_group.items())[:_MOST_GROUPS] or [(None, fit)]:
        low, high = own["accuracies"]
        outside = [
            row["policy"]
            for row in run.results["rows"]
            if row["dynamics"] == system
            and not all(
                low <= accuracy["value"] <= high
                for name, accuracy in row["accuracy"].items()
                if group in (None, name)
            )
        ]
        if outside:
            whose = "" if group is None else f" for {group!r}"
            yield (
                f"The log shows accuracies{whose} from {low:.2f} to {high:.2f} only, so the "
                f"results of {', '.join(outside)} are extrapolated."
            )


def advice_sections(run: StoredRun) -> Iterator[Section]:
    rows, names = run.results["rows"], [group["name"] for group in run.results["groups"]]
    if "accuracy" in rows[0]:
        keys = ("accuracy", "unseen_accuracy")
        cells = [
            [
                row["dynamics"],
                row["policy"],
                *(f"{row[k][n]['value']:.3f}" for k in keys for n in names),
            ]
            for row in rows
        ]
        columns = ["dynamics", "policy", *names, *(f"{name}, unseen" for name in names)]
        text = "The accuracy of the last model on each whole group, absent users included."
        yield Section(f"Accuracy by group in {run.name}", text, [Table(columns, cells)])
    for system, fit in run.results.get("fitted", {}).items():
        fits = fit.get("by_group") or {"all": fit}
        constants = [
            [group, *map(shown_interval, own["constants"].values())] for group, own in fits.items()
        ]
        ranking = [
            [x["policy"], shown_interval(x["loss"]), f"{x['first']:.0%}", *map(str, x["ranks"])]
            for x in fit["ranking"]
        ]
        text = (
            f"The log is fitted as {fit['form']}, and brackets are 95% bootstrap intervals. Each "
            "policy's models were fitted under the estimated constants, and then deployed "
            f"unchanged under {fit['ranking'][0]['loss']['n']} bootstrap draws of the constants."
        )
        tables = [
            Table(["group", *fit["constants"]], constants),
            Table(["policy", "loss", "ranks first", "best rank", "worst rank"], ranking),
        ]
        yield Section(f"Constants and ranking under {system} in {run.name}", text, tables)
